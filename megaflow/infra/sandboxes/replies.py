"""Picks one request's reply out of a sandbox's untrusted stream, in bounded memory."""

import re
from collections.abc import Callable, Iterator

from megaflow.infra.spool import Spool
from megaflow.schemas.errors import Outage

KEPT_BYTES = 16 * 1024
_LONGEST_MARK = 64
_WORD = re.compile(rb"(begin|late|ready|exiting|died|(?:died)?\d{1,3}|load(\d{1,15}),(\d{1,7}))\n")


class Excerpt:
    """The head and tail of some output."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self.head = bytearray()
        self._tail = bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        room = self._kept - len(self.head)
        self.head += data[:room]
        self._tail += data[room:][-self._kept :]
        del self._tail[: -self._kept]

    @property
    def fits_in_head(self) -> bool:
        return not self._tail

    def __str__(self) -> str:
        left_out = self._size - len(self.head) - len(self._tail)
        gap = f"\n[... {left_out} bytes left out ...]\n" if left_out else ""
        return (self.head + gap.encode() + self._tail).decode(errors="replace")


class Spooled(Excerpt):
    """The first `limit` bytes of some output, on disk."""

    def __init__(self, limit: int) -> None:
        super().__init__(0)
        self._limit = limit
        self.spool = Spool()
        self.failure: Outage | None = None

    def add(self, data: bytes) -> None:
        self._size += len(data)
        try:
            if not self.failure:
                self.spool.write(data[: self._limit - len(self.spool)])
        except Outage as error:
            self.failure = error

    @property
    def fits_in_head(self) -> bool:
        return self._size <= self._limit


class ShellReply:
    """What lies between a request's `begin` mark and its next mark, whose word says how the request ended."""

    def __init__(self, mark: str, kept: int | Excerpt = KEPT_BYTES) -> None:
        self._mark = b"\x1e" + mark.encode()
        self._pending = b""
        self.text = Excerpt(kept) if isinstance(kept, int) else kept
        self.begun = False
        self.ending = ""
        self.on_load: Callable[[int, int], None] = lambda ticks, runnable: None
        """Told of each `load` mark, which may come at any point and ends nothing."""

    def feed(self, data: bytes) -> None:
        if self.ending:
            return
        data, start = self._pending + data, 0
        for place, word in self._marks(data):
            self._keep(data[start:place])
            start = word.end()
            if word[2]:
                self.on_load(int(word[2]), int(word[3]))
            elif word[1] == b"begin":
                self.begun = True
            else:
                self.ending = word[1].decode()
                return

        # The last bytes may be the first half of a mark.
        certain = max(start, len(data) - _LONGEST_MARK)
        self._keep(data[start:certain])
        self._pending = data[certain:]

    def _marks(self, data: bytes) -> Iterator[tuple[int, re.Match[bytes]]]:
        """Each request has a new mark, and compiling a pattern for it would cost more than the rest of a command."""
        place = -1
        while (place := data.find(self._mark, place + 1)) >= 0:
            if word := _WORD.match(data, place + len(self._mark)):
                yield place, word

    def _keep(self, data: bytes) -> None:
        if self.begun:
            self.text.add(data)

    @property
    def is_heard(self) -> bool:
        return self.begun or bool(self.ending)

    @property
    def exit_code(self) -> int | None:
        digits = self.ending.removeprefix("died")
        return int(digits) if digits.isdigit() else None
