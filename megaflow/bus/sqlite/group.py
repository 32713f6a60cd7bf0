"""Groups on the embedded log: members hold leases, and partitions are assigned to them in order of arrival."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Self

import structlog

from megaflow.bus import Commit
from megaflow.bus.sqlite.database import Database
from megaflow.bus.sqlite.watcher import Watcher
from megaflow.schemas.errors import Outage

log = structlog.get_logger()

LEASE_SECONDS = 6.0
RENEW_SECONDS = 1.0


class SqliteMembership:
    def __init__(self, database: Database, watcher: Watcher, group: str, topic: str, partitions: int) -> None:
        self._database = database
        self._watcher = watcher
        self._group = group
        self._topic = topic
        self._partitions = partitions
        self._name = secrets.token_hex(8)

    async def __aenter__(self) -> Self:
        await self._renew()
        self._renewing = asyncio.create_task(self._keep_renewing())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._renewing.cancel()
        with suppress(Outage):  # the lease runs out by itself
            await self._database.write(self._leave)
        self._watcher.announce((self._topic, self._group))

    async def assignments(self) -> AsyncGenerator[frozenset[int], None]:
        reported = None
        while True:
            change = self._watcher.next_change((self._topic, self._group))
            try:
                share = await self._database.read(self._share)
            except Outage:
                await asyncio.sleep(RENEW_SECONDS)
                continue
            if share != reported:
                yield (reported := share)
            await change.wait()

    async def commit(self, commits: Mapping[int, Commit]) -> None:
        def save(connection: sqlite3.Connection) -> None:
            owned = self._share(connection) & commits.keys()
            rows = [(self._group, self._topic, number, *commits[number]) for number in owned]
            connection.executemany("REPLACE INTO commits VALUES (?, ?, ?, ?, ?)", rows)

        await self._database.write(save)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            try:
                await self._renew()
            except Outage as outage:
                log.warning("cannot renew a lease", group=self._group, cause=str(outage))

    async def _renew(self) -> None:
        if await self._database.write(self._renew_lease):
            self._watcher.announce((self._topic, self._group))

    def _renew_lease(self, connection: sqlite3.Connection) -> bool:
        """Keep this member's seat, or take the last one; unseat the silent; say whether the group changed."""
        now = time.time()
        seated = connection.execute("UPDATE members SET seen = ? WHERE name = ?", [now, self._name]).rowcount
        if not seated:
            connection.execute(
                "INSERT INTO members VALUES (NULL, ?, ?, ?, ?)", [self._name, self._group, self._topic, now]
            )
        # abs(), so that a dead member does not live on when the clock is set back.
        unseated = connection.execute(
            'DELETE FROM members WHERE "group" = ? AND topic = ? AND abs(? - seen) > ?',
            [self._group, self._topic, now, LEASE_SECONDS],
        ).rowcount
        return bool(unseated or not seated)

    def _leave(self, connection: sqlite3.Connection) -> None:
        connection.execute("DELETE FROM members WHERE name = ?", [self._name])

    def _share(self, connection: sqlite3.Connection) -> frozenset[int]:
        seats = 'SELECT name FROM members WHERE "group" = ? AND topic = ? ORDER BY seat'
        names = [name for (name,) in connection.execute(seats, [self._group, self._topic])]
        if self._name not in names:
            return frozenset()
        return frozenset(range(names.index(self._name), self._partitions, len(names)))
