"""Finding the run or the rollout that a user names, among all logs that the settings reach."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megaflow.domain.rollout.checkpoints import adopt_history
from megaflow.domain.rollout.state import RolloutState
from megaflow.producers.run_names import beginning
from megaflow.projections.index import SHORTEST_PREFIX, near, nearest
from megaflow.projections.monitor import Monitor
from megaflow.projections.stored_rollouts import Offsets, state_of
from megaflow.schemas.base import NAME_PATTERN
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import PRUNED, owner_key, requests
from megaflow.wiring.deployment import every_log, open_blobs
from megaflow.wiring.monitor import caught_up, open_monitor

NAMED = 3


class Found(NamedTuple):
    log: Path | None
    run: str
    rollout: str | None
    """None when the name was the run's."""


async def find(settings: Settings, name: str, *, runs: bool = False, rollouts: bool = False) -> Found:
    """A rollout may be named by the start of its id."""
    name = name.encode(errors="replace").decode()
    matches: dict[str, Found] = {}
    for log in reversed(every_log(settings)):
        async with caught_up(settings, log) as monitor:
            index = monitor.index
            if runs and index.run(name):
                return Found(log, name, None)
            if rollouts and (entry := index.rollout(name)):
                return Found(log, entry.run, name)
            if rollouts and len(name) >= SHORTEST_PREFIX:
                matches |= {it.id: Found(log, it.run, it.id) for it in index.starting_with(name, NAMED)}

    if len(matches) == 1:
        return matches.popitem()[1]
    if matches:
        raise BadInput(f"several rollouts start with {name!r}, such as {', '.join(sorted(matches)[:NAMED])}")

    names: list[str] = []
    for log in reversed(every_log(settings)):
        async with open_monitor(settings, log) as monitor:
            index = monitor.index
            names += [*(index.names() if runs else ()), *(near(name, index.all_ids()) if rollouts else ())]
    raise unknown(settings, " or ".join(["run"] * runs + ["rollout"] * rollouts), name, names)


async def where_to_start(monitor: Monitor, run: str, ids: Iterable[str]) -> Offsets:
    """Where their run began, unless another Kafka client had asked for one of them before that."""
    began = await beginning(monitor.stream, monitor.blobs, run)
    entries = filter(None, map(monitor.index.rollout, ids))
    return began if all(it.request_offset >= began.get((requests(it.queue), 0), 0) for it in entries) else {}


async def find_rollout(settings: Settings, name: str) -> tuple[Found, RolloutState | None]:
    """With its state, if it has started."""
    found = await find(settings, name, rollouts=True)
    rollout = found.rollout or name
    async with open_monitor(settings, found.log) as monitor:
        return found, await state_of(monitor.stream, rollout, await where_to_start(monitor, found.run, [rollout]))


async def inherit_checkpoints(settings: Settings, rollout: RolloutState, step: int) -> None:
    """For this step and later ones. Those of the steps that it took over are in its origin's events, until pruned."""
    origin = rollout.request.origin
    if origin and step <= len(origin.steps):
        with suppress(BadInput):
            if earlier := (await find_rollout(settings, origin.rollout))[1]:
                await inherit_checkpoints(settings, earlier, step)
                adopt_history(rollout, earlier)


async def pruned(settings: Settings, runs: set[str]) -> set[str]:
    async with open_blobs(settings) as blobs:
        return {run for run in runs if re.fullmatch(NAME_PATTERN, run) and await blobs.get(owner_key(run)) == PRUNED}


def unknown(settings: Settings, kind: str, name: str, names: list[str]) -> BadInput:
    close = nearest(name, names)
    hint = f"; the nearest {'are' if close[1:] else 'is'} {', '.join(close)}" if close else ""
    return BadInput(f"there is no {kind} {name!r} in {settings.bus or settings.home}{hint}")
