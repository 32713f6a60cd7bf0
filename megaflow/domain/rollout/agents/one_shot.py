"""The built-in agent for models that cannot call tools: one reply, whose first code block is run."""

import re
from collections.abc import Sequence

from megaflow.domain.rollout.agents.checks import Nop
from megaflow.domain.rollout.moves import Act, AskModel, Move, lack_of_model, stop_after
from megaflow.domain.rollout.steps import Step
from megaflow.schemas.rollouts import Request

_BLOCK = re.compile(r"^ *(?P<fence>`{3,})[^`\n]*\n(?P<code>.*?)(?:^ *(?P=fence)|\Z)", re.MULTILINE | re.DOTALL)
"""As in Markdown, a block that is never closed runs to the end of the text."""


def script_of(text: str) -> str:
    block = _BLOCK.search(text.replace("\r\n", "\n"))
    return block["code"].strip() if block else ""


class OneShot(Nop):
    def objection(self, request: Request) -> str | None:
        return lack_of_model(request)

    def move(self, request: Request, steps: Sequence[Step]) -> Move:
        reply = steps[-1].reply if steps else None
        if reply is None:
            return AskModel()
        if not steps[-1].actions and (script := script_of(reply.content)):
            return Act(len(steps), 0, script, request.action_timeout)
        return stop_after(reply)
