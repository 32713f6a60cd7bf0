"""Runs a build's bubblewrap, from a worker of the user namespace."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from megaflow.infra.namespace import system_calls as system

WORK = "/var/tmp"
"""Where bubblewrap finds the build's folder, whose real path the namespace's root may be unable to follow."""

_MS_BIND = 0x1000


def run(
    folder: int, command: Sequence[str], passed: Mapping[str, int], ends: tuple[int, int], cgroups: Sequence[int]
) -> int:
    """`passed` has the options that take a descriptor, and `ends` are its input and its output."""

    def enter() -> None:
        for entrance in cgroups:
            os.write(entrance, b"0")
        os.fchdir(folder)
        system.call("unshare", system.CLONE_NEWNS)
        system.call("mount", b".", WORK.encode(), None, _MS_BIND, None)

    words = [command[0], *(str(it) for option in passed.items() for it in option), *command[1:]]
    streams = {"stdin": ends[0], "stdout": ends[1], "stderr": ends[1]}
    return subprocess.call(words, env={}, pass_fds=list(passed.values()), preexec_fn=enter, **streams)  # type: ignore[arg-type]
