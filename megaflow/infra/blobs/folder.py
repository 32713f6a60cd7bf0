"""Blobs as files in a folder."""

import asyncio
import errno
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from megaflow.infra.blobs import checked
from megaflow.infra.spool import Content, Spool, chunks
from megaflow.schemas.errors import BadInput, Outage

T = TypeVar("T")

UNFINISHED = ".unfinished-"
NO_SUCH_BLOB = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
IMPOSSIBLE_PATH = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    async def __aenter__(self) -> Self:
        await self._off_loop(lambda: _make_folder(self._root))
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def put(self, key: str, data: Content) -> None:
        await self._off_loop(lambda: _write(self._path(key), data, replace=True))

    async def put_if_absent(self, key: str, data: bytes) -> bool:
        return await self._off_loop(lambda: _write(self._path(key), data, replace=False))

    async def get(self, key: str) -> bytes | None:
        return await self._off_loop(lambda: _read(self._path(key)))

    async def open(self, key: str) -> Spool | None:
        return await self._off_loop(lambda: _open(self._path(key)))

    async def read(self, key: str, start: int, stop: int) -> bytes | None:
        return await self._off_loop(lambda: None if (blob := _open(self._path(key))) is None else blob[start:stop])

    async def download(self, key: str, target: Path) -> bool:
        return await self._off_loop(lambda: _copy(self._path(key), target))

    async def delete(self, key: str) -> None:
        await self._off_loop(lambda: _remove(self._path(key)))

    async def discard(self, keys: Sequence[str]) -> None:
        await self._off_loop(lambda: _discard(list(map(self._path, keys)), self._root))

    async def keys(self, folder: str) -> AsyncIterator[str]:
        walk = os.walk(self._path(folder), onerror=_raise_unless_missing)
        while level := await self._off_loop(lambda: next(walk, None)):
            parent, _, names = level
            prefix = Path(parent).relative_to(self._root).as_posix()
            for name in names:
                if not name.startswith(UNFINISHED):
                    yield f"{prefix}/{name}"

    def locate(self, key: str) -> str:
        return str(self._path(key))

    def _path(self, key: str) -> Path:
        return self._root / checked(key)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            kind = BadInput if error.errno in IMPOSSIBLE_PATH else Outage
            raise kind(f"cannot use {error.filename2 or error.filename or self._root}: {error.strerror}") from error


def _write(path: Path, data: Content, *, replace: bool) -> bool:
    _make_folder(path.parent)
    draft = path.with_name(UNFINISHED + secrets.token_hex(8))
    try:
        with draft.open("wb") as file:
            file.writelines(chunks(data))
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)
    return True


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except NO_SUCH_BLOB:
        return None


def _open(path: Path) -> Spool | None:
    try:
        return Spool.of_file(path.open("rb"))
    except NO_SUCH_BLOB:
        return None


def _copy(path: Path, target: Path) -> bool:
    if found := path.is_file():
        shutil.copyfile(path, target)
    return found


def _remove(path: Path) -> None:
    with suppress(*NO_SUCH_BLOB):
        path.unlink()


def _discard(paths: Sequence[Path], root: Path) -> None:
    for path in paths:
        _remove(path)
    for folder in {path.parent for path in paths} - {root}:
        with suppress(OSError):  # It holds something else, or is gone.
            folder.rmdir()


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    """A new name survives a power cut only once the folder that holds it is on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, NO_SUCH_BLOB):
        raise error
