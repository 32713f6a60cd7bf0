"""Confines work on untrusted files to their folder."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from megaflow.infra.namespace.system_calls import CLONE_FS, call


@contextmanager
def inside(folder: int) -> Iterator[None]:
    """Meanwhile that folder is this thread's root, so no link leads out of it.

    Nothing can be imported, since it would come from there. Nor may a user's name be looked up, which loads libraries.
    """
    call("unshare", CLONE_FS)
    root, finders = os.open("/", os.O_PATH), sys.meta_path[:]
    sys.meta_path.clear()
    try:
        os.fchdir(folder)
        os.chroot(".")
        yield
    finally:
        os.fchdir(root)
        os.chroot(".")
        os.close(root)
        sys.meta_path[:] = finders


def furnish(root: int, folder: str, texts: Mapping[str, str]) -> None:
    """Make a folder and write some small files, as far as that is possible."""
    with inside(root), suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            Path(path).parent.mkdir(exist_ok=True)
            Path(path).unlink(missing_ok=True)
            Path(path).write_bytes(text.encode())


def read_texts(root: int, paths: Sequence[str]) -> list[str]:
    """The start of each. A missing one is empty."""
    with inside(root):
        return [_start_of(path) if path.is_file() else "" for path in map(Path, paths)]


def _start_of(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(2**20).decode(errors="replace")
