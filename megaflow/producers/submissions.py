"""One start of a command's run: it agrees with the earlier starts, and sends only what they did not."""

import asyncio
import hashlib
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from itertools import islice

from megaflow.bus import Record, Span
from megaflow.domain.rollout.differences import refuse_difference
from megaflow.infra.scratch import scratch
from megaflow.producers.forks import regraded
from megaflow.producers.submitter import Archives, Submitter, records_of
from megaflow.projections.stored_rollouts import onwards
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.wiring.deployment import Deployment

CHECKED_FIRST = 2_500
"""How many tasks are read before any is sent, so that a set of up to this many is taken whole or not at all."""
TASKS_AT_ONCE = 200

SCHEMA = """
CREATE TABLE rollouts (key TEXT, task TEXT, sample INTEGER, retry INTEGER, id TEXT, UNIQUE (key, task, sample));
CREATE TABLE earlier (task TEXT, content BLOB, topic TEXT, offset INTEGER, PRIMARY KEY (task, content)) WITHOUT ROWID;
CREATE TABLE archives (key TEXT PRIMARY KEY) WITHOUT ROWID;
"""
KEEP_LATEST = """
INSERT INTO rollouts VALUES (?, ?, ?, ?, ?)
ON CONFLICT (key, task, sample) DO UPDATE SET retry = excluded.retry, id = excluded.id WHERE excluded.retry > retry
"""


@dataclass(frozen=True)
class TaskOrder:
    """All that is asked of one task."""

    request: e.RolloutRequested
    """For its first sample."""
    samples: int
    source: str
    archives: Archives

    def sample(self, number: int) -> e.RolloutRequested:
        return e.RolloutRequested(**vars(self.request) | {"sample": number}) if number else self.request


@asynccontextmanager
async def open_submission(deployment: Deployment, run: str, queue: str) -> AsyncIterator["Submission"]:
    """With the run's name claimed."""
    with scratch(SCHEMA) as index:
        submission = Submission(deployment, run, queue, index)
        await submission.claim()
        yield submission


class Submission(Submitter):
    """A submitter with an index, on disk, of what the run has sent.

    It has no state to save: the queue says what was sent, so a start that stops anywhere can be made again.
    """

    def __init__(self, deployment: Deployment, run: str, queue: str, index: sqlite3.Connection) -> None:
        super().__init__(deployment, run, queue)
        self._index = index

    def rollouts(self) -> Iterator[str]:
        """Those of earlier starts too, each in its latest retry, in the order of their first requests."""
        return (rollout for (rollout,) in self._index.execute("SELECT id FROM rollouts ORDER BY rowid"))

    async def read_earlier_starts(
        self, requests: Sequence[e.RolloutRequested], on_latest: Callable[[e.RolloutRequested], None] = lambda _: None
    ) -> None:
        """Refuse to go on if one differs from the nearest of `requests`.

        `on_latest` is given each earlier request that is the latest retry so far in its place.
        """
        by_place = {request.place: request for request in requests}
        by_task = {(request.group, request.task.name): request for request in requests}
        by_group = {request.group: request for request in requests}
        async for record, earlier in records_of(self._stream, self.run, self.began):
            if same := by_place.get(earlier.place):
                _refuse_other_work(earlier, same)
            else:
                like = by_task.get((earlier.group, earlier.task.name)) or by_group.get(earlier.group)
                refuse_difference(earlier, like or requests[0])
            row = earlier.task.name, _content(earlier), record.topic, record.offset
            self._index.execute("INSERT OR IGNORE INTO earlier VALUES (?, ?, ?, ?)", row)
            if self._keep_latest([earlier]):
                on_latest(earlier)

    async def refuse_changes(self, orders: Iterable[TaskOrder]) -> None:
        """For tasks that `read_earlier_starts` was not given.

        Hashes can differ by the order of keys alone, so the earlier request has the last word.
        """
        sql = "SELECT content, topic, offset FROM earlier WHERE task = ?"
        for order in orders:
            for content, topic, offset in self._index.execute(sql, (order.request.task.name,)).fetchall():
                if content != _content(order.request):
                    await self._compare(order, topic, offset)

    async def send_tasks(self, checked: Sequence[TaskOrder], rest: Iterator[TaskOrder]) -> None:
        """The rest are read, checked and sent a few at a time."""
        await self._send_unsent(checked)
        while orders := list(islice(rest, TASKS_AT_ONCE)):
            await self.refuse_changes(orders)
            await self._send_unsent(orders)
            await asyncio.sleep(0)  # Tasks that were sent before wait for nothing, and Ctrl-C must still be heard.

    async def store(self, archives: Archives) -> None:
        """One that several tasks share is stored once."""
        sql = "INSERT OR IGNORE INTO archives VALUES (?)"
        await super().store({key: make for key, make in archives.items() if self._index.execute(sql, (key,)).rowcount})

    async def failures(self) -> set[str]:
        """The rollouts that have failed and have no retry yet."""

        def may_be_one(record: Record) -> bool:
            return b'"failed"' in record.value or b'"dataref"' in record.value

        failed = set()
        for partition, span in (await self._stream.spans(topics.RESULTS)).items():
            unread = onwards(self.began, topics.RESULTS, partition, span)
            async for delivery in self._stream.read(topics.RESULTS, partition, unread, may_be_one):
                match delivery.data:
                    case e.TrajectoryStored(run=self.run, status="failed") as result:
                        if self._latest(result.group, result.task, result.sample) == result.rollout_id:
                            failed.add(result.rollout_id)
        return failed

    async def _send_unsent(self, orders: Sequence[TaskOrder]) -> None:
        for order in orders:
            if order.archives and any(self._unsent(order)):
                await self.store(order.archives)
        await self.send(request for order in orders for request in self._unsent(order))

    def _unsent(self, order: TaskOrder) -> Iterator[e.RolloutRequested]:
        group, task, _ = order.request.place
        return (order.sample(it) for it in range(order.samples) if not self._latest(group, task, it))

    def _latest(self, group: str, task: str, sample: int) -> str | None:
        sql = "SELECT id FROM rollouts WHERE key = ? AND task = ? AND sample = ?"
        row = self._index.execute(sql, (group, task, sample)).fetchone()
        return row[0] if row else None

    def _keep_latest(self, requests: Sequence[e.RolloutRequested]) -> int:
        return self._index.executemany(KEEP_LATEST, [(*it.place, it.retry, it.rollout_id) for it in requests]).rowcount

    def _record_sent(self, requests: Sequence[e.RolloutRequested]) -> None:
        super()._record_sent(requests)
        self._keep_latest(requests)

    async def _compare(self, order: TaskOrder, topic: str, offset: int) -> None:
        async with aclosing(self._stream.read(topic, 0, Span(offset, offset + 1))) as deliveries:
            found = [it.data async for it in deliveries if isinstance(it.data, e.RolloutRequested)]
        try:
            for earlier in found:
                _refuse_other_work(earlier, order.request)
        except BadInput as error:
            raise BadInput(f"{order.source}: {error}") from None


def _refuse_other_work(earlier: e.RolloutRequested, now: e.RolloutRequested) -> None:
    """Two requests for one rollout must agree in recipe, task and the work that they grade again."""
    refuse_difference(earlier, now)
    if regraded(earlier) != regraded(now):
        what = f"other work on the task {earlier.task.name!r}"
        raise BadInput(f"the run {now.run!r} was started to grade {what}: give another --name")


def _content(request: e.RolloutRequested) -> bytes:
    return hashlib.sha256(f"{regraded(request)} {request.task.model_dump_json()}".encode()).digest()[:12]
