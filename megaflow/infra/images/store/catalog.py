"""A deployment's images in its blob store: a record for each name, a manifest for each layer, and packs of contents."""

import asyncio
import json
import os
import secrets
import struct
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import groupby, pairwise
from typing import IO, TypeVar

from pydantic import ValidationError

from megaflow.infra.blobs import Blobs
from megaflow.infra.images.build_lock import OpenBlobs
from megaflow.infra.images.store.manifest import FILE, BadLayer, Manifest, Place
from megaflow.infra.images.store.record import ARCHITECTURE, Record, file_name
from megaflow.infra.images.store.staging import Staged
from megaflow.infra.spool import Spool

T = TypeVar("T")

FOLDER = "images/1"
"""The number is the version of the formats."""
PACK_BYTES = 2**25
"""A pack ends with the content that takes it past this size."""
READ_BYTES = 2**23
REQUESTS_AT_ONCE = 8
RANGES_PER_PACK = 64
GAP_BYTES = 2**14
"""A gap of this size costs less to read than another request does."""

_INDEXED = struct.Struct(">32sQQ")
"""A pack's index has this for each content and piece: its hash, and where it starts and stops."""


class Catalog:
    """A pack is stored before its index, that before a manifest, and that before a record. Only records change."""

    def __init__(self, open_blobs: OpenBlobs) -> None:
        self.bytes_read = 0
        self._open_blobs, self._opened = open_blobs, AsyncExitStack()
        self._blobs: Blobs | None = None
        self._opening, self._packing = asyncio.Lock(), asyncio.Lock()
        self._requests = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._hash_starts: dict[str, bytes] = {}
        """For each pack, the first 8 bytes of each hash in its index."""

    async def close(self) -> None:
        await self._opened.aclose()

    @asynccontextmanager
    async def blobs(self) -> AsyncIterator[Blobs]:
        """It is opened when it is first needed, and stays open."""
        async with self._opening:
            self._blobs = self._blobs or await self._opened.enter_async_context(self._open_blobs())
        yield self._blobs

    async def record(self, key: str) -> Record | None:
        """One that is damaged is as good as none."""
        try:
            return Record.model_validate_json(data) if (data := await self._get(_record_key(key))) else None
        except ValidationError:
            return None

    async def put_record(self, key: str, record: Record) -> None:
        async with self.blobs() as blobs:
            await blobs.put(f"{FOLDER}/{_record_key(key)}", json.dumps({"key": key, **record.model_dump()}).encode())

    async def records(self) -> dict[str, Record]:
        """By their keys, for machines like this one."""
        names = [name for name in await self._names("names") if name.endswith(f"-{ARCHITECTURE}.json")]
        found = {}
        for data in await together(self._get(f"names/{name}") for name in names):
            with suppress(ValueError, KeyError):
                found[json.loads(data or b"")["key"]] = Record.model_validate_json(data or b"")
        return found

    async def packed_bytes(self) -> int:
        async def size_of(pack: str) -> int:
            index = await self._get(f"indexes/{pack}") or b""
            return sum(stop for *_, stop in _INDEXED.iter_unpack(index[-_INDEXED.size :]))

        return sum(await together(map(size_of, await self._names("indexes"))))

    async def manifest(self, diff_id: str) -> bytes | None:
        return await self._get(_layer_key(diff_id))

    async def lacking(self, diff_ids: Iterable[str]) -> list[str]:
        wanted = list(dict.fromkeys(diff_ids))
        starts = await together(self._read(_layer_key(diff_id), 0, 1) for diff_id in wanted)
        return [diff_id for diff_id, start in zip(wanted, starts, strict=True) if not start]

    async def add_layer(self, diff_id: str, staged: Staged, frames: IO[bytes]) -> None:
        """Of the contents and pieces in `frames`, store those that no pack has."""
        async with self._packing, self.blobs() as blobs:
            places = await self._find(staged.places)
            for batch in _batches({it: place for it, place in staged.places.items() if it not in places}):
                places |= await self._add_pack(blobs, batch, frames)
        manifest = await asyncio.to_thread(lambda: _manifest(staged, places).dump())
        await blobs.put(f"{FOLDER}/{_layer_key(diff_id)}", manifest)

    async def download(self, wanted: Mapping[str, Place], target: IO[bytes]) -> dict[str, Place]:
        """Write those contents' frames to `target`, and return where they are in it."""
        places: dict[str, Place] = {}
        reads, end = [], 0
        for run in _runs(wanted):
            first, last = wanted[run[0]], max((wanted[it] for it in run), key=lambda it: it.stop)
            shift = end - first.start
            for content in run:
                place = wanted[content]
                places[content] = Place(place.size, place.pack, place.start + shift, place.stop + shift)
            for start in range(first.start, last.stop, READ_BYTES):
                reads.append((first.pack, start, min(start + READ_BYTES, last.stop), start + shift))
            end = last.stop + shift

        async def copy(pack: str, start: int, stop: int, place: int) -> None:
            data = await self._read(f"packs/{pack}", start, stop)
            if data is None or len(data) != stop - start:
                raise BadLayer(f"the blob store has lost {FOLDER}/packs/{pack}: delete its folder {FOLDER}")
            await asyncio.to_thread(os.pwrite, target.fileno(), data, place)

        turns = asyncio.Semaphore(REQUESTS_AT_ONCE)  # It bounds what waits in memory to be written.

        async def in_turn(read: tuple[str, int, int, int]) -> None:
            async with turns:
                await copy(*read)

        await together(map(in_turn, reads))
        return places

    async def _find(self, contents: Mapping[str, Place]) -> dict[str, Place]:
        async def learn(pack: str) -> None:
            index = await self._get(f"indexes/{pack}") or b""
            self._hash_starts[pack] = b"".join(index[at : at + 8] for at in range(0, len(index), _INDEXED.size))

        packs = await self._names("indexes")
        await together(learn(pack) for pack in packs if pack not in self._hash_starts)
        wanted = set(memoryview(b"".join(bytes.fromhex(content[:16]) for content in contents)).cast("Q"))
        likely = await asyncio.to_thread(
            lambda: [it for it in packs if not wanted.isdisjoint(memoryview(self._hash_starts[it]).cast("Q"))]
        )
        places = {}
        for pack, index in zip(likely, await together(self._get(f"indexes/{it}") for it in likely), strict=True):
            for raw, start, stop in _INDEXED.iter_unpack(index or b""):
                if (content := raw.hex()) in contents:
                    places[content] = Place(contents[content].size, pack, start, stop)
        return places

    async def _add_pack(self, blobs: Blobs, batch: dict[str, Place], frames: IO[bytes]) -> dict[str, Place]:
        name, pack, places = secrets.token_hex(12), Spool(), {}

        def fill() -> None:
            for content, place in batch.items():
                places[content] = Place(place.size, name, len(pack), len(pack) + place.stop - place.start)
                for start in range(place.start, place.stop, READ_BYTES):
                    pack.write(os.pread(frames.fileno(), min(READ_BYTES, place.stop - start), start))

        await asyncio.to_thread(fill)
        await blobs.put(f"{FOLDER}/packs/{name}", pack)
        index = b"".join(_INDEXED.pack(bytes.fromhex(it), place.start, place.stop) for it, place in places.items())
        await blobs.put(f"{FOLDER}/indexes/{name}", index)
        return places

    async def _names(self, folder: str) -> list[str]:
        async with self.blobs() as blobs:
            return sorted([key.rpartition("/")[2] async for key in blobs.keys(f"{FOLDER}/{folder}")])

    async def _get(self, key: str) -> bytes | None:
        async with self._requests, self.blobs() as blobs:
            return self._counted(await blobs.get(f"{FOLDER}/{key}"))

    async def _read(self, key: str, start: int, stop: int) -> bytes | None:
        async with self._requests, self.blobs() as blobs:
            return self._counted(await blobs.read(f"{FOLDER}/{key}", start, stop))

    def _counted(self, data: bytes | None) -> bytes | None:
        self.bytes_read += len(data or b"")
        return data


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but when one fails the others are ended before its error is raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _record_key(key: str) -> str:
    return f"names/{file_name(key)}.json"


def _layer_key(diff_id: str) -> str:
    return f"layers/{diff_id.removeprefix('sha256:')}"


def _manifest(staged: Staged, places: dict[str, Place]) -> Manifest:
    splices = {content: _joined(places[it] for it in pieces) for content, pieces in staged.pieces.items()}
    whole = {content: Place(sum(it.size for it in ranges), "", 0, 0) for content, ranges in splices.items()}
    used = (it.target for it in staged.entries if it.kind == FILE and it.target)
    return Manifest(staged.entries, {content: whole.get(content) or places[content] for content in used}, splices)


def _joined(pieces: Iterable[Place]) -> list[Place]:
    ranges: list[Place] = []
    for piece in pieces:
        if ranges and (last := ranges[-1]).pack == piece.pack and last.stop == piece.start:
            ranges[-1] = Place(last.size + piece.size, last.pack, last.start, piece.stop)
        else:
            ranges.append(piece)
    return ranges


def _batches(contents: dict[str, Place]) -> list[dict[str, Place]]:
    batches: list[dict[str, Place]] = []
    size = PACK_BYTES
    for content, place in contents.items():
        if size >= PACK_BYTES:
            batches.append({})
            size = 0
        batches[-1][content] = place
        size += place.stop - place.start
    return batches


def _runs(wanted: Mapping[str, Place]) -> list[list[str]]:
    """Contents that one range of a pack holds. A pack's are split at its widest gaps."""
    runs = []
    for _, group in groupby(sorted(wanted, key=lambda it: wanted[it][1:]), key=lambda it: wanted[it].pack):
        contents = list(group)
        gaps = [(wanted[b].start - wanted[a].stop, place) for place, (a, b) in enumerate(pairwise(contents), 1)]
        cuts = sorted(place for gap, place in sorted(gaps, reverse=True)[: RANGES_PER_PACK - 1] if gap > GAP_BYTES)
        runs += [contents[start:stop] for start, stop in pairwise([0, *cuts, len(contents)])]
    return runs
