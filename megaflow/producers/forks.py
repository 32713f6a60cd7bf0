"""Requests that start from another rollout's steps: forks, retries of failures, and regrades."""

from collections.abc import Mapping
from typing import Any

from megaflow.domain.rollout.checkpoints import points_up_to, units_in
from megaflow.domain.rollout.fold import stop_reason
from megaflow.domain.rollout.state import ProgramSegment, RolloutState, WorkUnit
from megaflow.domain.rollout.steps import preserve
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.programs import Exit, Query
from megaflow.schemas.rollouts import Cause, Origin, PastStep, Request, RestorePoint, StopReason
from megaflow.schemas.tasks import Task
from megaflow.schemas.topics import checkpoint_folder

START_OVER = frozenset({Cause.REPLAY_DIVERGED, Cause.DEAD_LETTER, Cause.SANDBOX_UNUSABLE})
"""Causes after which a rollout's steps cannot be trusted, or could not be replayed."""


def forks(
    parent: RolloutState, step: int, samples: int, run: str, changes: Mapping[str, Any]
) -> list[e.RolloutRequested]:
    """`changes` are the parts of the parent's recipe, and of its sampling, that are to differ."""
    finished = [it for it in parent.steps if (it.actions or it.reply) and all(a.outcome for a in it.actions.values())]
    most = sum(not it.reply or bool(it.reply.tool_calls or it.query) for it in finished)
    most = min(most, len(_past(parent)))
    if not 0 <= step <= most:
        raise BadInput(f"--step must be from 0 to {most}: the rollout {parent.id} acted in {most} steps")

    fields = parent.request.model_dump(exclude={"origin", "sample", "retry", "sandbox"})
    fields |= {**changes, "sampling": fields["sampling"] | changes.get("sampling", {})}
    fields |= {"run": run, "group": f"{parent.id}@{step}"}
    origin = _origin(parent, _past(parent)[:step], forked=step)
    with as_bad_input():
        first = e.RolloutRequested(**fields, origin=origin)
    if first.max_steps <= step and first.model:
        raise BadInput(f"the first {step} steps use up all {first.max_steps}: give a larger --max-steps")
    return [e.RolloutRequested(**dict(first) | {"sample": sample}) for sample in range(samples)]


def retry(request: e.RolloutRequested, failed: RolloutState | None) -> e.RolloutRequested:
    """It goes on from the failure's last step, because the fault was ours and the model's answers still stand."""
    origin, ending = request.origin, failed.ending if failed else None
    if origin and origin.stop_reason:
        return e.RolloutRequested(**dict(request) | {"retry": request.retry + 1})
    origin = origin or Origin(rollout=request.rollout_id, steps=[])
    kept = origin.steps[: origin.forked]
    points = [point for point in origin.checkpoints if point.units <= units_in(kept)]
    onwards = Origin(rollout=request.rollout_id, steps=kept, forked=origin.forked, checkpoints=points)
    if failed and isinstance(ending, e.RolloutFailed) and ending.cause not in START_OVER:
        onwards = _origin(failed, _past(failed), forked=origin.forked)
        # A new attempt goes back to the fork's own. A replay that was to show whether it wrecked its sandbox is due.
        points += [point for point in onwards.checkpoints if point.units > units_in(kept)]
        onwards = onwards.model_copy(update={"checkpoints": [] if failed.recovery.wrecked else points})
    return e.RolloutRequested(**dict(request) | {"retry": request.retry + 1, "origin": onwards})


def regraded(request: Request) -> str | None:
    """The rollout that it grades again, if it is a regrade."""
    return request.origin.rollout if request.origin and request.origin.stop_reason else None


def is_regradable(rollout: RolloutState) -> bool:
    """A failure counts if it came after the agent was done."""
    if isinstance(rollout.ending, e.RolloutFailed):
        return bool(rollout.work) or rollout.ending.cause == Cause.VERIFIER_BROKEN
    return isinstance(rollout.ending, e.RolloutGraded)


def stopped(parent: RolloutState, task: Task) -> Origin:
    """Where a regrade starts. Its steps are copies, which nobody trains on, so token ids stay behind."""
    before, earlier = parent.request.task, parent.request.origin
    takes_the_same = before.repository if task.repository else before.artifacts == task.artifacts
    work = parent.work if takes_the_same else None
    is_wreck = parent.recovery.suspected_wreck == StopReason.SANDBOX_WRECKED and not (work and task.grader)
    reason = StopReason.SANDBOX_WRECKED if is_wreck else stop_reason(parent)
    steps = [
        step.model_copy(update={"reply": step.reply and step.reply.model_copy(update={"tokens": None})})
        for step in _past(parent)
    ]
    origin = _origin(
        parent,
        steps,
        forked=len(steps),
        stop_reason=reason,
        submitted=parent.has_submitted(reason),
        work=work,
        is_forfeit=is_wreck or bool(earlier and earlier.stop_reason and earlier.is_forfeit),
    )
    if origin.is_forfeit or (work and task.grader):  # The agent's sandbox is not needed.
        return origin.model_copy(update={"checkpoints": []})
    if origin.checkpoints and (before.environment, before.repository) != (task.environment, task.repository):
        reason = "the task's environment has changed since its checkpoints were taken"
        return origin.model_copy(update={"checkpoints": [], "replay_reason": reason})
    return origin


def with_own_checkpoints(origin: Origin, run: str) -> tuple[Origin, dict[str, str]]:
    """With layers in the new run's folder, so that pruning the old run takes nothing. Also each copy's source."""
    folder = checkpoint_folder(run, origin.rollout)
    keys = (key for point in origin.checkpoints for key in point.checkpoint.layers)
    copies = {key: f"{folder}/{key.rpartition('/')[2]}" for key in keys}  # A layer's name is its hash.
    points = [
        RestorePoint(
            units=point.units,
            checkpoint=point.checkpoint.model_copy(update={"layers": [copies[it] for it in point.checkpoint.layers]}),
        )
        for point in origin.checkpoints
    ]
    return origin.model_copy(update={"checkpoints": points}), {copy: key for key, copy in copies.items()}


def _origin(parent: RolloutState, steps: list[PastStep], **fields: Any) -> Origin:
    """A program runs a step's commands on its way to the next call, so that unit of work belongs to the step."""
    units = units_in(steps)
    onward = _onward(parent.units[units]) if 0 < units < len(parent.units) else None
    points, reason = points_up_to(parent, units + bool(onward), to_go_on=True)
    onward = onward if points and points[-1].units > units else None
    return Origin(rollout=parent.id, steps=steps, onward=onward, checkpoints=points, replay_reason=reason, **fields)


def _onward(unit: WorkUnit) -> Query | Exit | None:
    """A crash that failed the rollout is what a retry is to do again."""
    if not isinstance(unit, ProgramSegment) or (isinstance(unit.outcome, Exit) and unit.outcome.is_failure):
        return None
    return unit.outcome


def _past(rollout: RolloutState) -> list[PastStep]:
    """Those of its first stage, since an origin has no stages."""
    end = rollout.stages[1].first_step if rollout.stages[1:] else None
    steps = [preserve(step, rollout.request.model) for step in rollout.steps[:end]]
    return [step for step in steps if step.reply or step.actions]
