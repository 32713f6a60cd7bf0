"""The statistics of a report, against enumeration, published values and seeded simulation."""

import sqlite3
from contextlib import closing
from importlib.resources import files
from itertools import combinations
from math import comb
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow.projections.index import RolloutIndex
from megaflow.projections.scores import compare, counts, difference, estimate, pass_at, scores

TRIALS = 400
LEAST_COVERAGE = 0.93
"""95%, less twice the standard error of that many trials."""


def run_of(name="run", **tasks):
    """Each sample is a reward, or the status of a rollout that has none."""
    rows = [
        (name, task, sample, *((it, None) if isinstance(it, str) else ("graded", it)))
        for task, samples in tasks.items()
        for sample, it in enumerate(samples)
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript((files("megaflow.projections") / "index.sql").read_text())
        connection.executemany(
            'INSERT INTO rollouts (run, task, sample, status, reward, id, "group", retry, place, is_latest, queue, '
            "request_offset) VALUES (?, ?, ?, ?, ?, hex(randomblob(10)), '', 0, 0, 1, 'default', 0)",
            rows,
        )
        return counts(RolloutIndex(connection), name)


def figures(run, *ks):
    return {figure.name: figure for figure in scores(run, ks).figures}


def ones_and_zeros(ones, zeros):
    return np.array([1.0] * ones + [0.0] * zeros)


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1, 2, "failed"]), min_size=1, max_size=8), min_size=1, max_size=4))
def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_pass(tasks):
    found = figures(run_of(**{f"t{number}": it for number, it in enumerate(tasks)}), *range(1, 9))

    for k in range(1, 9):
        shares = [fmean(1 in draw or 2 in draw for draw in combinations(it, k)) for it in tasks if len(it) >= k]
        figure = found[f"pass@{k}"].requested
        assert (figure and (figure.value, figure.tasks)) == (
            pytest.approx((fmean(shares), len(shares))) if shares else None
        )


def test_pass_at_k_holds_where_binomial_coefficients_overflow_a_float():
    exact = [1 - comb(5000 - passed, 1000) / comb(5000, 1000) for passed in (0, 1, 7, 4500)]

    assert pass_at(1000, np.full(4, 5000.0), np.array([0, 1, 7, 4500.0])) == pytest.approx(exact)


def test_the_default_ks_are_powers_of_two_and_all_samples():
    assert list(figures(run_of(a=[0] * 6))) == ["mean reward", "pass@1", "pass@2", "pass@4", "pass@6"]


def test_rollouts_with_no_reward_count_as_zero_and_are_left_out_of_graded_only():
    run = run_of(a=[1, 1, 0, 0], b=[1, "failed", "cancelled", "running"], c=["waiting"] * 4)
    found = figures(run)

    mean = found["mean reward"]
    assert (mean.requested.value, mean.graded.value) == pytest.approx((3 / 12, 3 / 5))
    assert (mean.requested.tasks, mean.graded.tasks) == (3, 2)
    assert (found["pass@2"].graded.value, found["pass@2"].graded.tasks) == (pytest.approx(5 / 6), 1)
    assert scores(run).notes == [
        "unfinished: 5 of 12 rollouts have not ended, and count as 0 until they do",
        "2 of 12 rollouts failed or were cancelled, and count as 0",
    ]


def test_a_task_counts_once_however_many_samples_it_has():
    found = scores(run_of(often=[1] * 9, once=[0]), [2, 10])

    assert [it.requested and it.requested.value for it in found.figures] == [0.5, 1, None]
    assert found.notes == [
        "tasks have unequal samples, from 1 to 9, and each task counts once",
        "pass@2 leaves out 1 of 2 tasks, which have fewer than 2 samples",
        "pass@10 leaves out 2 of 2 tasks, which have fewer than 10 samples",
    ]


def test_one_task_is_never_certain():
    found = scores(run_of(only=[1] * 500))

    assert all((it.requested.low, it.requested.high) == pytest.approx((0.025, 1), abs=1e-5) for it in found.figures)
    assert "one task says little" in found.notes[0]


def test_rewards_beyond_zero_and_one_widen_the_interval_and_are_named():
    found = scores(run_of(a=[-2], b=[10], c=[10]))

    mean = found.figures[0].requested
    assert (mean.low, mean.value, mean.high) == pytest.approx((-2 + 12 * 0.0943, 6, -2 + 12 * 0.9916), abs=1e-3)
    assert "at least 1" in found.notes[0]
    assert "between -2 and 10" in found.notes[1]


@pytest.mark.filterwarnings("error")
def test_rewards_whose_sum_would_overflow_are_cut_and_named():
    run = run_of(a=[1e308, 1e308], b=[-1e308, -1e308], c=[1e308, "failed"])
    found, change = scores(run), compare(run, run_of(a=[0], b=[0], c=[0])).requested

    mean = found.figures[0].requested
    assert -1e12 < mean.low < mean.value == pytest.approx(1e12 / 6) and mean.value < mean.high < 1e12
    assert change.low < change.value == pytest.approx(-1e12 / 6)
    assert found.figures[1].requested.value == 0.5
    assert any("a reward beyond ±1e+12 counts as that" in note for note in found.notes)


def test_a_failure_that_outscores_a_negative_reward_is_named():
    assert "more than some graded ones got" in scores(run_of(a=[-0.5, "failed"])).notes[-1]
    assert "more than" not in " ".join(scores(run_of(a=[-0.5, 0])).notes + scores(run_of(a=[0, "failed"])).notes)


@pytest.mark.parametrize(
    ("passed", "tasks", "interval"),
    [(81, 263, (0.2527, 0.3676)), (15, 148, (0.0578, 0.1617)), (0, 20, (0, 0.1684)), (1, 29, (0.0009, 0.1776))],
)
def test_single_samples_get_clopper_and_pearsons_interval(passed, tasks, interval):
    found = estimate(ones_and_zeros(passed, tasks - passed), (0, 1))

    assert (found.low, found.high) == pytest.approx(interval, abs=5e-5)


def test_many_tasks_get_the_normal_interval():
    values = np.random.default_rng(0).beta(2, 3, 20_000)
    found = estimate(values, (0, 1))

    assert found.high - found.low == pytest.approx(2 * 1.96 * values.std() / len(values) ** 0.5, rel=0.02)


@pytest.mark.parametrize("tasks", [2, 10, 100])
@pytest.mark.parametrize(("rate", "likeness"), [(0.01, 0.5), (0.1, 20), (0.5, 0.5), (0.5, 20), (0.98, 2)])
def test_intervals_cover_the_true_mean_and_pass_at_k(tasks, rate, likeness):
    """Tasks' chances follow a beta distribution, so samples of one task go together."""
    random, samples = np.random.default_rng(tasks), np.full(tasks, 8.0)
    a, b = rate * likeness, (1 - rate) * likeness

    for k in (1, 4):
        truth = 1 - np.prod([(b + draw) / (a + b + draw) for draw in range(k)])
        runs = random.binomial(8, random.beta(a, b, (TRIALS, tasks))).astype(float)
        found = [estimate(pass_at(k, samples, passed), (0, 1)) for passed in runs]
        assert fmean(it.low <= truth <= it.high for it in found) >= LEAST_COVERAGE


@pytest.mark.parametrize("tasks", [2, 5, 20, 100])
@pytest.mark.parametrize(("worse", "better"), [(0, 1), (0, 0.25), (0.5, 1), (0.125, 0.875), (0.9, 1)])
def test_intervals_cover_at_every_share_of_two_kinds_of_task(tasks, worse, better):
    found = [estimate(np.where(np.arange(tasks) < count, better, worse), (0, 1)) for count in range(tasks + 1)]

    for share in np.linspace(0.002, 0.998, 200):
        covering = [count for count, it in enumerate(found) if it.low <= worse + share * (better - worse) <= it.high]
        assert sum(comb(tasks, it) * share**it * (1 - share) ** (tasks - it) for it in covering) >= 0.95


@pytest.mark.parametrize("tasks", [3, 100])
def test_the_graded_interval_covers_when_tasks_lose_unequal_shares(tasks):
    random = np.random.default_rng(tasks)
    graded = random.integers(1, 9, (TRIALS, tasks))
    passed = random.binomial(graded, random.beta(0.2, 0.6, graded.shape))

    found = [estimate(c / n, (0, 1), n / 8) for c, n in zip(passed, graded, strict=True)]
    assert fmean(it.low <= 0.25 <= it.high for it in found) >= LEAST_COVERAGE


@pytest.mark.parametrize(("tasks", "samples"), [(2, 8), (8, 1), (30, 4), (200, 1)])
@pytest.mark.parametrize(("rate", "mended"), [(0.5, 0), (0.02, 0), (0.5, 0.05), (0.02, 0.9)])
def test_the_difference_is_covered_and_equal_runs_are_seldom_told_apart(tasks, samples, rate, mended):
    """The other run always passes a share of the tasks, and is the same on the rest."""
    random = np.random.default_rng(tasks)
    chances = random.beta(rate, 1 - rate, (TRIALS, tasks))
    better = np.where(random.random(chances.shape) < mended, 1, chances)
    runs = (random.binomial(samples, it) / samples for it in (chances, better))

    found = [difference(before, after, 1) for before, after in zip(*runs, strict=True)]
    assert fmean(it.low <= mended * (1 - rate) <= it.high for it in found) >= LEAST_COVERAGE
    if not mended:
        assert fmean(it.p_value > 0.05 for it in found) >= LEAST_COVERAGE


@pytest.mark.parametrize(("wins", "losses", "ties"), [(7, 1, 13), (1, 7, 0), (6, 0, 500), (86, 150, 1364), (3, 3, 1)])
def test_single_samples_get_mcnemars_exact_p_value(wins, losses, ties):
    before = np.concatenate([np.zeros(wins), ones_and_zeros(losses, ties)])
    found = difference(before, ones_and_zeros(wins, losses + ties), 1)

    tail = sum(comb(wins + losses, heads) for heads in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
    assert found.p_value == pytest.approx(min(1, 2 * tail), rel=1e-3)
    assert (found.wins, found.losses, found.ties) == (wins, losses, ties)


def test_pairing_finds_a_small_gain_that_the_spread_of_tasks_would_hide():
    before = np.linspace(0, 0.9, 200)
    found = difference(before, before + 0.04, 1)

    assert estimate(before + 0.04, (0, 1)).low < estimate(before, (0, 1)).high
    assert 0 < found.low < 0.04 < found.high
    assert found.p_value < 0.01


def test_a_comparison_pairs_by_name_and_says_what_it_left_out():
    old = run_of("old", down=[1, 0], gone=[1], same=[0.1, 0.2], up=[0, 0], void=[1])
    new = run_of("new", added=[0], down=[0, 0, 0], same=[0.15], up=[1], void=["failed"])
    found = compare(old, new)

    both = found.requested
    assert (both.wins, both.losses, both.ties, both.value) == (1, 2, 1, pytest.approx(-0.5 / 4))
    assert (found.graded.tasks, found.graded.value) == (3, pytest.approx(0.5 / 3))
    assert [(it.task, it.other_mean - it.run_mean) for it in found.moved] == [("up", 1), ("void", -1), ("down", -0.5)]
    assert [(it.run, it.tasks, it.examples) for it in found.left_out] == [("old", 1, ["gone"]), ("new", 1, ["added"])]

    swapped = compare(new, old).requested
    assert (swapped.low, swapped.high, swapped.p_value) == pytest.approx((-both.high, -both.low, both.p_value))


def test_runs_that_agree_on_every_task_are_not_certain_to_be_equal():
    found = compare(run_of(a=[1], b=[0]), run_of(a=[1], b=[0]))

    assert (found.requested.p_value, found.moved) == (1, [])
    assert found.requested.low < -0.5 < 0.5 < found.requested.high


def test_runs_with_no_shared_task_have_no_comparison():
    assert compare(run_of(a=[1]), run_of(b=[1])) is None
    assert compare(run_of(), run_of(b=[1])) is None
