"""`weights` publishes a checkpoint, and waits until it serves."""

from typing import Annotated

from typer import Argument, Option

from megaflow.cli.lookup import find
from megaflow.cli.terminal import one_line, say, tell
from megaflow.consumers.weight_events import WeightHistories
from megaflow.producers.weight_publishing import NoGateway, Refused, publish, update_of
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect


async def weights(
    settings: Settings,
    name: Annotated[str, Argument(metavar="MODEL", help="The name that runs know the model by.")],
    path: Annotated[str, Argument(metavar="PATH", help="A checkpoint's folder, or its s3:// URL.")],
    version: Annotated[int, Option(metavar="N", help="Higher than the one that is live.")],
    rollback: Annotated[bool, Option("--rollback", help="Go back to it: later versions are abandoned.")] = False,
    run: Annotated[str | None, Option(metavar="RUN", help="On the embedded log, the `run` that is to get it.")] = None,
) -> int:
    log = (await find(settings, run, runs=True)).log if run else None
    async with connect(settings, log) as deployment:
        histories = WeightHistories(deployment.stream)
        await histories.catch_up()
        update = update_of(name, path, version, histories[name].generation + rollback)
        try:
            live = await publish(deployment.stream, histories, update, "--rollback")
        except (NoGateway, Refused) as error:
            may_be_a_runs = isinstance(error, NoGateway) and not (settings.bus or run)
            hint = "; a `megaflow run` has its own, which --run names" if may_be_a_runs else ""
            tell(one_line(f"error: {error}{hint}"))
            return 1

    replicas = ", ".join(live.replicas)
    say(one_line(f"{name}: version {live.version} of generation {live.generation} is live on {replicas}"))
    return 0
