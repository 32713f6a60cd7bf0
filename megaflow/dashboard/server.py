"""The dashboard, over every log that the settings reach."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from megaflow.dashboard.access import is_loopback
from megaflow.dashboard.app import application
from megaflow.dashboard.monitors import Logs
from megaflow.infra.apis.server import listening
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import every_log
from megaflow.wiring.monitor import open_monitor


@asynccontextmanager
async def open_dashboard(settings: Settings, address: str, port: int) -> AsyncIterator[int]:
    """Yields the port, which the system picks if `port` is 0."""
    token = os.environ.get("MEGAFLOW_DASHBOARD_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput("MEGAFLOW_DASHBOARD_TOKEN must be one line of ASCII")
    if not token and not is_loopback(address):
        raise BadInput(f"a dashboard that listens on {address!r} needs a token: set MEGAFLOW_DASHBOARD_TOKEN")

    if settings.bus:
        from megaflow.bus.kafka.address import servers_of

        servers_of(settings.bus)  # A bus that is away is waited for, but a malformed address is refused at once.

    place = settings.bus or str(settings.home)
    logs = Logs(place, partial(every_log, settings), partial(open_monitor, settings))
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(logs.run())
        async with listening(application(logs, token), address, port) as bound:
            yield bound
        following.cancel()
