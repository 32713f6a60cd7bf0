"""`shell` opens a terminal in a copy of a rollout's sandbox, as it was after one of its steps."""

import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from megaflow.cli import options as o
from megaflow.cli import terminal_relay
from megaflow.cli.sandbox_copies import find_checkpointed, own_host
from megaflow.cli.terminal import one_line, say, tell
from megaflow.consumers.environment.hosted_sandbox import HostContext, PreparedSandbox, open_sandbox
from megaflow.domain.rollout.checkpoints import points_up_to
from megaflow.domain.rollout.commands import doing, opening_for_agent
from megaflow.domain.rollout.file_changes import units_by_the_end_of
from megaflow.domain.rollout.state import RolloutState
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.sandboxes import Sandbox
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import RestorePoint
from megaflow.schemas.settings import Settings


@o.setting_flags("sandbox", "default_image")
async def shell(
    settings: Settings,
    rollout: o.Rollout,
    step: Annotated[int | None, Option(metavar="K", help="0 is before the first. Default: the last.")] = None,
) -> int:
    state = await find_checkpointed(settings, rollout, step, first=0)
    step = len(state.steps) if step is None else step
    units = units_by_the_end_of(state, step)
    points = _points_to_try(state, units)
    async with AsyncExitStack() as stack:
        host = await own_host(stack, settings, state.request.task.environment, points[0].checkpoint if points else None)
        pipes = stack.enter_context(terminal_relay.pipes(host.sockets))
        sandbox = await _open_copy(stack, host, state, units, points, pipes)
        if sys.stdin.isatty():
            tell(f"a copy of the rollout {state.id} after step {step}; it is removed when you exit")
            return await terminal_relay.attach(sandbox, pipes, f"step {step}")

        script = await terminal_relay.read_input()
        outcome = await sandbox.run(script, terminal_relay.FOR_EVER)
        if outcome.output:
            say(outcome.output.removesuffix("\n"))
        return outcome.exit_code or 0


def _points_to_try(rollout: RolloutState, units: int) -> list[RestorePoint]:
    """To look at a moment, its own files matter more than a process that only a replay would bring back."""
    points = points_up_to(rollout, units)[0][::-1]
    record = (rollout.checkpoints.history or {}).get(units)
    if record and record.checkpoint and record.problem:
        tell(one_line(f"the copy may lack more than files: {record.problem}"))
        points.insert(0, RestorePoint(units=units, checkpoint=record.checkpoint.model_copy(update={"obstacle": None})))
    return points


async def _open_copy(
    stack: AsyncExitStack, host: HostContext, rollout: RolloutState, units: int, points: list[RestorePoint], pipes: Path
) -> Sandbox:
    opened: list[Sandbox] = []

    async def prepare(own: AsyncExitStack, _: HostContext, opening: e.Open) -> PreparedSandbox:
        opened.append(await host.runtime.open(opening.environment, host.pack, {terminal_relay.FOLDER: pipes}))
        own.push_async_callback(opened[-1].close)
        return PreparedSandbox(opened[-1], None)

    for point in [*points, None]:
        rest = rollout.units[point.units if point else 0 : units]
        if rest and rollout.is_program:
            break
        opening = opening_for_agent(rollout, point).model_copy(update={"agent": None})
        try:
            hosted, _ = await stack.enter_async_context(open_sandbox(host, opening, prepare))
        except NoCheckpoint as problem:
            tell(one_line(f"a checkpoint could not be restored: {problem}"))
            continue
        for command in point.checkpoint.processes if point else ():
            tell(one_line(f"started again: {command}"))
        if rest:
            tell(f"no checkpoint holds the last {len(rest)} of its actions, so they are run again")
        for unit in rest:
            await hosted.perform(doing(rollout, unit)[0])
        return opened[-1]
    raise BadInput(f"that step has no checkpoint to restore, and only {rollout.request.agent} can run its commands")
