"""What a deployment can never serve. A group's rollouts need not run at once, so its concurrency is no limit."""

from collections.abc import Iterable, Mapping, Sequence

from megaflow.client.batches import refuse_needs
from megaflow.client.worker_discovery import roles_of
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.placement import suits
from megaflow.infra.scaffolds import scaffold
from megaflow.schemas import events as e
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import BadInput
from megaflow.schemas.machines import Size
from megaflow.schemas.rollouts import Recipe, Request
from megaflow.schemas.sandbox_kinds import BUILT_IN
from megaflow.schemas.settings import TOKEN_ENGINES
from megaflow.schemas.tasks import Task

MAX_GROUP = 4096
"""A group is handed over whole, so all of its tokens are in the trainer's memory at once."""

Workers = Mapping[str, e.Heartbeat]


def refuse_size(samples: int) -> None:
    if not isinstance(samples, int) or not 1 <= samples <= MAX_GROUP:
        raise BadInput(f"samples is {samples!r}, and a group holds from 1 to {MAX_GROUP} rollouts")


def refuse_quota(ledger: Ledger, queue: str) -> None:
    quota = ledger.quotas.get(queue, e.Quota())
    if ledger.total == 0 or quota.concurrency == 0:
        whose = "all queues together have" if ledger.total == 0 else f"the queue {queue!r} has"
        raise BadInput(f"{whose} a quota of 0 rollouts at once, so no group can finish: see `megaflow quota`")
    if ledger.limit(queue, 1) == 0:
        raise BadInput(f"the queue {queue!r} has spent its quota of ${quota.spend:,.2f}: see `megaflow quota`")


def refuse_model(recipe: Recipe, needs_tokens: bool, workers: Workers) -> None:
    model = recipe.model
    if model is None and needs_tokens:
        raise BadInput(f"the {recipe.agent} agent asks no model, so it gives no token ids to train on")
    for beat in _gateways(workers):
        if model is None or beat.engines is None:
            continue
        engine = beat.engines.get(model, beat.engines.get("*"))
        if engine is None:
            raise BadInput(f"the gateway has no endpoint for the model {model!r}: set base_url where it is started")
        if (needs_tokens or recipe.token_in) and engine not in TOKEN_ENGINES:
            raise BadInput(
                f"the model {model!r} is served by the engine {engine}, which gives no token ids to train on: "
                f"start the gateway with one of {', '.join(TOKEN_ENGINES)} as its engine"
            )


def _gateways(workers: Workers) -> list[e.Heartbeat]:
    """Those that may get a rollout's calls. One by itself gets none while each agent worker has its own."""
    agents = [beat for beat in workers.values() if "agent" in beat.roles]
    return agents if agents and all("gateway" in beat.roles for beat in agents) else list(workers.values())


def refuse_hosts(sandbox: SandboxKind | None, tasks: Iterable[Task], workers: Workers) -> None:
    """Refuse what needs another kind of sandbox than the hosts that are up have. A fleet may rent others."""
    if "fleet" in roles_of(workers):
        return
    kinds = {kind for beat in workers.values() if (kind := beat.sandbox_kind)}
    named = {kind for kind in kinds if sandbox in (None, kind.name)}
    if kinds and not named:
        raise BadInput(f"no host that is up has {sandbox} sandboxes")
    for task in tasks:
        refuse_needs(task, kinds if sandbox in BUILT_IN else named)


def refuse_tasks(requests: Sequence[Request], workers: Workers) -> None:
    """Thousands of hosts are of a few sorts, so one of each is asked."""
    sorts = {(it.sandbox_kind, it.mode, it.room, *it.roles, *it.shapes): name for name, it in workers.items()}
    for request in requests:
        _refuse_task(request, {name: workers[name] for name in sorts.values()})


def _refuse_task(request: Request, workers: Workers) -> None:
    """With no host up there is no telling, and the rollout waits for one."""
    task, beats = request.task, workers.values()
    has_fleet = "fleet" in roles_of(workers)
    if request.mode == "ephemeral" and workers and not has_fleet:
        raise BadInput("the mode ephemeral needs a fleet to launch its instances: start `megaflow worker fleet`")
    refuse_hosts(request.sandbox, [task], workers)

    shapes = [shape for beat in beats for shape in beat.shapes]
    hosts = [beat.model_copy(update={"state": "up"}) for beat in beats if beat.kind]
    program = scaffold(request.agent, request.program)
    sizes = [task.environment.size + Size(memory_mb=program.memory_mb if program else 0)]
    for size in [*sizes, task.grader.size] if task.grader else sizes:
        wanted = e.EnvRequested(sandbox=0, size=size, mode=request.mode)
        is_known = bool(shapes if has_fleet else hosts)
        if is_known and not (any(map(size.fits, shapes)) or any(suits(host, wanted) for host in hosts)):
            raise BadInput(f"the task {task.name!r} needs {size}, more than any host or type of instance has")
