"""What a rollout has spent itself: on the model calls that it made, and on its sandboxes' shares of their hosts."""

from collections import defaultdict
from datetime import datetime

from megaflow.domain.rollout.state import RolloutState, SandboxState
from megaflow.schemas.rollouts import Spent, Stay, total


def spent_by(rollout: RolloutState) -> Spent:
    by_instance: defaultdict[str, list[SandboxState]] = defaultdict(list)
    for sandbox in _placed(rollout):
        if sandbox.instance:
            by_instance[sandbox.instance].append(sandbox)
    whole = _stay(_placed(rollout))
    return Spent(
        token_cost=total(rollout.calls.paid.values()),
        sandbox_seconds=whole.seconds,
        sandbox_cost=whole.cost,
        instances={instance: _stay(sandboxes) for instance, sandboxes in by_instance.items()},
    )


def charge(rollout: RolloutState) -> float:
    """What its slot owes its queue: all that has a price, and nothing if an earlier slot has answered for it."""
    costs = [*rollout.calls.paid.values(), *map(_cost, _placed(rollout))]
    return 0 if rollout.is_readmitted else max(0, round(sum(filter(None, costs)), 9))


def _placed(rollout: RolloutState) -> list[SandboxState]:
    return [sandbox for sandbox in [*rollout.recovery.abandoned, rollout.sandbox] if sandbox.host]


def _stay(sandboxes: list[SandboxState]) -> Stay:
    return Stay(seconds=round(sum(map(_seconds, sandboxes)), 6), cost=total(map(_cost, sandboxes)))


def _cost(sandbox: SandboxState) -> float | None:
    return None if sandbox.price is None else sandbox.price * _seconds(sandbox) / 3600


def _seconds(sandbox: SandboxState) -> float:
    """Its two times come from different machines' clocks, and another client's event may have none."""
    try:
        return max(0, (datetime.fromisoformat(sandbox.until) - datetime.fromisoformat(sandbox.since)).total_seconds())
    except (ValueError, TypeError):
        return 0
