"""A run's mean reward and pass@k, and the paired comparison of two runs, with the task as the unit of evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from megaflow.projections.index import RolloutIndex
from megaflow.schemas.repositories import Grading

Floats = NDArray[np.float64]
Bounds = tuple[float, float]

PASS = 1
"""The least reward that counts as a pass."""
TAIL = 0.025
"""The chance that each end of an interval leaves outside."""
TIE = 1e-9
"""Sums of the same rewards in another order differ by less."""
FARTHEST = 1e12
"""A reward that is further from 0 counts as this far, so that no sum overflows."""
LISTED = 10

BY_TASK = f"""
    SELECT NULL, total(status IN ('waiting', 'running')), ifnull(min(reward), 0), ifnull(max(reward), 0), 0
    FROM rollouts WHERE run = ? AND is_latest
    UNION ALL
    SELECT task, count(*), count(reward), total(reward >= {PASS}), total(max(-{FARTHEST}, min(reward, {FARTHEST})))
    FROM rollouts WHERE run = ? AND is_latest GROUP BY task
"""
"""Its first row is of the whole run. One statement sees one state of a run that is going on."""


@dataclass(frozen=True)
class TaskCounts:
    """A run's latest tries, by task. All groups of a task are its samples."""

    run: str
    tasks: list[str]
    unfinished: int
    bounds: Bounds
    """What a reward is taken to lie between: 0 and 1, or further if one did."""
    requested: Floats
    graded: Floats
    passed: Floats
    reward: Floats
    """Summed."""
    grading: Grading | None = None


class Estimate(BaseModel):
    value: float
    low: float
    high: float
    """The ends of its 95% confidence interval."""
    tasks: int


class Figure(BaseModel):
    name: str
    """`mean reward`, or such as `pass@4`."""
    requested: Estimate | None
    """A rollout with no reward counts as 0. None if no task has enough samples."""
    graded: Estimate | None


class Scores(BaseModel):
    run: str
    tasks: int
    requested: int
    graded: int
    unfinished: int
    grading: Grading | None
    """How its patches were graded, if it has any."""
    figures: list[Figure]
    notes: list[str]
    """What a reader must know before trusting the figures."""


class Difference(Estimate):
    """The other run's mean reward less the first run's."""

    run_mean: float
    other_mean: float
    p_value: float
    wins: int
    """Tasks on which the other run did better."""
    losses: int
    ties: int


class Move(BaseModel):
    task: str
    run_mean: float
    other_mean: float


class UnpairedTasks(BaseModel):
    run: str
    tasks: int
    examples: list[str]


class Comparison(BaseModel):
    run: str
    other: str
    requested: Difference
    graded: Difference | None
    """Over the tasks that have a graded rollout in both runs."""
    moved: list[Move]
    """The largest changes, in either direction."""
    left_out: list[UnpairedTasks]
    """The tasks that only one of the runs has."""


def counts(index: RolloutIndex, run: str) -> TaskCounts:
    rows = index.select(BY_TASK, run, run)
    _, unfinished, least, most, _ = next(rows)
    columns = ("requested", "graded", "passed", "reward")
    table = np.fromiter(rows, dtype=[("task", object), *((name, float) for name in columns)])
    sums = {name: table[name] for name in columns}
    bounds = max(min(least, 0), -FARTHEST), min(max(most, PASS), FARTHEST)
    (grading,) = next(index.select("SELECT max(grading) FROM runs WHERE run = ?", run))
    return TaskCounts(run, table["task"].tolist(), int(unfinished), bounds, **sums, grading=grading)


def scores(counts: TaskCounts, ks: Sequence[int] = ()) -> Scores:
    """With no `ks`: the powers of two, and the most samples that a task has."""
    most = int(counts.requested.max(initial=1))
    ks = sorted({*ks} or {most, *(2**power for power in range(most.bit_length()))})
    mean = Figure(name="mean reward", requested=_mean(counts, counts.requested), graded=_mean(counts, counts.graded))
    passes = [
        Figure(name=f"pass@{k}", requested=_pass(counts, counts.requested, k), graded=_pass(counts, counts.graded, k))
        for k in ks
    ]
    return Scores(
        run=counts.run,
        tasks=len(counts.tasks),
        requested=int(counts.requested.sum()),
        graded=int(counts.graded.sum()),
        unfinished=counts.unfinished,
        grading=counts.grading,
        figures=[mean, *passes],
        notes=list(_notes(counts, ks)),
    )


def _mean(counts: TaskCounts, samples: Floats) -> Estimate | None:
    # A task weighs the share of its samples that are counted, which makes both means those of `status`.
    kept = samples > 0
    return estimate(counts.reward[kept] / samples[kept], counts.bounds, (samples / counts.requested)[kept])


def _pass(counts: TaskCounts, samples: Floats, k: int) -> Estimate | None:
    kept = samples >= k
    return estimate(pass_at(k, samples[kept], counts.passed[kept]), (0, 1), (samples / counts.requested)[kept])


def pass_at(k: int, samples: Floats, passed: Floats) -> Floats:
    """The chance that k of a task's samples, drawn without replacement, hold a pass (Chen et al. 2021)."""
    base = samples.max(initial=0) + 1
    kinds, kind_of = np.unique(samples * base + passed, return_inverse=True)
    misses = [
        np.prod(1 - k / np.arange(n - c + 1, n + 1)) if n - c >= k else 0
        for n, c in zip(*divmod(kinds, base), strict=True)
    ]
    chances: Floats = 1 - np.array(misses, dtype=float)[kind_of]
    return chances


def _notes(counts: TaskCounts, ks: Sequence[int]) -> Iterator[str]:
    tasks, requested = len(counts.tasks), int(counts.requested.sum())
    if counts.unfinished:
        yield f"unfinished: {counts.unfinished} of {requested} rollouts have not ended, and count as 0 until they do"
    if ungraded := requested - int(counts.graded.sum()) - counts.unfinished:
        yield f"{ungraded} of {requested} rollouts failed or were cancelled, and count as 0"
    if tasks == 1:
        yield "one task says little about other tasks, however many samples it has"
    if tasks and (least := counts.requested.min()) < (most := counts.requested.max()):
        yield f"tasks have unequal samples, from {least:.0f} to {most:.0f}, and each task counts once"
    for k in ks:
        if short := np.count_nonzero(counts.requested < k):
            yield f"pass@{k} leaves out {short} of {tasks} tasks, which have fewer than {k} samples"
    if (counts.reward != counts.passed).any():
        yield f"some rewards are neither 0 nor 1: a pass is a reward of at least {PASS}"
    if counts.bounds != (0, PASS):
        yield "the mean's interval takes rewards to lie between {:g} and {:g}".format(*counts.bounds)
    if FARTHEST in map(abs, counts.bounds):
        yield f"the mean is not the true one: a reward beyond ±{FARTHEST:g} counts as that"
    if counts.bounds[0] < 0 and (counts.graded < counts.requested).any():
        yield "a rollout with no reward counts as 0, which is more than some graded ones got"


def compare(run: TaskCounts, other: TaskCounts) -> Comparison | None:
    """Pairs tasks by name. None if the runs share no task."""
    places = {task: place for place, task in enumerate(other.tasks)}
    partners = np.array([places.get(task, -1) for task in run.tasks], dtype=int)
    ours = np.flatnonzero(partners >= 0)
    theirs = partners[ours]
    reach = max(run.bounds[1], other.bounds[1]) - min(run.bounds[0], other.bounds[0])

    before, after = (run.reward / run.requested)[ours], (other.reward / other.requested)[theirs]
    if not (requested := difference(before, after, reach)):
        return None

    both = (run.graded[ours] > 0) & (other.graded[theirs] > 0)
    graded = [it.reward[at[both]] / it.graded[at[both]] for it, at in ((run, ours), (other, theirs))]
    largest = np.argsort(-np.abs(after - before), kind="stable")[: min(LISTED, requested.wins + requested.losses)]
    return Comparison(
        run=run.run,
        other=other.run,
        requested=requested,
        graded=difference(graded[0], graded[1], reach),
        moved=[Move(task=run.tasks[ours[at]], run_mean=before[at], other_mean=after[at]) for at in largest],
        left_out=[
            _left_out(it, shared) for it, shared in ((run, ours), (other, theirs)) if len(shared) < len(it.tasks)
        ],
    )


def _left_out(counts: TaskCounts, shared: NDArray[np.int_]) -> UnpairedTasks:
    alone = np.delete(np.arange(len(counts.tasks)), shared)
    return UnpairedTasks(run=counts.run, tasks=len(alone), examples=[counts.tasks[at] for at in alone[:LISTED]])


def difference(before: Floats, after: Floats, reach: float) -> Difference | None:
    """`reach` is the most that a task's mean can change."""
    changes = after - before
    if not (change := estimate(changes, (-reach, reach))):
        return None

    # Ties cannot turn a mean's sign. Without them, changes of ±1 give exactly McNemar's test.
    moves = changes[np.abs(changes) > TIE]
    one_sided = min(_chance_of_no_gain(moves / reach), _chance_of_no_gain(-moves / reach))
    return Difference(
        **dict(change),
        run_mean=before.mean(),
        other_mean=after.mean(),
        p_value=min(1, 2 * one_sided),
        wins=int((moves > 0).sum()),
        losses=int((moves < 0).sum()),
        ties=len(changes) - len(moves),
    )


def _chance_of_no_gain(moves: Floats) -> float:
    means, chances = _pessimistic_mean((moves + 1) / 2, np.ones_like(moves))
    return float(np.interp(0.5, means, chances))


def estimate(values: Floats, bounds: Bounds, weights: Floats | None = None) -> Estimate | None:
    """The mean of one value a task. If each is 0 or 1, the interval is Clopper and Pearson's."""
    if not len(values):
        return None

    least, most = bounds
    weights = np.ones_like(values) if weights is None else weights
    shares = np.clip((values - least) / (most - least), 0, 1)
    below, above = (np.interp(TAIL, *_pessimistic_mean(it, weights)[::-1]) for it in (shares, 1 - shares))
    return Estimate(
        value=np.average(values, weights=weights),
        low=least + below * (most - least),
        high=most - above * (most - least),
        tasks=len(values),
    )


def _pessimistic_mean(shares: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The distribution of the mean of values from 0 to 1, had there been one more task, at 0 (Gaffke's bound).

    That is a Bayesian bootstrap. A beta distribution of its mean and variance stands in for it, so nothing is drawn.
    """
    if not (top := shares.max(initial=0)):
        return np.array([0.0, 0.0]), np.array([0.0, 1.0])

    shares, weights = np.append(shares / top, 0), np.append(weights, weights.max())
    weights = weights / weights.sum()
    mean = np.sum(weights * shares)
    variance = np.sum((weights * (shares - mean)) ** 2) * len(shares) / (len(shares) + 1)
    size = mean * (1 - mean) / variance - 1
    means, chances = _beta(mean * size, (1 - mean) * size)
    return means * top, chances


def _beta(a: float, b: float) -> tuple[Floats, Floats]:
    """Points and the chance of less than each, summed over log-odds, where the density is smooth."""
    odds = np.log(a / b) + np.linspace(-16, 16, 8001) * np.sqrt(1 / a + 1 / a**2 + 1 / b + 1 / b**2)
    logs = -np.logaddexp(0, -odds)
    heights = (a + b) * logs - b * odds
    density = np.exp(heights - heights.max())
    return np.exp(logs), (np.cumsum(density) - density / 2) / density.sum()
