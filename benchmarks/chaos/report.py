"""What a trial prints."""

import statistics
from collections import Counter
from collections.abc import Iterator

from benchmarks.chaos.audit import is_from_a_waking_worker, late_calls, results
from benchmarks.chaos.chain import deserved
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.recovery import Recovery, is_alone, recoveries
from megaflow.schemas import events as e

TARGET = 15.0
EXAMPLES = 5


def report(evidence: Evidence, findings: dict[str, list[str]]) -> Iterator[str]:
    yield from _setting(evidence)
    yield "\nMust be 0"
    for name, offenders in findings.items():
        yield f"  {name:<38}{len(offenders):>5}"
        yield from (f"      {offender}" for offender in offenders[:EXAMPLES])
    yield "\nThe price"
    yield from _price(evidence)
    yield from _recovery(evidence)
    yield "\nFAILED" if any(findings.values()) else "\nEvery count that must be 0 is 0."


def _setting(evidence: Evidence) -> Iterator[str]:
    plan = evidence.plan
    bus = f"three Kafka brokers (session {plan.broker_session} s)" if plan.bus == "kafka" else plan.bus
    flawed = sum(not deserved(plan, task) for task in evidence.tasks.values())
    failovers, faults = (sum(bool(it.affected) for it in phase) for phase in (evidence.failovers, evidence.faults))
    yield f"Seed {plan.seed}; bus: {bus}; {plan.sandbox} sandboxes; {evidence.seconds:.0f} s"
    yield f"{plan.rollouts} rollouts of {plan.steps} commands, {plan.concurrency} at a time; {flawed} deserve 0"
    yield f"{failovers} broker failovers alone, then {faults} faults that hit work in flight"


def _price(evidence: Evidence) -> Iterator[str]:
    calls = [(call.task, call.step) for call in evidence.calls if not call.refused]
    repeated = len(calls) - len(set(calls))
    woken = sum(is_from_a_waking_worker(call, evidence) for call in late_calls(evidence))
    causes = Counter({(rollout, loss.sandbox): loss.cause for rollout, loss, _ in evidence.each(e.EnvLost)}.values())
    restored = {(rollout, it.sandbox) for rollout, it, _ in evidence.each(e.EnvReady) if it.is_restored}
    ran = {(rollout, it.step, it.sandbox) for rollout, it, _ in evidence.each(e.ActionExecuted)}
    again = sum(later.count(first) for first, *later in results(evidence).values())

    yield f"  model calls repeated: {repeated} of {len(calls)} ({repeated / max(1, len(calls)):.2%})"
    yield f"    of them, sent by a worker as it woke from a long freeze, for a step answered meanwhile: {woken}"
    yield f"  model calls that met an injected error, counted apart: {len(evidence.calls) - len(calls)}"
    yield f"  sandboxes replaced: {causes.total()} {dict(causes.most_common()) or ''}"
    yield f"    of them, restored from a checkpoint: {len(restored)}"
    yield f"  actions run again, since a fault came before their checkpoint: {len(ran) - len({it[:2] for it in ran})}"
    yield f"  results announced again, identically: {again}"


def _recovery(evidence: Evidence) -> Iterator[str]:
    every = recoveries(evidence)
    alone = [it for it in every if is_alone(it, every)]
    yield f"\n{'Seconds to recover':<26}{'all faults':>24}{'those that met no other':>28}"
    yield f"{'':<26}{'count  median     max':>24}{'count  median     max':>28}"
    for kind in sorted({it.fault.kind for it in every}):
        columns = (_spread([it for it in group if it.fault.kind == kind]) for group in (every, alone))
        yield "  {:<24}{:>24}{:>28}".format(kind, *columns)
    yield f"  {'any':<24}{_spread(every):>24}{_spread(alone):>28}"
    over = [sum(it.seconds >= TARGET for it in group) for group in (every, alone)]
    yield f"  The target of {TARGET:g} s was missed by {over[0]} of all, and by {over[1]} of those that met no other."


def _spread(group: list[Recovery]) -> str:
    seconds = [it.seconds for it in group]
    return f"{len(seconds)}{statistics.median(seconds):>8.1f}{max(seconds):>8.1f}" if seconds else f"0{'-':>8}{'-':>8}"
