"""`up` and `worker` run workers, with their listeners, until a signal stops them."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import structlog
from aiohttp import web
from pydantic import SecretStr
from typer import Argument, Option

from megaflow.bus.stream import Stream
from megaflow.cli import options as o
from megaflow.infra.apis.server import listening, model_app
from megaflow.producers.cloud_events import add_bridge
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import Role
from megaflow.schemas.models import Sampling
from megaflow.schemas.settings import Settings, host_and_port
from megaflow.wiring.deployment import connect
from megaflow.wiring.workers import FLEET_ROLES, ROLES, Workers, start_workers

if TYPE_CHECKING:
    from megaflow.wiring.health import HealthServer

GATEWAY_PORT = 8700

log = structlog.get_logger()

Port = Annotated[
    int | None, Option(metavar="N", min=0, max=65535, help="Serve the gateway (8700), or the fleet's bridge, here.")
]
Model = Annotated[str | None, Option(metavar="NAME", help="Refuse to start unless this model has an endpoint.")]
worker_flags = o.setting_flags(*o.WORKERS, "capacity", *o.ENDPOINT, "metrics", model=Model)


@worker_flags
async def up(settings: Settings, address: o.Address = "127.0.0.1", port: Port = None) -> int:
    return await _serve(settings, None, address, port)


@worker_flags
async def worker(
    settings: Settings,
    role: Annotated[Role, Argument(metavar="ROLE", help="scheduler, agent, host, gateway or fleet.")],
    address: o.Address = "127.0.0.1",
    port: Port = None,
) -> int:
    return await _serve(settings, role, address, port)


async def _serve(settings: Settings, role: Role | None, address: str, port: int | None) -> int:
    roles: list[Role] = [role] if role else list(FLEET_ROLES if settings.fleet else ROLES)
    if role == "gateway" and port is None:
        port = GATEWAY_PORT
    listeners = [] if port is None else _listeners(settings, role)
    roles = list(dict.fromkeys([*roles, *listeners]))
    if settings.model and ("gateway" in roles or ("agent" in roles and not settings.gateway_url)):
        settings.refuse_model(settings.model)

    with suppress(asyncio.CancelledError):  # A signal is how a worker is meant to stop.
        async with AsyncExitStack() as stack:
            probe = await _open_probe(stack, settings)
            deployment = await stack.enter_async_context(connect(settings, queues=settings.queues))
            workers = await stack.enter_async_context(start_workers(deployment, settings, roles))
            if probe:
                probe.watch(workers, deployment.stream)
            if port is not None:
                app = _application(listeners, workers, deployment.stream, settings)
                bound = await stack.enter_async_context(listening(app, address, port))
                log.info("listening", address=address, port=bound)
            await _run_until_drained(workers, settings.drain_timeout)
    return 0


async def _open_probe(stack: AsyncExitStack, settings: Settings) -> "HealthServer | None":
    """It comes first, so that it can say that the worker is starting.

    A rented host has none: the others report on it, and on the local cloud it inherits its fleet worker's port.
    """
    if not settings.metrics or settings.host.instance:
        return None

    from megaflow.wiring.health import HealthServer

    probe, (address, port) = HealthServer(settings), host_and_port(settings.metrics)
    bound = await stack.enter_async_context(listening(probe.application(), address, port))
    log.info("serving metrics", address=address, port=bound)
    return probe


def _listeners(settings: Settings, role: Role | None) -> list[Role]:
    """Who answers on the port. `up` serves each of its workers that has a token."""
    tokens: dict[Role, tuple[str, SecretStr | None]] = {}
    if role in ("gateway", None):
        tokens["gateway"] = "MEGAFLOW_GATEWAY_TOKEN", settings.gateway_token
    if role == "fleet" or (role is None and settings.fleet):
        tokens["fleet"] = "MEGAFLOW_BRIDGE_TOKEN", settings.bridge_token
    if not tokens:
        raise BadInput(f"--port is for a gateway or a fleet worker, and a worker of the role {role} does not listen")
    if not (listeners := [listener for listener, (_, token) in tokens.items() if token]):
        names = " or ".join(name for name, _ in tokens.values())
        raise BadInput(f"a worker that listens needs a token for its clients: set {names}")
    return listeners


def _application(listeners: list[Role], workers: Workers, stream: Stream, settings: Settings) -> web.Application:
    app = web.Application()
    if "gateway" in listeners:
        assert workers.gateway and settings.gateway_token
        names = list(dict.fromkeys([*filter(None, [settings.model]), *settings.models]))
        sampling = Sampling(**dict(settings.sampling))
        app = model_app(workers.gateway, settings.gateway_token.get_secret_value(), sampling, names)
    if "fleet" in listeners and settings.bridge_token:
        add_bridge(app, stream, settings.bridge_token.get_secret_value())
    return app


async def _run_until_drained(workers: Workers, timeout: float) -> None:
    """SIGTERM drains. A second one, like Ctrl-C, stops without waiting."""
    loop, asked = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, asked.set)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(workers.run())
        await asked.wait()
        draining = tasks.create_task(workers.drain(timeout))
        loop.add_signal_handler(signal.SIGTERM, draining.cancel)
        await asyncio.wait([draining])
        running.cancel()
