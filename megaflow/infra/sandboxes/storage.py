"""Holds a Docker sandbox to its share of the disk, by measuring it, since few engines' file systems have quotas."""

import asyncio
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from megaflow.infra.sandboxes import SandboxLost

_FASTEST_WRITE = 2**30
"""Bytes a second. A sandbox is measured again when it could have reached its limit at this rate."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_LARGE_LIMIT = 10 * 2**30
"""Few sandboxes come near such a limit, so one that has it is measured only once its whole disk has grown as much."""


class StorageWatch:
    def __init__(
        self,
        limit: int,
        measure: Callable[[], Awaitable[int]],
        when_over: Callable[[int], Awaitable[None]],
        disk: Path | None,
    ) -> None:
        """`disk` holds the sandbox's files, if it is on this machine."""
        self._limit, self._measure, self._when_over = limit, measure, when_over
        self._disk = disk if limit >= _LARGE_LIMIT else None
        self._disk_used = self._read_disk()
        self._most_used = 0.0
        """The last measurement, plus each growth of the disk since."""
        self._due = time.monotonic() + limit / _FASTEST_WRITE
        self._pause = limit / _FASTEST_WRITE
        self._measuring = asyncio.Lock()
        self._task = asyncio.create_task(self._keep_looking())

    async def check(self) -> None:
        """Look now if it may be over its limit, so that a verdict does not depend on when the timer fires."""
        if time.monotonic() >= self._due:
            await self._look()

    def stop(self) -> None:
        self._task.cancel()

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(min(max(self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            await self._look()

    async def _look(self) -> None:
        async with self._measuring:
            began, before, self._disk_used = time.monotonic(), self._disk_used, self._read_disk()
            self._most_used += (
                math.inf if before is None or self._disk_used is None else max(self._disk_used - before, 0)
            )
            if self._most_used > self._limit:
                with suppress(SandboxLost):  # The sandbox's next command meets the same fault.
                    used = self._most_used = await self._measure()
                    if used > self._limit:
                        await self._when_over(used)
            seconds_left = (self._limit - self._most_used) / _FASTEST_WRITE
            self._due = began + seconds_left
            self._pause = max(seconds_left, 4 * (time.monotonic() - began))

    def _read_disk(self) -> int | None:
        with suppress(OSError):
            return shutil.disk_usage(self._disk).used if self._disk else None
        return None
