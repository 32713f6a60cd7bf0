"""`connect`, and the `Flow` that it gives a trainer."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from megaflow.client.connection import Connection, open_connection
from megaflow.client.feed import Feed
from megaflow.client.run import Run, start_run
from megaflow.client.tasks import Source, Tasks
from megaflow.producers import weight_publishing
from megaflow.schemas.events import WeightsLive
from megaflow.schemas.weights import Weights


@asynccontextmanager
async def connect(bus: str | None = None, *, home: Source | None = None, **settings: Any) -> AsyncIterator["Flow"]:
    """Keywords are settings, over MEGAFLOW_* and megaflow.toml. With no workers up, it starts its own."""
    async with open_connection({"bus": bus, "home": home, **settings}) as connection:
        yield Flow(connection)


class Flow:
    """A connection to a deployment, from `connect`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def submit(
        self, tasks: Tasks = (), *, name: str | None = None, group: str = "", cursor: str | None = None, **settings: Any
    ) -> Run:
        """Open a run, or resume the one with this name or cursor, and add `tasks` under the key `group`."""
        return await start_run(self._connection, tasks, name, group, cursor, settings)

    def feed(self, tasks: Tasks, *, name: str | None = None, cursor: str | None = None, **options: Any) -> Feed:
        """Batches of groups for a trainer, paced by it. Enter it with `async with`."""
        return Feed(self._connection, tasks, name, cursor, options)

    async def publish_weights(
        self, model: str, path: Source, *, version: int, generation: int | None = None
    ) -> Weights:
        """Return once they serve. Without `generation`, they go on in the latest."""
        latest = (await self._connection.weight_history(model)).generation
        update = weight_publishing.update_of(
            model, os.fspath(path), version, latest if generation is None else generation
        )
        return _weights(await self._connection.publish(update))

    async def restore_weights(self, model: str, path: Source, *, version: int) -> Weights:
        """After a restart, have these serve: in a new generation, if later or other ones did."""
        update = weight_publishing.restoration(
            await self._connection.weight_history(model), model, os.fspath(path), version
        )
        try:
            return _weights(await self._connection.publish(update))
        except weight_publishing.OtherWeights:
            return _weights(await self._connection.publish(weight_publishing.replacement(update)))

    async def weights(self, model: str) -> Weights:
        """Those that are live: version 0 until others are published."""
        return _weights((await self._connection.weight_history(model)).live)


def _weights(live: WeightsLive | None) -> Weights:
    return Weights(generation=live.generation, version=live.version) if live else Weights(version=0)
