"""The files that a task asks to have handed back, and their way into a separate verifier's sandbox."""

import asyncio
import os
import posixpath
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from megaflow.infra.sandboxes import Sandbox, SandboxWrecked
from megaflow.infra.spool import Content, Spool, reader

FROM_THE_IMAGE = 4 * 2**30
"""How much more than its sandbox's storage an agent's work may be, since part of it can come from the image."""
MAX_FILES = 1_000_000
MAX_LINK_DEPTH = 8
TIMEOUT = 600
ROOT = "0"
UNREADABLE = (tarfile.TarError, ValueError, LookupError, RecursionError)
"""All that `tarfile` raises for what a sandbox may pass off as a tar file."""

RESOLVE = """
for path in "$@"; do
    if [[ ! -r $path ]]; then real=; else real=$(readlink -f -- "$path" && printf .) || real=; fi
    printf '%s\\0' "${real%??}"
done 2>/dev/null
"""

ARCHIVE = """
cd / && while (($#)); do
    [[ -z $(find "${@:1:500}" -type f -size "+${kilobytes}k" 2>/dev/null) ]] || exit 1
    tar -cf - "${@:1:500}" 2>/dev/null
    (($? < 126)) || exit 2
    shift $(($# < 500 ? $# : 500))
done
"""

# A folder itself stays, since it may be the working folder.
MAKE_ROOM = """
shopt -s dotglob
for path in "$@"; do if [[ $path == */ ]]; then rm -rf -- "$path"*; else rm -rf -- "$path"; fi; done
"""

KERNEL_FOLDERS = [PurePosixPath(name) for name in ("/proc", "/sys", "/dev")]

Paths = Mapping[PurePosixPath, PurePosixPath]


class TooLarge(Exception):
    """The agent left more than its sandbox may hold."""


async def take_artifacts(sandbox: Sandbox, paths: Sequence[str], limit: int, user: str | None) -> Spool:
    """A tar file of those that exist.

    A link means what it meant to the agent's `user`. It stays a link if it leads to something else that is taken, and
    otherwise gives way to what it leads to. So none leads to a file of the verifier's, or to one hidden from the agent.
    """
    archive = _Archive(limit)
    declared = dict.fromkeys(PurePosixPath("/", posixpath.normpath(path).lstrip("/")) for path in paths)
    names = [name for name in declared if not any(parent in declared for parent in name.parents)]
    try:
        targets = await _resolve(sandbox, names, ROOT)
        plain = {name: target for name, target in targets.items() if name == target}
        links = [name for name in targets if name not in plain] + await _take(sandbox, archive, plain, ROOT)
        for _ in range(MAX_LINK_DEPTH):
            links = await _take(sandbox, archive, await _resolve(sandbox, links, user), user) if links else []
    except UNREADABLE:
        raise SandboxWrecked("tar does not work in the sandbox, so its artifacts cannot be taken") from None
    return archive.finish()


async def give_artifacts(sandbox: Sandbox, tar: Content) -> None:
    """Each takes the place of what the image has there, or a file that the agent deleted would be back."""
    paths = await asyncio.to_thread(_outermost, tar)
    await sandbox.run_apart(f"set -- {shlex.join(paths)}{MAKE_ROOM}", TIMEOUT, {}, ROOT)
    await sandbox.upload(tar, "/", replace=False)


async def _resolve(sandbox: Sandbox, names: Sequence[PurePosixPath], user: str | None) -> Paths:
    """Where each leads, for those that lead somewhere."""
    found = await sandbox.capture(f"set -- {shlex.join(map(str, names))}{RESOLVE}", TIMEOUT, 4097 * len(names), user)
    targets = os.fsdecode(found.data).split("\0")[:-1]
    return {name: PurePosixPath("/", target) for name, target in zip(names, targets, strict=True) if target}


async def _take(sandbox: Sandbox, archive: "_Archive", targets: Paths, user: str | None) -> list[PurePosixPath]:
    """Add what the archive lacks of them, and name the links that were met."""
    if not (sources := archive.choose(targets)):
        return []
    script = f"kilobytes={archive.limit >> 10}; set -- {shlex.join(f'.{real}' for real in sources)}{ARCHIVE}"
    taken = await sandbox.download(script, TIMEOUT, archive.limit, user)
    if not taken.is_whole or taken.exit_code == 1:
        raise archive.too_large()
    if taken.exit_code != 0:
        raise tarfile.ReadError
    return await asyncio.to_thread(archive.add, taken.data, sources)


def _outermost(tar: Content) -> list[str]:
    with tarfile.open(fileobj=reader(tar)) as source:
        members = {member.name: member for member in source}
    outermost = [member for name, member in members.items() if name.rpartition("/")[0] not in members]
    return [f"/{member.name}{'/' * member.isdir()}" for member in outermost]


class _Archive:
    """The sandbox makes the parts, and a verifier or a person unpacks the whole: nothing in it leaves the artifacts."""

    def __init__(self, limit: int) -> None:
        self.limit, self._spool = limit, Spool()
        self._tar = tarfile.TarFile(fileobj=self._spool.as_file(), mode="w")
        self._places: dict[PurePosixPath, PurePosixPath] = {}
        """The name under which each real path is taken."""
        self._written: set[PurePosixPath] = set()
        self._links: dict[PurePosixPath, PurePosixPath] = {}
        self._count = 0

    def choose(self, targets: Paths) -> Paths:
        """The real paths that are still to be fetched, each with the name that it gets."""
        sources = {}
        for real, name in sorted((real, name) for name, real in targets.items()):
            if place := _renamed(real, self._places):
                self._links[name] = place
            # A link to a folder above it would take in all that lies around it.
            elif real not in name.parents and not any(map(real.is_relative_to, KERNEL_FOLDERS)):
                sources[real] = self._places[real] = name
        return sources

    def add(self, part: Content, sources: Paths) -> list[PurePosixPath]:
        """Copy its files and folders, and name its links."""
        links = []
        with tarfile.open(fileobj=reader(part), mode="r:", ignore_zeros=True) as source:
            for member in source:
                self._count += 1
                if self._count > MAX_FILES:
                    raise TooLarge(f"the artifacts are over {MAX_FILES:,} files")
                name = _renamed(PurePosixPath("/", member.name), sources)
                if not name or not name.name or ".." in name.parts:
                    continue
                if member.issym():
                    links.append(name)
                elif member.isdir():
                    self._tar.addfile(self._header(name, member, tarfile.DIRTYPE))
                elif member.isreg() or member.islnk():
                    self._add_file(source, member, name)
        return links

    def finish(self) -> Spool:
        """Links come last, so that nothing is written through one."""
        occupied = self._written | {parent for name in (*self._written, *self._links) for parent in name.parents}
        for name, target in self._links.items():
            if target in self._written and name not in occupied:
                header = self._header(name, tarfile.TarInfo(), tarfile.SYMTYPE)
                header.linkname = posixpath.relpath(target, name.parent)
                self._tar.addfile(header)
        self._tar.close()
        return self._spool

    def too_large(self) -> TooLarge:
        return TooLarge(f"the artifacts are over {self.limit >> 20} MiB, which is more than their sandbox may hold")

    def _add_file(self, source: tarfile.TarFile, member: tarfile.TarInfo, name: PurePosixPath) -> None:
        if file := source.extractfile(member):
            header = self._header(name, member, tarfile.REGTYPE)
            header.size = file.seek(0, os.SEEK_END)
            if len(self._spool) + header.size > self.limit:
                raise self.too_large()
            file.seek(0)
            self._tar.addfile(header, file)

    def _header(self, name: PurePosixPath, member: tarfile.TarInfo, kind: bytes) -> tarfile.TarInfo:
        self._written.add(name)
        header = tarfile.TarInfo(str(name)[1:])
        header.type, header.mtime = kind, member.mtime
        header.mode = 0o644 if kind == tarfile.REGTYPE and not member.mode & 0o100 else 0o755
        return header


def _renamed(real: PurePosixPath, places: Paths) -> PurePosixPath | None:
    return next((places[root] / real.relative_to(root) for root in (real, *real.parents) if root in places), None)
