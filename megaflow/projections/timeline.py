"""Where a rollout's time went: each gap between two of its events belongs to one of five phases."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, Field

from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event

Phase = Literal["queue", "start-up", "model", "action", "grading"]
PHASES: tuple[Phase, ...] = get_args(Phase)

LATEST = 2**33
"""A Unix time in the year 2242. One near the end of the calendar cannot be turned into a date."""

ENDINGS = frozenset({e.RolloutGraded.type, e.RolloutFailed.type, e.RolloutCancelled.type})

# A phase is told by the event that ends it, since no event begins grading or a program's own work.
# Any other event ends the phase that the rollout was thought to be in.
ENDS: dict[str, Phase] = {
    e.ModelRequested.type: "model",
    e.ActionRequested.type: "action",
    e.ActionExecuted.type: "action",
    e.ProgramExited.type: "action",
    e.StageStarted.type: "grading",
    e.WorkCollected.type: "grading",
    e.VerifierFinished.type: "grading",
    e.RolloutGraded.type: "grading",
}
BEGINS: dict[str, Phase] = {
    e.ModelRequested.type: "model",
    e.ActionRequested.type: "action",
    e.ProgramExited.type: "grading",
    e.WorkCollected.type: "grading",
    e.VerifierFinished.type: "grading",
}
SANDBOX: dict[str, Phase | None] = {e.EnvLost.type: "start-up", e.EnvReady.type: None}


class Segment(NamedTuple):
    phase: Phase
    start: float
    end: float


class Unread(BaseModel):
    """An object of which only the presence matters."""


class ReplyOutline(BaseModel):
    tool_calls: list[Unread] = []


class Outline(BaseModel):
    step: int | None = Field(default=None, ge=0, le=10**9)
    sandbox: Annotated[int, Field(ge=0, le=10**9)] | str | None = None
    """Its number, or in a request its kind."""
    query: Unread | None = None
    reply: ReplyOutline | None = None


class TimelineEvent(BaseModel):
    """The little of an event that a timeline needs, which is much quicker to read than all of it."""

    type: str
    time: str | None = None
    data: Outline = Outline()

    @classmethod
    def of(cls, event: Event) -> Self:
        data = Outline.model_validate(event.data, from_attributes=True)
        return cls(type=event.data.type, time=event.time, data=data)


@dataclass(slots=True)
class PhaseClock:
    since: float | None = None
    awaited: Phase | None = "queue"
    """The phase that its sandbox is in, until that is ready. The model is asked meanwhile."""
    due: Phase = "start-up"
    """What most likely goes on once it is."""
    action_step: int | None = None
    """The step of the last action that was requested. An outcome for any other is from a replay."""
    placed: int | str | None = None
    """The last sandbox that was placed. A placement may be sent again, and a new attempt's follows no loss."""
    course: Literal["", "asking", "program", "collected", "ended"] = ""
    """What its events have shown so far: a built-in agent asks a model, a program does, or the agent is done."""

    @property
    def phase(self) -> Phase:
        return "grading" if self.course == "collected" else self.awaited or self.due

    def advance(self, mark: TimelineEvent) -> Segment | None:
        """The gap that this event ends. Workers' clocks differ, so time is never let run backwards."""
        time = unix_time(mark.time)
        if time is None or self.course == "ended":
            return None
        start = time if self.since is None else self.since
        segment = Segment(self._ended_by(mark), start, max(start, time))
        self.since, self.due = segment.end, self._due_after(mark)
        if mark.type != e.EnvPlaced.type:
            self.awaited = SANDBOX.get(mark.type, self.awaited)
        elif self.awaited or mark.data.sandbox != self.placed:
            self.awaited, self.placed = "start-up", mark.data.sandbox

        if mark.type in ENDINGS:
            self.course = "ended"
        elif mark.type == e.WorkCollected.type:
            self.course = "collected"
        elif mark.type == e.ModelRequested.type and self.course in ("", "asking"):
            self.course = "program" if mark.data.query else "asking"
        elif mark.type == e.ActionRequested.type:
            self.action_step = mark.data.step
        return segment

    def _ended_by(self, mark: TimelineEvent) -> Phase:
        if mark.type in (e.ModelResponded.type, e.ModelFailed.type):
            return "model"
        if self.awaited or self.course == "collected":
            return self.phase
        if self._is_replay(mark):
            return "start-up"
        if mark.data.query:
            return "action" if self.course else "start-up"
        return ENDS.get(mark.type, self.due)

    def _due_after(self, mark: TimelineEvent) -> Phase:
        if mark.type == e.ModelResponded.type:
            is_last = mark.data.reply and not mark.data.reply.tool_calls and self.course != "program"
            return "grading" if is_last else "action"
        if mark.type == e.ActionExecuted.type and not self._is_replay(mark):
            return "model" if self.course else "grading"
        return BEGINS.get(mark.type, self.due)

    def _is_replay(self, mark: TimelineEvent) -> bool:
        return mark.type == e.ActionExecuted.type and (self.due, self.action_step) != ("action", mark.data.step)


def segments(events: Iterable[Event]) -> list[Segment]:
    """From a rollout's request and its events, in order. Neighbours of one phase are joined."""
    clock = PhaseClock()
    found: list[Segment] = []
    for event in events:
        segment = clock.advance(TimelineEvent.of(event))
        if segment and found and found[-1].phase == segment.phase:
            found[-1] = found[-1]._replace(end=segment.end)
        elif segment and segment.end > segment.start:
            found.append(segment)
    return found


def unix_time(time: str | None) -> float | None:
    """Another client's event may have no time, an absurd one, or one with no zone, which is taken as UTC."""
    try:
        moment = datetime.fromisoformat(time or "")
    except ValueError:
        return None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds if 0 <= seconds < LATEST else None
