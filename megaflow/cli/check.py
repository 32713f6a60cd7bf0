"""`tasks check` runs oracle and nop on each task, and prints its verdict."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from megaflow import tasksets
from megaflow.bus.backoff import persist
from megaflow.cli import options as o
from megaflow.cli.report import Report
from megaflow.cli.run import host_kind, run_batch
from megaflow.cli.terminal import one_line, say, say_json, some, tell
from megaflow.client.batches import for_checks
from megaflow.client.submitted_run import SubmittedRun
from megaflow.domain.grading import task_checks
from megaflow.domain.grading.task_checks import CheckedRollout, Verdict
from megaflow.exports import pinning
from megaflow.schemas.errors import BadInput
from megaflow.schemas.folders import expand
from megaflow.schemas.rollouts import digest
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import trajectory_key, work_folder
from megaflow.tasksets import Loaded

Samples = Annotated[
    int | None, Option("--samples", "-n", metavar="N", help="Rollouts of oracle, and of nop. Default: 3.")
]


@o.setting_flags(*o.SELECTION, "grading", *o.WORKERS, "action_timeout", "queue", samples=Samples)
async def check(
    settings: Settings,
    tasks: o.Tasks,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help="For the sound tasks: a .jsonl file, or for Harbor's a folder."),
    ] = None,
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each task.")] = False,
) -> int:
    loaded = list(tasksets.load(tasks, settings.filters, settings.slice))
    path = None if output is None else expand(Path(output))
    if path:
        pinning.refuse_output(path, loaded)
    batch = for_checks(loaded, name, settings, host_kind(settings))
    return await run_batch(batch, settings, retry_failed, as_json, partial(Verdicts, tasks=loaded, output=path))


class Verdicts(Report):
    findings = task_checks.FINDINGS

    def __init__(self, run: SubmittedRun, as_json: bool, tasks: Sequence[Loaded], output: Path | None) -> None:
        super().__init__(run, as_json=False)
        self._verdicts_as_json, self._tasks, self._output = as_json, tasks, output

    def summarise(self) -> None:
        tell(f"{self._run.name}: {len(self._run.results)} of {len(self._run.requests)} rollouts have ended")

    async def conclude(self) -> int:
        rollouts = defaultdict(list)
        for rollout, request in self._run.requests.items():
            rollouts[request.task.name].append(rollout)

        checked = []
        for loaded in self._tasks:
            verdict = await self._judge(loaded, rollouts[loaded.name])
            checked.append((loaded, verdict))
            if self._verdicts_as_json:
                say_json(verdict.model_dump_json())
            else:
                say(_describe(verdict))

        counts = Counter(verdict.verdict for _, verdict in checked)
        show = tell if self._verdicts_as_json else say
        show(f"{self._run.name}: " + ", ".join(f"{count} {word}" for word, count in counts.most_common()))
        if counts["unchecked"]:
            tell(f"to try the unchecked again, run the same command with --name {self._run.name} --retry-failed")
        if self._output:
            sound = [(loaded, verdict) for loaded, verdict in checked if verdict.verdict == "sound"]
            pins = pinning.write(self._output, sound)
            show(f"{self._output}: {len(sound)} of {len(checked)} tasks")
            _warn_of_weak_pins({it.name: pins[it.name] for it, _ in sound if it.task.environment.needs_image})
        return 0 if counts["sound"] == len(checked) else 1

    async def _judge(self, loaded: Loaded, rollouts: Sequence[str]) -> Verdict:
        checked = await asyncio.gather(*map(self._read_rollout, rollouts))
        verdict = task_checks.judge(loaded.task, checked)
        if log := max((rollout.build_log for rollout in checked), key=len):
            blobs = self._run.deployment.blobs
            key = f"{work_folder(self._run.name, 'builds')}/{digest(verdict.task)}.log"
            await persist(blobs.put, key, log.encode())
            return verdict.model_copy(update={"build_log": blobs.locate(key)})
        return verdict

    async def _read_rollout(self, rollout: str) -> CheckedRollout:
        blobs, key = self._run.deployment.blobs, trajectory_key(self._run.name, rollout)
        stored = await persist(blobs.get, key)
        if stored is None:
            raise BadInput(f"{blobs.locate(key)} is missing: this command must share the workers' blob store")
        return CheckedRollout.of(json.loads(stored)["extra"])


def _describe(verdict: Verdict) -> str:
    notes = [verdict.reason and verdict.reason[:300]]
    if derived := verdict.derived:
        counts = map(len, (derived.fail_to_pass, derived.pass_to_pass, derived.flaky))
        notes.append("derived {} FAIL_TO_PASS and {} PASS_TO_PASS, less {} flaky".format(*counts))
    if verdict.verdict == "unbuildable" and verdict.build_log:
        notes.append(f"log: {verdict.build_log}")
    details = "; ".join(filter(None, notes))
    return one_line(f"{verdict.task}: {verdict.verdict}" + (f" ({details})" if details else ""))


def _warn_of_weak_pins(pins: Mapping[str, str | None]) -> None:
    if local := [task for task, image in pins.items() if image and "@" not in image]:
        tell(f"pinned to an image id, which only the engine that checked it has: {some(local)}")
    if unpinned := [task for task, image in pins.items() if not image]:
        tell(f"not pinned, since its rollouts' images differ or its form cannot name one: {some(unpinned)}")
