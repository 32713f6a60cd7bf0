"""Which workers are up, found by listening, since another machine's clock may not agree with ours."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

from megaflow.consumers.roster import INTERVAL, LATE, SILENT, Roster
from megaflow.projections import status
from megaflow.schemas.events import Heartbeat
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import HEARTBEATS
from megaflow.wiring.deployment import Deployment


def roles_of(workers: Mapping[str, Heartbeat]) -> set[str]:
    """A fleet stands in for the hosts that it will rent."""
    roles = {role for beat in workers.values() for role in beat.roles}
    return roles | {"host"} if "fleet" in roles else roles


class WorkerDiscovery:
    """It hears workers only while its roster runs, as it does inside `listening`."""

    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self.roster = Roster(deployment.stream, f"client-{deployment.worker}")
        self._deployment, self._is_embedded = deployment, not settings.bus

    async def may_be_up(self) -> bool:
        """Ask before listening. On the embedded log all workers share our clock, so old heartbeats are ruled out."""
        if self._is_embedded:
            return not self._deployment.alone and bool(await status.workers(self._deployment.stream))
        start, end = (await self._deployment.stream.spans(HEARTBEATS))[0]
        return start < end

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            running = group.create_task(self.roster.run())
            yield
            running.cancel()

    def heard(self, within: float = LATE) -> dict[str, Heartbeat]:
        return {worker: beat for worker, beat in self.roster.present(within).items() if beat.roles}

    async def find(self, needed: Collection[str] = ()) -> dict[str, Heartbeat]:
        """Give every worker the time to be heard. With `needed`, end as soon as those roles have been."""
        while self.roster.now < LATE and not (needed and roles_of(self.heard()).issuperset(needed)):
            await asyncio.sleep(INTERVAL / 10)
        return self.heard()

    async def until_one_is_up(self) -> None:
        while not self.heard():
            await asyncio.sleep(INTERVAL / 20)

    async def until_none_is_up(self) -> None:
        """A restart takes a moment, so they must all stay away for a while."""
        last_seen, grace = self.roster.now, LATE if self._is_embedded else SILENT
        while self.roster.now - last_seen < grace:
            await asyncio.sleep(INTERVAL)
            if self.heard():
                last_seen = self.roster.now
