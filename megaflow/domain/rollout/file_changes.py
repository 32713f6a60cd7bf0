"""Which checkpoints show what a step did to its sandbox's files."""

from dataclasses import dataclass, field

from megaflow.domain.rollout.checkpoints import step_of
from megaflow.domain.rollout.state import ProgramSegment, RolloutState, WorkUnit
from megaflow.domain.rollout.steps import Action
from megaflow.schemas.checkpoints import Checkpoint


@dataclass
class StepCheckpoints:
    before: Checkpoint | None
    """The last one before the step. With none, the sandbox was as its task set it up."""
    since: int
    """The first step whose changes they show. It is an earlier one if that had no checkpoint."""
    taken: list[Checkpoint] = field(default_factory=list)
    """One for each of its actions that changed anything."""
    problem: str | None = None
    """Why its last action has none, if that is not for lack of changes."""


def checkpoints_by_step(rollout: RolloutState) -> dict[int, StepCheckpoints]:
    """For the steps that acted. What a change of stage or a program's start did is no step's."""
    history, steps = rollout.checkpoints.history or {}, dict[int, StepCheckpoints]()
    latest, uncovered = None, None
    for count, unit in enumerate(rollout.units, 1):
        record, step = history.get(count), step_of(rollout, unit)
        if unit.outcome and _is_of_a_step(unit):
            found = steps.setdefault(step, StepCheckpoints(latest, uncovered or step))
            found.taken += [record.checkpoint] if record and record.checkpoint and record.is_new else []
            found.problem = (
                "no checkpoint of it was stored" if not record else None if record.checkpoint else record.problem
            )
        if record and record.checkpoint:
            latest, uncovered = record.checkpoint, None
        else:
            uncovered = uncovered or step
    return steps


def units_by_the_end_of(rollout: RolloutState, step: int) -> int:
    """How many units were done when that step's last action was."""
    done = (
        count
        for count, unit in enumerate(rollout.units, 1)
        if unit.outcome and (at := step_of(rollout, unit)) <= step and (_is_of_a_step(unit) or at < step)
    )
    return max(done, default=0)


def _is_of_a_step(unit: WorkUnit) -> bool:
    return isinstance(unit, Action) or (isinstance(unit, ProgramSegment) and not unit.is_first)
