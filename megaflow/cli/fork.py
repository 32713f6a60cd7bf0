"""`fork` starts a run whose rollouts go on from a step of another."""

from typing import Annotated, Any

from typer import Option

from megaflow.cli import options as o
from megaflow.cli.lookup import find_rollout
from megaflow.cli.run import run_batch
from megaflow.client.batches import RequestBatch, check_size, new_name
from megaflow.producers.forks import forks
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import Recipe
from megaflow.schemas.settings import Settings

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
    requests = forks(parent, step, settings.samples, run, changes)
    return await run_batch(RequestBatch(run, requests, is_new=name is None), settings, retry_failed, as_json)
