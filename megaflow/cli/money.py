"""Costs in words, where what is not known is never shown as 0."""

from collections.abc import Sequence

from megaflow.projections.costs import Cost, own_cost
from megaflow.schemas.rollouts import Spent


def describe_spending(spent: Sequence[Spent | None], run: str) -> str | None:
    """None if nothing is known to have cost anything."""
    cost = Cost.sum(map(own_cost, spent))
    if not cost.known:
        return None
    is_rented = any(it and it.instances for it in spent)
    idle = f", without idle time (megaflow cost {run})" if is_rented else ""
    return f"cost: {whole_cost(cost)} (tokens {dollars(cost.tokens)}, instance time {dollars(cost.instances)}){idle}"


def whole_cost(cost: Cost) -> str:
    return f"at least {dollars(cost.known)}" if cost.total is None and cost.known else dollars(cost.total)


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else "<$0.0001" if 0 < amount < 0.00005 else f"${amount:,.4f}"
