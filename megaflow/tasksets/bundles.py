"""Turns files into `Files`: inline when they are a little text, otherwise a tar file that depends on content alone."""

import io
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from pydantic_core import PydanticSerializationError, to_json

from megaflow.infra.spool import Content, Spool, sha256
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.files import MAX_ARCHIVE_BYTES, Archive, Files

MAX_INLINE_BYTES = 64 * 2**10


@dataclass(frozen=True)
class FileEntry:
    """A file, a link or an empty folder."""

    name: str
    content: Path | bytes | None = None
    executable: bool = False
    link: str | None = None

    @property
    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content or b"")

    def open(self) -> IO[bytes]:
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content or b"")

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


@dataclass
class Bundler:
    """Bundles the folders of one task, and remembers how to make their archives."""

    source: str
    archives: dict[str, Callable[[], Content]] = field(default_factory=dict)

    def bundle_text(self, files: Mapping[str, str]) -> Files:
        return self.bundle([FileEntry(name, text.encode()) for name, text in files.items()])

    def bundle(self, entries: Sequence[FileEntry], folder: str | None = None) -> Files:
        where = folder or self.source
        entries = sorted(entries, key=lambda entry: entry.name)
        size = sum(entry.size for entry in entries)
        _check_size(size, where)
        if size <= MAX_INLINE_BYTES and (inline := _inline(entries)):
            return inline

        # The bytes are dropped and made again on demand, so a set of large tasks never sits in memory at once.
        tar = _tar(entries)
        _check_size(len(tar), where)
        archive = Archive(sha256=sha256(tar))
        self.archives[archive.key] = partial(_remake, entries, archive, where)
        return Files(archive=archive)


def _check_size(size: int, where: str) -> None:
    if size > MAX_ARCHIVE_BYTES:
        raise BadInput(f"{where}: over the limit of {MAX_ARCHIVE_BYTES >> 20} MiB; put large files in an image")


def _inline(entries: Sequence[FileEntry]) -> Files | None:
    if any(entry.content is None for entry in entries):
        return None
    try:
        text = {entry.name: entry.read().decode() for entry in entries}
        size = len(to_json(text)) + 2 * len(text) - 1  # As if there were a space after each colon and comma.
    except (UnicodeError, PydanticSerializationError):
        return None
    if size > MAX_INLINE_BYTES or any("\0" in content for content in text.values()):
        return None
    return Files(text=text, executable=[entry.name for entry in entries if entry.executable])


def _tar(entries: Sequence[FileEntry]) -> Spool:
    buffer = Spool()
    with tarfile.open(fileobj=buffer.as_file(), mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for entry in entries:
            with entry.open() as content:
                tar.addfile(_header(entry, entry.size), content)
    return buffer


def _header(entry: FileEntry, size: int) -> tarfile.TarInfo:
    header = tarfile.TarInfo(entry.name)
    header.size = size
    if entry.link is not None:
        header.type, header.linkname, header.mode = tarfile.SYMTYPE, entry.link, 0o777
    elif entry.content is None:
        header.type, header.mode = tarfile.DIRTYPE, 0o755
    elif entry.executable or entry.name.endswith(".sh"):
        header.mode = 0o755
    return header


def _remake(entries: Sequence[FileEntry], archive: Archive, where: str) -> Spool:
    with as_bad_input(where):
        tar = _tar(entries)
    if sha256(tar) != archive.sha256:
        raise BadInput(f"{where}: changed while it was being read; try again")
    return tar
