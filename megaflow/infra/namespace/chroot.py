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


def exchange_texts(folder: int, written: Mapping[str, str], read: Sequence[str]) -> list[str]:
    """Write some small files in that folder where that is possible, and read others. A missing one is empty."""
    with inside(folder):
        for path, text in written.items():
            with suppress(OSError):
                Path(path).parent.mkdir(exist_ok=True)
                Path(path).unlink(missing_ok=True)
                Path(path).write_bytes(text.encode())
        return [_start_of(path) if path.is_file() else "" for path in map(Path, read)]


def _start_of(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(2**20).decode(errors="replace")
