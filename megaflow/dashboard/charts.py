"""The figures behind the charts: throughput over time, and how rewards are spread."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from megaflow.projections.index import RolloutIndex

Minutes = Iterable[tuple[int, int, int]]

MOST_COLUMNS = 72
FEWEST_COLUMNS = 30
ROUND_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440)
BINS = 10
GRADED = "FROM rollouts WHERE run = ?1 AND is_latest AND status = 'graded'"


class Column(NamedTuple):
    start: float
    ended: int
    failed: int


class Throughput(NamedTuple):
    columns: list[Column]
    minutes: int
    """In each column."""
    top: int
    """A round number that no column exceeds."""


def throughput(minutes: Minutes, began: float, ended: float) -> Throughput:
    first, last = int(began // 60), int(max(began, ended) // 60)
    least = math.ceil((last - first + 1) / MOST_COLUMNS)
    width = next((it for it in ROUND_MINUTES if it >= least), math.ceil(least / 1440) * 1440)
    first, last = first // width, last // width
    counts = {place: [0, 0] for place in range(first, max(last + 1, first + FEWEST_COLUMNS))}
    for minute, done, failed in minutes:
        count = counts[min(max(minute // width, first), last)]  # Workers' clocks differ.
        count[:] = count[0] + done, count[1] + failed

    most = max(2, *(done for done, _ in counts.values()))
    step = 2 * 10 ** (len(str(most // 4)) - 1)
    columns = [Column(place * width * 60, *count) for place, count in counts.items()]
    return Throughput(columns, width, math.ceil(most / step) * step)


def rewards(index: RolloutIndex, run: str) -> list[tuple[str, int]]:
    """How many graded rollouts have each reward, or if there are many rewards, each tenth of their range."""
    few = list(index.select(f"SELECT reward, count(*) {GRADED} AND reward NOTNULL GROUP BY 1 LIMIT {BINS + 2}", run))
    if len(few) <= BINS + 1:
        return [(f"{reward:.4g}", count) for reward, count in reversed(few)]

    ((least, most),) = index.select(f"SELECT min(0, min(reward)), max(1, max(reward)) {GRADED}", run)
    width = most / BINS - least / BINS
    binned = f"SELECT min(CAST((reward - ?2) / ?3 + 1e-9 AS INTEGER), {BINS - 1}), count(*) {GRADED} GROUP BY 1"
    counts = dict(index.select(binned, run, least, width))
    return [
        (f"{least + at * width:.3g} to {least + (at + 1) * width:.3g}", counts.get(at, 0))
        for at in reversed(range(BINS))
    ]
