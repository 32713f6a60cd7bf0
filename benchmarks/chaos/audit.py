"""The checks, as pure functions of the evidence. Each lists the offenders, and each list must be empty."""

import re
from collections import defaultdict
from collections.abc import Callable

from benchmarks.chaos.chain import NOISE_BYTES, deserved
from benchmarks.chaos.evidence import Call, Evidence
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.schemas import events as e
from megaflow.schemas.topics import SLOTS

WAKING_SECONDS = 2.0
CHECKSUM = re.compile(rf"^\d+ {NOISE_BYTES}$", re.MULTILINE)


def results(evidence: Evidence) -> dict[str, list[e.TrajectoryStored]]:
    announced = defaultdict(list)
    for rollout, result, _ in evidence.each(e.TrajectoryStored):
        announced[rollout].append(result)
    return dict(announced)


def answers(evidence: Evidence) -> dict[tuple[str, int], tuple[str, float]]:
    """For each task and step, the nonce of the first answer in the log, and when it was seen there."""
    first: dict[tuple[str, int], tuple[str, float]] = {}
    for rollout, answer, seen in evidence.each(e.ModelResponded):
        first.setdefault((evidence.tasks[rollout], answer.step), (answer.reply.content, seen))
    return first


def late_calls(evidence: Evidence) -> list[Call]:
    """Those that began when their step's answer was in the log."""
    recorded = answers(evidence)
    return [it for it in evidence.calls if (answer := recorded.get((it.task, it.step))) and it.began > answer[1]]


def is_from_a_waking_worker(call: Call, evidence: Evidence) -> bool:
    """A worker that was frozen past its session acts as the owner until its group tells it otherwise."""
    freezes = (fault for fault in evidence.faults if fault.kind == "agent frozen long" and fault.victim == call.caller)
    return any(freeze.began <= call.began <= freeze.ended + WAKING_SECONDS for freeze in freezes)


def lost(evidence: Evidence) -> list[str]:
    return sorted(evidence.tasks.keys() - (results(evidence).keys() & evidence.trajectories.keys()))


def failed(evidence: Evidence) -> list[str]:
    return [f"{rollout}: {it.error}" for rollout, (it, *_) in results(evidence).items() if it.status != "graded"]


def duplicated(evidence: Evidence) -> list[str]:
    """Two results that differ, two slots, or a second start from the first step."""
    slots = defaultdict(set)
    for rollout, admitted, _ in evidence.each(e.RolloutAdmitted):
        slots[rollout].add(admitted.slot)
    return sorted(
        {rollout for rollout, (first, *later) in results(evidence).items() if any(it != first for it in later)}
        | {rollout for rollout, numbers in slots.items() if len(numbers) > 1}
        | {rollout for rollout, asked, _ in evidence.each(e.ModelRequested) if asked.attempt > 1}
    )


def wrong_rewards(evidence: Evidence) -> list[str]:
    return [
        f"{rollout}: {it.reward} ({it.stop_reason})"
        for rollout, (it, *_) in results(evidence).items()
        if it.status == "graded"
        and (it.reward, it.stop_reason) != (deserved(evidence.plan, evidence.tasks[rollout]), "finished")
    ]


def mixed_up(evidence: Evidence) -> list[str]:
    """The model, the log, the trajectory and the graded sandbox must all tell of the same nonces."""
    issued = {(call.task, call.step, call.nonce) for call in evidence.calls if not call.refused}
    recorded = answers(evidence)

    def agrees(rollout: str) -> bool:
        task, trajectory = evidence.tasks[rollout], evidence.trajectories[rollout]
        logged = [recorded.get((task, step), ("", 0))[0] for step in range(1, evidence.plan.steps + 2)]
        told = [step["message"] for step in trajectory["steps"][1:]]
        output = verifier["outcome"]["output"] if (verifier := trajectory["extra"].get("verifier")) else ""
        graded = CHECKSUM.sub("", output).split()
        return (
            all((task, step, nonce) in issued for step, nonce in enumerate(logged, 1))
            and told == logged
            and (graded == logged[:-1] or not deserved(evidence.plan, task))
        )

    graded = (rollout for rollout, (it, *_) in results(evidence).items() if it.status == "graded")
    return [rollout for rollout in graded if rollout in evidence.trajectories and not agrees(rollout)]


def checkpoints_ignored(evidence: Evidence) -> list[str]:
    """Once a step's checkpoint is in the log, no sandbox runs that step again, and all have its random bytes."""
    sums: dict[tuple[str, int, int], list[str]] = {}
    held: dict[str, list[str]] = defaultdict(list)
    lost, offenders = set(), set()
    for _, _, event, _ in evidence.log:
        rollout, data = event.subject, event.data
        if (rollout, getattr(data, "sandbox", None)) in lost:
            continue
        match data:
            case e.EnvLost():
                lost.add((rollout, data.sandbox))
            case e.CheckpointStored():
                held[rollout] = max(held[rollout], sums.get((rollout, data.sandbox, data.last), []), key=len)
            case e.ActionExecuted() | e.VerifierFinished():
                step = data.step if isinstance(data, e.ActionExecuted) else evidence.plan.steps + 1
                if (rollout, data.sandbox, step) not in sums:
                    found = sums[rollout, data.sandbox, step] = CHECKSUM.findall(data.outcome.output)
                    if step <= len(held[rollout]) or found[: len(held[rollout])] != held[rollout]:
                        offenders.add(f"{rollout}, sandbox {data.sandbox}")
    return sorted(offenders)


def checkpoints_missing(evidence: Evidence) -> list[str]:
    """Graded rollouts whose last step has none that can be restored."""
    stored = {
        rollout
        for rollout, it, _ in evidence.each(e.CheckpointStored)
        if it.last == evidence.plan.steps and it.checkpoint and not it.checkpoint.obstacle
    }
    return [
        rollout for rollout, (it, *_) in results(evidence).items() if it.reward is not None and rollout not in stored
    ]


def asked_again(evidence: Evidence) -> list[str]:
    calls = (call for call in late_calls(evidence) if not is_from_a_waking_worker(call, evidence))
    return [f"{call.task}, step {call.step}, by {call.caller}" for call in calls]


def leaked_slots(evidence: Evidence) -> list[str]:
    ledger = Ledger()
    for topic, offset, event, _ in evidence.log:
        if topic == SLOTS:
            ledger.apply(event, offset)
    return list(ledger.slots)


def rebuilt_in_failovers(evidence: Evidence) -> list[str]:
    losses = (it for it in evidence.each(e.EnvLost) if it[2] <= evidence.failovers_ended)
    return sorted({f"{rollout}, sandbox {loss.sandbox}: {loss.cause}" for rollout, loss, _ in losses})


def missing_faults(evidence: Evidence) -> list[str]:
    """A trial that was too calm proves nothing."""
    landed = sum(bool(fault.affected) for fault in evidence.faults)
    return [f"fault {number + 1}" for number in range(landed, evidence.plan.faults)]


CHECKS: dict[str, Callable[[Evidence], list[str]]] = {
    "lost": lost,
    "failed": failed,
    "duplicated": duplicated,
    "wrong rewards": wrong_rewards,
    "mixed-up histories": mixed_up,
    "checkpoints ignored or altered": checkpoints_ignored,
    "last checkpoints missing": checkpoints_missing,
    "recorded answers asked for again": asked_again,
    "leaked containers": lambda evidence: evidence.containers,
    "leaked processes": lambda evidence: evidence.processes,
    "leaked slots": leaked_slots,
    "dead letters": lambda evidence: [letter.reason for _, letter, _ in evidence.each(e.DeadLetter)],
    "workers that crashed": lambda evidence: evidence.crashes,
    "sandboxes rebuilt in failovers alone": rebuilt_in_failovers,
    "faults short of the plan": missing_faults,
}


def audit(evidence: Evidence) -> dict[str, list[str]]:
    return {name: check(evidence) for name, check in CHECKS.items()}
