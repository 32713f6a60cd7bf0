"""The commands that a rollout's host is sent, each with how long it may take."""

from megaflow.domain.rollout import checkpoints
from megaflow.domain.rollout.prompts import conversation_at
from megaflow.domain.rollout.state import ProgramSegment, RolloutState, StageTransition, WorkUnit
from megaflow.domain.rollout.steps import Action
from megaflow.domain.scheduling.needs import sandbox_request
from megaflow.schemas import events as e
from megaflow.schemas.containers import Sidecar
from megaflow.schemas.machines import Size
from megaflow.schemas.programs import Exit, Query
from megaflow.schemas.rollouts import Cause, Request, RestorePoint
from megaflow.schemas.tasks import Environment, Solution
from megaflow.schemas.topics import checkpoint_folder, work_folder

INSTALL_SECONDS = 1800.0
COLLECT_SECONDS = 1800.0
MOST_TEST_RUNS = 4
"""The one that counts, and those that check it."""
BUILD_WAITS = 5
"""For a shared build a host may pull, wait for another host, pull again, build and push, each in `build_timeout`."""

Timed = tuple[e.Command, float]


def wanting(rollout: RolloutState, scaffold_memory_mb: int) -> e.EnvRequested:
    """What the scheduler has to know of the sandbox, to find it a host."""
    wanted = sandbox_request(rollout.request, rollout.environment, rollout.sandbox.number)
    size = wanted.size + Size(memory_mb=scaffold_memory_mb if rollout.is_for_the_agent else 0)
    return wanted.model_copy(update={"size": size, "is_crowded_out": Cause.HOST_CROWDED in rollout.recovery.losses})


def opening(rollout: RolloutState) -> Timed:
    number, environment = rollout.sandbox.number, rollout.environment
    checks = [environment.healthcheck, *(sidecar.healthcheck for sidecar in environment.sidecars)]
    parts: list[Environment | Sidecar] = [environment, *environment.sidecars]
    is_built = any(part.build and not part.image for part in parts)
    waits = bool(environment.setup) + len(environment.sidecars) + sum(map(bool, checks))
    seconds = (waits + (BUILD_WAITS if is_built else 1)) * environment.build_timeout
    kind = sandbox_request(rollout.request, environment).kind if rollout.request.sandbox else None
    if not rollout.is_for_the_agent:
        return e.Open(sandbox=number, environment=environment, kind=kind), seconds
    point = checkpoints.to_restore(rollout)
    seconds += INSTALL_SECONDS * rollout.is_program + e.RESTORE_SECONDS * bool(point)
    resume = _resumption(rollout, rollout.units[point.units - 1]) if point else None
    kind = kind or (point.checkpoint.kind if point else None)
    return opening_for_agent(rollout, point).model_copy(update={"resume": resume, "kind": kind}), seconds


def _resumption(rollout: RolloutState, last: WorkUnit) -> e.Resumption | None:
    if isinstance(last, ProgramSegment) and isinstance(last.outcome, Query):
        return e.Resumption(launch=_launch(rollout, last), conversation=conversation_at(rollout.steps, last.outcome))
    return None


def opening_for_agent(rollout: RolloutState, restore: RestorePoint | None = None) -> e.Open:
    """Opens the sandbox that the agent works in, whichever one the rollout is at now."""
    request = rollout.request
    stage = rollout.units[restore.units - 1].stage if restore else 0
    return e.Open(
        sandbox=rollout.sandbox.number,
        environment=request.task.environment,
        repository=request.task.repository,
        grading=request.grading,
        agent=request.agent if rollout.is_program else None,
        program=request.program,
        checkpoint_folder=checkpoint_folder(request.run, rollout.id),
        restore=restore,
        stage_healthcheck=request.task.stages[stage - 1].healthcheck if stage else None,
    )


def doing(rollout: RolloutState, unit: WorkUnit) -> Timed:
    request, number = rollout.request, rollout.sandbox.number
    task = request.task.at_stage(unit.stage)
    if isinstance(unit, Action):
        solution = task.solution.files if task.solution and unit.request.with_solution else None
        fields = unit.request.model_dump(include={"step", "action", "command", "timeout"})
        return e.Execute(sandbox=number, stage=unit.stage, solution=solution, **fields), unit.request.timeout

    place = {"sandbox": number, "stage": unit.stage}
    if isinstance(unit, StageTransition):
        previous, timeout = request.task.at_stage(unit.stage - 1).verifier, task.environment.build_timeout
        checks = {"grading": request.grading, "references": _references(request, unit.stage - 1)}
        advance = e.Advance(**place, **checks, previous=previous, next=task.stages[unit.stage - 1], timeout=timeout)
        return advance, previous.timeout + 2 * timeout + e.SOLUTION_SECONDS * bool(advance.references)
    if unit.is_first:
        return _launch(rollout, unit), unit.timeout

    reply = rollout.steps[unit.step - 2].reply
    told = reply and reply.model_copy(update={"tokens": None, "sampling": None})
    return e.Respond(**place, step=unit.step - 1, reply=told, timeout=unit.timeout), unit.timeout


def _launch(rollout: RolloutState, segment: ProgramSegment) -> e.Launch:
    request = rollout.request
    return e.Launch(
        sandbox=rollout.sandbox.number,
        stage=segment.stage,
        attempt=rollout.attempt,
        step=segment.step,
        instruction=request.task.at_stage(segment.stage).instruction,
        model=request.model,
        timeout=segment.timeout,
        is_last_stage=segment.stage == len(request.task.stages),
    )


def collecting(rollout: RolloutState) -> Timed:
    """Scores compare with published ones only if a scaffold's own patch is the one that is graded."""
    request, last = rollout.request, rollout.last_message
    command = e.Collect(
        sandbox=rollout.sandbox.number,
        stage=len(rollout.stages) - 1,
        folder=work_folder(request.run, rollout.id),
        artifacts=request.task.artifacts,
        submission=last.submission if isinstance(last, Exit) and request.grading == "official" else None,
        push_as=rollout.id if request.task.pushes_image else None,
    )
    return command, COLLECT_SECONDS + e.PUSH_SECONDS * request.task.pushes_image


def grading(rollout: RolloutState) -> Timed:
    request, is_control = rollout.stage.request, bool(rollout.recovery.suspected_wreck)
    task, suite = request.task, request.task.verifier.suite
    is_hardened = bool(task.repository) and request.grading == "hardened"
    is_solved_apart = is_control and task.solution and task.verifier.environment and not task.repository
    command = e.Grade(
        sandbox=rollout.sandbox.number,
        stage=len(rollout.stages) - 1,
        verifier=task.verifier,
        folder=work_folder(request.run, rollout.id),
        repository=task.repository,
        grading=request.grading,
        work=rollout.work if rollout.is_at_grader and not is_control else None,
        solution=task.solution if is_control or is_hardened else None,
        references=[] if is_control else _references(rollout.request, len(rollout.stages) - 1),
        is_control=is_control,
        workplace=task.environment if is_solved_apart else None,
        artifacts=task.artifacts if is_solved_apart else [],
        may_want_network=bool(suite and suite.network and not (rollout.environment.network or is_control)),
    )
    seconds = task.verifier.timeout * (MOST_TEST_RUNS if is_control or is_hardened else 1)
    solving = e.SOLUTION_SECONDS + BUILD_WAITS * task.environment.build_timeout * bool(is_solved_apart)
    return command, seconds + solving * bool(command.solution or command.references)


def _references(request: Request, stage: int) -> list[Solution]:
    if request.grading != "hardened" or request.task.grader or not request.task.at_stage(stage).solution:
        return []
    return [solution for number in range(stage + 1) if (solution := request.task.at_stage(number).solution)]
