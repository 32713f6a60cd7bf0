"""A layer's manifest, which lists its paths and says where in the packs each content is. This is a stored format."""

import base64
import json
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import zstandard

FILE, FOLDER, SYMLINK, HARD_LINK, PIPE, WHITEOUT, OPAQUE = "fdlhpwo"
"""The kinds of entry. The last is a folder that hides what the layers below have in it."""

FRAME_BYTES = 2**22
_LENGTH = struct.Struct(">I")


class BadLayer(Exception):
    """A layer is hostile or damaged."""


class Entry(NamedTuple):
    path: str
    """Relative, with no empty, `.` or `..` part. Its folder is listed before it."""
    kind: str
    mode: int
    uid: int
    gid: int
    mtime: int
    """In nanoseconds."""
    target: str
    """A link's target, or the SHA-256 of a file's content. An empty file has none."""
    xattrs: dict[str, str]
    """The values are in hexadecimal."""


class Place(NamedTuple):
    """A content's size, and the range of a pack that holds its frames."""

    size: int
    pack: str
    start: int
    stop: int


class Manifest(NamedTuple):
    entries: list[Entry]
    contents: dict[str, Place]
    """By SHA-256."""
    splices: dict[str, list[Place]]
    """For each content whose own place names no pack, the ranges of plain bytes that make it."""

    def dump(self) -> bytes:
        """A file names its content by number, so that each hash is written once."""
        numbers = {content: number for number, content in enumerate(self.contents)}
        entries = [(*it[:6], numbers[it.target], it[7]) if it.kind == FILE and it.target else it for it in self.entries]
        stored: dict[str, object] = {
            "entries": entries,
            "hashes": list(numbers),
            "places": list(self.contents.values()),
        }
        stored["splices"] = list(self.splices.items())
        return zstandard.ZstdCompressor(9, write_checksum=True).compress(json.dumps(stored).encode())

    @classmethod
    def load(cls, data: bytes) -> "Manifest":
        try:
            stored = json.loads(zstandard.decompress(data))
        except (zstandard.ZstdError, ValueError) as error:
            raise BadLayer(f"its manifest is damaged ({error})") from None
        hashes = stored["hashes"]
        for row in stored["entries"]:
            if isinstance(row[6], int):
                row[6] = hashes[row[6]]
        places = map(Place._make, stored["places"])
        splices = {content: list(map(Place._make, ranges)) for content, ranges in stored["splices"]}
        return cls(list(map(Entry._make, stored["entries"])), dict(zip(hashes, places, strict=True)), splices)


def short_name(sha256: str) -> str:
    """132 bits of a hash. An inode has room for a path of that length, and a mount's options for 127 of them."""
    return base64.urlsafe_b64encode(bytes.fromhex(sha256.removeprefix("sha256:")))[:22].decode()


def frame(block: bytes, compressor: zstandard.ZstdCompressor) -> bytes:
    """In a pack, each `FRAME_BYTES` of a content is a zstd frame, after its length."""
    packed = compressor.compress(block)
    return _LENGTH.pack(len(packed)) + packed


def blocks(file: IO[bytes], length: int, decompressor: zstandard.ZstdDecompressor) -> Iterator[bytes]:
    """The content whose frames are the next `length` bytes."""
    while length > 0:
        try:
            [size] = _LENGTH.unpack(file.read(_LENGTH.size))
            packed = file.read(min(size, length))
            if zstandard.frame_content_size(packed) > FRAME_BYTES:
                raise BadLayer("a pack is damaged: a frame is too large")
            yield decompressor.decompress(packed)
        except (zstandard.ZstdError, struct.error) as error:
            raise BadLayer(f"a pack is damaged ({error})") from None
        length -= _LENGTH.size + size
