"""Writes layers as tar files again, for builds and pushes. It runs in the user namespace's workers."""

import tarfile
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import IO

from megaflow.infra.checkpoints import files
from megaflow.infra.images.store import layout
from megaflow.infra.images.store import manifest as m
from megaflow.infra.images.store.manifest import BadLayer, Entry, Manifest, short_name
from megaflow.infra.images.store.staging import Staged, Staging
from megaflow.infra.namespace.chroot import inside

_TYPES = {m.FILE: tarfile.REGTYPE, m.FOLDER: tarfile.DIRTYPE, m.OPAQUE: tarfile.DIRTYPE, m.PIPE: tarfile.FIFOTYPE}
_TYPES |= {m.SYMLINK: tarfile.SYMTYPE, m.HARD_LINK: tarfile.LNKTYPE}
_END = bytes(2 * tarfile.BLOCKSIZE)


def write_stored(store: int, layer: str, target: int) -> None:
    """The bytes are the same on every host, but they are not those of the original."""
    with layout.working_in(store), open(target, "wb", closefd=False) as output:
        manifest = Manifest.load(Path(layout.MANIFESTS, layer).read_bytes())
        for entry in manifest.entries:
            if entry.kind == m.WHITEOUT:
                _write_whiteout(output, entry.path)
            elif entry.kind == m.FILE and entry.target:
                with Path(layout.object_path(short_name(entry.target))).open("rb") as content:
                    files.write_member(output, _member(entry, manifest.contents[entry.target].size), content)
            else:
                files.write_member(output, _member(entry, 0))
            if entry.kind == m.OPAQUE:
                _write_whiteout(output, f"{entry.path}/")
        output.write(_END)


def stage(store: int, layer: str, frames: int) -> Staged:
    """As `scan`, for a layer that the host has."""
    with layout.working_in(store), open(frames, "wb", closefd=False) as output:
        manifest, staging = Manifest.load(Path(layout.MANIFESTS, layer).read_bytes()), Staging(output)
        for content, place in manifest.contents.items():
            with Path(layout.object_path(short_name(content))).open("rb") as file:
                if staging.add(file, place.size) != content:
                    raise BadLayer("a file in the host's store is damaged")
        return staging.staged(manifest.entries)


def write_upper(upper: int, left_out: Collection[str], target: int) -> None:
    """What a sandbox has written over its image. Raises `NoCheckpoint` if that is too much."""
    with open(target, "wb", closefd=False) as output, inside(upper):
        listing = files.scan(left_out, "user.overlay.").listing
        hidden = sorted(path for path in listing if path.endswith("/") or files.is_removal(path, listing))
        files.write_layer(output, listing.keys() - hidden, listing, "user.overlay.")
        for path in hidden:
            _write_whiteout(output, path.removeprefix("/"))
        output.write(_END)


def _write_whiteout(output: IO[bytes], path: str) -> None:
    """A path that ends in a slash stands for all that the layers below have in that folder."""
    folder, slash, name = path.rpartition("/")
    files.write_member(output, tarfile.TarInfo(f"{folder}{slash}.wh.{name or '.wh..opq'}"))


def _member(entry: Entry, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(entry.path)
    member.type, member.size, member.mode = _TYPES[entry.kind], size, entry.mode
    member.uid, member.gid = (number if 0 <= number < layout.NOBODY else layout.NOBODY for number in entry[3:5])
    member.linkname = entry.target if entry.kind in (m.SYMLINK, m.HARD_LINK) else ""
    member.mtime = entry.mtime // 10**9
    notes = {
        f"SCHILY.xattr.{name}": bytes.fromhex(it).decode(errors="surrogateescape") for name, it in entry.xattrs.items()
    }
    if entry.mtime % 10**9:
        notes["mtime"] = f"{Decimal(entry.mtime).scaleb(-9):f}"
    member.pax_headers = notes
    return member
