"""A rollout's state. `fold` says how events change it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from megaflow.domain.rollout.steps import Action, Step
from megaflow.schemas import events as e
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.programs import Exit, Query
from megaflow.schemas.rollouts import Request, RestorePoint, StopReason, Work
from megaflow.schemas.tasks import Environment

NO_SLOT = -1

Ending = e.RolloutGraded | e.RolloutFailed | e.RolloutCancelled


@dataclass(slots=True)
class ProgramSegment:
    """A program's run from its start, or from an answer, to its next call or its exit."""

    stage: int
    step: int
    """The one that its next call is."""
    timeout: float
    is_first: bool
    outcome: Query | Exit | None = None


@dataclass(slots=True)
class StageTransition:
    """From one stage to the next."""

    stage: int
    outcome: e.StageStarted | None = None


WorkUnit = Action | ProgramSegment | StageTransition
"""Something done in a sandbox, which a rebuild has to do again unless a checkpoint holds it."""


@dataclass(slots=True)
class SandboxState:
    number: int
    host: str | None = None
    ready: bool = False
    done: int = 0
    """How many of the rollout's units of work it has done. While that is not all of them, it is being rebuilt."""
    instance: str | None = None
    price: float | None = None
    since: str = ""
    until: str = ""
    """The time of the last event that counted while it was the rollout's sandbox."""
    is_restored: bool = False
    """It started from a checkpoint and has done nothing new since, so a fault in it may be the checkpoint's."""
    recorded: int | None = None
    """How many units its host has reported on, with a checkpoint or without. None if it takes no checkpoints."""
    checkpoint: Checkpoint | None = None
    """Its latest."""


class Incident(NamedTuple):
    """A lost sandbox, or a replay that differed, for the trajectory."""

    time: str
    data: e.EnvLost | e.ActionExecuted | e.ModelRequested | e.ProgramExited


class Rebuild(NamedTuple):
    """How a new sandbox came to hold the work of earlier steps, for the trajectory."""

    time: str
    sandbox: int
    restored_step: int | None
    """The step whose checkpoint it restored, if any."""
    processes: list[str]
    """The command lines that were started again."""
    replayed: int
    """How many units it had to do again."""
    reason: str | None
    """Why it had to."""

    @property
    def summary(self) -> str:
        parts = [] if self.restored_step is None else [f"restored the checkpoint of step {self.restored_step}"]
        parts += [f"started `{command}` again" for command in self.processes]
        if self.replayed:
            parts.append(f"replays {self.replayed:,} action{'s' * (self.replayed > 1)} ({self.reason})")
        return ", ".join(parts)


class SkippedCheckpoint(NamedTuple):
    """The first of a row of steps that cannot be restored, for the trajectory."""

    step: int
    reason: str


class UnitRecord(NamedTuple):
    """What is known of the sandbox after one unit of work."""

    checkpoint: Checkpoint | None
    is_new: bool = False
    """The checkpoint was taken after this very unit, so its changes are this unit's."""
    problem: str | None = None
    """Why it cannot be restored."""


@dataclass(slots=True)
class CheckpointState:
    """Those of one attempt."""

    points: list[RestorePoint] = field(default_factory=list)
    """At most two. A new sandbox tries the last."""
    problem: str | None = None
    """Why the latest work is in none of them."""
    history: dict[int, UnitRecord] | None = None
    """By the number of units done. An agent worker does not need it, and keeps none."""


@dataclass(slots=True)
class StageState:
    request: Request
    """With this stage's instruction, verifier and solution as its task's."""
    first_step: int = 0
    """How many steps came before it."""
    clock: float = 0
    """The rollout's, when it began."""
    overflow: str | None = None
    """What the model's server said of a prompt that did not fit."""
    refusal: str | None = None
    """What it said of a call that the policy is to blame for."""
    verifier: e.VerifierFinished | None = None


@dataclass(slots=True)
class ModelCalls:
    """What the rollout has asked of its model, and what that cost."""

    asked: int = 0
    """The last step for which the log shows that the model was asked."""
    cost: float = 0
    """Of the replies in `steps`, which is what `max_cost` limits."""
    paid: dict[str, float | None] = field(default_factory=dict)
    """The cost of each answer that a model gave it, used or not, by the id of its event."""
    call_ids: set[str] = field(default_factory=set)
    """The ids that a program has been given for the tool calls in `steps`."""


@dataclass(slots=True)
class RecoveryState:
    """The sandboxes that it has left, and what is being done about their faults."""

    abandoned: list[SandboxState] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """The causes of the sandboxes lost since the last new unit of work."""
    wrecked: bool = False
    """The last sandbox became unusable, and the rebuild will show whether the agent's actions did that."""
    suspected_wreck: StopReason | None = None
    """What the agent seems to have wrecked. An untouched sandbox is being graded, to see if the fault is ours."""
    avoids_checkpoints: bool = False
    """Restored sandboxes used up its tries, which a checkpoint may have caused. It gets as many again by replay."""
    incidents: list[Incident] = field(default_factory=list)
    rebuilds: list[Rebuild] = field(default_factory=list)
    skipped_checkpoints: list[SkippedCheckpoint] = field(default_factory=list)


@dataclass(slots=True)
class RolloutState:
    request: Request
    started: str
    is_program: bool = False
    slot: int = NO_SLOT
    is_readmitted: bool = False
    """It was asked for again, and given another slot, between the freeing of its first and its closing."""
    attempt: int = 1
    stages: list[StageState] = field(default_factory=list)
    """Those that have begun."""
    steps: list[Step] = field(default_factory=list)
    units: list[WorkUnit] = field(default_factory=list)
    clock: float = 0
    """The time that the agent's own model calls and actions took. Queues, back-offs and rebuilds are not in it."""
    calls: ModelCalls = field(default_factory=ModelCalls)
    work: Work | None = None
    sandbox: SandboxState = field(default_factory=lambda: SandboxState(1))
    opened: e.EnvReady | None = None
    """What its first sandbox reported."""
    recovery: RecoveryState = field(default_factory=RecoveryState)
    checkpoints: CheckpointState = field(default_factory=CheckpointState)
    tests_want_network: bool = False
    verdict: Ending | None = None
    """The ending that the events so far call for."""
    ending: Ending | None = None
    ended: str = ""
    closed: bool = False

    @property
    def id(self) -> str:
        return self.request.rollout_id

    @property
    def stage(self) -> StageState:
        return self.stages[-1]

    @property
    def verifier(self) -> e.VerifierFinished | None:
        return self.stage.verifier

    @property
    def is_at_grader(self) -> bool:
        """Whether its sandbox is the fresh one that grades its work."""
        return bool((self.work or self.recovery.suspected_wreck) and self.request.task.grader)

    @property
    def is_for_the_agent(self) -> bool:
        """Otherwise its sandbox only grades: the agent's work, or nothing, as a control for a suspected wreck."""
        return not (self.is_at_grader or self.recovery.suspected_wreck)

    @property
    def environment(self) -> Environment:
        task, suite = self.request.task, self.request.task.verifier.suite
        if not (task.grader and self.is_at_grader):
            return task.environment
        is_online = suite and suite.network and (self.request.grading == "official" or self.tests_want_network)
        return task.grader.model_copy(update={"network": True}) if is_online else task.grader

    @property
    def next_unit(self) -> WorkUnit | None:
        """What the sandbox has yet to do, for the first time or again."""
        units = [] if self.is_at_grader else self.units
        if self.recovery.suspected_wreck:
            units = [unit for unit in units if isinstance(unit, StageTransition)]
        return units[self.sandbox.done] if self.sandbox.done < len(units) else None

    @property
    def is_touched(self) -> bool:
        """Whether the agent has had a chance to change anything."""
        has_acted = any(
            isinstance(it, Action) or (isinstance(it, ProgramSegment) and not it.is_first) for it in self.units
        )
        return has_acted or bool(self.request.origin and self.request.origin.work)

    def has_submitted(self, stop_reason: str) -> bool:
        last, origin = self.last_message, self.request.origin
        if origin and origin.stop_reason:
            return origin.submitted
        return last.submitted if isinstance(last, Exit) else stop_reason == StopReason.FINISHED

    @property
    def last_message(self) -> Query | Exit | None:
        """A program's exit, or its call that has no answer."""
        last = self.units[-1] if self.units else None
        return last.outcome if isinstance(last, ProgramSegment) and last.step > len(self.steps) else None
