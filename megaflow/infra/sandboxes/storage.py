"""Holds a sandbox on an image to its share of the disk, by measuring it, since few file systems have quotas."""

import asyncio
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from megaflow.infra.sandboxes import SandboxLost, SandboxWrecked

_FASTEST_WRITE = 2**30
"""Bytes a second. A sandbox is measured again when it could have reached its limit at this rate."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_LARGE_LIMIT = 10 * 2**30
"""Few sandboxes come near such a limit, so one that has it is measured only once its whole disk has grown as much."""
_RESERVE, _RESERVED_SHARE = 256 * 2**20, 0.05
"""A disk with less room than both counts as full, since writes may have failed between two readings."""


class Disk:
    """The file system that all sandboxes of a host share."""

    def __init__(self, folder: Path | None, *, shows_growth: bool = True) -> None:
        """`folder` is None if it is on another machine. `shows_growth` is whether all their files are surely on it."""
        self.last_full = -math.inf
        self._folder, self._shows_growth = folder, shows_growth

    def read(self) -> int | None:
        """Note whether it is full, and return the bytes in use if they tell how much sandboxes have written."""
        with suppress(OSError):
            if self._folder:
                usage = shutil.disk_usage(self._folder)
                if usage.free < min(_RESERVE, _RESERVED_SHARE * usage.total):
                    self.last_full = time.monotonic()
                return usage.used if self._shows_growth else None
        return None

    async def keep_reading(self) -> None:
        while self._folder:
            self.read()
            await asyncio.sleep(_RESERVE / _FASTEST_WRITE / 2)


class StorageWatch:
    def __init__(
        self,
        limit: int,
        measure: Callable[[], Awaitable[int]],
        give_up: Callable[[SandboxLost | SandboxWrecked], Awaitable[None]],
        disk: Disk,
    ) -> None:
        self._limit, self._measure, self._give_up, self._disk = limit, measure, give_up, disk
        self._started = time.monotonic()
        self._disk_used = self._read_disk()
        self._most_used = 0.0
        """The last measurement, plus each growth of the disk since."""
        self._due = time.monotonic() + limit / _FASTEST_WRITE
        self._pause = limit / _FASTEST_WRITE
        self._measuring = asyncio.Lock()
        self._task = asyncio.create_task(self._keep_looking())

    async def check(self) -> None:
        """Look now if it may be over its limit or have met a full disk, so that no verdict depends on the timer."""
        self._disk.read()
        if time.monotonic() >= self._due or self._has_met_full_disk:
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
            has_met_full_disk = self._has_met_full_disk
            if self._most_used > self._limit or has_met_full_disk:
                with suppress(SandboxLost):  # The sandbox's next command meets the same fault.
                    used = self._most_used = await self._measure()
                    if used > self._limit:
                        problem = f"the sandbox wrote {used >> 20} MB, and its storage_mb is {self._limit >> 20}"
                        await self._give_up(SandboxWrecked(problem))
                        return
            if has_met_full_disk:
                await self._give_up(SandboxLost("the sandboxes' disk was full: free some of it"))
            seconds_left = (self._limit - self._most_used) / _FASTEST_WRITE
            self._due = began + seconds_left
            self._pause = max(seconds_left, 4 * (time.monotonic() - began))

    @property
    def _has_met_full_disk(self) -> bool:
        return self._disk.last_full >= self._started

    def _read_disk(self) -> int | None:
        used = self._disk.read()
        return used if self._limit >= _LARGE_LIMIT else None
