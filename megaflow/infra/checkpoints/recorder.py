"""Keeps one sandbox's checkpoints in the blob store, and reads them back."""

import asyncio
import gzip
import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from megaflow.infra.blobs import Blobs
from megaflow.infra.checkpoints import NoCheckpoint as NoCheckpoint
from megaflow.infra.checkpoints import files
from megaflow.infra.checkpoints.operations import read_moment
from megaflow.infra.sandboxes import Changes, Sandbox
from megaflow.infra.spool import CHUNK_BYTES, Content, Spool, reader, sha256
from megaflow.schemas.checkpoints import LISTED_PATHS, Checkpoint
from megaflow.schemas.programs import FOLDER


@dataclass
class _Layer:
    tar: Content | None
    """Until it is stored."""
    key: str = ""


class Captured(NamedTuple):
    checkpoint: Checkpoint
    """Without its layers."""
    layers: list[_Layer]


class ChangedPaths(NamedTuple):
    written: list[str]
    removed: list[str]


class Held(Enum):
    """What a checkpoint has at a path, if that is not a content."""

    NO_FILE = auto()
    """It was removed, or its folder was."""
    OTHER = auto()
    """A folder, a link, or a file that is too large."""


class Recorder:
    def __init__(self, sandbox: Sandbox, blobs: Blobs, folder: str, limit_mb: int) -> None:
        self._sandbox, self._blobs, self._folder, self._limit = sandbox, blobs, folder, limit_mb * 2**20
        self._notes: Mapping[str, str] = {}
        self._layers: list[_Layer] = []
        self._storing = asyncio.Lock()

    async def begin(self, notes: Mapping[str, str]) -> None:
        """What the sandbox holds now is no step's change. Each checkpoint keeps the notes. Raises `NoCheckpoint`."""
        self._notes = notes
        await self._sandbox.track_changes()

    async def capture(self) -> Captured | None:
        """None if nothing has changed, which is never so the first time. Raises `NoCheckpoint`."""
        if not (changes := await self._sandbox.checkpoint(self._notes, self._limit)):
            return None
        self._layers = [*self._layers[: changes.kept], _Layer(changes.tar)]
        return Captured(_described(changes, self._sandbox.checkpoint_base), self._layers)

    async def store(self, captured: Captured) -> Checkpoint:
        """With any earlier layer that it needs, so a capture may be dropped unstored. Raises `Outage`."""
        async with self._storing:
            for layer in captured.layers:
                if layer.tar is not None:
                    is_small = len(layer.tar) < CHUNK_BYTES // 16
                    packed, name = _pack(layer.tar) if is_small else await asyncio.to_thread(_pack, layer.tar)
                    await self._blobs.put(f"{self._folder}/{name}", packed)
                    layer.tar, layer.key = None, f"{self._folder}/{name}"
        return captured.checkpoint.model_copy(update={"layers": [layer.key for layer in captured.layers]})

    async def restore(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Return its notes. After `NoCheckpoint` the sandbox is of no use."""
        if checkpoint.obstacle:
            raise NoCheckpoint(checkpoint.obstacle)
        if checkpoint.base != self._sandbox.checkpoint_base:
            raise NoCheckpoint(f"it was taken on {checkpoint.base}, and this is {self._sandbox.checkpoint_base}")
        return await self._sandbox.restore(await _fetch(self._blobs, checkpoint.layers))


async def read_changes(blobs: Blobs, checkpoint: Checkpoint) -> ChangedPaths:
    """All of them, where the checkpoint itself lists only the first."""
    if checkpoint.changes == len(checkpoint.written) + len(checkpoint.removed):
        return ChangedPaths(checkpoint.written, checkpoint.removed)
    with _opened(*await _fetch(blobs, checkpoint.layers[-1:])) as tar:
        moment = read_moment(tar)
    return ChangedPaths(_shown(moment["written"]), _shown(moment["removed"]))


async def read_files(blobs: Blobs, checkpoint: Checkpoint, paths: Sequence[str], limit: int) -> dict[str, bytes | Held]:
    """With the contents of plain files of at most `limit` bytes. A path that is as in the image is left out."""
    return await asyncio.to_thread(_contents, await _fetch(blobs, checkpoint.layers), set(paths), limit)


def _contents(layers: Sequence[Content], paths: set[str], limit: int) -> dict[str, bytes | Held]:
    found: dict[str, bytes | Held] = {}
    for layer in layers:
        with _opened(layer) as tar:
            read_moment(tar)
            for member in iter(tar.next, None):
                path = f"/{member.name}"
                if not member.isdir() or files.OPAQUE in member.pax_headers:
                    found |= {it: Held.NO_FILE for it in paths if it.startswith(f"{path}/")}
                if path in paths:
                    file = tar.extractfile(member) if member.isreg() and member.size <= limit else None
                    found[path] = file.read() if file else Held.NO_FILE if member.ischr() else Held.OTHER
    return found


@contextmanager
def _opened(layer: Content) -> Iterator[tarfile.TarFile]:
    with tarfile.open(fileobj=reader(layer), mode="r|gz", encoding="utf-8") as tar:
        yield tar


async def _fetch(blobs: Blobs, keys: Sequence[str]) -> list[Content]:
    layers: list[Content] = []
    for key, layer in zip(keys, await asyncio.gather(*map(blobs.open, keys)), strict=True):
        if layer is None or not key.endswith(await asyncio.to_thread(_name_of, layer)):
            raise NoCheckpoint(f"{blobs.locate(key)} is {'missing' if layer is None else 'damaged'}")
        layers.append(layer)
    return layers


def _pack(tar: Content) -> tuple[Spool, str]:
    packed = Spool()
    with gzip.GzipFile(fileobj=packed.as_file(), mode="wb", compresslevel=1, mtime=0) as file:
        shutil.copyfileobj(reader(tar), file, CHUNK_BYTES)
    return packed, _name_of(packed)


def _name_of(layer: Content) -> str:
    return f"{sha256(layer)[:32]}.tar.gz"


def _described(changes: Changes, base: str) -> Checkpoint:
    written, removed = _shown(changes.written), _shown(changes.removed)
    return Checkpoint.model_construct(
        base=base,
        layers=[],
        size=changes.size,
        changes=len(written) + len(removed),
        written=written[:LISTED_PATHS],
        removed=removed[:LISTED_PATHS],
        processes=changes.processes,
        obstacle=changes.obstacle,
    )


def _shown(paths: Sequence[str]) -> list[str]:
    """A program's own files are no step's work. A name on a disk may be any bytes."""
    return [os.fsencode(path).decode(errors="replace") for path in paths if not path.startswith(f"{FOLDER}/")]
