"""`show` prints a rollout's trajectory for a person to read."""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import Annotated

from typer import Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find_rollout
from megaflow.cli.money import describe_spending
from megaflow.cli.terminal import one_line, say, say_json, tell
from megaflow.domain.rollout.state import Rebuild
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.schemas.rollouts import PREDICTION, Spent
from megaflow.schemas.settings import Settings
from megaflow.schemas.trajectories import Extra, Trajectory, Turn

TESTS_SHOWN = 20


async def show(
    settings: Settings,
    rollout: o.Rollout,
    as_json: Annotated[bool, Option("--json", help="Print its ATIF trajectory so far.")] = False,
) -> int:
    (_, run, rollout_id), state = await find_rollout(settings, rollout)
    if state is None:
        tell(f"the rollout {rollout_id} of the run {run} is still waiting in its queue")
    elif as_json:
        say_json(trajectory_of(state).encode().decode().rstrip())
    else:
        say("\n".join(render(trajectory_of(state))))
    return 0


def render(trajectory: Trajectory) -> Iterator[str]:
    facts, agent = trajectory.extra, trajectory.agent
    yield one_line(f"rollout {trajectory.session_id} of run {facts['run']}: {facts['task']}, sample {facts['sample']}")
    yield one_line(f"agent {agent.name}" + (f" with {agent.model_name}" if agent.model_name else ""))
    if (origin := facts["origin"]) and origin["rollout"].startswith(PREDICTION):
        yield "its patch is from a predictions file"
    elif origin:
        yield one_line(f"its first {origin['steps']} steps are those of the rollout {origin['rollout']}")

    replies = 0
    for turn in trajectory.steps:
        replies += turn.source == "agent"
        yield (
            "\n== "
            + {"agent": f"step {replies}", "system": "system", "user": "user" if replies else "task"}[turn.source]
        )
        yield from _turn(turn)

    if ending := facts["exit"]:
        yield f"\n== the program {'submitted' if ending['submitted'] else 'did not submit'}"
        yield from _quoted(ending["crash"] and ending["outcome"]["output"], "  | ")
        yield from _quoted(ending["submission"], "  : ")
    for name in ("patch", "artifacts", "image"):
        if facts[name]:
            yield one_line(f"== {name}: {facts[name]}")
    yield from _quoted(facts["work"] and facts["work"]["problem"], "  ")
    if facts["verifier"]:
        yield from _verifier(facts["verifier"])
    for incident in facts["incidents"]:
        what = incident.get("detail") or f"step {incident.get('step')} gave another outcome"
        yield one_line(f"== {incident['kind'].replace('_', ' ')} at {incident['time']}: {what}")
    for skipped in facts.get("skipped_checkpoints", ()):
        yield one_line(f"== step {skipped['step']} cannot be restored: {skipped['reason']}")
    for rebuild in facts.get("rebuilds", ()):
        yield one_line(f"== sandbox {rebuild['sandbox']} at {rebuild['time']}: {Rebuild(**rebuild).summary}")
    if cost := describe_spending([Spent(**facts["spent"])], facts["run"]):
        yield f"== {cost}"

    reward = f": reward {facts['reward']:g} ({facts['stop_reason']})" if facts["reward"] is not None else ""
    yield f"\n== {facts['status']}{reward}"
    yield from _quoted(facts["error"], "  ")


def _verifier(verifier: Extra) -> Iterator[str]:
    yield "\n== verifier"
    yield from _quoted(verifier["outcome"]["output"], "  | ")
    unpassed = [f"{status}: {name}" for name, status in verifier["tests"].items() if status != "passed"]
    if len(unpassed) > TESTS_SHOWN:
        unpassed[TESTS_SHOWN:] = [f"and {len(unpassed) - TESTS_SHOWN} more that did not pass"]
    for line in (*unpassed, *verifier["notes"], verifier["problem"]):
        yield from _quoted(line, "  ")
    if verifier["log"]:
        yield one_line(f"== test log: {verifier['log']['location']}")


def _turn(turn: Turn) -> Iterator[str]:
    yield from _quoted(turn.reasoning_content, "  ~ ")
    yield from _quoted(turn.message, "  ")
    observations = list(turn.observation.results if turn.observation else ())
    for call in turn.tool_calls or ():
        malformed = (call.extra or {}).get("malformed_arguments")
        if call.command is not None:
            yield from _quoted(call.command, "  $ ")
        elif not malformed:
            yield from _quoted(f"{call.function_name} {json.dumps(call.arguments, ensure_ascii=False)}", "  > ")
        yield from _quoted(malformed and f"{call.function_name} {malformed}", "  ? ")
        if observations and observations[0].source_call_id == call.tool_call_id:
            yield from _quoted(observations.pop(0).content, "  | ")


def _quoted(text: str | None, margin: str) -> Iterator[str]:
    """The margin keeps such text from passing for one of our own headings."""
    if text and text.strip():
        yield indent(text.rstrip(), margin, lambda _: True)
