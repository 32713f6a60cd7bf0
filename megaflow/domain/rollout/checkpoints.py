"""Which checkpoint a new sandbox starts from, and what the fold keeps of those that hosts report."""

from collections.abc import Iterable
from itertools import takewhile

from megaflow.domain.rollout.state import (
    CheckpointState,
    ProgramSegment,
    Rebuild,
    RolloutState,
    SkippedCheckpoint,
    UnitRecord,
    WorkUnit,
)
from megaflow.domain.rollout.steps import Action
from megaflow.schemas import events as e
from megaflow.schemas.programs import Query
from megaflow.schemas.rollouts import PastStep, RestorePoint


def to_restore(rollout: RolloutState) -> RestorePoint | None:
    """It does not change between a sandbox's request and its `env.ready`, so every worker opens it alike."""
    if not rollout.is_for_the_agent or _why_only_replay(rollout):
        return None
    return rollout.checkpoints.points[-1] if rollout.checkpoints.points else None


def _why_only_replay(rollout: RolloutState) -> str | None:
    if rollout.recovery.wrecked:  # A checkpoint may lack the damage, or hold damage that was not the agent's.
        return "the sandbox became unusable, and only a replay shows whether the agent did that"
    if rollout.recovery.avoids_checkpoints:
        return "the sandboxes that were restored kept being lost"
    return None


def can_go_on_after(unit: WorkUnit) -> bool:
    """A checkpoint does not hold the memory of a program that waits for the model."""
    return not isinstance(unit.outcome, Query) or unit.outcome.is_resumable


def _why_replayed(rollout: RolloutState, units: Iterable[WorkUnit]) -> str:
    if reason := _why_only_replay(rollout):
        return reason
    if not all(map(can_go_on_after, units)):
        return f"{rollout.request.agent} has to run its commands again to get back its own state"
    return rollout.checkpoints.problem or "no checkpoint of them had been stored"


def inherit(rollout: RolloutState) -> None:
    """An attempt starts with those of its origin that lie within the steps that it keeps."""
    origin, earlier = rollout.request.origin, rollout.checkpoints
    done = sum(unit.outcome is not None for unit in rollout.units)
    points = [point for point in origin.checkpoints if point.units <= done] if origin else []
    points = [point for point in points if can_go_on_after(rollout.units[point.units - 1])]
    history = None if earlier.history is None else {it.units: UnitRecord(it.checkpoint) for it in points}
    rollout.checkpoints = CheckpointState(worth_trying(points), origin.replay_reason if origin else None, history)


def worth_trying(points: Iterable[RestorePoint]) -> list[RestorePoint]:
    """The last, and before it the last with no process, in case a process does not come back."""
    kept: list[RestorePoint] = []
    for point in points:
        kept = [*(it for it in kept if point.checkpoint.processes and not it.checkpoint.processes), point]
    return kept


def record_opening(rollout: RolloutState, ready: e.EnvReady, time: str) -> None:
    sandbox, point = rollout.sandbox, to_restore(rollout)
    restored = point if ready.is_restored else None
    if restored:
        sandbox.done, sandbox.is_restored, sandbox.checkpoint = restored.units, True, restored.checkpoint
    if ready.is_recorded:
        sandbox.recorded = sandbox.done

    replayed = sum(unit.outcome is not None for unit in rollout.units[sandbox.done :])
    if rollout.is_for_the_agent and (point or (replayed and ready.is_recorded)):
        reason = _why_replayed(rollout, rollout.units[sandbox.done :])
        rebuild = Rebuild(
            time=time,
            sandbox=sandbox.number,
            restored_step=step_of(rollout, rollout.units[restored.units - 1]) if restored else None,
            processes=restored.checkpoint.processes if restored else [],
            replayed=replayed,
            reason="its host takes no checkpoints" if point and not restored else reason if replayed else None,
        )
        rollout.recovery.rebuilds.append(rebuild)


def record_report(rollout: RolloutState, report: e.CheckpointStored | e.CheckpointSkipped) -> bool:
    """A report counts only in its turn, since one that says "nothing changed" builds on those before it."""
    sandbox, state = rollout.sandbox, rollout.checkpoints
    if sandbox.recorded != report.first - 1 or not report.first <= report.last <= sandbox.done:
        return False
    sandbox.recorded = report.last

    if isinstance(report, e.CheckpointSkipped):
        first = rest = UnitRecord(None, problem=report.reason)
    else:
        checkpoint = sandbox.checkpoint = report.checkpoint or sandbox.checkpoint
        rest = UnitRecord(checkpoint, problem=checkpoint.obstacle if checkpoint else None)
        first = rest._replace(is_new=bool(report.checkpoint))

    if rest.problem and not state.problem:
        step = step_of(rollout, rollout.units[report.first - 1])
        rollout.recovery.skipped_checkpoints.append(SkippedCheckpoint(step, rest.problem))
    state.problem = rest.problem
    usable = (it for it in range(report.last, report.first - 1, -1) if can_go_on_after(rollout.units[it - 1]))
    if rest.checkpoint and not rest.problem and (last := next(usable, None)):
        state.points = worth_trying([*state.points, RestorePoint(units=last, checkpoint=rest.checkpoint)])
    if state.history is not None:
        for units in range(report.first, report.last + 1):
            if rest.checkpoint or units not in state.history:
                state.history[units] = first if units == report.first else rest
    return True


def give_up(rollout: RolloutState, reason: str) -> None:
    """The next sandbox starts from an earlier checkpoint, or from the task's own files."""
    state = rollout.checkpoints
    state.points, state.problem = state.points[:-1], reason


def has_restarted_processes(rollout: RolloutState) -> bool:
    """They have lost their memory, and the agent has had no step in which to notice."""
    sandbox = rollout.sandbox
    return sandbox.is_restored and bool(sandbox.checkpoint and sandbox.checkpoint.processes)


def is_awaited(rollout: RolloutState) -> bool:
    """Whether its host has yet to report on work that the sandbox has done."""
    sandbox = rollout.sandbox
    return sandbox.recorded is not None and sandbox.recorded < sandbox.done


def step_of(rollout: RolloutState, unit: WorkUnit) -> int:
    """The last step that has begun by the end of this unit."""
    if isinstance(unit, Action):
        return unit.request.step
    return unit.step - 1 if isinstance(unit, ProgramSegment) else rollout.stages[unit.stage].first_step


def units_in(steps: Iterable[PastStep]) -> int:
    """How many units a rollout has done when it starts from these steps."""
    return sum(bool(step.query) + len(step.actions) for step in steps)


def points_up_to(rollout: RolloutState, units: int, *, to_go_on: bool = False) -> tuple[list[RestorePoint], str | None]:
    """What another rollout needs to start after so many units, and why it will have to replay some."""
    history = rollout.checkpoints.history or {}
    points = (
        RestorePoint(units=count, checkpoint=record.checkpoint)
        for count, record in sorted(history.items())
        if count <= units and record.checkpoint and not record.problem
        if not to_go_on or can_go_on_after(rollout.units[count - 1])
    )
    return worth_trying(points), history[units].problem if units in history else None


def adopt_history(rollout: RolloutState, origin: RolloutState) -> None:
    """Of the steps that it took over. The origin may have dropped them since, for a new attempt."""
    own, theirs = rollout.checkpoints.history, origin.checkpoints.history or {}
    taken = rollout.request.origin.steps if rollout.request.origin else []
    steps = zip(taken, rollout.steps, origin.steps, strict=False)
    shared = sum(1 for _ in takewhile(lambda it: len({step.time for step in it}) == 1, steps))
    if own is not None:
        has_onward = rollout.request.origin and rollout.request.origin.onward and rollout.attempt == 1
        units = units_in(taken[:shared]) + bool(has_onward and shared == len(taken))
        own |= {count: record for count, record in theirs.items() if count <= units}
