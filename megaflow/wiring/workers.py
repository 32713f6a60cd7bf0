"""Assembling the workers of one process."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import structlog

from megaflow.consumers.agent.model_calls import Caller
from megaflow.consumers.agent.worker import AgentWorker
from megaflow.consumers.environment.fleet.worker import Fleet
from megaflow.consumers.environment.host import Host
from megaflow.consumers.environment.hosted_sandbox import HostContext
from megaflow.consumers.environment.machine import Machine
from megaflow.consumers.environment.scheduler import Scheduler
from megaflow.consumers.model.gateway import Gateway
from megaflow.consumers.roster import SILENT, Roster
from megaflow.infra.blobs import Blobs
from megaflow.infra.engines import Models
from megaflow.infra.sandboxes import Runtime
from megaflow.infra.scaffolds.kits import Kits
from megaflow.schemas.events import Heartbeat, Role
from megaflow.schemas.settings import Settings
from megaflow.wiring.clouds import open_cloud, relays
from megaflow.wiring.deployment import Deployment
from megaflow.wiring.home_hosts import HomeHosts
from megaflow.wiring.models import open_gateway, open_remote_gateway
from megaflow.wiring.sandboxes import choose_runtime

ROLES: tuple[Role, ...] = ("scheduler", "agent", "host")
"""What a deployment needs. An agent worker has a gateway of its own unless it is told of others."""
FLEET_ROLES: tuple[Role, ...] = ("scheduler", "agent", "fleet")
"""The same, with a fleet that rents the hosts."""
SHUTDOWN_TIMEOUT = 2.0
MAX_FILES = 65_536

State = Literal["starting", "up", "draining", "sick", "cut_off"]

log = structlog.get_logger()


@dataclass
class Workers:
    """One process's workers. They share its id and its heartbeat, and if one crashes all of them stop."""

    roles: Collection[Role]
    roster: Roster
    scheduler: Scheduler | None = None
    host: Host | None = None
    agent: AgentWorker | None = None
    gateway: Gateway | None = None
    fleet: Fleet | None = None
    jobs: list[Callable[[], Coroutine[None, None, None]]] = field(default_factory=list)
    is_draining: bool = False

    @property
    def state(self) -> State:
        if time.monotonic() - self.roster.echoed > SILENT:
            return "cut_off"
        told = self.heartbeat().state
        if self.is_draining or told == "draining":
            return "draining"
        if told == "sick":
            return "sick"
        has_started = self.roster.heard.is_set() and (not self.gateway or self.gateway.is_ready.is_set())
        return "up" if has_started else "starting"

    def heartbeat(self) -> Heartbeat:
        beat = self.host.describe(list(self.roles)) if self.host else Heartbeat(roles=list(self.roles))
        beat = self.gateway.describe(beat) if self.gateway else beat
        return self.fleet.describe(beat) if self.fleet else beat

    async def settle(self) -> None:
        """A result comes out just before its slot is freed, so let the last rollouts finish their ending."""
        if self.agent:
            await self.agent.settle(SHUTDOWN_TIMEOUT)

    async def drain(self, timeout: float) -> None:
        """The host goes first, because its rollouts need the agent worker in order to finish."""
        self.is_draining = True
        log.info("draining")
        for worker in (self.host, self.agent, self.gateway):
            if worker:
                await worker.drain(timeout)

    async def run(self) -> None:
        self.roster.describe, self.roster.reads_heartbeats = self.heartbeat, set(self.roles) != {"host"}
        try:
            async with asyncio.TaskGroup() as tasks:
                for job in [self.roster.run, *self.jobs]:
                    tasks.create_task(job())
                await self.roster.heard.wait()  # Until then a client would find no worker, and start its own.
                facts = self.heartbeat().model_dump(include={"roles", "kind", "capacity"})
                log.info("up", worker=self.roster.worker, **facts)
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.roster.leave(), SHUTDOWN_TIMEOUT)


async def assemble(
    deployment: Deployment,
    settings: Settings,
    roles: Collection[Role],
    runtime: Runtime | None,
    models: Models | None,
    is_gone: Callable[[str], bool] | None = None,
    roster: Roster | None = None,
) -> Workers:
    """A host needs `runtime`, and an agent worker needs `models`. Without `is_gone`, a silent host is gone."""
    stream, blobs = deployment.stream, deployment.blobs
    workers = Workers(roles, roster or Roster(stream, deployment.worker, deployment.alone))
    if "scheduler" in roles:
        workers.scheduler = Scheduler(stream, blobs, workers.roster, settings)
        workers.jobs.append(workers.scheduler.run)
    if models and "agent" in roles:
        workers.agent = AgentWorker(stream, blobs, workers.roster, Caller(models, stream, settings.model_patience))
        workers.jobs.append(workers.agent.run)
    if runtime:
        workers.host = Host(
            stream,
            host_context(settings, runtime, blobs),
            deployment.worker,
            machine_of(settings, roles),
            is_gone or (lambda host: bool(workers.roster.absence(host))),
        )
        workers.jobs.append(partial(workers.host.run, *await workers.host.find_place()))
    return workers


@asynccontextmanager
async def start_workers(
    deployment: Deployment, settings: Settings, roles: Collection[Role] = ROLES
) -> AsyncIterator[Workers]:
    """Workers with the sandboxes and the models that the settings choose, ready to run."""
    _allow_many_files()
    async with AsyncExitStack() as stack:
        label, is_gone = deployment.stream.bus.identity, None
        if "host" in roles and not settings.bus:
            hosts = stack.enter_context(HomeHosts(settings.home, deployment.worker))
            label, is_gone = hosts.label, hosts.is_gone
        runtime = await choose_runtime(stack, settings, label, deployment.worker) if "host" in roles else None
        roster = Roster(deployment.stream, deployment.worker, deployment.alone)
        models: Models | None = None
        gateway, jobs = None, []
        if "gateway" in roles or ("agent" in roles and not settings.gateway_url):
            roles = list(dict.fromkeys([*roles, "gateway"]))
            gateway, updates = await stack.enter_async_context(open_gateway(settings, deployment.stream, roster))
            models, jobs = gateway, [gateway.run, updates.run]
        elif "agent" in roles:
            models = await stack.enter_async_context(open_remote_gateway(settings))

        workers = await assemble(deployment, settings, roles, runtime, models, is_gone, roster)
        workers.gateway = gateway
        workers.jobs += jobs
        if "fleet" in roles:
            await _add_fleet(stack, workers, deployment, settings)
        yield workers


async def _add_fleet(stack: AsyncExitStack, workers: Workers, deployment: Deployment, settings: Settings) -> None:
    stream = deployment.stream
    cloud = await stack.enter_async_context(open_cloud(settings, stream.bus.identity))
    workers.fleet = Fleet(stream, deployment.blobs, workers.roster, cloud, settings)
    workers.jobs += [workers.fleet.run, *relays(cloud, stream)]


def machine_of(settings: Settings, roles: Collection[Role]) -> Machine:
    """A host goes by count alone if it is given one, or shares its process with the scheduler whose limits it knows."""
    host = settings.host
    is_sized = bool(host.model_fields_set - {"price", "open_networks"})
    if is_sized or not (settings.capacity or "scheduler" in roles):
        machine = Machine.measured(host, settings.capacity)
    else:
        machine = Machine(settings.capacity or settings.concurrency + sum(settings.queues.values()), settings=host)
    return replace(machine, warm_sandboxes=settings.warm_sandboxes)


def host_context(settings: Settings, runtime: Runtime, blobs: Blobs) -> HostContext:
    limit = settings.checkpoint_limit_mb if settings.checkpoints else None
    kinds = getattr(runtime, "by_name", {})  # Importing `FastestRuntime` would load Docker's client for every host.
    return HostContext(runtime, blobs, Kits(settings.scaffolds_dir), settings.image_repository, limit, kinds)


def _allow_many_files() -> None:
    """Each sandbox and each model call holds a few, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_FILES)), hard))
