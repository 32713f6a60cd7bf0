"""Measuring time without the spans in which this process was frozen or its event loop was blocked."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self
from weakref import WeakKeyDictionary

TICK = 0.25
"""A timer fires this often while any stopwatch runs."""
FREEZE = 0.5
"""A tick that is later than this shows that the process was not running."""


class _Ticker:
    """One for each event loop. It holds no reference to its loop, so that both can be freed."""

    def __init__(self) -> None:
        self.stopwatches = 0
        self._lost = 0.0
        self._due: float | None = None

    def start(self) -> None:
        self.stopwatches += 1
        if self._due is None:
            self._tick()

    def now(self) -> float:
        """After a freeze a caller may wake before the tick does, so each reading looks for itself."""
        now = asyncio.get_running_loop().time()
        if self._due is not None and now - self._due > FREEZE:
            self._lost += now - self._due
            self._due = now
        return now - self._lost

    def _tick(self) -> None:
        self.now()
        loop = asyncio.get_running_loop()
        self._due = loop.time() + TICK if self.stopwatches else None
        if self.stopwatches:
            loop.call_later(TICK, self._tick)


_tickers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Ticker] = WeakKeyDictionary()


class Stopwatch:
    """Times a `with` block, inside a running event loop."""

    def __enter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._ticker = _tickers.get(loop) or _tickers.setdefault(loop, _Ticker())
        self._ticker.start()
        self._began = self._ticker.now()
        self._ended: float | None = None
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = self._ticker.now()
        self._ticker.stopwatches -= 1

    @property
    def seconds(self) -> float:
        """So far, or in all once the block has ended."""
        return max((self._ticker.now() if self._ended is None else self._ended) - self._began, 0)


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[Stopwatch]:
    """Like `asyncio.timeout`, but a freeze moves the deadline back by its length."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := seconds - stopwatch.seconds) > 0.001:
            timer = loop.call_later(left, check)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        with Stopwatch() as stopwatch:
            timer = loop.call_later(seconds, check)
            try:
                yield stopwatch
            finally:
                timer.cancel()
