"""Turns a task's `Files` into a plain tar file that is safe to unpack in a sandbox."""

import asyncio
import gzip
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import aiohttp

from megaflow.infra.blobs import Blobs
from megaflow.infra.spool import CHUNK_BYTES, Spool, reader, sha256
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.files import MAX_ARCHIVE_BYTES, Files

DOWNLOAD_TIMEOUT = aiohttp.ClientTimeout(total=1800, sock_connect=30, sock_read=60)
PASSING_STATUSES = {408, 425, 429}
GZIP_MAGIC = b"\x1f\x8b"
MAX_LINK_HOPS = 40
MODIFIED = 946_684_800
"""The year 2000: fixed, so that Docker's build cache holds, and not 0, which zip files and wheels cannot store."""

Member = tuple[tarfile.TarInfo, IO[bytes] | None]


class _BadArchive(Exception):
    """What is wrong with an archive, before its name is added."""


class Packer:
    """Packs an archive once for all the sandboxes that want it at the same time."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._packed: WeakValueDictionary[str, Spool] = WeakValueDictionary()

    async def pack(self, files: Files) -> Spool:
        if not files.archive:
            return await pack(files, self._blobs)
        key = files.archive.sha256
        async with self._locks.setdefault(key, asyncio.Lock()):
            tar = self._packed[key] = self._packed.get(key) or await pack(files, self._blobs)
        return tar


async def pack(files: Files, blobs: Blobs) -> Spool:
    """Raises `BadInput` for a missing, corrupt or unsafe archive, and `Outage` when its server is away."""
    archive = files.archive
    label = "inline files" if archive is None else f"archive {_without_secrets(archive.url or archive.key)}"
    try:
        if archive is None:
            return await asyncio.to_thread(_write, _inline_members(files))
        data = await (_download(archive.url, label) if archive.url else blobs.open(archive.key))
        if data is None:
            raise _BadArchive("not in the blob store; submit the task again")
        return await asyncio.to_thread(_repack, data, archive.sha256)
    except _BadArchive as error:
        raise BadInput(f"{label}: {error}") from None


def _without_secrets(url: str) -> str:
    """Signed URLs keep their secret in the query string, and others put a password before the host."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "URL"
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


async def _download(url: str, label: str) -> Spool:
    # aiohttp's errors quote the whole URL, so neither their text nor their traceback is passed on.
    try:
        async with (
            # The hash is of the file as stored, even if its server calls a .tar.gz file's gzip an encoding.
            aiohttp.ClientSession(timeout=DOWNLOAD_TIMEOUT, auto_decompress=False, trust_env=True) as session,
            session.get(url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if response.status >= 500 or response.status in PASSING_STATUSES:
                raise Outage(f"{label}: the server answered {response.status}")
            if response.status != 200:
                raise _BadArchive(f"the server answered {response.status}")
            return await _body(response)
    except (ValueError, aiohttp.RedirectClientError, aiohttp.TooManyRedirects, aiohttp.ClientSSLError) as error:
        raise _BadArchive(f"cannot be downloaded ({type(error).__name__})") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Outage(f"{label}: the download failed ({type(error).__name__})") from None


async def _body(response: aiohttp.ClientResponse) -> Spool:
    _check_size(response.content_length or 0)
    body = Spool()
    async for chunk in response.content.iter_any():
        body.write(chunk)
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_ARCHIVE_BYTES:
        raise _BadArchive(f"over the limit of {MAX_ARCHIVE_BYTES >> 20} MiB")


def _repack(data: Spool, wanted: str) -> Spool:
    _check_size(len(data))
    if (found := sha256(data)) != wanted:
        raise _BadArchive(f"its sha256 is {found}, not {wanted}")
    try:
        if data[:2] == GZIP_MAGIC:
            unzipped, data = gzip.GzipFile(fileobj=reader(data)), Spool()
            while chunk := unzipped.read(CHUNK_BYTES):
                data.write(chunk)
                _check_size(len(data))
        with tarfile.open(fileobj=reader(data), mode="r:") as tar:
            return _write(_archive_members(tar))
    except (tarfile.TarError, OSError, EOFError, ValueError, zlib.error) as error:
        raise _BadArchive(f"not a sound tar file, plain or gzipped ({error})") from error


def _inline_members(files: Files) -> Iterator[Member]:
    for name, text in sorted(files.text.items()):
        header, content = _header(name, tarfile.REGTYPE, name in files.executable), text.encode()
        header.size = len(content)
        yield header, io.BytesIO(content)


def _archive_members(tar: tarfile.TarFile) -> Iterator[Member]:
    for member in tar:
        if member.isreg():
            header = _header(member.name, tarfile.REGTYPE, bool(member.mode & 0o100))
            header.size = member.size
            yield header, tar.extractfile(member)
        elif member.isdir():
            if _inside(member.name).parts:
                yield _header(member.name, tarfile.DIRTYPE, executable=True), None
        elif member.issym() or member.islnk():
            header = _header(member.name, member.type, member.issym() or bool(member.mode & 0o100))
            header.linkname = member.linkname if member.issym() else str(_inside(member.linkname))
            yield header, None
        else:
            raise _BadArchive(f"{member.name!r} is a device or a pipe")


def _header(name: str, kind: bytes, executable: bool) -> tarfile.TarInfo:
    """A fresh header belongs to root, and has none of the old one's set-id bits or extended attributes."""
    header = tarfile.TarInfo(str(_inside(name)))
    header.type = kind
    header.mtime = MODIFIED
    header.mode = 0o755 if executable or name.endswith(".sh") else 0o644
    return header


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise _BadArchive(f"{name!r} leaves the archive's root")
    return path


def _write(members: Iterable[Member]) -> Spool:
    buffer = Spool()
    headers: dict[str, tarfile.TarInfo] = {}
    with tarfile.open(fileobj=buffer.as_file(), mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for header, content in members:
            _check_against_earlier(header, headers)
            headers[header.name] = header
            _check_size(len(buffer) + header.size)
            tar.addfile(header, content)
    for header in headers.values():
        _check_place(header, headers)
    return buffer


def _check_against_earlier(header: tarfile.TarInfo, earlier: Mapping[str, tarfile.TarInfo]) -> None:
    if header.name == ".":
        raise _BadArchive("a member has no name")
    if header.name in earlier and not (header.isdir() and earlier[header.name].isdir()):
        raise _BadArchive(f"{header.name!r} is there twice")
    if header.islnk() and not (header.linkname in earlier and earlier[header.linkname].isreg()):
        raise _BadArchive(f"{header.name!r} is a hard link to no file before it")


def _check_place(header: tarfile.TarInfo, headers: Mapping[str, tarfile.TarInfo]) -> None:
    for parent in map(str, PurePosixPath(header.name).parents):
        if parent in headers and not headers[parent].isdir():
            raise _BadArchive(f"{header.name!r} lies below {parent!r}, which is not a folder")
    if header.issym() and _escapes(header.name, headers):
        raise _BadArchive(f"the link {header.name!r} leaves the archive's root")


def _escapes(name: str, headers: Mapping[str, tarfile.TarInfo]) -> bool:
    """Follow a path as the kernel would, since links that each look harmless can climb out together."""
    place: list[str] = []
    ahead = list(PurePosixPath(name).parts)
    hops = 0
    while ahead and hops <= MAX_LINK_HOPS:
        part = ahead.pop(0)
        if part.startswith("/") or (part == ".." and not place):
            return True
        if part == "..":
            place.pop()
        elif (link := headers.get("/".join([*place, part]))) and link.issym():
            ahead[:0] = PurePosixPath(link.linkname).parts
            hops += 1
        else:
            place.append(part)
    return False
