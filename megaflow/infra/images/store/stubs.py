"""Stubs: files with no blocks, whose content overlayfs takes from an object. Without root, that needs Linux 6.16.

It follows them only in a mount's lowest layer. So each tree is mounted alone, and a sandbox's overlay is on those.
"""

import os
import shutil
from pathlib import Path

from megaflow.infra.namespace import system_calls as system

OPAQUE = "user.overlay.overlay.opaque"
WHITEOUT = "user.overlay.overlay.whiteout"
"""A tree's own mount shows these with one `overlay.` less."""


def point(file: int, size: int, target: str) -> None:
    """Make an empty file a stub for `target`, which is a path from the root of the objects."""
    os.ftruncate(file, size)
    os.setxattr(file, "user.overlay.metacopy", b"")
    os.setxattr(file, "user.overlay.redirect", target.encode())


def mount_trees(lowerdir: str) -> str:
    """Return what overlayfs takes for an image's `lowerdir`. Call it in `folder`, in a new mount namespace."""
    trees, has_stubs, objects = lowerdir.partition("::")
    for tree in trees.split(":") if has_stubs else ():
        _mount(tree, f"{tree}::{objects}")
    return trees


def _mount(folder: str, lowerdir: str) -> None:
    system.call("mount", b"overlay", folder.encode(), b"overlay", 0, f"lowerdir={lowerdir},userxattr".encode())


def follows_stubs(folder: int) -> bool:
    """It tries one, in that folder's file system."""
    trial = f"trial-{os.urandom(6).hex()}"
    if not (pid := os.fork()):
        is_followed = False
        try:
            os.fchdir(folder)
            is_followed = _try(Path(trial))
        finally:
            os._exit(0 if is_followed else 1)
    try:
        return os.waitpid(pid, 0)[1] == 0
    finally:
        shutil.rmtree(trial, ignore_errors=True, dir_fd=folder)


def _try(trial: Path) -> bool:
    for name in ("upper", "lower", "objects", "mounted"):
        (trial / name).mkdir(parents=True)
    os.chdir(trial)
    Path("objects/content").write_bytes(b"yes")
    point(os.open("upper/stub", os.O_WRONLY | os.O_CREAT), 3, "/content")
    system.call("unshare", system.CLONE_NEWNS)
    _mount("mounted", mount_trees("upper:lower::objects"))
    return Path("mounted/stub").read_bytes() == b"yes"
