"""Starts bubblewrap from the namespace, as a child of the host, on an overlay if the sandbox has an image."""

import fcntl
import os
import resource
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from megaflow.infra.images.store.stubs import mount_trees
from megaflow.infra.namespace import system_calls as system
from megaflow.infra.namespace.ids import IdMap

FIRST_PASSED = 3


class Overlay(NamedTuple):
    store: int
    """A descriptor of the folder that `lowerdir` is relative to."""
    lowerdir: str
    folder: str
    """A new one. It gets the folders `upper` and `work`, and the overlay is mounted over it."""
    mount_points: Sequence[str]


class Launch(NamedTuple):
    command: Sequence[str]
    variables: dict[str, str] = {}
    descriptors: Sequence[int] = ()
    """They become 0, 1, 2 and so on."""
    cgroups: Sequence[int] = ()
    """Descriptors of the files by which it joins them."""
    overlay: Overlay | None = None
    joined: Sequence[int] = ()
    """Descriptors of namespaces to join."""
    limits: Mapping[int, int] = {}
    """By `resource`'s numbers."""


def launch(wanted: Launch, ids: IdMap) -> int:
    """Return its process id. With an overlay and nothing to join, it has a user namespace of its own."""
    is_nested = bool(wanted.overlay) and not wanted.joined
    flags = system.CLONE_PARENT | system.CLONE_NEWUSER * is_nested | system.CLONE_NEWNS * bool(wanted.overlay)
    if wanted.overlay:
        os.fchdir(wanted.overlay.store)  # Unlike a descriptor, the working folder follows into a new mount namespace.
    mapped, tell_mapped = os.pipe()
    try:
        if not (pid := system.call("syscall", system.CLONE[os.uname().machine], flags | signal.SIGCHLD, 0, 0, 0, 0)):
            try:
                os.dup2(wanted.descriptors[2], 2)
                os.close(tell_mapped)
                os.setsid()
                os.read(mapped, 1)
                _become(wanted)
            except Exception as error:
                os.write(2, f"bwrap: {error}\n".encode(errors="replace"))
            finally:
                os._exit(1)
        if is_nested:
            ids.nested().apply(pid)
        return pid
    finally:
        os.close(mapped)
        os.close(tell_mapped)
        os.chdir("/")


def _become(wanted: Launch) -> None:
    for entrance in wanted.cgroups:
        os.write(entrance, b"0")
    if wanted.overlay:
        _mount(wanted.overlay)
    for namespace in wanted.joined:
        system.call("setns", namespace, 0)
    for kind, most in wanted.limits.items():
        resource.setrlimit(kind, (most, most))
    for ignored in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.chdir("/")
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, len(wanted.descriptors)) for each in wanted.descriptors]
    for number, copy in enumerate(copies):
        os.dup2(copy, number)
    os.execve(wanted.command[0], list(wanted.command), wanted.variables)


def _mount(overlay: Overlay) -> None:
    """`volatile` spares a sync of the whole disk when it goes."""
    folder = Path(overlay.folder)
    for each in (folder, folder / "upper", folder / "work"):
        each.mkdir(0o755)
    lowerdir = mount_trees(overlay.lowerdir)
    options = f"lowerdir={lowerdir},upperdir={folder}/upper,workdir={folder}/work,userxattr,volatile"
    system.call("mount", b"overlay", bytes(folder), b"overlay", 0, os.fsencode(options))
    for point in map(Path, overlay.mount_points):  # Bubblewrap would follow a link while the machine is in reach.
        for path in (point, *point.parents[:-1]):
            if (folder / path.relative_to("/")).is_symlink():
                raise ValueError(f"the image's {path} is a link, so nothing can be mounted at {point}")
