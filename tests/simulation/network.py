"""The Bus and Blobs protocols in memory, as seen by processes that freeze and die."""

import asyncio
import zlib
from collections import defaultdict
from contextlib import asynccontextmanager

from megaflow.bus import Record, Span
from megaflow.schemas.errors import Outage

SESSION = 6
PARTITIONS = 2


class Log:
    """What all processes share."""

    def __init__(self, chance):
        self.chance = chance
        self.records = {}
        self.starts = defaultdict(int)
        """Below these, by topic and partition, records have been pruned."""
        self.order = []
        self.blobs = {}
        self.commits = defaultdict(dict)
        self.members = defaultdict(list)
        self.stalled_until = self.blobs_away_until = 0
        self.is_flaky = True
        self._grown = defaultdict(asyncio.Event)

    def partition(self, topic, key):
        return zlib.crc32(key.encode()) % len(self.records[topic])

    def append(self, topic, key, value):
        partition = self.partition(topic, key)
        records = self.records[topic][partition]
        records.append(Record(topic, partition, len(records), key, value))
        self.order.append(records[-1])
        self._grown.pop((topic, partition), asyncio.Event()).set()
        return len(records) - 1

    async def beyond(self, topic, partition, offset):
        while len(self.records[topic][partition]) <= offset:
            await self._grown[topic, partition].wait()

    def share(self, group, topic, link):
        """A member that has been frozen or dead for a session has lost its partitions, and does not know yet."""
        now = asyncio.get_running_loop().time()
        members = [it for it in self.members[group] if it.stopped_at is None or now - it.stopped_at < SESSION]
        partitions = range(len(self.records[topic]))
        return frozenset(n for n in partitions if members and members[n % len(members)] is link)


class Link:
    """One process's connection. All that it does to the world passes through `travel`."""

    identity = "simulation"

    def __init__(self, log):
        self.log = log
        self.stopped_at = None
        self.is_dead = False
        self._awake = asyncio.Event()
        self._awake.set()

    def freeze(self):
        self.stopped_at = asyncio.get_running_loop().time() if self.stopped_at is None else self.stopped_at
        self._awake.clear()

    def thaw(self):
        if not self.is_dead:
            self.stopped_at = None
            self._awake.set()

    def kill(self):
        self.freeze()
        self.is_dead = True
        self._awake.set()

    async def awake(self):
        await self._awake.wait()
        if self.is_dead:
            raise asyncio.CancelledError

    async def travel(self):
        chance, now = self.log.chance, asyncio.get_running_loop().time()
        delay = chance.uniform(0, 0.8) if chance.random() < 0.02 else chance.uniform(0, 0.02)
        await asyncio.sleep(max(0, self.log.stalled_until - now) * chance.uniform(1, 1.2) + delay)
        await self.awake()

    def _flakes(self, share):
        return self.log.is_flaky and self.log.chance.random() < share

    async def create(self, topics):
        for topic in topics:
            self.log.records.setdefault(topic.name, [[] for _ in range(PARTITIONS if topic.keyed else 1)])

    async def topics(self):
        return {name: len(partitions) for name, partitions in self.log.records.items()}

    async def partition(self, topic, key):
        return self.log.partition(topic, key)

    async def publish(self, messages):
        await self.travel()
        if self._flakes(0.02):
            for message in messages[: self.log.chance.randint(0, len(messages))]:
                self.log.append(*message)
            raise Outage("the answer was lost")
        if self._flakes(0.02) and not messages[0].topic.startswith(("requests.", "heartbeats")):
            stale = self.log.chance.choice(messages)
            asyncio.get_running_loop().call_later(self.log.chance.uniform(0, 10), self.log.append, *stale)
        return [self.log.append(*message) for message in messages]

    async def spans(self, topic):
        await self.travel()
        return {n: Span(self.log.starts[topic, n], len(records)) for n, records in enumerate(self.log.records[topic])}

    async def follow(self, topic, partition, offset):
        while True:
            offset = max(offset, self.log.starts[topic, partition])
            await self.log.beyond(topic, partition, offset)
            batch = self.log.records[topic][partition][offset : offset + self.log.chance.choice([3, 500])]
            offset += len(batch)
            await self.travel()
            yield batch

    @asynccontextmanager
    async def join(self, group, topic):
        members = self.log.members[group]
        members.insert(self.log.chance.randint(0, len(members)), self)
        try:
            yield Membership(self, group, topic)
        finally:
            if not self.is_dead:
                members.remove(self)

    async def committed(self, group, topic):
        await self.travel()
        return dict(self.log.commits[group])

    async def put(self, key, data):
        await self.travel()
        if self._flakes(0.05) or asyncio.get_running_loop().time() < self.log.blobs_away_until:
            raise Outage("the store is away")
        self.log.blobs[key] = data[:]

    async def get(self, key):
        await self.travel()
        return self.log.blobs.get(key)

    open = get

    async def delete(self, key):
        await self.travel()
        self.log.blobs.pop(key, None)

    async def keys(self, folder):
        for key in [key for key in self.log.blobs if key.startswith(f"{folder}/")]:
            yield key

    def locate(self, key):
        return key


class Membership:
    def __init__(self, link, group, topic):
        self._link, self._group, self._topic = link, group, topic

    def _share(self):
        return self._link.log.share(self._group, self._topic, self._link)

    async def assignments(self):
        reported = None
        while True:
            await self._link.awake()
            if self._share() != reported:
                yield (reported := self._share())
            await asyncio.sleep(self._link.log.chance.uniform(0.1, 2))

    async def commit(self, commits):
        await self._link.awake()
        self._link.log.commits[self._group] |= {n: commit for n, commit in commits.items() if n in self._share()}
