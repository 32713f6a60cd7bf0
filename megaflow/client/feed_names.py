"""One feed at a time for a run's name. Two would train on the same groups, and cancel each other's rollouts."""

import asyncio
import fcntl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

from megaflow.bus.backoff import persist
from megaflow.consumers.roster import INTERVAL, Roster
from megaflow.infra.blobs import Blobs
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput, Outage
from megaflow.wiring.deployment import make_folder


class FeedNames(Protocol):
    def hold(self, run: str) -> AbstractAsyncContextManager[None]:
        """Raise `BadInput` if another feed has it."""

    async def is_in_use(self, run: str) -> bool: ...

    async def is_taken_over(self, run: str) -> bool:
        """Whether a name that we hold has gone to another feed, which took us for dead."""


def in_use(run: str) -> BadInput:
    return BadInput(f"another feed is using the name {run!r}: stop its trainer, or give another name")


class LockedNames:
    """For the embedded log, whose clients share a machine. The system frees a lock when its process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @asynccontextmanager
    async def hold(self, run: str) -> AsyncIterator[None]:
        with (make_folder(self._folder) / f"{run}.lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise in_use(run) from None
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do, once the trainer has forked.

    async def is_in_use(self, run: str) -> bool:
        with suppress(BadInput):
            async with self.hold(run):
                return False
        return True

    async def is_taken_over(self, run: str) -> bool:
        return False


class LeasedNames:
    """For Kafka. A blob names the client that holds the name, which keeps it while its heartbeats are heard."""

    def __init__(self, blobs: Blobs, roster: Roster) -> None:
        self._blobs, self._roster = blobs, roster
        self._held: set[str] = set()

    @asynccontextmanager
    async def hold(self, run: str) -> AsyncIterator[None]:
        if await self.is_in_use(run) or run in self._held:
            raise in_use(run)
        self._held.add(run)
        try:
            await persist(self._blobs.put, _key(run), self._roster.worker.encode())
            yield
        finally:
            self._held.remove(run)
            with suppress(Outage):  # It then lapses with our heartbeats.
                if await self._blobs.get(_key(run)) == self._roster.worker.encode():
                    await self._blobs.delete(_key(run))

    async def is_in_use(self, run: str) -> bool:
        """It waits for the holder's next heartbeat, or for as long as it takes to call the holder dead."""
        holder, asked = await self._holder(run), self._roster.now
        if holder in (None, self._roster.worker):
            return run in self._held
        while holder and not self._roster.absence(holder):
            waited = self._roster.now - asked
            if waited > INTERVAL and holder in self._roster.present(within=waited - INTERVAL):
                return True
            await asyncio.sleep(INTERVAL / 10)
        return False

    async def is_taken_over(self, run: str) -> bool:
        return await self._holder(run) != self._roster.worker

    async def _holder(self, run: str) -> str | None:
        stored = await persist(self._blobs.get, _key(run))
        return stored.decode() if stored else None


def _key(run: str) -> str:
    return topics.client_key(run, "feed")
