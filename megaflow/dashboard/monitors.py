"""Every log's monitor, kept caught up. An idle log is closed, and only the times of its files are looked at."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import structlog

from megaflow.consumers.roster import SILENT
from megaflow.projections.index import RunSummary
from megaflow.projections.monitor import Monitor
from megaflow.projections.quotas import full_queues, held_back
from megaflow.projections.status import workers
from megaflow.schemas import topics
from megaflow.schemas.errors import MegaFlowError, Outage

T = TypeVar("T")
Reader = Callable[[Monitor], Awaitable[T]]
Opener = Callable[[Path | None], AbstractAsyncContextManager[Monitor]]

POLL_SECONDS = 1.0
UNWATCHED_SECONDS = 15.0
"""How often the home is looked through while nobody asks for a page."""
RETRY_SECONDS = 3.0
MOMENT_SECONDS = 0.3
"""How long a page is held up so that it can be whole."""
PATIENCE_SECONDS = 8.0
"""How long a view, or a look at the bus, may wait. A log that a view has asked for stays open for longer."""
OPENING_AT_ONCE = 4
RECENT_MINUTES = 30

log = structlog.get_logger()


@dataclass(frozen=True)
class Health:
    workers: int | None = None
    """None until the heartbeats have been read."""
    dead_letters: int = 0
    held_back: dict[str, str | None] = field(default_factory=dict)
    """The quota that each run waits for."""


class Summary(NamedTuple):
    run: RunSummary
    recent: list[tuple[int, int, int]]
    """The end of its throughput."""


class Log:
    def __init__(self, path: Path | None, opener: Opener) -> None:
        self.path = path
        self.health = Health()
        self.problem: str | None = None
        self.is_indexed = False
        self._opener = opener
        self._monitor: Monitor | None = None
        self._following: asyncio.Task[None] | None = None
        self._answers: dict[Reader[Any], Any] = {}
        self._readers = 0
        self._wanted_until = self._health_due = -math.inf
        self._seen: object = None
        self._opened_file: int | None = None

    @property
    def backlog(self) -> int:
        return self._monitor.backlog if self._monitor else 0

    @property
    def is_replaced(self) -> bool:
        """Its run was pruned while it was open, and another has taken the name."""
        return bool(self._monitor) and self._file() != self._opened_file

    async def monitor(self) -> Monitor:
        """It stays open for as long as a view may take."""
        self._wanted_until = time.monotonic() + 2 * PATIENCE_SECONDS
        whole_by = -math.inf if self._monitor else time.monotonic() + MOMENT_SECONDS
        while not self._monitor or (not self.is_indexed and time.monotonic() < whole_by):
            if self.problem or self._file() is None:
                raise MegaFlowError(self.problem or f"{self.path} has been pruned")
            self._start(asyncio.Semaphore())
            await asyncio.sleep(0.01)
        return self._monitor

    async def read(self, reader: Reader[T]) -> list[T]:
        """Its answer, or none if it is closed and has kept none."""
        if not self._monitor:
            return [self._answers[reader]] if reader in self._answers else []
        self._readers += 1
        try:
            return [await reader(self._monitor)]
        finally:
            self._readers -= 1

    def lacks(self, reader: Reader[Any]) -> bool:
        return not self._monitor and reader not in self._answers and self.is_indexed and not self.problem

    async def cache(self, reader: Reader[Any]) -> None:
        """An idle log's answer is kept until the log changes."""
        answers = self._answers
        if self.lacks(reader) and self._file() is not None:
            with self._explained():
                async with self._opener(self.path) as monitor:
                    await monitor.catch_up(timed=True)  # Its index may have been deleted.
                    answers[reader] = await reader(monitor)

    def rollouts(self, prefix: str, limit: int) -> list[str]:
        if self._monitor:
            return [entry.id for entry in self._monitor.index.starting_with(prefix, limit)]
        rests = self._answers.get(_read_ids, "").split(f"\n{prefix}", limit)[1:] if prefix.isalnum() else []
        return [prefix + rest.partition("\n")[0] for rest in rests]

    def wake_if_changed(self, opening: asyncio.Semaphore) -> None:
        if not self.path or _stamp(self.path) != self._seen:
            self._start(opening)

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    def _start(self, opening: asyncio.Semaphore) -> None:
        if not self._following or self._following.done():
            self._following = asyncio.create_task(self._follow_or_explain(opening))

    async def _follow_or_explain(self, opening: asyncio.Semaphore) -> None:
        with self._explained():
            await self._follow(opening)
        if self.problem:
            await asyncio.sleep(RETRY_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # One log's trouble must not hide the others.
            if not isinstance(error, MegaFlowError) and str(error) != self.problem:
                log.exception("cannot index a log", log=str(self.path))
            self.problem, self._seen = str(error), None

    async def _follow(self, opening: asyncio.Semaphore) -> None:
        async with AsyncExitStack() as stack:
            async with opening:
                if self._file() is None:  # Opening it would bring a pruned log back.
                    return
                self._opened_file = self._file()
                monitor = self._monitor = await stack.enter_async_context(self._opener(self.path))
                stack.callback(setattr, self, "_monitor", None)
                self.is_indexed &= bool(monitor.index.names())  # Its index may have been deleted.
                is_quiet = await self._round(monitor)
            while not is_quiet or self._readers or time.monotonic() < self._wanted_until:
                await asyncio.sleep(POLL_SECONDS)
                is_quiet = await self._round(monitor)
            self._answers = {read_runs: await read_runs(monitor), _read_ids: await _read_ids(monitor)}

    async def _round(self, monitor: Monitor) -> bool:
        """Say whether the log has been left alone for so long that no worker can be up."""
        stamp = _stamp(self.path) if self.path else None
        is_quiet = stamp is not None and all(abs(time.time() - written) > SILENT for written, _ in stamp)
        work = asyncio.create_task(self._catch_up(monitor, is_quiet))
        try:
            while not (await asyncio.wait([work], timeout=POLL_SECONDS))[0]:
                self.problem = await _outage(monitor)
            work.result()
        finally:
            work.cancel()
            await asyncio.wait([work])
        self.problem, self._seen = None, stamp
        return is_quiet

    async def _catch_up(self, monitor: Monitor, is_last: bool) -> None:
        await monitor.catch_up(timed=True)
        self.is_indexed = True
        if is_last or time.monotonic() > self._health_due:
            began = time.thread_time()
            self.health = await _read_health(monitor)
            # It is read from the topics, which takes longer in a large fleet.
            self._health_due = time.monotonic() + min(20 * (time.thread_time() - began), 30)

    def _file(self) -> int | None:
        """None if it is gone."""
        try:
            return self.path.stat().st_ino if self.path else 0
        except OSError:
            return None


class Logs:
    def __init__(self, place: str, every_log: Callable[[], Sequence[Path | None]], opener: Opener) -> None:
        self.place = place
        self._every_log = every_log
        self._opener = opener
        self._logs: dict[Path | None, Log] = {}
        self._opening = asyncio.Semaphore(OPENING_AT_ONCE)
        self._looked = -math.inf
        self._fills: dict[Reader[Any], asyncio.Task[None]] = {}

    @property
    def unread(self) -> int:
        """How many logs a page may lack."""
        return sum(not it.problem and (not it.is_indexed or any(map(it.lacks, self._fills))) for it in self.all)

    @property
    def all(self) -> list[Log]:
        """The one that changed last is first."""
        return list(self._logs.values())

    @property
    def readable(self) -> list[Log]:
        """Without the files that cannot be read, which every page names."""
        return [it for it in self.all if not (it.path and it.problem)]

    async def run(self) -> None:
        try:
            while True:
                await self.look()
                await asyncio.sleep(UNWATCHED_SECONDS)
        finally:
            for fill in self._fills.values():
                fill.cancel()
            await asyncio.gather(*(it.close() for it in self.all))

    async def look(self) -> None:
        """Find the logs that are new, changed or gone."""
        if time.monotonic() - self._looked < POLL_SECONDS:
            return
        self._looked, old = time.monotonic(), self._logs
        with suppress(FileNotFoundError):  # One was pruned while they were listed.
            kept = {path: it for path, it in old.items() if not it.is_replaced}
            self._logs = {path: kept.get(path) or Log(path, self._opener) for path in reversed(self._every_log())}
        for it in self.all:
            it.wake_if_changed(self._opening)
        await asyncio.gather(*(it.close() for path, it in old.items() if self._logs.get(path) is not it))

        fresh = [it for path, it in self._logs.items() if old.get(path) is not it]
        while time.monotonic() - self._looked < MOMENT_SECONDS and not all(it.is_indexed or it.problem for it in fresh):
            await asyncio.sleep(0.01)

    async def gather(self, reader: Reader[T]) -> list[tuple[Log, T]]:
        """Ask every log's monitor. Pass the same function each time: idle logs' answers are kept under it.

        Those that take long to open are left out, and the page says so, until the work that this begins is done.
        """
        if reader not in self._fills and any(it.lacks(reader) for it in self.all):
            fill = self._fills[reader] = asyncio.create_task(self._fill_caches(reader))
            fill.add_done_callback(lambda _: self._fills.pop(reader))
            await asyncio.wait([fill], timeout=MOMENT_SECONDS)
        return [(it, answer) for it in self.all for answer in await it.read(reader)]

    async def runs(self) -> list[tuple[Log, Summary]]:
        """The newest first."""
        found = [(it, summary) for it, summaries in await self.gather(read_runs) for summary in summaries]
        return sorted(found, key=lambda pair: -(pair[1].run.began or 0))

    async def rollouts(self, prefix: str, limit: int) -> list[tuple[Log, str]]:
        """Those whose ids start so."""
        return [(it, rollout) for it in self.all for rollout in it.rollouts(prefix, limit)][:limit]

    async def all_ids(self) -> Iterator[str]:
        kept = await self.gather(_read_ids)
        return (rollout for _, ids in kept for rollout in ids.split())

    async def _fill_caches(self, reader: Reader[Any]) -> None:
        for it in self.all:
            await it.cache(reader)
            await asyncio.sleep(0)  # Nothing above had to wait, and there may be hundreds more.


async def read_runs(monitor: Monitor) -> list[Summary]:
    index, horizon = monitor.index, time.time() // 60 - RECENT_MINUTES
    recent = "SELECT minute, ended, failed FROM minutes WHERE run = ? AND minute > ?"
    return [Summary(run, list(index.select(recent, run.run, horizon))) for run in index.runs()]


async def _read_health(monitor: Monitor) -> Health:
    full = await full_queues(monitor)
    held = {run: held_back(monitor, run, full) for run in monitor.index.names()} if full else {}
    return Health(len(await workers(monitor.stream)), len(await monitor.folds.dead_letters.unsent()), held)


async def _read_ids(monitor: Monitor) -> str:
    """One string takes a fraction of a set's memory."""
    return "".join(f"\n{rollout}" for rollout in monitor.index.all_ids())


async def _outage(monitor: Monitor) -> str | None:
    """A stream waits out an outage in silence, so the bus itself is asked."""
    try:
        await asyncio.wait_for(monitor.stream.bus.spans(topics.SLOTS), PATIENCE_SECONDS)
    except (Outage, TimeoutError) as error:
        return str(error) or "the bus does not answer"
    return None


def _stamp(path: Path) -> list[tuple[float, int]]:
    """When its files were written, and their sizes. A reader leaves an empty journal, which is no change."""
    found = []
    for file in (path, path.with_name(f"{path.name}-wal")):
        with suppress(OSError):
            if (stat := file.stat()).st_size:
                found.append((stat.st_mtime, stat.st_size))
    return found
