"""The built-in agent: the task as the first message, and one tool."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from megaflow.domain.rollout.moves import Act, AskModel, Exchange, Move, lack_of_model, observe, stop_after
from megaflow.domain.rollout.steps import Action, Step
from megaflow.schemas.errors import explain
from megaflow.schemas.models import Prompt, Reply, ToolCall
from megaflow.schemas.rollouts import Request

TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": (
            "Run a command in a bash shell. The working folder and variables carry over to the next command. "
            "Commands get no input. When the task is done, reply without calling this tool."
        ),
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The command to run."}},
            "required": ["command"],
        },
    },
}


class Arguments(BaseModel):
    command: str


class Malformed(Exception):
    """What the model is told of a tool call that cannot be run."""


def command_of(call: ToolCall) -> str:
    if call.name != "bash":
        raise Malformed(f"Error: there is no tool named {call.name[:100]!r}. The only tool is 'bash'.")
    try:
        return Arguments.model_validate_json(call.arguments).command
    except ValidationError as error:
        expected = 'a JSON object such as {"command": "ls"}'
        raise Malformed(
            f"Error: the arguments must be {expected} ({explain(error)}). Got: {call.arguments[:500]}"
        ) from None


class Bash:
    def objection(self, request: Request) -> str | None:
        return lack_of_model(request)

    def move(self, request: Request, steps: Sequence[Step]) -> Move:
        reply = steps[-1].reply if steps else None
        if reply is None:
            return AskModel()
        if not reply.tool_calls:
            return stop_after(reply)

        for index in range(next(reversed(steps[-1].actions), -1) + 1, len(reply.tool_calls)):
            try:
                return Act(len(steps), index, command_of(reply.tool_calls[index]), request.action_timeout)
            except Malformed:
                continue
        return AskModel()

    def prompt(self, request: Request, steps: Sequence[Step]) -> Prompt:
        messages: list[dict[str, Any]] = [{"role": "user", "content": request.task.instruction}]
        for step in steps:
            if step.reply:
                _add_step(messages, step.reply, step.actions)
        return Prompt.model_construct(messages=messages, tools=[TOOL], options={})

    def exchanges(self, step: Step) -> list[Exchange]:
        exchanges = []
        for index, call in enumerate(step.reply.tool_calls if step.reply else ()):
            action = step.actions.get(index)
            try:
                arguments = {"command": action.request.command if action else command_of(call)}
                exchanges.append(Exchange(call.id, call.name, arguments, observe(action) if action else None, action))
            except Malformed as error:
                exchanges.append(Exchange(call.id, call.name, {}, str(error), None))
        return exchanges


def _add_step(messages: list[dict[str, Any]], reply: Reply, actions: Mapping[int, Action]) -> None:
    """It runs for all earlier steps at each step, since keeping their messages would cost 1 KB a step of memory."""
    calls: list[dict[str, Any]] = []
    message: dict[str, Any] = {"role": "assistant", "content": reply.content, "tool_calls": calls}
    if reply.reasoning and reply.reasoning_field:
        message[reply.reasoning_field] = reply.reasoning
    if reply.thinking_blocks:
        message["thinking_blocks"] = reply.thinking_blocks
    messages.append(message)

    for index, call in enumerate(reply.tool_calls):
        action = actions.get(index)
        # Servers parse earlier calls' arguments and refuse the whole request if one is not JSON, so those go empty.
        arguments, told = (call.arguments, observe(action)) if action else ("{}", _complaint(call))
        calls.append({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": told})


def _complaint(call: ToolCall) -> str | None:
    try:
        command_of(call)
    except Malformed as error:
        return str(error)
    return None
