"""Writes a layer's contents to one file, in the form that they have in packs.

Most are zstd frames. A git pack is cut into pieces instead: each image of a project has one of its own, which is
compressed already, and in which most bytes are those of the others'.
"""

import hashlib
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, NamedTuple

import zstandard

from megaflow.infra.images.store.manifest import FILE, FRAME_BYTES, Entry, Place, frame

SMALLEST_CUT = 2**17
MOST_CUT_BYTES = 2**30
"""In one layer. Each piece takes memory until the layer is stored."""

_GIT_PACK = b"PACK\0\0\0\2"
_CUT = re.compile(rb"\xa7[\x10-\x2f]")
"""It comes once in 2 KB of compressed data, wherever that lies in its file."""
_SHORTEST, _LONGEST = 512, 2**16


class Staged(NamedTuple):
    entries: list[Entry]
    places: dict[str, Place]
    """Where the file has each content's frames, and each piece, by their hashes."""
    pieces: dict[str, list[str]]
    """For each content that was cut, its pieces' hashes."""


class Staging:
    def __init__(self, output: IO[bytes]) -> None:
        self._output, self._compressor = output, zstandard.ZstdCompressor()
        self._places: dict[str, Place] = {}
        self._pieces: dict[str, list[str]] = {}
        self._cut_bytes = 0

    def add(self, content: IO[bytes], size: int) -> str:
        """Return its SHA-256."""

        def blocks() -> Iterator[bytes]:
            while block := content.read(FRAME_BYTES):
                digest.update(block)
                yield block

        digest, start, rest = hashlib.sha256(), self._output.tell(), blocks()
        first = next(rest, b"")
        if first.startswith(_GIT_PACK) and SMALLEST_CUT <= size <= MOST_CUT_BYTES - self._cut_bytes:
            self._cut_bytes += size
            pieces = list(map(self._add_piece, _cut(chain([first], rest))))
            self._pieces[digest.hexdigest()] = pieces
        else:
            self._output.writelines(frame(block, self._compressor) for block in chain([first], rest))
            self._places.setdefault(digest.hexdigest(), Place(size, "", start, self._output.tell()))
        return digest.hexdigest()

    def staged(self, entries: list[Entry]) -> Staged:
        """With only what these entries need."""
        used = dict.fromkeys(it.target for it in entries if it.kind == FILE and it.target)
        pieces = {content: self._pieces[content] for content in used if content in self._pieces}
        stored = chain.from_iterable(pieces.get(content, [content]) for content in used)
        return Staged(entries, {key: self._places[key] for key in stored}, pieces)

    def _add_piece(self, piece: bytes) -> str:
        """Its hash is of another kind, so that no file can pass for it."""
        key, start = hashlib.blake2b(piece, digest_size=32).hexdigest(), self._output.tell()
        if key not in self._places:
            self._places[key] = Place(len(piece), "", start, start + self._output.write(piece))
        return key


def _cut(blocks: Iterator[bytes]) -> Iterator[bytes]:
    data = b""
    for block in chain(blocks, [b""]):
        data, start = data + block, 0
        while len(data) - start > _LONGEST * bool(block):
            found = _CUT.search(data, start + _SHORTEST, start + _LONGEST)
            piece = data[start : found.end() if found else start + _LONGEST]
            start += len(piece)
            yield piece
        data = data[start:]
