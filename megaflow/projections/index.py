"""Questions that the index answers. It is one SQLite file, which `indexer` fills from the topics."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

from megaflow.projections.status import Tally
from megaflow.projections.timeline import PHASES, Phase
from megaflow.schemas.repositories import Grading
from megaflow.schemas.rollouts import Result, Status

SECONDS = tuple(f"in_{phase.replace('-', '_')}" for phase in PHASES)
PAGE = 1000
SHORTEST_PREFIX = 4
"""How much of a rollout's id may stand for it."""


class RunSummary(Tally):
    agent: str
    model: str | None
    grading: Grading | None
    """How its patches are graded, if it has tasks with a repository."""
    queue: str
    began: float | None
    ended: float | None
    """When its last result so far came."""
    steps: int
    """Of its rollouts that have ended. This and the following count failures that were tried again too."""
    cost: float
    """The dollars that are known, without idle time."""
    unpriced: int
    """How many results lack a price for their tokens or their sandboxes."""
    seconds: dict[Phase, float]


@dataclass(frozen=True, slots=True)
class RolloutEntry:
    """A rollout, as `index.sql` describes it."""

    id: str
    run: str
    group: str
    task: str
    sample: int
    retry: int
    place: int
    is_latest: bool
    queue: str
    request_offset: int
    origin: str | None
    grading: Grading | None
    status: Status | Literal["waiting", "running"]
    reward: float | None
    stop_reason: str | None
    cause: str | None
    error: str | None
    steps: int
    cost: float | None
    is_unpriced: bool
    requested: float | None
    started: float | None
    ended: float | None
    phase: Phase
    since: float | None
    partition: int | None
    first_offset: int | None
    last_offset: int | None
    seconds: dict[Phase, float]


COLUMNS = ", ".join([*(f'"{field.name}"' for field in fields(RolloutEntry)[:-1]), *SECONDS])


class QueueLoad(NamedTuple):
    waiting: int
    running: int
    oldest: float | None
    """When the first of those that wait was requested."""


class RolloutIndex:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def select(self, sql: str, *parameters: object) -> Iterator[Any]:
        return self._connection.execute(sql, parameters)

    def entries(self, clauses: str, *parameters: object) -> list[RolloutEntry]:
        """`clauses` are all that follows WHERE."""
        rows = self.select(f"SELECT {COLUMNS} FROM rollouts WHERE {clauses}", *parameters)
        return [RolloutEntry(*row[: -len(PHASES)], seconds=_by_phase(row)) for row in rows]  # type: ignore[misc]

    def names(self) -> list[str]:
        """Of the runs, oldest first."""
        return [name for (name,) in self.select("SELECT run FROM runs ORDER BY ifnull(began, 0), rowid")]

    def runs(self) -> list[RunSummary]:
        return [run for name in self.names() if (run := self.run(name))]

    def run(self, name: str) -> RunSummary | None:
        described = ("agent", "model", "grading", "queue", "began", "ended", "paused")
        rows = list(self.select(f"SELECT {', '.join(described + SECONDS)} FROM runs WHERE run = ?", name))
        if not rows:
            return None
        statuses, causes = Counter[str](), Counter[str]()
        total, steps, cost, unpriced = 0.0, 0, 0.0, 0
        sql = "SELECT is_latest, status, cause, count, reward, steps, cost, unpriced FROM tallies WHERE run = ?"
        for is_latest, status, cause, count, reward, *spent in self.select(f"{sql} AND count", name):
            steps, cost, unpriced = steps + spent[0], cost + spent[1], unpriced + spent[2]
            if is_latest:
                statuses[status] += count
                causes[cause] += count if cause else 0
                total += reward
        facts = dict(zip(described, rows[0], strict=False)) | dict(Tally.of_counts(name, statuses, +causes, total))
        facts["paused"] = rows[0][described.index("paused")]
        return RunSummary(**facts, steps=steps, cost=round(cost, 9), unpriced=unpriced, seconds=_by_phase(rows[0]))

    def rollouts(self, run: str) -> Iterator[RolloutEntry]:
        """Each in its latest try, in the order of their first requests. They are read a page at a time."""
        after = 0
        while page := self.entries("run = ? AND is_latest AND place > ? ORDER BY place LIMIT ?", run, after, PAGE):
            yield from page
            after = page[-1].place

    def first_failure(self, run: str, cause: str) -> RolloutEntry | None:
        clauses = "run = ? AND status = 'failed' AND cause = ? AND is_latest ORDER BY place LIMIT 1"
        return next(iter(self.entries(clauses, run, cause)), None)

    def all_ids(self) -> Iterator[str]:
        return (it for (it,) in self.select("SELECT id FROM rollouts"))

    def ids(self, run: str) -> list[str]:
        """Of every try, in the order of their requests."""
        return [it for (it,) in self.select("SELECT id FROM rollouts WHERE run = ? ORDER BY number", run)]

    def rollout(self, rollout: str) -> RolloutEntry | None:
        return next(iter(self.entries("id = ?", rollout)), None)

    def starting_with(self, prefix: str, limit: int) -> list[RolloutEntry]:
        return self.entries("id >= ? AND id < ? ORDER BY id LIMIT ?", prefix, prefix + "~", limit)

    def result(self, rollout: str) -> Result | None:
        rows = list(self.select("SELECT result FROM rollouts JOIN results USING (number) WHERE id = ?", rollout))
        return Result.model_validate_json(rows[0][0]) if rows else None

    def tries(self, entry: RolloutEntry) -> list[RolloutEntry]:
        clauses = 'run = ? AND task = ? AND "group" = ? AND sample = ? ORDER BY retry'
        return self.entries(clauses, entry.run, entry.task, entry.group, entry.sample)

    def derived_from(self, rollout: str) -> list[RolloutEntry]:
        return self.entries("origin = ? ORDER BY number LIMIT ?", rollout, PAGE)

    def throughput(self, run: str) -> list[tuple[int, int, int]]:
        """For each minute in which any did, how many rollouts ended, and how many of those failed."""
        return list(self.select("SELECT minute, ended, failed FROM minutes WHERE run = ? ORDER BY minute", run))

    def queues(self, run: str | None = None) -> dict[str, QueueLoad]:
        """With `run`, only the queues that it has used, and only its rollouts in the counts."""
        sql = """
            SELECT queue, sum(count * (status = 'waiting')), sum(count * (status = 'running')), (
                SELECT requested FROM rollouts INDEXED BY waiting
                WHERE queue = tallies.queue AND status = 'waiting' ORDER BY request_offset LIMIT 1
            ) FROM tallies WHERE count AND run = ifnull(?, run) GROUP BY queue ORDER BY queue
        """
        return {queue: QueueLoad(*load) for queue, *load in self.select(sql, run)}


def near(text: str, ids: Iterable[str]) -> list[str]:
    """Those that one slip could turn into this text, for `nearest` to rank: a slip spares its start or its end."""
    start, end = text[:SHORTEST_PREFIX].lower(), text[-SHORTEST_PREFIX:].lower()
    return [it for it in ids if it.startswith(start) or end in it] if len(text) >= SHORTEST_PREFIX else []


def nearest(name: str, names: Iterable[str]) -> list[str]:
    """Up to three, in any letter case. A name may be only the start of one, as a rollout's id often is."""
    wanted = name.lower()[:200]
    scores = {
        it: max(SequenceMatcher(None, wanted, part).ratio() for part in (it.lower(), it.lower()[: max(len(wanted), 6)]))
        for it in names
    }
    best = max(scores.values(), default=0)
    return sorted((it for it in scores if scores[it] >= max(0.6, best - 0.05)), key=lambda it: -scores[it])[:3]


def _by_phase(row: tuple[Any, ...]) -> dict[Phase, float]:
    return dict(zip(PHASES, row[-len(PHASES) :], strict=True))
