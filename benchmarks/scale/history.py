"""Earlier steps for rollouts that wait for their model, written to the log in place of an hour of stepping."""

import json
from collections.abc import Iterator, Sequence

from benchmarks.scale.host import OUTPUT
from benchmarks.scale.model import COMMAND, THOUGHT
from megaflow.bus.stream import Stream
from megaflow.schemas import events as e
from megaflow.schemas.actions import Outcome
from megaflow.schemas.models import Reply, ToolCall, Usage
from megaflow.schemas.topics import ROLLOUTS

TEXT_OF_A_STEP = len(OUTPUT + THOUGHT + COMMAND)
AT_ONCE = 2000


def _events(step: int) -> Iterator[e.Payload]:
    """From the answer to one call until the next is asked for."""
    call = ToolCall(id=f"call-{step - 1}", name="bash", arguments=json.dumps({"command": COMMAND}))
    usage = Usage(prompt_tokens=350 * step, completion_tokens=60)
    yield e.ModelResponded(
        attempt=1, step=step, reply=Reply(content=THOUGHT, tool_calls=[call], usage=usage), seconds=0
    )
    yield e.ActionRequested(attempt=1, step=step, action=0, command=COMMAND, timeout=120)
    yield e.ActionExecuted(sandbox=1, step=step, action=0, outcome=Outcome(output=OUTPUT, exit_code=0, seconds=0))
    yield e.CheckpointStored(sandbox=1, first=step, last=step)
    yield e.ModelRequested(attempt=1, step=step + 1)


async def lengthen(stream: Stream, rollouts: Sequence[str], steps: int) -> None:
    events = [data for step in range(1, steps + 1) for data in _events(step)]
    outgoing = []
    for rollout in rollouts:
        outgoing += [stream.outgoing(ROLLOUTS, rollout, data) for data in events]
        if len(outgoing) >= AT_ONCE:
            await stream.send(outgoing)
            outgoing = []
    await stream.send(outgoing)
