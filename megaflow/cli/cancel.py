"""`cancel` asks the scheduler to end a run or one rollout."""

from typing import Annotated

from typer import Argument

from megaflow.cli.lookup import find
from megaflow.cli.terminal import say
from megaflow.projections.status import workers
from megaflow.schemas.events import CancelRequested
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import SLOTS
from megaflow.wiring.deployment import connect


async def cancel(
    settings: Settings, target: Annotated[str, Argument(metavar="RUN|ROLLOUT", help="A run's name or a rollout's id.")]
) -> int:
    log, run, rollout = await find(settings, target, runs=True, rollouts=True)
    async with connect(settings, log) as deployment:
        request = CancelRequested(rollout=rollout) if rollout else CancelRequested(run=run)
        await deployment.stream.post(SLOTS, rollout or run, request)
        are_up = await workers(deployment.stream)

    what = f"the rollout {rollout}" if rollout else f"what is unfinished of the run {run}"
    say(f"cancelling {what}" + ("" if are_up else ", once its workers are up"))
    return 0
