"""`replay --execute`: run a rollout's actions again in a new sandbox on this machine, and show where they differ."""

import json
from contextlib import AsyncExitStack
from difflib import unified_diff
from textwrap import indent

from megaflow.cli.terminal import one_line, say, say_json, tell
from megaflow.consumers.environment.hosted_sandbox import open_sandbox
from megaflow.domain.rollout.commands import doing, opening_for_agent
from megaflow.domain.rollout.state import RolloutState
from megaflow.schemas.actions import Outcome
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import ActionExecuted, Execute
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import open_blobs
from megaflow.wiring.sandboxes import choose_runtime
from megaflow.wiring.workers import host_context


async def reexecute(rollout: RolloutState, settings: Settings, as_json: bool) -> int:
    if rollout.is_program:
        raise BadInput(f"{rollout.request.agent} runs its commands itself: `megaflow fork` runs it again up to a step")
    recorded = [unit for unit in rollout.units if unit.outcome]
    opening = opening_for_agent(rollout)
    differing = 0
    async with AsyncExitStack() as stack:
        blobs = await stack.enter_async_context(open_blobs(settings))
        runtime = await choose_runtime(stack, settings, "replay", "replay")
        hosted, _ = await stack.enter_async_context(open_sandbox(host_context(settings, runtime, blobs), opening))
        for unit in recorded:
            command, _ = doing(rollout, unit)
            done = await hosted.perform(command)
            if isinstance(command, Execute) and isinstance(done, ActionExecuted) and isinstance(unit.outcome, Outcome):
                differing += not done.outcome.is_like(unit.outcome)
                (_print_json if as_json else _print)(command, unit.outcome, done.outcome)

    tell(f"ran {len(recorded)} actions again; {differing} differ")
    return 1 if differing else 0


def _print(command: Execute, before: Outcome, now: Outcome) -> None:
    say(f"step {command.step}: {'same' if now.is_like(before) else 'differs'}: {one_line(command.command)[:100]}")
    if before.exit_code != now.exit_code:
        was, is_now = ("a time-out" if it.timed_out else it.exit_code for it in (before, now))
        say(f"  the exit code was {was} and is now {is_now}")
    for line in unified_diff(before.output.splitlines(), now.output.splitlines(), "recorded", "now", lineterm=""):
        say(indent(line, "  "))


def _print_json(command: Execute, before: Outcome, now: Outcome) -> None:
    place = command.model_dump(include={"step", "action", "command"})
    say_json(
        json.dumps(place | {"same": now.is_like(before), "recorded": before.model_dump(), "now": now.model_dump()})
    )
