"""`replay` rebuilds rollouts from their events, and compares them with what their workers stored."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find, where_to_start
from megaflow.cli.reexecute import reexecute
from megaflow.cli.report import describe
from megaflow.cli.show import render
from megaflow.cli.terminal import say, say_json, tell
from megaflow.domain.rollout.fold import decide
from megaflow.domain.rollout.state import RolloutState
from megaflow.domain.rollout.trajectory import result_of, trajectory_of
from megaflow.exports import event_files
from megaflow.infra.blobs import Blobs
from megaflow.projections.stored_rollouts import events_of, fold_each, fold_to_step
from megaflow.schemas.envelope import Event
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import TrajectoryStored
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import RESULTS, ROLLOUTS, result_key, trajectory_key
from megaflow.wiring.monitor import caught_up


@dataclass
class Source:
    events: Callable[[str], AsyncIterable[Event]]
    """By topic."""
    ids: Collection[str]
    blobs: Blobs | None = None
    """Where the workers stored what is to be rebuilt."""


@o.setting_flags("sandbox", "default_image")
async def replay(
    settings: Settings,
    target: Annotated[str, Argument(metavar="RUN|ROLLOUT|FILE", help="What to replay. A file is one of events.")],
    rollout: Annotated[str | None, Option(metavar="ID", help="Only this rollout of the run or the file.")] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="DIR", help="Write what is rebuilt here.")] = None,
    save: Annotated[str | None, Option(metavar="FILE", help="Save the events, to replay them anywhere.")] = None,
    step: Annotated[int | None, Option(metavar="K", help="Stop after this step and print the state.")] = None,
    execute: Annotated[bool, Option("--execute", help="Run the actions again here, and show what differs.")] = False,
    as_json: o.Json = False,
) -> int:
    if output and (step is not None or execute):
        raise BadInput("--output writes whole rollouts, so it does not go with --step or --execute")
    async with _open(settings, target, rollout) as source:
        if save:
            if Path(save).resolve() == Path(target).resolve():
                raise BadInput(f"{save} is the file that is being read")
            count = await event_files.write(Path(save), {topic: source.events(topic) for topic in (ROLLOUTS, RESULTS)})
            tell(f"saved {count} events to {save}")
        if step is None and not execute:
            return await _rebuild(source, Path(output) if output else None, as_json)
        state = await _state(source, step)

    if execute:
        return await reexecute(state, settings, as_json)
    if as_json:
        say_json(trajectory_of(state).encode().decode().rstrip())
    else:
        say("\n".join([*render(trajectory_of(state)), *_inner_state(state)]))
    return 0


@asynccontextmanager
async def _open(settings: Settings, target: str, rollout: str | None) -> AsyncIterator[Source]:
    if (path := Path(target)).is_file():
        known = {
            event.subject async for event in event_files.read(path, ROLLOUTS) if event.data.type.startswith("rollout.")
        }
        ids = _choose(known, rollout, target)
        yield Source(lambda topic: event_files.read(path, topic, ids), ids)
        return

    log, run, one = await find(settings, target, runs=True, rollouts=True)
    async with caught_up(settings, log) as monitor:
        ids = _choose([one] if one else monitor.index.ids(run), rollout, target)
        began = await where_to_start(monitor, run, ids)
        yield Source(lambda topic: events_of(monitor.stream, ids, topic, began), ids, monitor.blobs)


def _choose(ids: Collection[str], prefix: str | None, target: str) -> set[str]:
    chosen = {rollout for rollout in ids if rollout.startswith(prefix or "")}
    if not chosen:
        raise BadInput(f"{target} holds no rollout" + (f" that starts with {prefix!r}" if prefix else ""))
    return chosen


async def _rebuild(source: Source, output: Path | None, as_json: bool) -> int:
    """Each result is checked against the one that was announced, and both files against those that are stored."""
    announced = {it.subject: it.data async for it in source.events(RESULTS) if isinstance(it.data, TrajectoryStored)}
    rebuilt: set[str] = set()
    compared = differing = missing = 0
    async for rollout in fold_each(source.events(ROLLOUTS)):
        if not rollout.ending:
            continue
        run, earlier = rollout.request.run, announced.get(rollout.id)
        trajectory = trajectory_of(rollout).encode()
        result = result_of(rollout, earlier.trajectory if earlier else "", trajectory)
        files = {
            result_key(run, rollout.id): result.model_dump_json().encode(),
            trajectory_key(run, rollout.id): trajectory,
        }
        stored = {key: await source.blobs.get(key) if source.blobs else None for key in files}
        old_result, old_trajectory = stored.values()
        absent = [source.blobs.locate(key) for key in files if stored[key] is None] if source.blobs and earlier else []
        hashed = result_of(rollout, result.trajectory, old_trajectory or trajectory).model_dump_json()
        announcement = earlier.model_dump_json(exclude_unset=True) if earlier else None
        checks: list[tuple[str | bytes, str | bytes | None]]
        checks = [(hashed, announcement), (hashed, old_result), (trajectory, old_trajectory)]
        agreements = [_agrees(new, old) for new, old in checks if old is not None]
        differs = not all(agreements)
        rebuilt.add(rollout.id)
        compared += bool(agreements) and (differs or not absent)
        differing, missing = differing + differs, missing + bool(absent)

        if output:
            _write(output, {key.removeprefix(f"runs/{run}/"): data for key, data in files.items()})
        for place in absent:
            tell(f"{place} is missing")
        if differs:
            tell(f"{rollout.id} differs from what its worker stored")
        if as_json:
            say_json(result.model_dump_json())
        else:
            say(f"{rollout.id}  {describe(result)}")

    eventless = sorted(announced.keys() - rebuilt)
    for rollout_id in eventless:
        tell(f"{rollout_id} has a result, and its events are missing")
    missing += len(eventless)
    unfinished = len(source.ids) - len(rebuilt) - len(eventless)
    verdicts = [f"{differing} differ"] * bool(differing or not missing)
    verdicts += [f"{missing} have files or events missing"] * bool(missing)
    tell(
        f"rebuilt {len(rebuilt)} rollouts{f', {unfinished} not ended' if unfinished else ''}; "
        f"{compared} checked against what their workers stored; {'; '.join(verdicts)}"
    )
    return 1 if differing or missing else 0


def _agrees(new: str | bytes, old: str | bytes) -> bool:
    try:
        return new == old or _holds(json.loads(new), json.loads(old))
    except ValueError:
        return False


def _holds(new: object, old: object) -> bool:
    """What an earlier release stored lacks the fields that were added since."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(key in new and _holds(new[key], value) for key, value in old.items())
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return new == old


def _write(folder: Path, files: dict[str, bytes]) -> None:
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError as error:
        raise BadInput(f"{error.filename or folder}: {error.strerror}") from error


async def _state(source: Source, step: int | None) -> RolloutState:
    if len(source.ids) > 1:
        raise BadInput(f"--step and --execute take one rollout, and there are {len(source.ids)}: give --rollout ID")
    whole = await anext(fold_each(source.events(ROLLOUTS)), None)
    if whole is None:
        raise BadInput("that rollout has not started")
    state = whole if step is None else fold_to_step([event async for event in source.events(ROLLOUTS)], step)
    if state is None:
        raise BadInput(f"--step must be from 0 to {len(whole.steps)} for the rollout {whole.id}")
    return state


def _inner_state(rollout: RolloutState) -> list[str]:
    plan, sandbox = decide(rollout, 0, None), rollout.sandbox
    wanted = [send.data.type for send in plan.sends] + ([f"a model call for step {plan.ask.step}"] if plan.ask else [])
    return [
        f"  after step {len(rollout.steps)} of attempt {rollout.attempt}; the agent's clock is {rollout.clock:.1f} s",
        f"  sandbox {sandbox.number} on host {sandbox.host} has run {sandbox.done} of {len(rollout.units)} actions",
        f"  next: {', '.join(wanted) or 'nothing'}",
    ]
