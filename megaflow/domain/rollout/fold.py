"""A rollout's whole life, as two pure functions.

`apply` folds the events of a rollout's partition into its state, and lets only the first answer to each question count.
`decide` says what that state calls for. Any worker that has read the same events decides the same.
"""

from dataclasses import replace
from typing import NamedTuple

from megaflow.domain.rollout import agents, checkpoints, commands
from megaflow.domain.rollout.moves import Act, AskModel, Move, Stop
from megaflow.domain.rollout.state import (
    NO_SLOT,
    Incident,
    ProgramSegment,
    RecoveryState,
    RolloutState,
    SandboxState,
    StageState,
    StageTransition,
    WorkUnit,
)
from megaflow.domain.rollout.steps import Action, Step, revive, slim, with_new_ids
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.programs import Exit, Query
from megaflow.schemas.rollouts import Cause, PastStep, StopReason
from megaflow.schemas.topics import HOSTS, ROLLOUTS, SLOTS

MAX_ATTEMPTS = 3

TRIES: dict[str, float] = {
    Cause.BAD_REQUEST: 1,
    Cause.DEAD_LETTER: 1,
    Cause.NO_HOST: 1,
    Cause.AGENT_UNAVAILABLE: 3,
    Cause.IMAGE_UNAVAILABLE: 3,
    Cause.SANDBOX_UNUSABLE: 3,
    Cause.HOST_STOPPED: float("inf"),
}
"""How many sandboxes a cause may take, with no new action done between, before the rollout fails."""
OTHER_TRIES = 10

FIRST_RESEND = 30.0
GRACE = 600.0
"""How long past a command's own time-out a host that still beats may leave it unanswered."""
CHECKPOINT_PATIENCE = 20.0
"""How long a failure waits for the last checkpoint, from which a retry would go on."""

PROGRAM_SILENCE = 3600.0
"""How long a program may run between two model calls, in a task with no time limit."""


# What the events mean


def start(event: Event, *, keeps_history: bool = True) -> RolloutState | None:
    """The rollout that this event starts, if it can start one. The event is still to be applied."""
    data = event.data
    if isinstance(data, e.RolloutAdmitted | e.RolloutCancelled) and data.request:
        rollout = RolloutState(data.request, event.time, agents.is_program(data.request))
        rollout.checkpoints.history = {} if keeps_history else None
        begin_from(rollout, data.request.origin.steps if data.request.origin else [])
        if data.request.is_stand_in:
            _fail(rollout, Cause.DEAD_LETTER, "a worker could not fetch its request: all must share one blob store")
        elif objection := agents.objection(data.request):
            _fail(rollout, Cause.BAD_REQUEST, objection)
        elif (origin := data.request.origin) and origin.stop_reason and origin.is_forfeit:
            rollout.verdict = e.RolloutGraded(reward=0, stop_reason=origin.stop_reason)
        return rollout
    return None


def begin_from(rollout: RolloutState, past: list[PastStep]) -> None:
    """The sandbox has run none of these steps' actions, so it restores or replays them as it would in a rebuild."""
    rollout.steps = [revive(step, number) for number, step in enumerate(past, 1)]
    rollout.stages, rollout.units, rollout.clock = [StageState(rollout.request)], [], 0
    for number, step in enumerate(rollout.steps, 1):
        if step.query:
            rollout.units.append(ProgramSegment(0, number, PROGRAM_SILENCE, number == 1, step.query))
            rollout.clock += step.query.seconds
        rollout.units += step.actions.values()
        rollout.clock += step.seconds + sum(it.outcome.seconds for it in step.actions.values() if it.outcome)
    rollout.calls.cost = sum(step.reply.usage.cost or 0 for step in past if step.reply)
    rollout.calls.call_ids = {call.id for step in past if step.reply for call in step.reply.tool_calls}
    rollout.calls.asked, rollout.recovery.losses = 0, []
    rollout.work = rollout.request.origin.work if rollout.request.origin else None
    _let_program_run(rollout)
    onward = rollout.request.origin.onward if rollout.request.origin and rollout.attempt == 1 else None
    if onward and isinstance(last := rollout.units[-1], ProgramSegment) and last.outcome is None:
        last.outcome = onward
        rollout.clock += onward.seconds
    checkpoints.inherit(rollout)


def apply(rollout: RolloutState, event: Event) -> bool:
    """Fold one event in, and say whether it counted."""
    sandbox, is_live = rollout.sandbox, not rollout.ending
    if is_live and isinstance(event.data, e.ModelResponded):  # An answer that comes too late was paid for too.
        rollout.calls.paid[event.id] = event.data.reply.usage.cost
    if (
        isinstance(event.data, e.RolloutFailed)
        and event.data.cause == Cause.VERIFIER_BROKEN
        and rollout.recovery.suspected_wreck
    ):
        # A stored rollout may have failed with no control run, and kept its own sandbox until then.
        sandbox = sandbox if sandbox.host else rollout.recovery.abandoned[-1]
    counted = _apply(rollout, event)
    if is_live and counted:
        sandbox.until = event.time
    return counted


def _apply(rollout: RolloutState, event: Event) -> bool:
    match data := event.data:
        case e.RolloutAdmitted() if data.slot > rollout.slot:
            rollout.slot, rollout.is_readmitted = data.slot, rollout.slot != NO_SLOT
        case e.RolloutClosed() if data.slot >= rollout.slot:
            rollout.closed = True
        case _ if rollout.ending:
            return False
        case e.RolloutGraded() | e.RolloutFailed() | e.RolloutCancelled():
            rollout.ending, rollout.ended = data, event.time
        case e.CheckpointStored() | e.CheckpointSkipped():
            return data.sandbox == rollout.sandbox.number and checkpoints.record_report(rollout, data)
        case _ if rollout.verdict:
            return False
        case e.ModelRequested(query=Query()) | e.ProgramExited() | e.StageStarted() | e.WorkCollected():
            return data.sandbox == rollout.sandbox.number and _apply_to_sandbox(rollout, data, event.time)
        case e.ModelRequested() | e.ModelResponded() | e.ModelFailed() | e.ActionRequested():
            return data.attempt == rollout.attempt and _apply_to_agent(rollout, data, event.time)
        case e.EnvPlaced() | e.EnvReady() | e.EnvLost() | e.ActionExecuted() | e.VerifierFinished():
            return data.sandbox == rollout.sandbox.number and _apply_to_sandbox(rollout, data, event.time)
        case _:
            return False
    return True


def _apply_to_agent(rollout: RolloutState, data: e.Payload, time: str) -> bool:
    next_step = len(rollout.steps) + 1
    match _next_move(rollout), data:
        case AskModel(), e.ModelRequested(step=step) if step == next_step > rollout.calls.asked:
            rollout.calls.asked = step
        case AskModel(), e.ModelResponded(step=step, reply=reply, seconds=seconds) if step == next_step:
            query = last if isinstance(last := rollout.last_message, Query) else None
            if query:
                reply = with_new_ids(reply, rollout.calls.call_ids, step)
                rollout.calls.call_ids.update(call.id for call in reply.tool_calls)
            slim(reply, reply.usage, *reply.tool_calls)
            rollout.steps.append(Step(time, reply, seconds, query=query))
            rollout.clock += seconds
            rollout.calls.cost += reply.usage.cost or 0
            _let_program_run(rollout)
        case AskModel(), e.ModelFailed(step=step, cause=StopReason.CONTEXT_OVERFLOW, detail=detail) if (
            step == next_step
        ):
            rollout.stage.overflow = detail
            # The run's own limit on replies, or the scaffold's own prompt, may be what does not fit.
            if step == 1 and (rollout.request.sampling.max_tokens or rollout.is_program):
                _fail(rollout, Cause.MODEL_REJECTED, detail)
        case AskModel(), e.ModelFailed(step=step, cause=StopReason.CALL_REFUSED, detail=detail) if step == next_step:
            rollout.stage.refusal = detail
        case AskModel(), e.ModelFailed(step=step, cause=cause, detail=detail) if step == next_step:
            _fail(rollout, cause, detail)
        case Act() as act, e.ActionRequested() as request if (request.step, request.action) == (act.step, act.action):
            if act.step == next_step:
                rollout.steps.append(Step(time))
            slim(request)
            action = rollout.steps[-1].actions[act.action] = Action(request, stage=len(rollout.stages) - 1)
            rollout.units.append(action)
        case _:
            return False
    return True


def _apply_to_sandbox(rollout: RolloutState, data: e.Payload, time: str) -> bool:
    sandbox = rollout.sandbox
    match data, rollout.next_unit:
        case e.EnvPlaced() as placed, _ if sandbox.host is None:
            sandbox.host, sandbox.instance, sandbox.price = placed.host, placed.instance, placed.price
            sandbox.since = time
        case e.EnvReady() as ready, _ if sandbox.host and not sandbox.ready:
            sandbox.ready, rollout.opened = True, rollout.opened or ready
            checkpoints.record_opening(rollout, ready, time)
        case e.EnvLost() as loss, _:
            _lose(rollout, loss, time)
        case e.ActionExecuted() as done, Action() as action if _answers(action, done):
            _record_action(rollout, action, done, time)
        case e.ModelRequested() | e.ProgramExited() as done, ProgramSegment() as segment if _ends(segment, done):
            _record_segment(rollout, segment, done, time)
        case e.StageStarted() as started, StageTransition() as transition if started.stage == transition.stage:
            if _count_as_done(rollout, transition, 0):
                transition.outcome = started
                _let_program_run(rollout)
        case e.WorkCollected(work=work), None if _is_to_collect(rollout) and isinstance(_next_move(rollout), Stop):
            rollout.work, rollout.recovery.losses = work, []
            if rollout.is_at_grader:
                rollout.recovery.wrecked = False
                _replace_sandbox(rollout)
        case e.VerifierFinished(stage=stage) as finished, None if stage == len(rollout.stages) - 1:
            if _is_to_collect(rollout) or not isinstance(stop := _next_move(rollout), Stop):
                return False
            _judge(rollout, finished, stop.reason)
        case _:
            return False
    return True


def _count_as_done(rollout: RolloutState, unit: WorkUnit, seconds: float) -> bool:
    """Say whether that was for the first time, and not in a rebuild."""
    rollout.sandbox.done += 1
    if unit.outcome is None:
        rollout.clock += seconds
        rollout.recovery.losses, rollout.recovery.wrecked = [], False
        rollout.recovery.avoids_checkpoints = rollout.sandbox.is_restored = False
    return unit.outcome is None


def _answers(action: Action, done: e.ActionExecuted) -> bool:
    return (done.step, done.action) == (action.request.step, action.request.action)


def _record_action(rollout: RolloutState, action: Action, executed: e.ActionExecuted, time: str) -> None:
    outcome = executed.outcome
    if _count_as_done(rollout, action, outcome.seconds):
        slim(outcome)
        action.outcome = outcome
    elif action.outcome and not outcome.is_like(action.outcome):
        rollout.recovery.incidents.append(Incident(time, executed))
        if action.outcome.exit_code != outcome.exit_code:
            _diverge(rollout)


def _ends(segment: ProgramSegment, done: e.ModelRequested | e.ProgramExited) -> bool:
    return (done.stage, done.step) == (segment.stage, segment.step)


def _record_segment(
    rollout: RolloutState, segment: ProgramSegment, done: e.ModelRequested | e.ProgramExited, time: str
) -> None:
    outcome = done.exit if isinstance(done, e.ProgramExited) else done.query
    assert outcome
    if _count_as_done(rollout, segment, outcome.seconds):
        segment.outcome, rollout.calls.asked = outcome, segment.step
        if isinstance(outcome, Exit) and outcome.crash and outcome.is_failure:
            _fail(rollout, Cause.AGENT_CRASHED, outcome.crash[:2000])
    elif segment.outcome and outcome.shape != segment.outcome.shape:
        rollout.recovery.incidents.append(Incident(time, done))
        _diverge(rollout)


def _diverge(rollout: RolloutState) -> None:
    if rollout.recovery.wrecked:  # A new attempt here would let an agent erase a bad episode.
        _start_control_run(rollout, StopReason.SANDBOX_WRECKED)
    elif rollout.sandbox.is_restored:
        checkpoints.give_up(rollout, "an action went otherwise after the checkpoint was restored")
        _replace_sandbox(rollout)
    elif rollout.attempt == MAX_ATTEMPTS:
        _fail(
            rollout,
            Cause.REPLAY_DIVERGED,
            f"in each of {MAX_ATTEMPTS} attempts, a replay went otherwise than its record",
        )
    else:
        rollout.attempt += 1
        origin = rollout.request.origin
        begin_from(rollout, origin.steps[: origin.forked] if origin else [])
        _replace_sandbox(rollout)


def _lose(rollout: RolloutState, loss: e.EnvLost, time: str) -> None:
    rollout.recovery.incidents.append(Incident(time, loss))
    if _is_failed_restore(rollout, loss):
        checkpoints.give_up(rollout, f"the checkpoint could not be restored: {loss.detail}")
        _replace_sandbox(rollout)
        return

    rollout.recovery.losses.append(loss.cause)
    agent_was_inside = rollout.sandbox.ready and not rollout.recovery.suspected_wreck
    is_wreck = loss.cause == Cause.SANDBOX_UNUSABLE and agent_was_inside and rollout.is_touched
    if is_wreck and rollout.recovery.wrecked:
        _start_control_run(rollout, StopReason.SANDBOX_WRECKED)
        return

    if is_wreck:
        rollout.recovery.wrecked = True
    elif rollout.recovery.losses.count(loss.cause) >= TRIES.get(loss.cause, OTHER_TRIES):
        if loss.cause not in TRIES and checkpoints.to_restore(rollout):
            rollout.recovery.avoids_checkpoints, rollout.recovery.losses = True, []
        else:
            _fail(rollout, loss.cause, loss.detail)
    _replace_sandbox(rollout)


def _is_failed_restore(rollout: RolloutState, loss: e.EnvLost) -> bool:
    """A restored sandbox that breaks before the agent has tried anything new in it is one too."""
    sandbox, unit = rollout.sandbox, rollout.next_unit
    if not sandbox.ready:
        return loss.cause == Cause.RESTORE_FAILED and bool(checkpoints.to_restore(rollout))
    return loss.cause == Cause.SANDBOX_UNUSABLE and sandbox.is_restored and (not unit or bool(unit.outcome))


def _judge(rollout: RolloutState, finished: e.VerifierFinished, reason: str) -> None:
    task, stages = rollout.request.task, rollout.stages
    earlier = rollout.stage.verifier
    if rollout.recovery.suspected_wreck and finished.reward is not None and earlier and earlier.withheld is not None:
        finished = earlier.model_copy(update={"reward": earlier.withheld, "withheld": None, "problem": None})
        reason, rollout.recovery.suspected_wreck = stop_reason(rollout), None
        _replace_sandbox(rollout)  # A later stage needs the agent's own.
    if not rollout.recovery.suspected_wreck:
        rollout.stage.verifier = finished
    solution = rollout.stage.request.task.solution
    if finished.wants_network and not rollout.tests_want_network:
        rollout.tests_want_network = True
        _replace_sandbox(rollout)
    elif finished.cause:
        _fail(rollout, finished.cause, finished.problem or "")
    elif finished.reward is None and checkpoints.has_restarted_processes(rollout):
        checkpoints.give_up(rollout, "the tests gave no reward after its processes were started again")
        _replace_sandbox(rollout)
    elif finished.reward is None and (rollout.recovery.suspected_wreck or not (rollout.is_touched or solution)):
        where = "with the reference solution" if solution else "on an untouched sandbox"
        _fail(rollout, Cause.VERIFIER_BROKEN, f"{where}, {finished.problem}")
    elif finished.reward is None:
        _start_control_run(rollout, StopReason.TESTS_WRECKED)
    elif (
        len(stages) <= len(task.stages) and not rollout.recovery.suspected_wreck and _may_go_on(rollout.stage, finished)
    ):
        request = rollout.request.model_copy(update={"task": task.at_stage(len(stages))})
        rollout.units.append(StageTransition(len(stages)))
        stages.append(StageState(request, len(rollout.steps), rollout.clock))
    else:
        rewards = [(stage.verifier and stage.verifier.reward) or 0 for stage in stages]
        if (
            rollout.recovery.suspected_wreck
        ):  # The stages that a wreck skips count as 0, or a wreck would lock in a good mean.
            rewards[-1:] = [0] * (len(task.stages) + 2 - len(stages))
        reward = rewards[-1] if task.reward_of == "final" else sum(it / len(rewards) for it in rewards)
        rollout.verdict = e.RolloutGraded(reward=reward, stop_reason=reason)


def _may_go_on(stage: StageState, finished: e.VerifierFinished) -> bool:
    rewards = finished.rewards or {"reward": finished.reward or 0}
    wanted = stage.request.task.verifier.min_rewards
    return all(name in rewards and rewards[name] >= least for name, least in wanted.items())


def _is_to_collect(rollout: RolloutState) -> bool:
    task = rollout.request.task
    return (
        task.hands_back
        and len(rollout.stages) > len(task.stages)
        and not (rollout.work or rollout.recovery.suspected_wreck)
    )


def _let_program_run(rollout: RolloutState) -> None:
    if rollout.is_program and (left := _time_left(rollout)) > 0:
        timeout = left if rollout.stage.request.task.agent_timeout else PROGRAM_SILENCE
        is_first = len(rollout.steps) == rollout.stage.first_step
        rollout.units.append(ProgramSegment(len(rollout.stages) - 1, len(rollout.steps) + 1, timeout, is_first))


def _start_control_run(rollout: RolloutState, reason: StopReason) -> None:
    rollout.recovery.suspected_wreck, rollout.recovery.losses = reason, []
    _replace_sandbox(rollout)


def _replace_sandbox(rollout: RolloutState) -> None:
    rollout.recovery.abandoned.append(rollout.sandbox)
    rollout.sandbox = SandboxState(rollout.sandbox.number + 1)


def _fail(rollout: RolloutState, cause: str, detail: str) -> None:
    rollout.verdict = e.RolloutFailed(cause=cause, detail=detail)


def stop_reason(rollout: RolloutState) -> str:
    """Why an agent that is done stopped, whatever its grading came to suspect."""
    move = _next_move(replace(rollout, recovery=RecoveryState()))
    return move.reason if isinstance(move, Stop) else StopReason.SANDBOX_WRECKED


def _next_move(rollout: RolloutState) -> Move | None:
    """What the agent does next, within its limits. None while it waits for its sandbox."""
    request = rollout.request
    if rollout.recovery.suspected_wreck:
        return Stop(rollout.recovery.suspected_wreck)
    if rollout.units and rollout.units[-1].outcome is None and not rollout.is_at_grader:
        return None
    if request.origin and request.origin.stop_reason:
        return Stop(request.origin.stop_reason)
    if rollout.stage.overflow is not None:
        return Stop(StopReason.CONTEXT_OVERFLOW)
    if rollout.stage.refusal is not None:
        return Stop(StopReason.CALL_REFUSED)

    move = _wanted_move(rollout)
    if not isinstance(move, Stop) and _time_left(rollout) <= 0:
        return Stop(StopReason.TIMEOUT)
    if isinstance(move, AskModel) and len(rollout.steps) >= request.max_steps:
        return Stop(StopReason.MAX_STEPS)
    if isinstance(move, AskModel) and request.max_cost and rollout.calls.cost >= request.max_cost:
        return Stop(StopReason.MAX_COST)
    return move


def _wanted_move(rollout: RolloutState) -> Move:
    if rollout.is_program:
        last = rollout.last_message
        return Stop(last.stop_reason) if isinstance(last, Exit) else AskModel()

    request, before = rollout.stage.request, rollout.stage.first_step
    move = agents.AGENTS[request.agent].move(request, rollout.steps[before:] if before else rollout.steps)
    return replace(move, step=before + move.step) if isinstance(move, Act) and before else move


def _time_left(rollout: RolloutState) -> float:
    stage = rollout.stage
    return (stage.request.task.agent_timeout or float("inf")) - (rollout.clock - stage.clock)


# What the state calls for


class Send(NamedTuple):
    topic: str
    data: e.Payload
    host: str | None = None


class RolloutPlan(NamedTuple):
    sends: list[Send]
    ask: e.ModelRequested | None = None
    """The model call that should be under way."""
    finish: bool = False
    """After the sends, store and announce the result, and free the slot."""
    deadline: float = float("inf")
    """The `waited` at which to decide again, and to send again what is still unanswered."""


def decide(
    rollout: RolloutState, waited: float, host_absence: Cause | None, scaffold_memory_mb: int = 0
) -> RolloutPlan:
    """`waited` is the time since an event last counted, and `host_absence` says if the sandbox's host is gone.

    `scaffold_memory_mb` is added to the size of a sandbox that is requested for the agent.
    """
    if rollout.ending:
        return RolloutPlan(_closes([*rollout.recovery.abandoned, rollout.sandbox]), finish=True)

    resend = max(FIRST_RESEND, 2 * waited)
    is_failing = isinstance(rollout.verdict, e.RolloutFailed)
    if is_failing and checkpoints.is_awaited(rollout) and waited < CHECKPOINT_PATIENCE and not host_absence:
        return RolloutPlan([], deadline=CHECKPOINT_PATIENCE)
    if rollout.verdict:
        return RolloutPlan([Send(ROLLOUTS, rollout.verdict)], deadline=resend)

    move = _next_move(rollout)
    sends, deadline = _plan_sandbox(rollout, move, waited, host_absence, scaffold_memory_mb)
    sends += _closes(rollout.recovery.abandoned)

    ask = None
    has_begun = rollout.sandbox.ready or rollout.steps or rollout.calls.asked
    if has_begun and isinstance(move, AskModel):
        ask = e.ModelRequested(attempt=rollout.attempt, step=len(rollout.steps) + 1)
        sends += [Send(ROLLOUTS, ask)] if rollout.calls.asked < ask.step else []
    elif has_begun and isinstance(move, Act):
        sends.append(Send(ROLLOUTS, _request_action(rollout, move)))
    return RolloutPlan(sends, ask, deadline=min(deadline, resend))


def _plan_sandbox(
    rollout: RolloutState, move: Move | None, waited: float, absence: Cause | None, scaffold_memory_mb: int
) -> tuple[list[Send], float]:
    sandbox = rollout.sandbox
    if sandbox.host is None:
        backoff = _backoff(rollout.recovery.losses)
        if waited < backoff:
            return [], backoff
        return [Send(SLOTS, commands.wanting(rollout, scaffold_memory_mb))], float("inf")

    command, timeout = _next_command(rollout, move)
    if absence or waited >= timeout + GRACE:
        detail = f"host {sandbox.host} " + ("is gone" if absence else "left a command unanswered")
        loss = e.EnvLost(sandbox=sandbox.number, cause=absence or Cause.HOST_SILENT, detail=detail)
        return [Send(ROLLOUTS, loss)], float("inf")
    return [Send(HOSTS, command, sandbox.host)] if command else [], timeout + GRACE


def _next_command(rollout: RolloutState, move: Move | None) -> tuple[e.Command | None, float]:
    """What the host is to do, and how long that may take."""
    if not rollout.sandbox.ready:
        return commands.opening(rollout)
    if unit := rollout.next_unit:
        command, seconds = commands.doing(rollout, unit)
    elif not isinstance(move, Stop):
        return None, float("inf")
    elif _is_to_collect(rollout):
        return commands.collecting(rollout)
    else:
        command, seconds = commands.grading(rollout)
    return command, e.MAX_STRETCH * seconds  # On a busy host, a time-out leaves out the waits for a CPU.


def _request_action(rollout: RolloutState, act: Act) -> e.ActionRequested:
    return e.ActionRequested(
        attempt=rollout.attempt,
        step=act.step,
        action=act.action,
        command=act.command,
        timeout=min(act.timeout, _time_left(rollout)),
        with_solution=act.with_solution,
    )


def _backoff(losses: list[str]) -> float:
    """The first loss is made good at once. Later ones wait, in case they share a cause that passes."""
    faults = len(losses) - losses.count(Cause.HOST_STOPPED)
    return 0 if faults <= 1 else min(2.0 ** (faults - 1), 30)


def _closes(sandboxes: list[SandboxState]) -> list[Send]:
    return [Send(HOSTS, e.Close(sandbox=sandbox.number), sandbox.host) for sandbox in sandboxes if sandbox.host]
