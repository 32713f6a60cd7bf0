"""What `diff` and `shell` share: the rollout with its checkpoints, and a runtime of the kind that took them."""

from contextlib import AsyncExitStack
from dataclasses import replace

from megaflow.cli.lookup import find_rollout, inherit_checkpoints
from megaflow.consumers.environment.hosted_sandbox import HostContext
from megaflow.domain.rollout.state import RolloutState
from megaflow.infra.sandboxes.local_sandbox import MachineSandbox
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.errors import BadInput
from megaflow.schemas.sandbox_kinds import LOCAL
from megaflow.schemas.settings import USUAL_IMAGE, Settings
from megaflow.schemas.tasks import Environment
from megaflow.wiring.deployment import open_blobs
from megaflow.wiring.sandboxes import choose_runtime, installed_kinds
from megaflow.wiring.workers import host_context


async def find_checkpointed(settings: Settings, name: str, step: int | None, first: int) -> RolloutState:
    """`first` is the lowest step that may be asked for."""
    found, rollout = await find_rollout(settings, name)
    if rollout is None:
        raise BadInput(f"the rollout {found.rollout} has not started")
    if step is not None and not first <= step <= len(rollout.steps):
        raise BadInput(f"--step must be from {first} to {len(rollout.steps)} for the rollout {rollout.id}")
    await inherit_checkpoints(settings, rollout, (step or 1) - 1)
    return rollout


async def own_host(
    stack: AsyncExitStack, settings: Settings, task: Environment, like: Checkpoint | None
) -> HostContext:
    """It restores checkpoints even where the settings have hosts take none."""
    kind = like.kind if like and like.kind in installed_kinds() else None
    # Only a host that was left to choose gives a local sandbox the usual image, in a task that names none.
    was_chosen = (
        like
        and like.base != MachineSandbox.checkpoint_base
        and not task.needs_image
        and settings.default_image == USUAL_IMAGE
    )
    named = settings.sandbox or (None if kind == LOCAL.name and was_chosen else kind)
    settings = settings.model_copy(update={"sandbox": named, "checkpoints": True})
    blobs = await stack.enter_async_context(open_blobs(settings))
    host = host_context(settings, await choose_runtime(stack, settings, "copy", "copy"), blobs)
    return replace(host, runtime=host.kinds.get(kind or "", host.runtime))
