"""Whether a run is healthy, and how fast it goes."""

import time
from dataclasses import dataclass
from typing import Self

from megaflow.dashboard import charts
from megaflow.dashboard.monitors import RECENT_MINUTES, Health, Summary
from megaflow.projections.index import RunSummary

RATE_MINUTES = 5


@dataclass(frozen=True)
class RunHealth:
    run: RunSummary
    state: str
    tone: str
    """The class that gives the state its colour and its sign."""
    trouble: str | None
    rate: float | None
    """Rollouts that end in a minute: lately, or over all of a run that is done."""
    minutes: list[tuple[int, int, int]]
    """The throughput of the last half hour."""

    @classmethod
    def of(cls, summary: Summary, health: Health) -> Self:
        now = time.time()
        minutes = [it for it in summary.recent if it[0] > now // 60 - RECENT_MINUTES]
        return cls(summary.run, *_state(summary.run, health), _rate(summary, now), minutes)

    @property
    def recent(self) -> charts.Throughput:
        now = time.time()
        return charts.throughput(self.minutes, now - (RECENT_MINUTES - 1) * 60, now)

    @property
    def left(self) -> int:
        return self.run.waiting + self.run.running

    @property
    def ended(self) -> int:
        return self.run.requested - self.left


def _state(run: RunSummary, health: Health) -> tuple[str, str, str | None]:
    if not run.waiting + run.running:
        tone = "graded" if run.graded else "failed" if run.failed else "cancelled"
        return "done" if run.graded else tone, tone, None
    if run.paused:
        return "paused", "bad", f"is paused: {run.paused}"
    if health.workers == 0:
        return "no workers", "warning", "is unfinished, and no worker is up"
    if reason := run.waiting and health.held_back.get(run.run):
        return "held back", "warning", f"waits: {reason}"
    return ("running", "running", None) if run.running else ("waiting", "waiting", None)


def _rate(summary: Summary, now: float) -> float | None:
    run = summary.run
    if run.began is None or run.ended is None:
        return None
    if not run.waiting + run.running:
        return 60 * run.requested / max(run.ended - run.began, 1)
    first = now // 60 - RATE_MINUTES
    ended = sum(done for minute, done, _ in summary.recent if minute >= first)
    return 60 * ended / max(now - max(first * 60, run.began), 1)
