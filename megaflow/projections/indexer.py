"""Folding events into the index. A batch and its offset are one transaction, so any number of processes may do it."""

import sqlite3
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from operator import attrgetter

from pydantic import ValidationError

from megaflow.bus import Record
from megaflow.bus.stream import Delivery
from megaflow.projections.costs import own_cost
from megaflow.projections.index import SECONDS
from megaflow.projections.timeline import PHASES, PhaseClock, TimelineEvent, unix_time
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.envelope import Event

ERROR_LENGTH = 300
"""What a list shows of an error. The whole is in the result."""
STEPS = frozenset({e.ModelResponded.type, e.ActionRequested.type})
CLOCK = [field.name for field in fields(PhaseClock)]
SET_CLOCK = ", ".join(f"{column} = ?" for column in CLOCK)
ADD_SECONDS = ", ".join(f"{column} = {column} + ?" for column in SECONDS)


class Emptied(Exception):
    """Another process began the index again while this one was reading."""


class Indexer:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self._connection = connection
        self._lock = threading.Lock()
        self._execute("PRAGMA temp_store = MEMORY")  # Or each statement that fires a trigger writes a file.

    def fold(self, position: int, batch: Sequence[Delivery]) -> None:
        """`position` is where the partition stood in the index when its reader set out for this batch."""
        topic, partition, last, *_ = batch[-1].record
        with self._transaction():
            sql = "SELECT ifnull(max(next), 0) FROM positions WHERE topic = ? AND partition = ?"
            (reached,) = self._execute(sql, (topic, partition)).fetchone()
            if reached < position:
                raise Emptied
            fresh = [delivery for delivery in batch if delivery.record.offset >= reached]
            if not fresh:
                return
            if topic == topics.ROLLOUTS:
                self._time([delivery.record for delivery in fresh])
            for record, event, _ in fresh:
                with suppress(OverflowError):  # A number of another client's that is too long for SQLite.
                    if event:
                        self._apply(record, event)
            row = topic, partition, last + 1, fingerprint(batch[-1].record)
            self._execute("INSERT OR REPLACE INTO positions VALUES (?, ?, ?, ?)", row)

    def drop(self, queue: str, below: int) -> None:
        """Forget the rollouts whose requests were pruned."""
        with self._transaction():
            self._execute("DELETE FROM rollouts WHERE queue = ? AND request_offset < ?", (queue, below))
            self._execute("DELETE FROM tallies WHERE count = 0")
            for table in ("runs", "minutes"):
                self._execute(f"DELETE FROM {table} WHERE run NOT IN (SELECT run FROM tallies)")

    def empty(self) -> None:
        with self._transaction():
            for table in ("rollouts", "tallies", "runs", "minutes", "limits", "positions"):
                self._execute(f"DELETE FROM {table}")

    def close(self) -> None:
        """A batch that a cancelled reader left in its thread is finished first."""
        with self._lock:
            self._connection.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._connection:
            self._execute("BEGIN IMMEDIATE")
            yield

    def _apply(self, record: Record, event: Event) -> None:
        time = unix_time(event.time)
        match record.topic, event.data:
            case topic, e.RolloutRequested() as request if topic.startswith(topics.QUEUE_PREFIX):
                self._add(request, topic.removeprefix(topics.QUEUE_PREFIX), record.offset, time)
            case topics.RESULTS, e.TrajectoryStored() as result:
                self._end(event.subject, result, time)
            case topics.SLOTS, e.SlotTaken() as taken:
                rollout = event.subject
                self._execute("UPDATE rollouts SET started = ifnull(started, ?) WHERE id = ?", (time, rollout))
                self._execute("UPDATE rollouts SET status = 'running' WHERE id = ? AND status = 'waiting'", (rollout,))
                self._note_limit(taken.queue, taken.limit)
                self._note_limit("", taken.total)
            case topics.SLOTS, e.QuotaSet() as quota:
                self._execute(
                    "INSERT INTO limits (queue, has_quota) VALUES (?, ?) "
                    "ON CONFLICT (queue) DO UPDATE SET has_quota = excluded.has_quota",
                    (quota.queue or "", quota.concurrency is not None or quota.spend is not None),
                )
            case topics.SLOTS, e.RunPaused(run=run, cause=cause, detail=detail):
                self._execute("UPDATE runs SET paused = ifnull(paused, ?) WHERE run = ?", (f"{cause}: {detail}", run))
            case topics.SLOTS, e.RunResumed(run=run) | e.CancelRequested(run=str(run)):
                self._execute("UPDATE runs SET paused = NULL WHERE run = ?", (run,))

    def _add(self, request: e.RolloutRequested, queue: str, offset: int, time: float | None) -> None:
        """A retry takes the place of the rollout that it retries."""
        sample = request.run, request.task.name, request.group, request.sample
        sql = 'SELECT retry, number, place FROM rollouts WHERE run = ? AND task = ? AND "group" = ? AND sample = ?'
        tries = self._execute(sql, sample).fetchall()
        if any(retry == request.retry for retry, *_ in tries):
            return
        highest, number, place = max(tries, default=(-1, None, None))
        is_latest = request.retry > highest
        if is_latest and tries:
            self._execute("UPDATE rollouts SET is_latest = 0 WHERE number = ?", (number,))

        origin = request.origin.rollout if request.origin else None
        grading = request.grading if request.task.repository else None
        self._execute(
            'INSERT INTO rollouts (run, task, "group", sample, retry, id, is_latest, queue, request_offset, origin, '
            "grading, requested, since, place) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, coalesce(?, (SELECT max(number) + 1 FROM rollouts), 1))",
            (*sample, request.retry, request.rollout_id, is_latest, queue, offset, origin, grading, time, time, place),
        )
        self._execute(
            "INSERT INTO runs (run, agent, model, grading, queue, began) VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (run) DO UPDATE SET grading = excluded.grading WHERE grading IS NULL AND ? IS NOT NULL",
            (request.run, request.agent, request.model, grading, queue, time, grading),
        )

    def _end(self, rollout: str, result: e.TrajectoryStored, time: float | None) -> None:
        """A result that is announced again changes nothing."""
        sql = "SELECT number, run FROM rollouts WHERE id = ? AND status IN ('waiting', 'running')"
        for number, run in self._execute(sql, (rollout,)).fetchall():
            cost, error = own_cost(result.spent), result.error and result.error[:ERROR_LENGTH]
            outcome = result.status, result.reward, result.stop_reason, result.cause, error, result.steps
            self._execute(
                "UPDATE rollouts SET status = ?, reward = ?, stop_reason = ?, cause = ?, error = ?, steps = ?, "
                "cost = ?, is_unpriced = ?, ended = ? WHERE number = ?",
                (*outcome, cost.known, cost.total is None, time, number),
            )
            self._execute("INSERT INTO results VALUES (?, ?)", (number, result.model_dump_json()))
            if time is not None:
                self._execute("UPDATE runs SET ended = max(ifnull(ended, 0), ?) WHERE run = ?", (time, run))
                self._execute(
                    "INSERT INTO minutes VALUES (?, ?, 1, ?) "
                    "ON CONFLICT (run, minute) DO UPDATE SET ended = ended + 1, failed = failed + excluded.failed",
                    (run, int(time // 60), result.status == "failed"),
                )

    def _note_limit(self, queue: str, limit: int | None) -> None:
        self._execute(
            "INSERT INTO limits (queue, setting) VALUES (?, ?) ON CONFLICT (queue) DO UPDATE "
            "SET setting = excluded.setting, is_sure = has_quota IS NOT NULL WHERE has_quota IS NOT 1",
            (queue, limit),
        )

    def _time(self, records: Sequence[Record]) -> None:
        by_rollout: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            by_rollout[record.key].append(record)
        for rollout, its_records in by_rollout.items():
            sql = f"SELECT number, run, {', '.join(CLOCK)} FROM rollouts WHERE id = ?"
            for number, run, *state in self._execute(sql, (rollout,)).fetchall():
                clock = PhaseClock(*state)
                seconds, step = _run_on(clock, its_records)
                span = its_records[0].partition, its_records[0].offset, its_records[-1].offset
                self._execute(
                    f"UPDATE rollouts SET {ADD_SECONDS}, {SET_CLOCK}, phase = ?, partition = ?, "
                    "first_offset = ifnull(first_offset, ?), last_offset = ?, "
                    "steps = CASE WHEN status IN ('waiting', 'running') THEN ifnull(?, steps) ELSE steps END "
                    "WHERE number = ?",
                    (*seconds, *attrgetter(*CLOCK)(clock), clock.phase, *span, step, number),
                )
                self._execute(f"UPDATE runs SET {ADD_SECONDS} WHERE run = ?", (*seconds, run))


def _run_on(clock: PhaseClock, records: Sequence[Record]) -> tuple[list[float], int | None]:
    """The seconds that these events add to each phase, and the last step that they name."""
    seconds, step = dict.fromkeys(PHASES, 0.0), None
    for record in records:
        with suppress(ValidationError):
            mark = TimelineEvent.model_validate_json(record.value)
            step = mark.data.step if mark.type in STEPS else step
            if segment := clock.advance(mark):
                seconds[segment.phase] += segment.end - segment.start
    return list(seconds.values()), step


def fingerprint(record: Record) -> int:
    return zlib.crc32(record.value)
