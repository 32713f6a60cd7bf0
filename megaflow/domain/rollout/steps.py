"""The record of what an agent has done so far."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cache

from pydantic import BaseModel

from megaflow.schemas.actions import Outcome
from megaflow.schemas.events import ActionRequested
from megaflow.schemas.models import Reply
from megaflow.schemas.programs import Query
from megaflow.schemas.rollouts import PastAction, PastStep
from megaflow.schemas.tokens import Tokens


@dataclass(slots=True)
class Action:
    request: ActionRequested
    outcome: Outcome | None = None
    stage: int = 0


@dataclass(slots=True)
class Step:
    time: str
    reply: Reply | None = None
    """None for an agent that uses no model."""
    seconds: float = 0
    actions: dict[int, Action] = field(default_factory=dict)
    """By tool call. A malformed call has none."""
    model: str | None = None
    """Set when the step comes from another rollout."""
    query: Query | None = None
    """What a program asked."""


def slim(*kept: BaseModel) -> None:
    """Each model has its own set of the fields that it was given, which is a third of a step's memory. These share."""
    for model in kept:
        object.__setattr__(model, "__pydantic_fields_set__", _all_fields(type(model)))


@cache
def _all_fields(kind: type[BaseModel]) -> set[str]:
    return set(kind.model_fields)


def calls_of(steps: Sequence[Step], model: str | None) -> list[Tokens | None]:
    """The steps that a fork took from another model may be in another vocabulary."""
    return [step.reply.tokens if step.reply and step.model in (None, model) else None for step in steps]


def with_new_ids(reply: Reply, used: Set[str], step: int) -> Reply:
    """Some servers number each reply's calls afresh. Claude Code drops a call with a used id, and Qwen renames it."""
    calls, own = [], set()
    for place, call in enumerate(reply.tool_calls):
        is_used = call.id in used or call.id in own
        calls.append(call.model_copy(update={"id": f"{call.id}_{step}_{place}"}) if is_used else call)
        own.add(call.id)
    return reply.model_copy(update={"tool_calls": calls})


def revive(past: PastStep, number: int) -> Step:
    actions = {
        index: Action(ActionRequested(attempt=0, step=number, action=index, **it.model_dump()), it.outcome)
        for index, it in sorted(past.actions.items())
    }
    return Step(past.time, past.reply, past.seconds, actions, past.model, past.query)


def preserve(step: Step, model: str | None) -> PastStep:
    """An action with no outcome is left out, so the rollout that takes this step over asks for it anew."""
    actions = {
        index: PastAction(**action.request.model_dump(), outcome=action.outcome)
        for index, action in step.actions.items()
        if action.outcome
    }
    return PastStep(
        time=step.time,
        model=step.model or model,
        reply=step.reply,
        seconds=step.seconds,
        actions=actions,
        query=step.query,
    )
