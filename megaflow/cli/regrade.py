"""`regrade` grades stored work again as a new run, and says which verdicts changed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from megaflow import tasksets
from megaflow.cli import options as o
from megaflow.cli.lookup import find, pruned, where_to_start
from megaflow.cli.report import Report
from megaflow.cli.run import host_kind, run_batch
from megaflow.cli.terminal import some, tell
from megaflow.client.batches import RequestBatch, new_name
from megaflow.client.regrades import MISSING, Regrade
from megaflow.client.submitted_run import SubmittedRun
from megaflow.producers.forks import regraded
from megaflow.producers.submitter import requests_of
from megaflow.projections.stored_rollouts import events_of, fold_each
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.tasksets import Loaded, predictions
from megaflow.wiring.deployment import connect, open_blobs
from megaflow.wiring.monitor import caught_up


@o.setting_flags(*o.SELECTION, "grading", *o.WORKERS, "queue")
async def regrade(
    settings: Settings,
    flags: dict[str, Any],
    source: Annotated[str, Argument(metavar="RUN|PREDICTIONS", help="A run's name, or a SWE-bench predictions file.")],
    more_tasks: Annotated[list[str] | None, Argument(metavar="TASKS", hidden=True)] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="TASKS...", help="The predictions' tasks, or mended ones for a run.")
    ] = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    as_json: o.ResultLines = False,
) -> int:
    if more_tasks and not tasks:
        raise BadInput("give one run or predictions file, and its tasks after --tasks")
    tasks = [*(tasks or ()), *(more_tasks or ())]  # An option takes one word, so the others arrive as arguments.
    is_file = "/" in source or source.lower().endswith((".json", ".jsonl")) or Path(source).is_file()
    if not tasks and is_file:
        raise BadInput(f"name the tasks that {source} has predictions for, with --tasks")
    if not tasks and flags.keys() & {"filters", "slice"}:
        raise BadInput("--filter and --slice choose among --tasks, so give those too")
    if await pruned(settings, {source}) and not is_file:
        return await run_batch(await _batch_of_pruned_source(settings, source, name), settings, retry_failed, as_json)

    run = new_name("regrade") if name is None else name
    grading = settings.grading if is_file or "grading" in flags else None
    async with open_blobs(settings) as blobs:
        plan = Regrade(run, blobs, grading, host_kind(settings))
        if is_file:
            plan.add_predictions(predictions.read(Path(source)), _load(tasks, settings))
        else:
            await _add_run(plan, settings, source, _load(tasks, settings) if tasks else None)

        left_out = [f"{len(names)} {what}: {some(names)}" for what, names in plan.left_out.items() if names]
        if not plan.requests:
            raise BadInput(f"{source} has nothing to grade: {'; '.join(left_out)}")
        for line in left_out:
            tell(f"left out {line}")
        batch = RequestBatch(run, plan.requests, name is None, plan.archives)
        return await run_batch(batch, settings, retry_failed, as_json, partial(RegradeReport, plan=plan))


def _load(tasks: Sequence[str], settings: Settings) -> dict[str, Loaded]:
    return {loaded.name: loaded for loaded in tasksets.load(tasks, settings.filters, settings.slice)}


async def _add_run(plan: Regrade, settings: Settings, run: str, tasks: Mapping[str, Loaded] | None) -> None:
    async with caught_up(settings, (await find(settings, run, runs=True)).log) as monitor:
        entries = list(monitor.index.rollouts(run))
        waiting = dict.fromkeys(entry.id for entry in entries)
        began = await where_to_start(monitor, run, waiting)
        async for parent in fold_each(events_of(monitor.stream, set(waiting), began=began)):
            plan.add_rollout(parent, tasks)
            del waiting[parent.id]
    plan.left_out["rollouts that have not started"] = list(waiting)
    order = {(entry.group, entry.task, entry.sample): entry.place for entry in entries}
    plan.requests.sort(key=lambda request: order[request.place])  # Neighbours share an image.


async def _batch_of_pruned_source(settings: Settings, source: str, name: str | None) -> RequestBatch:
    """A regrade goes on from its own requests, once the run that it grades has been pruned."""
    if name is None:
        raise BadInput(f"the run {source!r} was pruned, and its events with it")
    async with connect(settings, (await find(settings, name, runs=True)).log) as deployment:
        requests = [request async for request in requests_of(deployment.stream, name)]
    if not all(map(regraded, requests)):
        raise BadInput(f"the run {source!r} was pruned, and {name!r} is no regrade of it")
    tell(f"the run {source!r} was pruned, so {name!r} goes on as it was started")
    return RequestBatch(name, requests, is_new=False)


class RegradeReport(Report):
    def __init__(self, run: SubmittedRun, as_json: bool, plan: Regrade) -> None:
        super().__init__(run, as_json)
        self._plan = plan

    async def conclude(self) -> int:
        run, changed = self._run, set()
        # With a separate verifier, the first sandbox of a regrade is not the one that the agent had.
        alike = {key: request for key, request in run.requests.items() if not request.task.verifier.environment}
        before = {key: image for key, it in alike.items() if (image := self._plan.images.get(regraded(it) or ""))}
        async for again in fold_each(events_of(run.deployment.stream, set(before), began=run.began)):
            if again.opened and again.opened.image not in (None, before[again.id]):
                changed.add(again.request.task.name)
        code = await super().conclude()
        if changed:
            self._print([f"the image has changed for {len(changed)} of the tasks: {some(sorted(changed))}"])
        return code

    def summarise(self) -> None:
        super().summarise()
        run, plan = self._run, self._plan
        if plan.before:
            self._print([self._changes()])
        if missing := len(plan.left_out[MISSING]):
            score = sum(result.reward or 0 for result in run.results.values()) / (len(run.requests) + missing)
            self._print([f"score {score:.3f} if the {missing} {MISSING} count as 0"])

    def _changes(self) -> str:
        moves: Counter[str] = Counter()
        changed = []
        for rollout, result in self._run.results.items():
            parent = regraded(self._run.requests[rollout])
            if parent in self._plan.before and result.reward is not None:
                before = self._plan.before[parent]
                move = "graded for the first time" if before is None else "up" if result.reward > before else "down"
                moves[move] += result.reward != before
                changed += [f"{result.task} ({rollout})"] * (result.reward != before)
        graded = sum(result.reward is not None for result in self._run.results.values())
        text = f"{len(changed)} of {graded} verdicts changed"
        return (
            f"{text} ({', '.join(f'{n} {move}' for move, n in (+moves).items())}): {some(changed)}" if changed else text
        )
