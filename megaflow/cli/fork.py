"""`fork` starts a run whose rollouts go on from a step of another."""

from typing import Annotated, Any

from typer import Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find_rollout, inherit_checkpoints
from megaflow.cli.run import run_batch
from megaflow.client.batches import RequestBatch, check_size, new_name
from megaflow.producers.forks import forks, with_own_checkpoints
from megaflow.producers.submitter import copying
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import Recipe
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import open_blobs

Samples = Annotated[int | None, Option("--samples", "-n", metavar="N", help="Ways to go on. Default: 1.")]


@o.setting_flags(*o.ENDPOINT, *o.WORKERS, *o.STEPS, "queue", samples=Samples)
async def fork(
    settings: Settings,
    flags: dict[str, Any],
    rollout: o.Rollout,
    step: Annotated[int, Option(metavar="K", help="How many steps to keep, with their actions.")],
    name: o.Name = None,
    retry_failed: o.RetryFailed = False,
    as_json: o.ResultLines = False,
) -> int:
    """Only flags change the parent's recipe: a model in the settings is not what a fork of another model should get."""
    found, parent = await find_rollout(settings, rollout)
    if parent is None:
        raise BadInput(f"the rollout {found.rollout} has not started")

    changes = {field: value for field, value in flags.items() if field in Recipe.model_fields}
    if changes and parent.request.model is None:
        raise BadInput(f"the {parent.request.agent} agent uses no model, so its forks take no {', '.join(changes)}")

    check_size(settings.samples)
    run = new_name("fork") if name is None else name
    await inherit_checkpoints(settings, parent, step)
    requests = forks(parent, step, settings.samples, run, changes)
    assert requests[0].origin
    origin, sources = with_own_checkpoints(requests[0].origin, run)
    requests = [request.model_copy(update={"origin": origin}) for request in requests]
    async with open_blobs(settings) as blobs:
        archives = {parent.request.task.name: {copy: copying(blobs, key) for copy, key in sources.items()}}
        return await run_batch(RequestBatch(run, requests, name is None, archives), settings, retry_failed, as_json)
