"""Which workers a submitter can count on, by listening, since another machine's clock may not agree with ours."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

from megaflow.consumers.roster import INTERVAL, LATE, SILENT, Roster
from megaflow.schemas.events import Heartbeat
from megaflow.wiring.deployment import Deployment


def roles_of(workers: Mapping[str, Heartbeat]) -> set[str]:
    """A fleet stands in for the hosts that it will rent."""
    roles = {role for beat in workers.values() for role in beat.roles}
    return roles | {"host"} if "fleet" in roles else roles


def at_work(roster: Roster, within: float = LATE) -> dict[str, Heartbeat]:
    return {worker: beat for worker, beat in roster.present(within).items() if beat.roles}


async def roll_call(roster: Roster, needed: Collection[str]) -> dict[str, Heartbeat]:
    """It ends early once every needed role has been heard."""
    while roster.now < LATE and not roles_of(roster.present()).issuperset(needed):
        await asyncio.sleep(INTERVAL / 10)
    return at_work(roster)


async def outlast(roster: Roster, grace: float = SILENT) -> None:
    """Return once no worker is up. A restart takes a moment, so they must all stay away for `grace` seconds."""
    last_seen = roster.now
    while roster.now - last_seen < grace:
        await asyncio.sleep(INTERVAL)
        if at_work(roster):
            last_seen = roster.now


def client_roster(deployment: Deployment) -> Roster:
    return Roster(deployment.stream, f"client-{deployment.worker}")


@asynccontextmanager
async def listening(deployment: Deployment) -> AsyncIterator[Roster]:
    roster = client_roster(deployment)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(roster.run())
        yield roster
        running.cancel()
