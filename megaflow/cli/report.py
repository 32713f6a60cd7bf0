"""What a person, or a program, sees of a run as it goes and when it ends."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from megaflow.cli.money import describe_spending
from megaflow.cli.terminal import console, one_line, say, say_json, tell
from megaflow.client.submitted_run import SubmittedRun
from megaflow.domain.tokens.sequences import merging
from megaflow.projections.status import Tally, tally
from megaflow.projections.stored_rollouts import results_of
from megaflow.schemas.rollouts import Request, Result, Spent
from megaflow.schemas.topics import trajectory_key


class Report:
    findings: frozenset[str] = frozenset()
    """Causes of failure that this command is looking for, so that a streak of them is no reason to stop."""

    def __init__(self, run: SubmittedRun, as_json: bool) -> None:
        self._run = run
        self._as_json = as_json
        self._count = 0
        self._spent: list[Spent | None] = []
        self._bar = Progress(
            TextColumn(run.name, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=len(run.requests))

    @contextmanager
    def showing(self) -> Iterator[None]:
        run = self._run
        tell(f"{run.name}: {len(run.requests)} rollouts" + (f", {len(run.results)} ended earlier" if run.sent else ""))
        for result in run.results.values():
            self.add(result, quietly=True)
        with self._bar:
            yield

    def add(self, result: Result, quietly: bool = False) -> None:
        self._count += 1
        self._bar.advance(self._task)
        if self._as_json:
            say_json(result.model_dump_json())
        elif not quietly:
            tell(f"[{self._count}/{len(self._run.requests)}] {result.rollout_id}  {describe(result)}")

    async def conclude(self) -> int:
        """Once every result is in. Returns the exit code."""
        self._spent = [result.spent for result in [*self._run.results.values(), *await self._earlier_tries()]]
        self.summarise()
        return 0 if all(result.status == "graded" for result in self._run.results.values()) else 1

    async def _earlier_tries(self) -> Iterable[Result]:
        """A retry is not charged for the steps that it took over, so the failure that paid for them must be."""
        requests = self._run.requests.values()
        ids = {Request(**dict(it) | {"retry": retry}).rollout_id for it in requests for retry in range(it.retry)}
        return (await results_of(self._run.deployment.stream, ids, self._run.began)).values()

    def summarise(self) -> None:
        run = self._run
        results = list(run.results.values())
        lines = [f"{run.name}: {headline(tally(run.name, len(run.requests), results))}"]
        lines += sorted({f"grading: {it.grading}" for it in run.requests.values() if it.task.repository})
        if exact := [result for result in results if result.token_exact]:
            counts = sum(it.steps for it in exact), sum(it.training_samples for it in exact), len(exact)
            lines.append(f"token-exact: {merging(*counts)}")
        if cost := describe_spending(self._spent, run.name):
            lines.append(cost)
        examples = {result.cause: result.error for result in results if result.error}
        lines += [f"  {one_line(error)}" for error in examples.values()]
        folder = run.deployment.blobs.locate(trajectory_key(run.name, "x")).rpartition("/")[0]
        lines += [f"trajectories: {folder}"] if results else []
        self._print(lines)

    def _print(self, lines: Sequence[str]) -> None:
        (tell if self._as_json else say)("\n".join(lines))


def describe(result: Result) -> str:
    if result.reward is None:
        return one_line(f"{result.task}: {result.status} {result.error or ''}")[:300]
    steps = f"{result.steps} step" + ("" if result.steps == 1 else "s")
    return one_line(f"{result.task}: reward {result.reward:g} ({result.stop_reason}, {steps})")


def headline(tally: Tally) -> str:
    text = f"score {tally.score:.3f} over {tally.requested} rollouts; {tally.graded} graded"
    if tally.graded_score is not None and tally.graded < tally.requested:
        text += f" (their score {tally.graded_score:.3f})"
    if tally.failed:
        text += f", {tally.failed} failed ({', '.join(f'{count} {cause}' for cause, count in tally.failures.items())})"
    counts = {"cancelled": tally.cancelled, "unfinished": tally.waiting + tally.running}
    return text + "".join(f", {count} {word}" for word, count in counts.items() if count)
