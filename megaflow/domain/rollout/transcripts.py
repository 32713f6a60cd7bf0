"""A rollout's conversation, in the order in which a person would read it."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from megaflow.domain.rollout import agents
from megaflow.domain.rollout.moves import Exchange
from megaflow.domain.rollout.prompts import Json, text_of
from megaflow.domain.rollout.state import ProgramSegment, RolloutState
from megaflow.domain.rollout.steps import Step
from megaflow.schemas.models import ToolCall
from megaflow.schemas.programs import Query

_object = TypeAdapter(Json)


class InputMessage(NamedTuple):
    """A system's or a user's message."""

    role: str
    text: str


class AgentTurn(NamedTuple):
    step: Step
    exchanges: list[Exchange]


class Transcript(NamedTuple):
    entries: list[InputMessage | AgentTurn]
    tools: list[Json]


def of_built_in(rollout: RolloutState, name: str) -> Transcript:
    agent = agents.AGENTS.get(name) or agents.AGENTS["nop"]
    entries: list[InputMessage | AgentTurn] = []
    ends = [stage.first_step for stage in rollout.stages[1:]] + [len(rollout.steps)]
    for stage, end in zip(rollout.stages, ends, strict=True):
        entries += [InputMessage(it["role"], it["content"]) for it in agent.prompt(stage.request, []).messages]
        entries += [AgentTurn(step, agent.exchanges(step)) for step in rollout.steps[stage.first_step : end]]
    return Transcript(entries, agent.prompt(rollout.request, []).tools)


def of_program(rollout: RolloutState) -> Transcript:
    """A tool's result is seen only in a later call, so one that ended the program has none."""
    entries: list[InputMessage | AgentTurn] = []
    tools: dict[str, Json] = {}
    seen: set[InputMessage] = set()
    unanswered: dict[str, tuple[list[Exchange], int]] = {}
    for query, step in _calls(rollout):
        tools |= {tool["function"]["name"]: tool for tool in query.tools or ()}
        news = max((count for count, it in enumerate(query.messages, 1) if it["role"] == "assistant"), default=0)
        for index, message in enumerate(query.messages):
            told = InputMessage(message["role"], text_of(message))
            if told.role == "tool" and index >= news and (call := unanswered.pop(message["tool_call_id"], None)):
                exchanges, place = call
                exchanges[place] = exchanges[place]._replace(observation=told.text)
            elif told.role in ("system", "user") and (index >= news or told not in seen):
                entries.append(told)
                seen.add(told)
        if step and step.reply:
            exchanges = [_exchange(call) for call in step.reply.tool_calls]
            unanswered |= {exchange.id: (exchanges, place) for place, exchange in enumerate(exchanges)}
            entries.append(AgentTurn(step, exchanges))
    return Transcript(entries or [InputMessage("user", rollout.request.task.instruction)], list(tools.values()))


def _calls(rollout: RolloutState) -> Iterator[tuple[Query, Step | None]]:
    """A call that a limit left unanswered still holds the last observations."""
    for unit in rollout.units:
        if isinstance(unit, ProgramSegment) and isinstance(query := unit.outcome, Query):
            step = rollout.steps[unit.step - 1] if unit.step <= len(rollout.steps) else None
            yield query, step if step and step.query is query else None


def _exchange(call: ToolCall) -> Exchange:
    try:
        arguments = _object.validate_json(call.arguments)
    except ValidationError:
        arguments = {}
    return Exchange(call.id, call.name, arguments, None, None)
