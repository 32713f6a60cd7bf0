"""Writes a layer's tree, once the host has its contents."""

import errno
import os
import re
import stat
from contextlib import suppress

from megaflow.infra.images.store import layout, stubs, sweep
from megaflow.infra.images.store import manifest as m
from megaflow.infra.images.store.layout import NOBODY, object_path, working_in
from megaflow.infra.images.store.manifest import BadLayer, Entry, Manifest, short_name

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_INSTALLED = re.compile(
    r"(usr/(local/)?)?(s?bin|lib\w*|share|include)/|(opt|root)/\w*(conda|forge)\w*/|.*/(site|dist)-packages/"
    r"|(.*/)?\.git/objects/"
)
"""Files that programs replace, and do not change or copy over each other."""


def add(store: int, layer: str, has_stubs: bool, has_owners: bool) -> None:
    with working_in(store):
        with open(f"{layout.MANIFESTS}/{layer}", "rb") as file:
            manifest = Manifest.load(file.read())
        os.mkdir(draft := layout.draft_for(layer))
        root = os.open(draft, os.O_RDONLY)
        try:
            size = _Tree(draft, root, manifest, has_stubs, has_owners).write()
        finally:
            os.close(root)
        layout.add_weight(layer, size)
        with open(f"{layout.SIZES}/{layer}", "w") as note:
            note.write(str(_whole_size(manifest)))
        os.rename(draft, f"{layout.TREES}/{layer}")
        sweep.remove_drafts(layer)


def _whole_size(manifest: Manifest) -> int:
    files = (manifest.contents[it.target].size if it.target else 0 for it in manifest.entries if it.kind == m.FILE)
    folders = (layout.BLOCK_BYTES for it in manifest.entries if it.kind in (m.FOLDER, m.OPAQUE))
    return sum(map(layout.on_disk, (*files, *folders)))


class _Tree:
    def __init__(self, path: str, root: int, manifest: Manifest, has_stubs: bool, has_owners: bool) -> None:
        self._path, self._root, self._manifest = path, root, manifest
        self._has_stubs, self._has_owners = has_stubs, has_owners
        self._folders = {""}
        self._opaque: set[str] = set()
        """The folders in which nothing shows through from below."""
        self._size = 0

    def write(self) -> int:
        """Return the bytes that it takes."""
        for entry in self._manifest.entries:
            self._add(entry)
        for entry in self._manifest.entries:
            if entry.kind == m.FOLDER and entry[2:5] == (0o755, 0, 0) and not entry.xattrs:  # As it was made.
                os.utime(entry.path, ns=(entry.mtime, entry.mtime), dir_fd=self._root)
            elif entry.path in self._folders:
                self._finish(os.open(entry.path, os.O_RDONLY, dir_fd=self._root), entry)
        return self._size + len(self._manifest.entries) * layout.INODE_BYTES + len(self._folders) * layout.BLOCK_BYTES

    def _add(self, entry: Entry) -> None:
        path, root = self._checked(entry.path), self._root
        if entry.kind == m.FILE:
            self._add_file(entry)
        elif entry.kind in (m.FOLDER, m.OPAQUE):
            os.mkdir(path, dir_fd=root)
            self._folders.add(path)
            if entry.kind == m.OPAQUE or path.rpartition("/")[0] in self._opaque:
                self._opaque.add(path)
        elif entry.kind == m.WHITEOUT:
            self._add_whiteout(path)
        elif entry.kind == m.HARD_LINK:
            os.link(self._checked(entry.target), path, src_dir_fd=root, dst_dir_fd=root, follow_symlinks=False)
        elif entry.kind == m.PIPE:
            os.mkfifo(path, dir_fd=root)
            self._finish(os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=root), entry)
        else:
            os.symlink(entry.target, path, dir_fd=root)
            os.chown(path, *self._owner(entry), dir_fd=root, follow_symlinks=False)
            os.utime(path, ns=(entry.mtime, entry.mtime), dir_fd=root, follow_symlinks=False)

    def _checked(self, path: str) -> str:
        """Each path is new and in a folder that was made here, so none leads through a link."""
        if path.rpartition("/")[0] not in self._folders or path.startswith("/"):
            raise BadLayer(f"its manifest has the path {path[:200]!a} outside its folders")
        return path

    def _add_whiteout(self, path: str) -> None:
        folder = path.rpartition("/")[0]
        if folder in self._opaque:
            return
        if not self._has_stubs:
            os.mknod(path, stat.S_IFCHR, 0, dir_fd=self._root)
            return
        os.mknod(path, dir_fd=self._root)
        os.setxattr(f"{self._path}/{path}", stubs.WHITEOUT, b"")
        os.setxattr(f"{self._path}/{folder}", stubs.OPAQUE, b"x")  # It says that the folder has such whiteouts.

    def _add_file(self, entry: Entry) -> None:
        source = object_path(short_name(entry.target)) if entry.target else None
        if source and not self._has_stubs and self._link(source, entry):
            return
        file = os.open(entry.path, _NEW_FILE, 0o644, dir_fd=self._root)
        try:
            if source and self._has_stubs:
                stubs.point(file, self._manifest.contents[entry.target].size, source.removeprefix(layout.OBJECTS))
            elif source:
                self._size += layout.on_disk(_copy(source, file))
        except BaseException:
            os.close(file)
            raise
        self._finish(file, entry)

    def _link(self, source: str, entry: Entry) -> bool:
        """Links share their owner, mode and time, and some programs refuse them, so a task's own files get none."""
        if entry.xattrs or not _INSTALLED.match(entry.path):
            return False
        try:
            os.link(source, entry.path, dst_dir_fd=self._root)
        except OSError as error:
            if error.errno in (errno.EMLINK, errno.EPERM):
                return False
            raise
        found = os.stat(source)
        if found.st_nlink == 2:  # No other tree has it. One that links it from now on sees 3.
            self._finish(os.open(source, os.O_RDONLY), entry)
            return True
        found_as = found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode), found.st_mtime_ns
        if found_as != (*self._owner(entry), entry.mode, entry.mtime):
            os.unlink(entry.path, dir_fd=self._root)
            return False
        return True

    def _finish(self, file: int, entry: Entry) -> None:
        """Give it its owner, mode, attributes and time, and close it."""
        try:
            if (owner := self._owner(entry)) != (0, 0) or not self._has_stubs:
                os.fchown(file, *owner)
            os.fchmod(file, entry.mode)
            if entry.kind == m.OPAQUE:
                os.setxattr(file, stubs.OPAQUE if self._has_stubs else "user.overlay.opaque", b"y")
            for name, value in entry.xattrs.items():
                with suppress(OSError, ValueError):  # As Docker does on a file system that has none.
                    os.setxattr(file, name, bytes.fromhex(value))
            os.utime(file, ns=(entry.mtime, entry.mtime))
        finally:
            os.close(file)

    def _owner(self, entry: Entry) -> tuple[int, int]:
        if not self._has_owners:
            return 0, 0
        return entry.uid if 0 <= entry.uid < NOBODY else NOBODY, entry.gid if 0 <= entry.gid < NOBODY else NOBODY


def _copy(source: str, target: int) -> int:
    """XFS and Btrfs share the blocks."""
    with open(source, "rb", buffering=0) as file:
        size = 0
        while copied := _copy_some(file.fileno(), target):
            size += copied
    return size


def _copy_some(source: int, target: int) -> int:
    with suppress(AttributeError, OSError):  # Conda's Python lacks it, and some file systems refuse it.
        return os.copy_file_range(source, target, 2**30)
    return os.sendfile(target, source, None, 2**30)
