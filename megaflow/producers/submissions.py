"""Queueing a task set of any size in flat memory: its requests go out as it is read."""

import asyncio
import hashlib
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import islice

from megaflow.bus import Record, Span
from megaflow.client.batches import TaskOrder, refuse_difference, refuse_other_work
from megaflow.client.submitted_run import queued, requests_of, retries_of, send_requests, store_archives
from megaflow.infra.scratch import scratch
from megaflow.producers.forks import regraded
from megaflow.producers.run_names import beginning, claim_name
from megaflow.projections.stored_rollouts import Offsets, onwards
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.wiring.deployment import Deployment

CHECKED_FIRST = 2_500
"""How many tasks are read before any is sent, so that a set of up to this many is taken whole or not at all."""
LOT = 200

SCHEMA = """
CREATE TABLE rollouts (task TEXT, sample INTEGER, retry INTEGER, id TEXT, UNIQUE (task, sample));
CREATE TABLE earlier (task TEXT, content BLOB, topic TEXT, offset INTEGER, PRIMARY KEY (task, content)) WITHOUT ROWID;
CREATE TABLE archives (key TEXT PRIMARY KEY) WITHOUT ROWID;
"""
NOTE = """
INSERT INTO rollouts VALUES (?, ?, ?, ?)
ON CONFLICT (task, sample) DO UPDATE SET retry = excluded.retry, id = excluded.id WHERE excluded.retry > retry
"""


@contextmanager
def submission(deployment: Deployment, run: str, queue: str) -> Iterator["Submission"]:
    with scratch(SCHEMA) as record:
        yield Submission(deployment, run, queue, record)


class Submission:
    """It has no state to save: the queue says what was sent, so a start that stops anywhere can be made again."""

    def __init__(self, deployment: Deployment, run: str, queue: str, record: sqlite3.Connection) -> None:
        self.run = run
        self.count = 0
        """How many requests this start has sent."""
        self._deployment, self._stream, self._queue, self._record = deployment, deployment.stream, queue, record
        self._began: Offsets = {}

    def rollouts(self) -> Iterator[str]:
        """Those of earlier starts too, each in its latest retry, in the order of their first requests."""
        return (rollout for (rollout,) in self._record.execute("SELECT id FROM rollouts ORDER BY rowid"))

    async def open(self, first: Sequence[TaskOrder]) -> None:
        """Refuse these tasks if an earlier start had others, and else lift the run's pause."""
        await claim_name(self._deployment, self.run)
        self._began = await beginning(self._stream, self._deployment.blobs, self.run)
        async for record, earlier in queued(self._stream, self.run, self._began):
            refuse_difference(earlier, first[0].request)
            self._note([earlier])
            row = earlier.task.name, _content(earlier), record.topic, record.offset
            self._record.execute("INSERT OR IGNORE INTO earlier VALUES (?, ?, ?, ?)", row)

        for order in first:
            await self._refuse_changes(order)
        if any(self.rollouts()):
            await self._stream.post(topics.SLOTS, self.run, e.RunResumed(run=self.run))

    async def send(self, first: Sequence[TaskOrder], rest: Iterator[TaskOrder]) -> None:
        await self._send_lot(first)
        while lot := list(islice(rest, LOT)):
            for order in lot:
                await self._refuse_changes(order)
            await self._send_lot(lot)
            await asyncio.sleep(0)  # A lot that was sent before waits for nothing, and Ctrl-C must still be heard.

    async def retries(self) -> list[e.RolloutRequested]:
        """For the failures so far, which alone are held in memory."""
        failed = {it.rollout_id async for it in self._failures() if self._is_latest(it)}
        earlier = requests_of(self._stream, self.run, self._began)
        requests = {it.rollout_id: it async for it in earlier if it.rollout_id in failed} if failed else {}
        return list((await retries_of(self._stream, requests, self._began)).values())

    async def queue(self, requests: Iterable[e.RolloutRequested]) -> None:
        unsent = iter(requests)
        while some := list(islice(unsent, LOT)):
            await send_requests(self._stream, self._queue, some)
            self._note(some)
            self.count += len(some)

    async def _send_lot(self, lot: Sequence[TaskOrder]) -> None:
        archives = {
            key: make
            for order in lot
            if order.archives and any(self._unsent(order))
            for key, make in order.archives.items()
            if self._record.execute("INSERT OR IGNORE INTO archives VALUES (?)", (key,)).rowcount
        }
        await store_archives(self._deployment.blobs, archives)
        await self.queue(request for order in lot for request in self._unsent(order))

    def _unsent(self, order: TaskOrder) -> Iterator[e.RolloutRequested]:
        sql, task = "SELECT 1 FROM rollouts WHERE task = ? AND sample = ?", order.request.task.name
        return (order.sample(it) for it in range(order.samples) if not self._record.execute(sql, (task, it)).fetchone())

    def _note(self, requests: Sequence[e.RolloutRequested]) -> None:
        self._record.executemany(NOTE, [(it.task.name, it.sample, it.retry, it.rollout_id) for it in requests])

    async def _refuse_changes(self, order: TaskOrder) -> None:
        """Hashes can differ by the order of keys alone, so the earlier request has the last word."""
        now, sql = order.request, "SELECT content, topic, offset FROM earlier WHERE task = ?"
        for content, topic, offset in self._record.execute(sql, (now.task.name,)).fetchall():
            if content != _content(now):
                async with aclosing(self._stream.read(topic, 0, Span(offset, offset + 1))) as deliveries:
                    found = [it.data async for it in deliveries if isinstance(it.data, e.RolloutRequested)]
                try:
                    for earlier in found:
                        refuse_difference(earlier, now)
                        refuse_other_work(earlier, now)
                except BadInput as error:
                    raise BadInput(f"{order.source}: {error}") from None

    async def _failures(self) -> AsyncIterator[e.TrajectoryStored]:
        def may_be_one(record: Record) -> bool:
            return b'"failed"' in record.value or b'"dataref"' in record.value

        for partition, span in (await self._stream.spans(topics.RESULTS)).items():
            unread = onwards(self._began, topics.RESULTS, partition, span)
            async for delivery in self._stream.read(topics.RESULTS, partition, unread, may_be_one):
                match delivery.data:
                    case e.TrajectoryStored(run=self.run, status="failed") as result:
                        yield result

    def _is_latest(self, result: e.TrajectoryStored) -> bool:
        sql = "SELECT 1 FROM rollouts WHERE task = ? AND sample = ? AND id = ?"
        return bool(self._record.execute(sql, (result.task, result.sample, result.rollout_id)).fetchone())


def _content(request: e.RolloutRequested) -> bytes:
    return hashlib.sha256(f"{regraded(request)} {request.task.model_dump_json()}".encode()).digest()[:12]
