"""`dashboard` serves the live pages until it is stopped."""

import asyncio
from contextlib import suppress
from typing import Annotated

from typer import Option

from megaflow.cli import options as o
from megaflow.cli.terminal import say, url_of
from megaflow.dashboard.server import open_dashboard
from megaflow.schemas.settings import Settings


async def dashboard(
    settings: Settings,
    address: o.Address = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="With 0, the system picks one.")] = 8780,
) -> int:
    with suppress(asyncio.CancelledError):
        async with open_dashboard(settings, address, port) as bound:
            say(url_of(address, bound))
            await asyncio.Event().wait()
    return 0
