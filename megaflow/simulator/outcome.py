"""What is reported of one policy's simulated run."""

from statistics import fmean
from typing import Literal

from megaflow.schemas.base import Data
from megaflow.schemas.rollouts import Cause
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.run import SimulatedRun


class PolicyOutcome(Data):
    policy: str
    cost: float
    minutes: float
    """A rollout's mean time, from its admission to its end."""
    simulated: Literal[True] = True
    tasks: int
    cost_per_task: float
    startup_minutes: float
    """The part of `minutes` before its first sandbox is ready."""
    run_minutes: float
    instances: int
    unbilled_cost: float
    """What fixed machines would cost on top, if they were paid for until the run ends."""
    evictions: int
    interruptions: int
    """Sandboxes that were lost with their instance."""
    failed: int
    over_limit: int
    """Rollouts that want more memory than they declare. They are held to the limit, where real ones would break."""


def sum_up(
    policy: str, run: SimulatedRun, inputs: Inputs, instances: int, cost: float, unbilled: float = 0
) -> PolicyOutcome:
    ended = run.ended
    return PolicyOutcome(
        policy=policy,
        cost=round(cost, 4),
        minutes=round(fmean(it.ended - it.admitted for it in ended) / 60, 2),
        tasks=len(ended),
        cost_per_task=round(cost / len(ended), 4),
        startup_minutes=round(fmean((it.ready or it.ended) - it.admitted for it in ended) / 60, 2),
        run_minutes=round(ended[-1].ended / 60, 2),
        instances=instances,
        unbilled_cost=round(unbilled, 4),
        evictions=run.losses[Cause.HOST_CROWDED],
        interruptions=run.losses[Cause.HOST_STOPPED],
        failed=sum(it.is_failed for it in ended),
        over_limit=sum(it.profile.burst_mb > inputs.declared_memory_mb for it in ended),
    )
