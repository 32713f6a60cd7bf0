"""Opening a deployment's monitor."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from megaflow.projections.index_file import open_index
from megaflow.projections.monitor import Monitor
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect, make_folder


def index_folder(settings: Settings) -> Path:
    return settings.home / "index"


@asynccontextmanager
async def open_monitor(settings: Settings, log: Path | None = None) -> AsyncIterator[Monitor]:
    """Its index is as it was last left, until `catch_up`."""
    async with connect(settings, log) as deployment:
        with open_index(make_folder(index_folder(settings)), deployment.stream.bus.identity) as (index, indexer):
            yield Monitor(deployment.stream, deployment.blobs, index, indexer)


@asynccontextmanager
async def caught_up(settings: Settings, log: Path | None = None, timed: bool = False) -> AsyncIterator[Monitor]:
    async with open_monitor(settings, log) as monitor:
        await monitor.catch_up(timed)
        yield monitor
