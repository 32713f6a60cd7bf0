"""Keeps the tasks of one process from fetching the same thing side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

T = TypeVar("T", bound=Collection[str])


class Claims:
    def __init__(self) -> None:
        self._under_way: dict[asyncio.Event, frozenset[str]] = {}

    async def supply(self, lacking: Callable[[], Awaitable[T]], fetch: Callable[[T], Awaitable[None]]) -> None:
        """Fetch what is lacking. If another task is fetching some of that, wait for it and look again."""
        while True:
            before = dict(self._under_way)  # These may end during the look, too late for it.
            if not (wanted := await lacking()):
                return
            rivals = (done for done, keys in (before | self._under_way).items() if not keys.isdisjoint(wanted))
            if not (rival := next(rivals, None)):
                break
            await rival.wait()

        done = asyncio.Event()
        self._under_way[done] = frozenset(wanted)
        try:
            await fetch(wanted)
        finally:
            del self._under_way[done]
            done.set()
