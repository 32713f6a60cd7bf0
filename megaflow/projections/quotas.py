"""How the three limits stand: queues' quotas, the total of all queues, and models' rates."""

from collections.abc import Mapping

from pydantic import BaseModel

from megaflow.domain.scheduling.ledger import Ledger, Spending
from megaflow.projections.monitor import Monitor
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput


class QueueStanding(BaseModel):
    limit: int | None
    """How many may run now. None if that is the scheduler's setting, and no slot has shown it yet."""
    held: int
    spent: float
    quota: e.Quota


class TotalStanding(BaseModel):
    limit: int | None
    held: int
    quota: int | None


class Standing(BaseModel):
    queues: dict[str, QueueStanding]
    total: TotalStanding
    rates: dict[str, e.RateSet]


async def standing(monitor: Monitor) -> Standing:
    stream, ledger = monitor.stream, await monitor.folds.ledger()
    settings = await _settings(monitor, ledger)
    queues = sorted({*await stream.queues(), *(it for it, quota in ledger.quotas.items() if quota != e.Quota())})
    return Standing(
        queues={queue: _of_queue(ledger, queue, settings.get(queue)) for queue in queues},
        total=TotalStanding(limit=ledger.total_limit(settings.get("")), held=len(ledger.slots), quota=ledger.total),
        rates=await monitor.folds.rates(),
    )


async def full_queues(monitor: Monitor) -> dict[str, str]:
    """Why each queue that is at a quota starts no more."""
    try:
        ledger = await monitor.folds.ledger()
    except BadInput:  # A pruned ledger is in the blob store, which `status` does not otherwise need.
        return {}
    return {queue: reason for queue in await monitor.stream.queues() if (reason := _why_full(ledger, queue))}


def held_back(monitor: Monitor, run: str, full: Mapping[str, str]) -> str | None:
    """The quota that a run's waiting rollouts wait for, given `full_queues`."""
    loads = monitor.index.queues(run) if full else {}
    return next((full[queue] for queue, load in loads.items() if load.waiting and queue in full), None)


def _why_full(ledger: Ledger, queue: str) -> str | None:
    quota, held = ledger.quotas.get(queue, e.Quota()), ledger.usage.held[queue]
    if quota.concurrency is not None and held >= quota.concurrency and ledger.limit(queue, 0) == quota.concurrency:
        return f"the queue {queue} is at its quota of {quota.concurrency} at once"
    if quota.spend is not None and ledger.limit(queue, held + 1) <= held:
        spent = ledger.spent.get(queue, Spending()).dollars
        rest = ", and the rollouts that run will take the rest" if spent < quota.spend else ""
        return f"the queue {queue} has spent ${spent:,.4f} of its quota of ${quota.spend:,.4f}{rest}"
    if ledger.total is not None and len(ledger.slots) >= ledger.total:
        return f"all queues together are at their quota of {ledger.total} at once"
    return None


def _of_queue(ledger: Ledger, queue: str, setting: int | None) -> QueueStanding:
    quota, limit = ledger.quotas.get(queue, e.Quota()), ledger.limit(queue, setting or 1)
    is_known = setting is not None or quota.concurrency is not None or limit == 0
    spent = round(ledger.spent.get(queue, Spending()).dollars, 9)
    return QueueStanding(limit=limit if is_known else None, held=ledger.usage.held[queue], spent=spent, quota=quota)


async def _settings(monitor: Monitor, ledger: Ledger) -> dict[str, int | None]:
    """The scheduler's limits, which may not be ours. In a pruned log, a quota may be older than the oldest record."""
    is_pruned = (await monitor.stream.spans(topics.SLOTS))[0].start > 0
    doubted = {*ledger.quotas, *([] if ledger.total is None else [""])} if is_pruned else set()
    rows = monitor.index.select("SELECT queue, setting, is_sure FROM limits")
    return {queue: setting for queue, setting, is_sure in rows if is_sure or queue not in doubted}
