"""Holds a Docker sandbox to its share of the disk, by measuring it, since few engines' file systems have quotas."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from megaflow.infra.sandboxes import SandboxLost

_FASTEST_WRITE = 2**30
"""Bytes a second. A sandbox is measured again when it could have reached its limit at this rate."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0


class StorageWatch:
    def __init__(
        self, limit: int, measure: Callable[[], Awaitable[int]], when_over: Callable[[int], Awaitable[None]]
    ) -> None:
        self._limit, self._measure, self._when_over = limit, measure, when_over
        self._due = time.monotonic() + limit / _FASTEST_WRITE
        self._pause = min(limit / _FASTEST_WRITE, _LONGEST_PAUSE)
        self._measuring = asyncio.Lock()
        self._task = asyncio.create_task(self._keep_measuring())

    async def check(self) -> None:
        """Measure it now if it may be over its limit, so that a verdict does not depend on when the timer fires."""
        if time.monotonic() >= self._due:
            await self._measure_now()

    def stop(self) -> None:
        self._task.cancel()

    async def _keep_measuring(self) -> None:
        while True:
            await asyncio.sleep(max(self._pause, _SHORTEST_PAUSE))
            await self._measure_now()

    async def _measure_now(self) -> None:
        async with self._measuring:
            with suppress(SandboxLost):  # The sandbox's next command meets the same fault.
                began = time.monotonic()
                used = await self._measure()
                seconds_left = (self._limit - used) / _FASTEST_WRITE
                self._due = began + seconds_left
                self._pause = min(max(seconds_left, 4 * (time.monotonic() - began)), _LONGEST_PAUSE)
                if used > self._limit:
                    await self._when_over(used)
