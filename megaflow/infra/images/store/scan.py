"""Reads a layer's tar file into entries and compressed contents. Nothing is written under any path that it names."""

import gzip
import hashlib
import os
import tarfile
import zlib
from typing import IO, Any

import zstandard

from megaflow.infra.images.store import manifest as m
from megaflow.infra.images.store.manifest import BadLayer, Entry
from megaflow.infra.images.store.staging import Staged, Staging

FREE_BYTES = 2**30
MOST_GROWTH = 100
"""A layer that unpacks to more than `FREE_BYTES` may be this many times its packed size."""
MOST_ENTRIES = 1_000_000
MOST_NAME_BYTES = 2**28

_XATTR = "SCHILY.xattr."
_OVERLAY_XATTRS = ("user.overlay.", "trusted.overlay.", "user.fuseoverlayfs.")
_LEFTOVERS = ("impure", "origin", "uuid", "nlink", "opaque")
"""What builders that work on an overlay leak into honest layers."""
_HARMLESS_DEVICES = {(1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 1), (5, 2)}
"""null, zero, full, random, urandom, tty, console and ptmx."""
_MEMORY_DISKS = (1, 7)
"""The major numbers of ram and loop disks, which old distributions have in /dev."""


def scan(source: int, start: int, stop: int, diff_id: str, frames: int) -> Staged:
    """The layer is that range of `source`. Its contents go to `frames`."""
    limit = max(FREE_BYTES, MOST_GROWTH * (stop - start))
    stream = _Hashed(_unpacked(source, start, stop), limit)
    with open(frames, "wb", closefd=False) as file:
        layer = _Layer(file, limit)
        try:
            if stop > start:
                with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as tar:  # type: ignore[call-overload]
                    for member in iter(tar.next, None):
                        layer.add(member, tar)
                        tar.members.clear()
            while rest := stream.read(m.FRAME_BYTES):
                if rest.strip(b"\0"):
                    raise BadLayer("it is no whole tar file")
        except _DAMAGE as error:
            raise BadLayer(f"it is no whole tar file ({error})") from None
    if (found := f"sha256:{stream.digest.hexdigest()}") != diff_id:
        raise BadLayer(f"its content does not match its digest: it is {found}")
    return layer.staged()


_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError, ValueError, RecursionError)


class _Range:
    def __init__(self, source: int, start: int, stop: int) -> None:
        self._source, self._place, self._stop = source, start, stop

    def read(self, size: int) -> bytes:
        data = os.pread(self._source, min(size, self._stop - self._place), self._place)
        self._place += len(data)
        return data


def _unpacked(source: int, start: int, stop: int) -> Any:
    raw: Any = _Range(source, start, stop)
    magic = os.pread(source, min(4, stop - start), start)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw, mode="rb")
    if magic == zstandard.FRAME_HEADER:
        return zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True)
    return raw


class _Hashed:
    """A stream that is hashed as it is read, and that seeks only forwards."""

    def __init__(self, stream: Any, limit: int) -> None:
        self.digest = hashlib.sha256()
        self._stream, self._limit, self._place = stream, limit, 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= m.FRAME_BYTES:
            raise BadLayer("it has a header that is too large")
        data: bytes = self._stream.read(size)
        self.digest.update(data)
        self._place += len(data)
        if self._place > self._limit:
            raise _bomb(self._limit)
        return data

    def tell(self) -> int:
        return self._place

    def seekable(self) -> bool:
        return True

    def seek(self, place: int) -> int:
        while self._place < place and self.read(min(place - self._place, m.FRAME_BYTES)):
            pass
        if self._place != place:
            raise BadLayer("it is no whole tar file")
        return place


def _bomb(limit: int) -> BadLayer:
    return BadLayer(f"it unpacks to more than {limit >> 20:,} MB, which is over {MOST_GROWTH} times its size")


class _Layer:
    def __init__(self, frames: IO[bytes], limit: int) -> None:
        self._staging, self._limit = Staging(frames), limit
        self._entries: dict[str, Entry] = {}
        self._originals: dict[str, Entry] = {}
        """For each hard link, its file as it was then."""
        self._bytes = self._name_bytes = 0

    def add(self, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        path = _checked(member.name)
        folder, _, name = path.rpartition("/")
        if not path or _is_left_out(path, member):
            return
        self._add_folders(folder, path)
        if name == ".wh..wh..opq":
            if folder:
                self._entries[folder] = self._entries[folder]._replace(kind=m.OPAQUE)
        elif name.startswith(".wh."):
            self._add_whiteout(_checked(f"{folder}/{name.removeprefix('.wh.')}"), folder)
        else:
            self._put(self._entry(path, member, tar))

    def staged(self) -> Staged:
        """A hard link whose file was replaced later in the layer becomes a file itself."""
        entries = list(self._entries.values())
        for place, entry in enumerate(entries):
            if entry.kind == m.HARD_LINK and self._entries[entry.target] is not self._originals[entry.path]:
                entries[place] = self._originals[entry.path]._replace(path=entry.path)
        entries.sort(key=lambda it: it.kind == m.HARD_LINK)
        return self._staging.staged(entries)

    def _entry(self, path: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> Entry:
        if member.isdir():
            kind, target = m.FOLDER, ""
        elif member.isreg():
            kind, target = m.FILE, self._add_content(member, tar)
        elif member.issym() and 0 < len(os.fsencode(member.linkname)) < 4096 and "\0" not in member.linkname:
            kind, target = m.SYMLINK, member.linkname
        elif member.islnk():
            kind, target = m.HARD_LINK, self._link(path, _checked(member.linkname))
        elif member.isfifo():
            kind, target = m.PIPE, ""
        else:
            raise BadLayer(f"{_shown(path)} is no file, folder or link that can be made")
        mtime = min(max(member.mtime, 0), 2**33)
        exact = int(mtime) * 10**9 + round(mtime % 1 * 10**6) * 1000
        return Entry(path, kind, member.mode & 0o7777, member.uid, member.gid, exact, target, _xattrs(path, member))

    def _link(self, path: str, target: str) -> str:
        original = self._entries.get(target)
        if original and original.kind == m.HARD_LINK:
            original = self._originals[target]
        if not original or original.kind not in (m.FILE, m.SYMLINK, m.PIPE):
            raise BadLayer(f"{_shown(path)} is a hard link to {_shown(target)}, which is no file of this layer")
        self._originals[path] = original
        return original.path

    def _add_content(self, member: tarfile.TarInfo, tar: tarfile.TarFile) -> str:
        self._bytes += member.size  # The holes of a sparse file are not in the stream.
        if self._bytes > self._limit:
            raise _bomb(self._limit)
        if member.size <= 0 or not (file := tar.extractfile(member)):
            return ""
        return self._staging.add(file, member.size)

    def _add_folders(self, folder: str, path: str) -> None:
        """A tar file need not list them."""
        missing = []
        while folder and (folder not in self._entries or self._entries[folder].kind == m.WHITEOUT):
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        if folder and self._entries[folder].kind not in (m.FOLDER, m.OPAQUE):
            raise BadLayer(f"{_shown(path)} would be written through the link or file {_shown(folder)}")
        for each in reversed(missing):
            self._put(Entry(each, m.FOLDER, 0o755, 0, 0, 0, "", {}))

    def _add_whiteout(self, path: str, folder: str) -> None:
        """It hides only what the layers below have."""
        if path == folder:
            raise BadLayer(f"a whiteout in {_shown(folder)} names nothing")
        if not (known := self._entries.get(path)):
            self._put(Entry(path, m.WHITEOUT, 0, 0, 0, 0, "", {}))
        elif known.kind == m.FOLDER:
            self._entries[path] = known._replace(kind=m.OPAQUE)

    def _put(self, entry: Entry) -> None:
        if known := self._entries.get(entry.path):
            if entry.kind == m.FOLDER and known.kind != m.FOLDER:
                entry = entry._replace(kind=m.OPAQUE)
            elif entry.kind != m.FOLDER and known.kind in (m.FOLDER, m.OPAQUE):
                raise BadLayer(f"{_shown(entry.path)} is a folder, and then a link or file")
        self._entries[entry.path] = entry
        self._name_bytes += len(entry.path) + len(entry.target) + len(str(entry.xattrs))
        if len(self._entries) > MOST_ENTRIES or self._name_bytes > MOST_NAME_BYTES:
            raise BadLayer(f"it has more than {MOST_ENTRIES:,} paths, or {MOST_NAME_BYTES >> 20} MB of names")


def _checked(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise BadLayer(f"the path {_shown(name)} leaves the root")
    if "\0" in name or len(os.fsencode(name)) > 4095 or any(len(os.fsencode(part)) > 255 for part in parts):
        raise BadLayer(f"no file can have the path {_shown(name)}")
    return "/".join(parts)


def _is_left_out(path: str, member: tarfile.TarInfo) -> bool:
    """A sandbox has a /dev of its own, and AUFS kept its own notes in layers."""
    if not (member.ischr() or member.isblk()):
        return path.startswith(".wh..wh.")
    is_usual = path.startswith("dev/") and (member.ischr() or member.devmajor in _MEMORY_DISKS)
    if is_usual or (member.ischr() and (member.devmajor, member.devminor) in _HARMLESS_DEVICES):
        return True
    raise BadLayer(f"{_shown(path)} is a device ({member.devmajor}, {member.devminor})")


def _xattrs(path: str, member: tarfile.TarInfo) -> dict[str, str]:
    kept = {}
    for name, value in ((key.removeprefix(_XATTR), it) for key, it in member.pax_headers.items() if _XATTR in key):
        if name.startswith(_OVERLAY_XATTRS):
            if name.split(".", 2)[2] not in _LEFTOVERS:
                raise BadLayer(f"{_shown(path)} has the attribute {_shown(name)}, which would steer overlayfs")
        elif name.startswith("user.") or name == "security.capability":
            kept[name] = value.encode(errors="surrogateescape").hex()
    return kept


def _shown(name: str) -> str:
    return ascii(name[:200])
