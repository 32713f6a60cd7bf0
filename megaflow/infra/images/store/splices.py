"""Puts a git pack together from ranges of packs. Those that the host's other git packs have are not fetched again."""

import json
import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megaflow.infra.images.store import layout
from megaflow.infra.images.store.manifest import FRAME_BYTES, BadLayer, Place

MOST_DONORS = 8


class _Held(NamedTuple):
    """A range of a pack, which an object has at `offset`."""

    pack: str
    start: int
    stop: int
    name: str
    offset: int


def note(name: str, ranges: list[Place]) -> None:
    """Record which ranges an object is made of. The first line names their packs."""
    Path(layout.SPLICES, name).write_text(f"{' '.join({it.pack for it in ranges})}\n{json.dumps(ranges)}")


def begin(draft: str, ranges: list[Place]) -> dict[int, Place]:
    """Write what the host has, and return the ranges that it lacks by their offsets. No sweep may run meanwhile."""
    held, lacking, offset = _held({it.pack for it in ranges}), {}, 0
    with Path(draft).open("wb", buffering=0) as target:
        for wanted in ranges:
            for start, stop, donor in _parts(wanted, held):
                if donor:
                    with Path(layout.object_path(donor.name)).open("rb", buffering=0) as source:
                        copy(source.fileno(), donor.offset + start - donor.start, target.fileno(), offset, stop - start)
                else:
                    lacking[offset] = Place(stop - start, wanted.pack, start, stop)
                offset += stop - start
    return lacking


def copy(source: int, start: int, target: int, offset: int, size: int) -> None:
    while size:
        if not (done := os.pwrite(target, os.pread(source, min(size, FRAME_BYTES), start), offset)):
            raise BadLayer("a part of a git pack is missing")
        start, offset, size = start + done, offset + done, size - done


def _held(packs: set[str]) -> list[_Held]:
    """From the objects that draw on most of the same packs. The ranges are sorted, and none lies within another."""
    scores = {}
    for path in Path(layout.SPLICES).iterdir():
        with path.open() as file:
            if score := len(packs.intersection(file.readline().split())):
                scores[path] = score, path.stat().st_mtime_ns

    found = []
    for path in sorted(scores, key=scores.__getitem__, reverse=True)[:MOST_DONORS]:
        with suppress(ValueError, FileNotFoundError):  # Its process was killed.
            ranges, offset = json.loads(path.read_text().partition("\n")[2]), 0
            if Path(layout.object_path(path.name)).stat().st_size == sum(size for size, *_ in ranges):
                for size, pack, start, stop in ranges:
                    found.append(_Held(pack, start, stop, path.name, offset))
                    offset += size

    held: list[_Held] = []
    for each in sorted(found, key=lambda it: (it.pack, it.start, -it.stop)):
        if not held or held[-1].pack != each.pack or held[-1].stop < each.stop:
            held.append(each)
    return held


def _parts(wanted: Place, held: list[_Held]) -> Iterator[tuple[int, int, _Held | None]]:
    """Split a range into those that an object has, and those that none has."""
    start = wanted.start
    while start < wanted.stop:
        after = bisect_right(held, (wanted.pack, start), key=lambda it: it[:2])
        if after and (donor := held[after - 1]).pack == wanted.pack and donor.stop > start:
            yield start, (start := min(donor.stop, wanted.stop)), donor
        else:
            following = held[after].start if after < len(held) and held[after].pack == wanted.pack else wanted.stop
            yield start, (start := min(following, wanted.stop)), None
