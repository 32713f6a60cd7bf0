"""`dashboard` serves the live pages until it is stopped."""

import asyncio
from contextlib import suppress

from megaflow.cli.terminal import say, url_of
from megaflow.dashboard.server import open_dashboard
from megaflow.schemas.settings import Settings


async def dashboard(settings: Settings, address: str, port: int) -> int:
    with suppress(asyncio.CancelledError):
        async with open_dashboard(settings, address, port) as bound:
            say(url_of(address, bound))
            await asyncio.Event().wait()
    return 0
