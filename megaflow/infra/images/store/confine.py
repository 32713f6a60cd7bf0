"""Runs a build's bubblewrap, from a worker of the user namespace."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from megaflow.infra.images.store.stubs import mount_trees
from megaflow.infra.namespace import system_calls as system

STORE = "/var/tmp"
"""Where bubblewrap finds the store's files, whose real path the namespace's root may be unable to follow."""

_MS_BIND_WITH_SUBMOUNTS = 0x5000


def run(
    store: int,
    lowerdir: str,
    command: Sequence[str],
    passed: Mapping[str, int],
    ends: tuple[int, int],
    cgroups: Sequence[int],
) -> int:
    """`lowerdir` has the trees that it needs, `passed` the options that take a descriptor, `ends` input and output."""

    def enter() -> None:
        for entrance in cgroups:
            os.write(entrance, b"0")
        os.fchdir(store)
        system.call("unshare", system.CLONE_NEWNS)
        mount_trees(lowerdir)
        system.call("mount", b".", STORE.encode(), None, _MS_BIND_WITH_SUBMOUNTS, None)

    words = [command[0], *(str(it) for option in passed.items() for it in option), *command[1:]]
    streams = {"stdin": ends[0], "stdout": ends[1], "stderr": ends[1]}
    return subprocess.call(words, env={}, pass_fds=list(passed.values()), preexec_fn=enter, **streams)  # type: ignore[arg-type]
