"""`report` prints a run's scores with their intervals, or compares two runs."""

from typing import Annotated

from pydantic import BaseModel
from typer import Argument, Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find
from megaflow.cli.terminal import one_line, print_table, say, say_json
from megaflow.projections.scores import Comparison, Difference, Estimate, Scores, TaskCounts, compare, counts, scores
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.wiring.monitor import caught_up


class Evaluation(BaseModel):
    runs: list[Scores]
    comparison: Comparison | None


async def report(
    settings: Settings,
    run: Annotated[str, Argument(metavar="RUN", help="The run's name.")],
    other: Annotated[
        str | None, Argument(metavar="OTHER", help="A run to compare with it, on the tasks that they share.")
    ] = None,
    ks: Annotated[
        list[int] | None,
        Option(
            "-k",
            metavar="K",
            min=1,
            max=10**9,
            help="Give pass@K, where a pass is a reward of at least 1. May be repeated. "
            "Default: 1, 2, 4 and so on, and all samples.",
        ),
    ] = None,
    as_json: o.Json = False,
) -> int:
    runs = [await _read(settings, name) for name in (run, other) if name is not None]
    comparison = _paired(*runs) if other is not None else None
    evaluation = Evaluation(runs=[scores(it, ks or ()) for it in runs], comparison=comparison)
    if as_json:
        say_json(evaluation.model_dump_json())
        return 0

    for scored in evaluation.runs:
        _print_scores(scored)
    if comparison:
        _print_comparison(comparison)
    say("In brackets: 95% confidence intervals over tasks.")
    return 0


async def _read(settings: Settings, run: str) -> TaskCounts:
    found = await find(settings, run, runs=True)
    async with caught_up(settings, found.log) as monitor:
        return counts(monitor.index, run)


def _paired(run: TaskCounts, other: TaskCounts) -> Comparison:
    if comparison := compare(run, other):
        return comparison
    firsts = "; ".join(f"{it.run} has {it.tasks[0]!r}" for it in (run, other) if it.tasks)
    raise BadInput(f"the runs {run.run!r} and {other.run!r} share no task, and tasks are paired by name: {firsts}")


def _print_scores(run: Scores) -> None:
    how = f", by {run.grading} grading" if run.grading else ""
    say(one_line(f"{run.run}: {_tasks(run.tasks)}, {run.graded} of {run.requested} rollouts graded{how}"))
    rows = [(it.name, *_cells(it.requested), *_cells(it.graded)) for it in run.figures]
    print_table(("", "all requested", "tasks", "graded only", "tasks"), rows)
    say("".join(f"note: {note}\n" for note in run.notes))


def _cells(estimate: Estimate | None) -> tuple[str, str]:
    return (_interval(estimate, ".3f"), str(estimate.tasks)) if estimate else ("-", "0")


def _interval(estimate: Estimate, form: str) -> str:
    return f"{estimate.value:{form}} [{estimate.low:{form}}, {estimate.high:{form}}]"


def _print_comparison(pair: Comparison) -> None:
    say(one_line(f"{pair.other} against {pair.run}, on the {_tasks(pair.requested.tasks)} that they share"))
    rows = [
        (name, *_change(it)) for name, it in (("all requested", pair.requested), ("graded only", pair.graded)) if it
    ]
    print_table(("mean reward", pair.run, pair.other, "difference", "p", "wins", "losses", "ties"), rows)
    if ungraded := pair.requested.tasks - (pair.graded.tasks if pair.graded else 0):
        say(f"left out of graded only: {_tasks(ungraded)} with no graded rollout in one of the runs")
    for alone in pair.left_out:
        names = ", ".join(alone.examples) + (", ..." if alone.tasks > len(alone.examples) else "")
        say(one_line(f"left out: {_tasks(alone.tasks)} that only {alone.run} has: {names}"))

    if pair.moved:
        say("")
        moves = [
            (it.task, f"{it.run_mean:.3f}", f"{it.other_mean:.3f}", f"{it.other_mean - it.run_mean:+.3f}")
            for it in pair.moved
        ]
        print_table(("moved most", pair.run, pair.other, "difference"), moves)
    say("")


def _change(it: Difference) -> tuple[str, ...]:
    means = f"{it.run_mean:.3f}", f"{it.other_mean:.3f}"
    p_value = "<0.0001" if it.p_value < 0.0001 else f"{it.p_value:.4f}"
    return *means, _interval(it, "+.3f"), p_value, *map(str, (it.wins, it.losses, it.ties))


def _tasks(count: int) -> str:
    return f"{count} task" + ("" if count == 1 else "s")
