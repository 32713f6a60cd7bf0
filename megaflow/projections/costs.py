"""What rollouts and runs cost, from their results and the instances' bills."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from pydantic import BaseModel

from megaflow.bus.stream import Stream
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import Result, Spent, Stay, total


class Cost(BaseModel):
    """In dollars. None is an amount that is not known, for want of a price or of a bill."""

    tokens: float | None = 0
    instances: float | None = 0
    """The sandboxes' shares of their hosts."""
    idle: float | None = 0
    total: float | None = 0
    known: float = 0
    """The sum of all that is known, which is `total` if that is."""
    sandbox_seconds: float | None = 0
    is_final: bool = True

    @classmethod
    def of(cls, tokens: float | None = 0, instances: float | None = 0, idle: float | None = 0) -> Self:
        parts = tokens, instances, idle
        return cls(tokens=tokens, instances=instances, idle=idle, total=total(parts), known=sum(filter(None, parts)))

    @classmethod
    def sum(cls, costs: Iterable["Cost"]) -> Self:
        listed = list(costs)
        amounts = {name: total(getattr(it, name) for it in listed) for name in cls.model_fields.keys() - {"is_final"}}
        return cls.model_validate(amounts | {"is_final": all(it.is_final for it in listed)})


class Costs(NamedTuple):
    rollouts: dict[str, Cost]
    unused: dict[str, Cost]
    """By instance, for those that served no rollout."""


@dataclass
class CostRecords:
    results: Mapping[str, Result]
    bills: Mapping[str, e.InstanceBilled]
    tenants: Mapping[str, Collection[str]]
    """The rollouts that were placed on each instance, whether or not they have ended."""

    def costs(self) -> Costs:
        parts = {rollout: [own_cost(result.spent, rented=False)] for rollout, result in self.results.items()}
        stays: defaultdict[str, dict[str, Stay]] = defaultdict(dict)
        for rollout, result in self.results.items():
            for instance, stay in result.spent.instances.items() if result.spent else ():
                stays[instance][rollout] = stay

        for instance, its_stays in stays.items():
            bill = self.bills.get(instance) if self.is_left(instance) else None
            for rollout, share in _shares(bill, its_stays).items():
                parts[rollout].append(share)
        unused = {it: bill for it, bill in self.bills.items() if it not in stays and self.is_left(it)}
        return Costs(
            {rollout: Cost.sum(its_parts) for rollout, its_parts in parts.items()},
            {instance: Cost.of(idle=_dollars(bill)) for instance, bill in unused.items()},
        )

    def is_left(self, instance: str) -> bool:
        """A rollout may outlive an instance, and its share is known only when it ends."""
        return all(rollout in self.results for rollout in self.tenants.get(instance, ()))


async def read_cost_records(stream: Stream) -> CostRecords:
    """Bills first: all that was placed on a billed instance is then among the placements."""
    bills: dict[str, e.InstanceBilled] = {}
    async for event in stream.history(topics.INSTANCES):
        if isinstance(event.data, e.InstanceBilled):
            bills.setdefault(event.subject, event.data)
    tenants: dict[str, set[str]] = {}
    async for event in stream.history(topics.SLOTS, lambda record: e.EnvPlaced.type.encode() in record.value):
        if isinstance(event.data, e.EnvPlaced) and event.data.instance:
            tenants.setdefault(event.data.instance, set()).add(event.subject)
    ended = stream.history(topics.RESULTS)
    return CostRecords(
        {it.subject: it.data async for it in ended if isinstance(it.data, e.TrajectoryStored)}, bills, tenants
    )


def own_cost(spent: Spent | None, rented: bool = True) -> Cost:
    """With no idle time. `rented` says whether its shares of rented instances are in it."""
    if spent is None:
        return Cost.of(None, None).model_copy(update={"sandbox_seconds": None})
    hosts = spent.sandbox_cost
    if hosts and not rented:
        hosts = max(0, hosts - sum(stay.cost or 0 for stay in spent.instances.values()))
    return Cost.of(spent.token_cost, hosts).model_copy(update={"sandbox_seconds": spent.sandbox_seconds})


def _shares(bill: e.InstanceBilled | None, stays: Mapping[str, Stay]) -> dict[str, Cost]:
    """They add up to the bill. Sandboxes that outlasted their instance, since a loss is noticed late, pay less."""
    billed, used = _dollars(bill) if bill else None, total(stay.cost for stay in stays.values())
    if billed is None or used is None:
        final = {"is_final": bill is not None}
        return {it: Cost.of(instances=stay.cost, idle=None).model_copy(update=final) for it, stay in stays.items()}

    exact = sum(stay.cost or 0 for stay in stays.values())  # `used` is rounded.
    weights = {rollout: (stay.cost or 0) / exact if exact else 1 / len(stays) for rollout, stay in stays.items()}
    busy = min(used, billed)
    return {it: Cost.of(instances=weight * busy, idle=weight * (billed - busy)) for it, weight in weights.items()}


def _dollars(bill: e.InstanceBilled) -> float | None:
    return None if bill.price is None else bill.price * max(0, bill.ended - bill.created) / 3600
