"""Bytes of any size, in bounded memory."""

import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any, Self

from megaflow.schemas.errors import Outage

CHUNK_BYTES = 2**20


class Spool:
    """Written once, in memory up to one chunk and then in a file with no name. Many may read it at once."""

    def __init__(self) -> None:
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._size = 0

    @classmethod
    def of_file(cls, file: IO[bytes]) -> Self:
        spool = cls()
        spool._keep_open(file)
        spool._size = os.fstat(file.fileno()).st_size
        return spool

    def write(self, data: bytes) -> int:
        self._size += len(data)
        self._memory += data
        if self._file or len(self._memory) > CHUNK_BYTES:
            try:
                file = self._file or self._keep_open(tempfile.TemporaryFile())  # noqa: SIM115
                file.write(self._memory)
                file.flush()
            except OSError as error:
                raise Outage(f"cannot write in {tempfile.gettempdir()}: {error.strerror}") from error
            self._memory.clear()
        return len(data)

    def as_file(self) -> Any:
        """For a library that only writes and asks where it is, as `tarfile` does."""
        return SimpleNamespace(write=self.write, tell=self.__len__)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return os.pread(self._file.fileno(), max(0, stop - start), start) if self._file else bytes(self._memory[part])

    def _keep_open(self, file: IO[bytes]) -> IO[bytes]:
        self._file = file
        weakref.finalize(self, file.close)
        return file


Content = bytes | Spool


class _Cursor(io.RawIOBase):
    def __init__(self, spool: Spool) -> None:
        self._spool, self._place = spool, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, len(self._spool))[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self._spool[self._place : self._place + len(buffer)]
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)


def reader(content: Content) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else io.BufferedReader(_Cursor(content), 2**16)


def chunks(content: Content, size: int = CHUNK_BYTES) -> Iterator[bytes]:
    return (content[start : start + size] for start in range(0, len(content), size))


def sha256(content: Content) -> str:
    digest = hashlib.sha256()
    for chunk in chunks(content):
        digest.update(chunk)
    return digest.hexdigest()
