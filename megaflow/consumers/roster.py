"""Who is up, judged by heartbeats on a clock that stops while the bus does."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import NamedTuple

from megaflow.bus.stream import Stream
from megaflow.schemas.events import Heartbeat, HostStocked
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.topics import HEARTBEATS

INTERVAL = 1.0
LATE = 3.0
"""A worker that has not been heard for this long is given no new work."""
SILENT = 7.0
"""A worker that has not been heard for this long is taken for dead."""
FORGOTTEN = 600.0


class LastHeartbeat(NamedTuple):
    heartbeat: Heartbeat
    at: float


class Roster:
    """Sends this process's heartbeat and listens to everyone's.

    A broker's failover quiets every host at once and raises no error. So `now` advances only as our own heartbeats come
    back to us, and a long gap counts as one beat.
    """

    def __init__(self, stream: Stream, worker: str, alone: bool = False) -> None:
        """`alone` says that a lock keeps other workers off this bus, so any other that an event names has stopped."""
        self.worker = worker
        self.now = 0.0
        self.heard = asyncio.Event()
        """Set once our first heartbeat is on the bus."""
        self.echoed = time.monotonic()
        """When a heartbeat of ours last came back."""
        self.reads_heartbeats = True
        """Without it, the others are not listened to until one is asked about: n hosts would read n² heartbeats."""
        self.describe: Callable[[], Heartbeat] = Heartbeat
        self.on_images: Callable[[str, Mapping[str, Sequence[str]]], None] = lambda host, images: None
        self._stream = stream
        self._alone = alone
        self._heartbeats: dict[str, LastHeartbeat] = {}
        self._suspected: dict[str, float] = {}
        self._echo = asyncio.Event()
        self._wakes: set[asyncio.Event] = set()

    @contextmanager
    def waking(self, wake: asyncio.Event) -> Iterator[None]:
        """Set the event whenever a worker is first heard."""
        self._wakes.add(wake)
        try:
            yield
        finally:
            self._wakes.discard(wake)

    def present(self, within: float = LATE) -> dict[str, Heartbeat]:
        return {
            worker: heartbeat
            for worker, (heartbeat, at) in self._heartbeats.items()
            if self.now - at <= within and heartbeat.state != "stopped"
        }

    def absence(self, worker: str) -> Cause | None:
        """Why a worker is gone, if it is. One never heard is silent from when we were first asked about it."""
        if worker == self.worker:
            return None
        self.reads_heartbeats = True
        last = self._heartbeats.get(worker)
        if self._alone or (last and last.heartbeat.state == "stopped"):
            return Cause.HOST_STOPPED
        since = last.at if last else self._suspected.setdefault(worker, self.now)
        return Cause.HOST_SILENT if self.now - since > SILENT else None

    async def run(self) -> None:
        while not self.reads_heartbeats:
            await self._stream.post(HEARTBEATS, self.worker, heartbeat := self.describe())
            self._hear(self.worker, heartbeat)
            await asyncio.sleep(INTERVAL)

        end = (await self._stream.spans(HEARTBEATS))[0].end
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen(end))
            tasks.create_task(self._beat())

    async def leave(self) -> None:
        """Spare the others the wait for our silence."""
        await self._stream.post(HEARTBEATS, self.worker, Heartbeat(state="stopped"))

    async def _beat(self) -> None:
        clock = asyncio.get_running_loop().time
        last = clock()
        while True:
            self._echo.clear()
            await self._stream.post(HEARTBEATS, self.worker, self.describe())
            await self._echo.wait()
            self.now += min(clock() - last, 1.25 * INTERVAL)
            last = clock()
            self._forget()
            await asyncio.sleep(INTERVAL)

    async def _listen(self, offset: int) -> None:
        async with aclosing(self._stream.follow(HEARTBEATS, 0, offset)) as batches:
            async for batch in batches:
                for _, event, _ in batch:
                    if event and isinstance(event.data, Heartbeat):
                        self._hear(event.subject, event.data)
                    elif event and isinstance(event.data, HostStocked) and event.subject in self._heartbeats:
                        self.on_images(event.subject, event.data.images)

    def _hear(self, worker: str, heartbeat: Heartbeat) -> None:
        is_new = worker not in self._heartbeats
        self._heartbeats[worker] = LastHeartbeat(heartbeat, self.now)
        self._suspected.pop(worker, None)
        if worker == self.worker:
            self.echoed = time.monotonic()
            self._echo.set()
            self.heard.set()
        if is_new:
            for wake in self._wakes:
                wake.set()

    def _forget(self) -> None:
        horizon = self.now - FORGOTTEN
        for worker, seen in list(self._heartbeats.items()):
            if seen.at <= horizon:
                del self._heartbeats[worker]
            if self.now - seen.at > SILENT:
                self.on_images(worker, {})
        self._suspected = {worker: since for worker, since in self._suspected.items() if since > horizon}
