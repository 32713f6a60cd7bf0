"""Operations that find, read and put back the files that a sandbox has changed. They too work from outside it."""

import hashlib
import os
import re
import stat
import tarfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO

from megaflow.infra.checkpoints import files
from megaflow.infra.checkpoints.operations import Place, mount_points
from megaflow.infra.namespace.chroot import inside

# Paths are plain strings, since there are many.
# ruff: noqa: PTH114

LARGEST_FILE = 2**27
MOST_READ = 2**31
MOST_RETURNED = 2**26

Description = tuple[str | None, str, str, bool]
"""Where it leads if it is a link, its SHA-256 and MD5 unless it could not be read, and whether it holds the mark."""


def changed_paths(place: Place, _: IO[bytes], pattern: str, limit: int) -> list[str]:
    """The first files and links that match, of those that differ from the image."""
    found: list[str] = []
    with inside(place.root):
        mounts, matches = mount_points(), re.compile(pattern, re.DOTALL).search
    with inside(place.changes):
        for entry in _walk("/", mounts):
            if matches(entry.path) and (entry.is_symlink() or entry.is_file()) and len(found) < limit:
                found.append(entry.path)
    return found


def real_paths(place: Place, _: IO[bytes], paths: Collection[str]) -> list[str]:
    with inside(place.root):
        return list(map(_real_path, paths))


def describe(place: Place, _: IO[bytes], paths: Collection[str], mark: bytes) -> dict[str, Description]:
    """Those that exist. `mark` is a pattern for the start of a file."""
    found: dict[str, Description] = {}
    left = MOST_READ
    for path in paths:
        with inside(place.root):
            if not os.path.lexists(path):
                continue
            target = _real_path(path) if os.path.islink(path) else None
            data = _read(path, min(left, LARGEST_FILE))
        if data is None:
            found[path] = target, "", "", False
        else:  # OpenSSL may load its settings and plug-ins, so it must not be called inside.
            left -= len(data)
            sums = hashlib.sha256(data).hexdigest(), hashlib.md5(data, usedforsecurity=False).hexdigest()
            found[path] = None, *sums, bool(re.match(mark, data, re.DOTALL))
    return found


def read(place: Place, _: IO[bytes], paths: Collection[str], largest: int) -> dict[str, bytes]:
    """Those that are plain files of at most that size, for as long as there is room."""
    found, left = {}, MOST_RETURNED
    with inside(place.root):
        for path in paths:
            if (data := _read(path, min(left, largest))) is not None:
                found[path], left = data, left - len(data)
    return found


def export(place: Place, output: IO[bytes], paths: Collection[str]) -> None:
    """Write those that exist as a tar file, each folder with all that it holds."""
    with inside(place.root):
        linked: dict[int, str] = {}
        for path in filter(os.path.lexists, paths):
            is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
            for each in (path, *(it.path for it in _walk(path, ()) if is_folder)):
                files.write_path(output, each, tarfile.TarInfo(each[1:]), linked)
    output.write(bytes(2 * tarfile.BLOCKSIZE))


def replace(place: Place, content: IO[bytes], paths: Collection[str]) -> str | None:
    """Remove these, and unpack what `export` wrote. Return any fault, since the sandbox's commands may cause it."""
    is_given = bool(os.fstat(content.fileno()).st_size)
    with inside(place.root):
        mounts = mount_points()
        try:
            for path in paths:
                files.remove(path, mounts)
            if is_given:
                with tarfile.open(fileobj=content, mode="r:", encoding="utf-8") as tar:
                    files.unpack(tar, tar, mounts)
        except (OSError, RecursionError) as error:
            return str(error)[:300]
    return None


def _walk(folder: str, mounts: Collection[str]) -> Iterator["os.DirEntry[str]"]:
    """A folder comes before what it holds. One that cannot be listed, as when its path is too long, is passed over."""
    folders = [folder]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.path not in mounts:
                    yield entry
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def _real_path(path: str) -> str:
    with suppress(OSError, RecursionError, ValueError):
        return os.path.realpath(path)
    return path


def _read(path: str, limit: int) -> bytes | None:
    with suppress(OSError), files.open_plain(path) as file:
        found = os.fstat(file.fileno())
        if stat.S_ISREG(found.st_mode) and found.st_size <= limit:
            return file.read(found.st_size)
    return None
