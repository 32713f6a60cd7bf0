"""Lists the files that a sandbox has changed, writes them as a layer, and unpacks one. Each runs inside a chroot.

A layer is a tar file in overlayfs's terms: a removed path is a character device, and a folder whose earlier content is
gone is marked as opaque. Paths here are absolute, and the path of a folder with a slash added stands for that mark.
"""

import errno
import json
import os
import stat
import tarfile
import time
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import IO, NamedTuple

from megaflow.infra.checkpoints import NoCheckpoint

# Paths are plain strings, since there are many and each step lists them all.
# ruff: noqa: PTH101, PTH102, PTH106, PTH108, PTH115, PTH123, PTH211

MAX_PATHS = 500_000
OPAQUE = "MEGAFLOW.opaque"

_ATTRIBUTES = "MEGAFLOW.attributes"
_KEPT_ATTRIBUTES = ("user.", "system.posix_acl_", "security.capability")
_CHUNK = 2**20
_TICK_NS = 20_000_000
"""A file that is written twice within this time may get the same times."""
_TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
_TYPES |= {stat.S_IFIFO: tarfile.FIFOTYPE, stat.S_IFCHR: tarfile.CHRTYPE}

Listing = dict[str, tuple[int, ...]]
"""For each path its mode, size, and whatever else changes with it. A folder's times are left out."""


class Scan(NamedTuple):
    listing: Listing
    sums: dict[str, int]
    """Checksums of the files that were written so lately that their times may not show the next write."""


def scan(mounts: Collection[str], xattrs: str | None) -> Scan:
    """`xattrs` is what the names of overlayfs's attributes start with."""
    listing: Listing = {}
    sums, folders, lately = {}, ["/"], time.time_ns() - _TICK_NS
    while folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                try:
                    path, found = entry.path, entry.stat(follow_symlinks=False)
                    names = _attribute_names(path) if stat.S_ISDIR(found.st_mode) else []
                    attributes = zlib.crc32(_attributes(path, names).encode()) if names else 0
                except FileNotFoundError:
                    continue
                if path in mounts or (kind := stat.S_IFMT(found.st_mode)) == stat.S_IFSOCK:
                    continue
                if kind == stat.S_IFBLK or (kind == stat.S_IFCHR and found.st_rdev):
                    raise NoCheckpoint("it has made a device, which no checkpoint holds")
                if kind == stat.S_IFDIR:
                    folders.append(path)
                    listing[path] = (found.st_mode, 0, found.st_ino, found.st_uid, found.st_gid, attributes)
                    if xattrs and f"{xattrs}opaque" in names:
                        listing[f"{path}/"] = (0, 0, found.st_ino)
                elif kind == stat.S_IFCHR:  # All whiteouts may be links to one file.
                    listing[path] = (kind, 0)
                else:
                    listing[path] = (found.st_mode, found.st_size, found.st_ino, found.st_ctime_ns)
                    if found.st_ctime_ns > lately:
                        sums[path] = _checksum(path)
        if len(listing) > MAX_PATHS:
            raise NoCheckpoint(f"it has changed over {MAX_PATHS:,} files")
    return Scan(listing, sums)


def differences(before: Scan, after: Listing) -> set[str]:
    changed = {path for path, _ in before.listing.items() ^ after.items()}
    changed |= {path for path, then in before.sums.items() if path not in changed and _checksum(path) != then}
    if emptied := {path for path in changed if path[-1] == "/" and path in after}:
        changed |= {path for path in after if any(f"{folder}/" in emptied for folder in parents(path))}
    return changed


def with_links(paths: set[str], listing: Listing) -> set[str]:
    """A file's names must be in one layer to come back as one file, and moving a folder changes only some of them."""
    inodes = {listing[path][2] for path in paths if path in listing and stat.S_ISREG(listing[path][0])}
    return paths | {path for path, entry in listing.items() if stat.S_ISREG(entry[0]) and entry[2] in inodes}


def parents(path: str) -> Iterable[str]:
    while path := path.rpartition("/")[0]:
        yield path


def is_removal(path: str, listing: Listing) -> bool:
    return path not in listing or stat.S_ISCHR(listing[path][0])


def is_folder(path: str, listing: Listing) -> bool:
    return not path or (path in listing and stat.S_ISDIR(listing[path][0]))


def write_layer(output: IO[bytes], paths: Collection[str], listing: Listing, xattrs: str | None) -> None:
    """With the folders that lead to them. What a process removes meanwhile shows in the next scan."""
    present = [path for path in paths if is_folder(path.rpartition("/")[0], listing)]
    linked: dict[int, str] = {}
    for path in sorted({*present, *(folder for each in present for folder in parents(each))}):
        member = tarfile.TarInfo(path[1:])
        if path[-1] == "/":
            continue
        if is_removal(path, listing):
            member.type = tarfile.CHRTYPE
            write_member(output, member)
            continue
        if f"{path}/" in paths and f"{path}/" in listing:
            member.pax_headers = {OPAQUE: "y"}
        with suppress(FileNotFoundError, NotADirectoryError):
            if xattrs and {f"{xattrs}metacopy", f"{xattrs}redirect"} & {*os.listxattr(path, follow_symlinks=False)}:
                raise NoCheckpoint("its overlay is mounted with metacopy or redirect_dir, so its files are not whole")
            write_path(output, path, member, linked)


def write_path(output: IO[bytes], path: str, member: tarfile.TarInfo, linked: dict[int, str]) -> None:
    found = os.lstat(path)
    member.type = _TYPES.get(stat.S_IFMT(found.st_mode), tarfile.CHRTYPE)
    member.mode, member.uid, member.gid = stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid
    member.pax_headers = {**member.pax_headers, "mtime": f"{Decimal(found.st_mtime_ns).scaleb(-9):f}"}
    if attributes := _attributes(path, _attribute_names(path)):
        member.pax_headers = {**member.pax_headers, _ATTRIBUTES: attributes}
    if member.issym():
        member.linkname = os.readlink(path)
    elif member.isreg() and found.st_nlink > 1 and linked.setdefault(found.st_ino, member.name) != member.name:
        member.type, member.linkname = tarfile.LNKTYPE, linked[found.st_ino]
    elif member.isreg():
        member.size = found.st_size
        with open_plain(path) as file:
            return write_member(output, member, file)
    return write_member(output, member)


def write_member(output: IO[bytes], member: tarfile.TarInfo, content: IO[bytes] | None = None) -> None:
    """Unlike `tarfile`, it bears a file that shrinks as it is read."""
    output.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
    for start in range(0, member.size, _CHUNK):
        size = min(_CHUNK, member.size - start)
        output.write((content and content.read(size) or b"").ljust(size, b"\0"))  # noqa: RUF021
    output.write(bytes(-member.size % tarfile.BLOCKSIZE))


def unpack(tar: tarfile.TarFile, members: Iterable[tarfile.TarInfo], mounts: Collection[str], folder: str = "") -> None:
    """A link at a member's own path is replaced, and not followed."""
    folders = []
    for member in members:
        path = f"{folder}/{member.name}"
        if path in mounts or any(parent in mounts for parent in parents(path)):
            continue
        if member.isdir():
            _make_folder(path, mounts, is_emptied=OPAQUE in member.pax_headers)
            folders.append((path, member))
            continue
        remove(path, mounts)
        if member.islnk():
            os.link(f"{folder}/{member.linkname}", path, follow_symlinks=False)
        elif not member.ischr():
            _make_file(path, member, tar)
            _describe(path, member)
    for path, member in reversed(folders):
        _describe(path, member)


def remove(path: str, mounts: Collection[str]) -> None:
    """All of it but what is mounted there."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        _empty(path, mounts)
        if not any(path in parents(mount) for mount in mounts):
            os.rmdir(path)
    except (FileNotFoundError, NotADirectoryError):
        pass


def _empty(folder: str, mounts: Collection[str]) -> None:
    for name in os.listdir(folder):  # noqa: PTH208
        if f"{folder}/{name}" not in mounts:
            remove(f"{folder}/{name}", mounts)


def _make_folder(path: str, mounts: Collection[str], *, is_emptied: bool) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            return _empty(path, mounts) if is_emptied else None
        os.unlink(path)
    return os.mkdir(path)


def _make_file(path: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.isfifo():
        os.mkfifo(path)
    elif content := tar.extractfile(member):
        with open(path, "xb") as file:
            while chunk := content.read(_CHUNK):
                file.write(chunk)


def _describe(path: str, member: tarfile.TarInfo) -> None:
    found = os.lstat(path)
    if (found.st_uid, found.st_gid) != (member.uid, member.gid):
        os.lchown(path, member.uid, member.gid)
    if not member.issym():
        for name in filter(_is_kept, _attribute_names(path)):  # From an earlier layer, or from its folder's ACL.
            os.removexattr(path, name)
        os.chmod(path, member.mode)
        for name, value in json.loads(member.pax_headers.get(_ATTRIBUTES, "{}")).items():
            os.setxattr(path, name, bytes.fromhex(value))
    moment = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
    os.utime(path, ns=(moment, moment), follow_symlinks=False)


def _attribute_names(path: str) -> list[str]:
    try:
        return os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _is_kept(attribute: str) -> bool:
    return attribute.startswith(_KEPT_ATTRIBUTES) and not attribute.startswith("user.overlay.")


def _attributes(path: str, names: Iterable[str]) -> str:
    """Its own extended attributes, among which are ACLs and capabilities, as JSON. Empty if it has none."""
    found = {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in sorted(filter(_is_kept, names))}
    return json.dumps(found) if found else ""


def open_plain(path: str) -> IO[bytes]:
    """A process may have put a pipe in its place."""
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0)


def _checksum(path: str) -> int:
    """Of its two ends, since a large file cannot be written whole within a tick."""
    with suppress(OSError):
        return zlib.crc32(os.fsencode(os.readlink(path)))
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open_plain(path) as file:
                start = zlib.crc32(file.read(_CHUNK))
                file.seek(max(file.seek(0, os.SEEK_END) - _CHUNK, _CHUNK))
                return zlib.crc32(file.read(_CHUNK), start)
    return 0
