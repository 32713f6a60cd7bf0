"""The Bus protocol on a SQLite file: topics, appends and reads."""

import asyncio
import sqlite3
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import structlog

from megaflow.bus import Commit, Membership, Message, Record, Span, Topic, refuse_oversized
from megaflow.bus.sqlite.database import Database
from megaflow.bus.sqlite.group import SqliteMembership
from megaflow.bus.sqlite.watcher import Watcher
from megaflow.schemas.errors import BadInput, Outage

log = structlog.get_logger()

BATCH_RECORDS = 500
BATCH_BYTES = 1_000_000
DROP_RECORDS = 2_000
"""How many one transaction deletes, so that a long truncation leaves room for other writers."""
FLUSH_SECONDS = 1.0


class StoredPartition(NamedTuple):
    id: int
    topic: str
    number: int
    retention: float | None


class SqliteBus:
    """`exclusive` says that no other process has members on this log, so those on record are dead."""

    identity: str

    def __init__(self, path: Path, *, partitions: int = 4, exclusive: bool = False) -> None:
        self._database = Database(path)
        self._watcher = Watcher(self._database, expects_answers=not exclusive)
        self._keyed_partitions = partitions
        self._exclusive = exclusive
        self._layout: dict[str, list[StoredPartition]] = {}
        self._written = asyncio.Event()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._database.open()
            stack.callback(self._database.close)
            [(self.identity,)] = await self._database.rows("SELECT identity FROM log")
            if self._exclusive:
                await self._database.write(lambda connection: connection.execute("DELETE FROM members"))
            for job in (self._watcher.run(), self._keep_flushing()):
                stack.callback(asyncio.create_task(job).cancel)
            self._opened = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    async def create(self, topics: Sequence[Topic]) -> None:
        def add(connection: sqlite3.Connection) -> None:
            existing = {name for (name,) in connection.execute("SELECT topic FROM partitions")}
            rows = [
                (topic.name, number, topic.retention)
                for topic in topics
                if topic.name not in existing
                for number in range(self._keyed_partitions if topic.keyed else 1)
            ]
            connection.executemany("INSERT OR IGNORE INTO partitions (topic, number, retention) VALUES (?, ?, ?)", rows)

        # A process that only reads should not need the write lock, or room on the disk.
        if {topic.name for topic in topics} - (await self.topics()).keys():
            await self._database.write(add)

    async def topics(self) -> dict[str, int]:
        return dict(await self._database.rows("SELECT topic, count(*) FROM partitions GROUP BY topic"))

    async def partition(self, topic: str, key: str) -> int:
        return (await self._place(topic, key)).number

    async def publish(self, messages: Sequence[Message]) -> list[int]:
        refuse_oversized(messages)
        places = [await self._place(message.topic, message.key) for message in messages]
        offsets = await self._database.write(partial(_append, places, messages))
        for place in places:
            self._watcher.announce((place.topic, place.number))
        self._written.set()
        await asyncio.sleep(0)  # nothing above had to wait, and a tight loop must not starve the leases
        return offsets

    async def spans(self, topic: str) -> dict[int, Span]:
        await self._partitions(topic)
        rows = await self._database.rows("SELECT number, start, end FROM partitions WHERE topic = ?", topic)
        return {number: Span(start, end) for number, start, end in rows}

    async def follow(self, topic: str, partition: int, offset: int) -> AsyncGenerator[list[Record], None]:
        while True:
            change = self._watcher.next_change((topic, partition))
            try:
                batch, more = await self._database.read(partial(_batch, await self._numbered(topic, partition), offset))
            except Outage as outage:
                log.warning("cannot read the log", topic=topic, cause=str(outage))
                await asyncio.sleep(1)
                continue
            if batch:
                offset = batch[-1].offset + 1
                yield batch
            await (asyncio.sleep(0) if more else change.wait())

    @asynccontextmanager
    async def join(self, group: str, topic: str) -> AsyncIterator[Membership]:
        partitions = len(await self._partitions(topic))
        async with SqliteMembership(self._database, self._watcher, group, topic, partitions) as membership:
            yield membership

    async def committed(self, group: str, topic: str) -> dict[int, Commit]:
        await self._partitions(topic)
        places = 'SELECT number, offset, note FROM commits WHERE "group" = ? AND topic = ?'
        rows = await self._database.rows(places, group, topic)
        return {number: Commit(offset, note) for number, offset, note in rows}

    async def truncate(self, topic: str, partition: int, offset: int) -> None:
        place = await self._numbered(topic, partition)
        span = (await self.spans(topic))[partition]
        offset = min(offset, span.end)
        for start in range(span.start, offset, DROP_RECORDS):
            await self._database.write(partial(_drop, place, min(start + DROP_RECORDS, offset)))
            await asyncio.sleep(0)

    async def _partitions(self, topic: str) -> list[StoredPartition]:
        if topic not in self._layout:
            layout = "SELECT id, topic, number, retention FROM partitions WHERE topic = ? ORDER BY number"
            if not (rows := await self._database.rows(layout, topic)):
                raise BadInput(f"the bus has no topic {topic}")
            self._layout[topic] = [StoredPartition(*row) for row in rows]
        return self._layout[topic]

    async def _place(self, topic: str, key: str) -> StoredPartition:
        partitions = await self._partitions(topic)
        return partitions[zlib.crc32(key.encode()) % len(partitions)]

    async def _numbered(self, topic: str, number: int) -> StoredPartition:
        partitions = await self._partitions(topic)
        if not 0 <= number < len(partitions):
            raise BadInput(f"the topic {topic} has no partition {number}")
        return partitions[number]

    async def _keep_flushing(self) -> None:
        while await self._written.wait():
            await asyncio.sleep(FLUSH_SECONDS)
            self._written.clear()
            await asyncio.to_thread(self._database.flush)


def _append(places: list[StoredPartition], messages: Sequence[Message], connection: sqlite3.Connection) -> list[int]:
    now = time.time()
    ends = {
        place: connection.execute("SELECT end FROM partitions WHERE id = ?", [place.id]).fetchone()[0]
        for place in set(places)
    }
    offsets = []
    for place, (_, key, value) in zip(places, messages, strict=True):
        connection.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", [place.id, ends[place], now, key, value])
        offsets.append(ends[place])
        ends[place] += 1
    for place, end in ends.items():
        connection.execute("UPDATE partitions SET end = ? WHERE id = ?", [end, place.id])
        if place.retention is not None:
            _expire(place, now - place.retention, connection)
    return offsets


def _expire(place: StoredPartition, cutoff: float, connection: sqlite3.Connection) -> None:
    fresh = "SELECT offset FROM records WHERE partition = ? AND time >= ? ORDER BY offset LIMIT 1"
    (oldest,) = connection.execute(fresh, [place.id, cutoff]).fetchone()
    _drop(place, oldest, connection)


def _drop(place: StoredPartition, offset: int, connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM records WHERE partition = ? AND offset < ?", [place.id, offset])
    connection.execute("UPDATE partitions SET start = max(start, ?) WHERE id = ?", [offset, place.id])


def _batch(place: StoredPartition, offset: int, connection: sqlite3.Connection) -> tuple[list[Record], bool]:
    """The next records, and whether there may be more."""
    onwards = "SELECT offset, key, value FROM records WHERE partition = ? AND offset >= ? ORDER BY offset"
    batch, size = [], 0
    with closing(connection.execute(onwards, [place.id, offset])) as rows:
        for row in rows:
            batch.append(Record(place.topic, place.number, *row))
            size += len(batch[-1].value)
            if len(batch) == BATCH_RECORDS or size >= BATCH_BYTES:
                return batch, True
    return batch, False
