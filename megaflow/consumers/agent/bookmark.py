"""What a commit says of the range that its owner had read, so that the next owner parses only what is still live.

That range reaches back to the oldest live rollout, and so is mostly the events of those that have ended since.
"""

import base64
import zlib
from collections.abc import Collection
from typing import NamedTuple, Self

from megaflow.bus import Record

MOST_BYTES = 2900
"""In base64, this fits in a commit's note."""
BYTES_FOR_A_KEY = 4


class Bookmark(NamedTuple):
    position: int = 0
    bitmap: bytes = b"\0"
    """A bit for each rollout that was live there. One that shares a bit is folded for nothing, which does no harm."""

    @classmethod
    def at(cls, position: int, live: Collection[str]) -> Self:
        bitmap = bytearray(min(BYTES_FOR_A_KEY * len(live) + 1, MOST_BYTES))
        for key in live:
            byte, bit = _place(key, len(bitmap))
            bitmap[byte] |= 1 << bit
        return cls(position, bytes(bitmap))

    @classmethod
    def read(cls, note: str) -> Self:
        """A note that is not one of these, as after an operator has moved the group, passes everything."""
        try:
            position, bitmap = note.split()
            return cls(int(position), base64.b64decode(bitmap, validate=True))
        except ValueError:
            return cls()

    @property
    def note(self) -> str:
        return f"{self.position} {base64.b64encode(self.bitmap).decode()}"

    def may_matter(self, record: Record) -> bool:
        if record.offset >= self.position:
            return True
        byte, bit = _place(record.key, len(self.bitmap))
        return bool(self.bitmap[byte] >> bit & 1)


def _place(key: str, size: int) -> tuple[int, int]:
    return divmod(zlib.crc32(key.encode()) % (8 * size), 8)
