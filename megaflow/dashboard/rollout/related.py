"""A rollout's retries, forks and regrades. On the embedded bus, most of them are in other runs' logs."""

from typing import NamedTuple

from megaflow.dashboard.monitors import Logs
from megaflow.projections.index import RolloutEntry
from megaflow.projections.monitor import Monitor
from megaflow.schemas.rollouts import PREDICTION, Origin


class RelatedRollout(NamedTuple):
    relation: str
    id: str | None
    """None for a prediction, which no rollout made."""
    entry: RolloutEntry | None
    """None for one that was pruned."""


async def related_to(logs: Logs, monitor: Monitor, entry: RolloutEntry, origin: Origin | None) -> list[RelatedRollout]:
    tries = [it for it in monitor.index.tries(entry) if it.id != entry.id]
    found = [RelatedRollout("Earlier try" if it.retry < entry.retry else "Tried again as", it.id, it) for it in tries]
    if origin and origin.rollout.startswith(PREDICTION):
        found.insert(0, RelatedRollout("Its patch is from a predictions file", None, None))
    elif origin and origin.rollout not in {it.id for it in tries}:
        holders = [await log.monitor() for log, _ in await logs.rollouts(origin.rollout, 1)]
        parent = holders[0].index.rollout(origin.rollout) if holders else None
        relation = "Regrade of" if origin.stop_reason else f"Forked after step {origin.forked} of"
        found.insert(0, RelatedRollout(relation, origin.rollout, parent))

    for log, origins in await logs.gather(_read_origins):
        for it in (await log.monitor()).index.derived_from(entry.id) if entry.id in origins else ():
            parent_id, _, step = it.group.partition("@")
            if it.run != entry.run or parent_id == entry.id:
                relation = f"Forked after step {step} as" if parent_id == entry.id else "Regraded as"
                found.append(RelatedRollout(relation, it.id, it))
    return found


async def _read_origins(monitor: Monitor) -> str:
    """Kept for each idle log, so that only those with a fork, retry or regrade of the rollout are opened."""
    ((origins,),) = monitor.index.select("SELECT group_concat(origin) FROM rollouts WHERE origin IS NOT NULL")
    return origins or ""
