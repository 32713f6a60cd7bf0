"""What must hold in every story. Each check reads the log as a bystander would, without the workers' own folds."""

import json
from collections import defaultdict

from megaflow.schemas import events as e
from megaflow.schemas.rollouts import Cause
from tests.simulation.outside import EXPECTED

REPLAYED = ("wrecks-sandbox", "dooms-sandbox", "spoils-restores")
"""The kinds of task whose sandboxes may be rebuilt from their start."""


def one_result(world):
    """However often it is announced, it is the same, and it is what the first ending in the partition says."""
    endings = {}
    for event in world.of_type(e.RolloutGraded | e.RolloutFailed | e.RolloutCancelled):
        endings.setdefault(
            event.subject, (event.data.type.removeprefix("rollout."), getattr(event.data, "reward", None))
        )

    first = {}
    for event in world.of_type(e.TrajectoryStored):
        result = first.setdefault(event.subject, event.data)
        stored = json.loads(world.log.blobs[result.trajectory])["extra"]
        if event.data != result or not endings[event.subject] == (result.status, result.reward) == (
            stored["status"],
            stored["reward"],
        ):
            return f"{event.subject} has two results"
    return None


def first_in_first_out(world):
    """A paused run is passed by design, so its requests are left out."""
    slots = {}
    for event in world.of_type(e.RolloutAdmitted):
        slots[event.subject] = min(event.data.slot, slots.get(event.subject, event.data.slot))
    paused = {event.data.run for event in world.of_type(e.RunPaused)}

    for name in {queue for _, queue in world.requested.values()}:
        waited = [it for it, queue in world.requested.values() if queue == name and it.run not in paused]
        numbers = [slots[it.rollout_id] for it in waited if it.rollout_id in slots and not _was_cancelled(world, it)]
        if numbers != sorted(numbers):
            return f"{name} started in the order {numbers}"
    return None


def within_the_limit(world):
    running, ended = {}, set()
    for event in world.events:
        if isinstance(event.data, e.RolloutGraded | e.RolloutFailed | e.RolloutCancelled):
            ended.add(event.subject)
            running.pop(event.subject, None)
        elif isinstance(event.data, e.RolloutAdmitted) and event.subject not in ended:
            queue = running[event.subject] = world.requested[event.subject][1]
            if list(running.values()).count(queue) > world.limit:
                return f"{queue} ran more than {world.limit} at once"
    return None


def no_fault_as_a_reward(world):
    """Nor the other way round: each rollout ends just as it would have with no fault, unless it was cancelled."""
    for event in world.of_type(e.TrajectoryStored):
        result, (request, _) = event.data, world.requested[event.subject]
        if result.status == "cancelled" and result.reward is None and _was_cancelled(world, request):
            continue
        if (
            request.task.instruction == "dooms-sandbox"
            and result.reward == 1
            and _was_interrupted(world, event.subject)
        ):
            continue  # The harm went with the sandbox before it could show.
        if (result.status, result.reward, result.stop_reason or result.cause) != EXPECTED[request.task.instruction]:
            return f"{result.task} ended as {result.status}, {result.reward}, {result.stop_reason or result.error}"
    return None


def checkpoints_hold(world):
    """No action that a checkpoint holds is run again, and the random numbers that it wrote are there ever after."""
    for rollout, events in _until_the_ending(world).items():
        lost, outputs, held, links = set(), {}, 0, []
        for data in events if world.requested[rollout][0].task.instruction not in REPLAYED else ():
            if isinstance(data, e.EnvLost):
                lost.add(data.sandbox)
            elif isinstance(data, e.CheckpointStored) and data.sandbox not in lost and data.last > held:
                held, links = data.last, outputs.get((data.sandbox, data.last), links)
            elif isinstance(data, e.ActionExecuted) and data.sandbox not in lost:
                if (data.sandbox, _unit(data)) in outputs:
                    continue
                now = outputs[data.sandbox, _unit(data)] = json.loads(data.outcome.output)
                if _unit(data) <= held or now[: len(links)] != links:
                    return f"sandbox {data.sandbox} of {rollout} lacked what the checkpoint of unit {held} holds"
    return None


def checkpoints_come_before_the_verdict(world):
    for rollout, events in _until_the_ending(world).items():
        done, reported = defaultdict(int), defaultdict(int)
        for data in events:
            if isinstance(data, e.ActionExecuted):
                done[data.sandbox] = max(done[data.sandbox], _unit(data))
            elif isinstance(data, e.CheckpointReport):
                reported[data.sandbox] = max(reported[data.sandbox], data.last)
            elif isinstance(data, e.VerifierFinished) and reported[data.sandbox] < done[data.sandbox]:
                return f"sandbox {data.sandbox} of {rollout} was graded with no word of its last checkpoint"
    return None


def everything_ends(world):
    unended = world.requested.keys() - {event.subject for event in world.of_type(e.TrajectoryStored)}
    if unended or world.slots_left() or world.sandboxes_left:
        return f"left over: rollouts {unended}, slots {world.slots_left()}, {world.sandboxes_left} sandboxes"
    return None


def _was_cancelled(world, request):
    return bool({request.run, request.rollout_id} & world.cancelled)


def _was_interrupted(world, rollout):
    losses = (event.data for event in world.of_type(e.EnvLost) if event.subject == rollout)
    return any(loss.cause != Cause.SANDBOX_UNUSABLE for loss in losses)


def _until_the_ending(world):
    events, ended = defaultdict(list), set()
    for event in world.events:
        if isinstance(event.data, e.RolloutGraded | e.RolloutFailed | e.RolloutCancelled):
            ended.add(event.subject)
        elif event.subject in world.requested and event.subject not in ended:
            events[event.subject].append(event.data)
    return events


def _unit(executed):
    """Each step has two actions."""
    return 2 * executed.step - 1 + executed.action


CHECKS = [
    one_result,
    first_in_first_out,
    within_the_limit,
    no_fault_as_a_reward,
    checkpoints_hold,
    checkpoints_come_before_the_verdict,
    everything_ends,
]


def complaints(world):
    return {check.__name__: complaint for check in CHECKS if (complaint := check(world))}
