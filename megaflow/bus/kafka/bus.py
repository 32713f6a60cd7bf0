"""The Bus protocol on Kafka: it names things, and hands each job to the part that does it."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Self

import structlog
from aiokafka.partitioner import murmur2

from megaflow.bus import Commit, Membership, Message, Record, Span, Topic, refuse_oversized
from megaflow.bus.kafka.address import Address
from megaflow.bus.kafka.cluster import Cluster
from megaflow.bus.kafka.connection_check import check_connection
from megaflow.bus.kafka.group import KafkaMembership
from megaflow.bus.kafka.reader import Reader
from megaflow.bus.kafka.topic_creation import ensure
from megaflow.bus.kafka.watchdog import BrokerWatchdog
from megaflow.bus.kafka.writer import Writer
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.settings import KafkaSettings

log = structlog.get_logger()

SPREAD_SECONDS = 0.5
"""How long one broker may lag behind another in hearing of a new topic."""
QUIET = logging.NullHandler()
"""With no handler at all, Python would print each of aiokafka's attempts to reconnect."""


class KafkaBus:
    """A call raises `Outage` after `patience` seconds without an answer. A failover may end `publish` sooner."""

    identity: str

    def __init__(self, url: str, settings: KafkaSettings, *, patience: float = 15.0) -> None:
        self._address = Address(url, settings)
        self._prefix = self._address.prefix
        self._watchdog = BrokerWatchdog(self._address)
        self._settings = settings
        self._patience = patience
        self._reading: set[Cluster] = set()
        self._sizes: dict[str, int] = {}

    async def __aenter__(self) -> Self:
        logging.getLogger("aiokafka").addHandler(QUIET)
        cluster_id = await check_connection(self._address)
        self.identity = hashlib.sha256(f"{cluster_id}/{self._prefix}".encode()).hexdigest()[:12]
        self._cluster = Cluster(self._address, self._watchdog, self._patience)
        self._writer = Writer(self._address, self._cluster, self._patience)
        self._watchdog_task = asyncio.create_task(self._watchdog.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watchdog_task.cancel()
        closings = [cluster.close() for cluster in (self._cluster, *self._reading)]
        await asyncio.gather(asyncio.wait([self._watchdog_task]), self._writer.close(), *closings)

    async def create(self, topics: Sequence[Topic]) -> None:
        named = {self._prefix + topic.name: topic for topic in topics}
        await self._cluster.retrying(lambda: ensure(self._cluster, named, self._settings))
        await self.topics()

    async def topics(self) -> dict[str, int]:
        layout = await self._cluster.retrying(self._cluster.layout)
        ours = {name.removeprefix(self._prefix): len(layout[name]) for name in layout if name.startswith(self._prefix)}
        self._sizes |= ours
        return ours

    async def partition(self, topic: str, key: str) -> int:
        size = await self._size(topic)
        return 0 if size == 1 else int(murmur2(key.encode()) & 0x7FFFFFFF) % size  # as Java's producer does

    async def publish(self, messages: Sequence[Message]) -> list[int]:
        refuse_oversized(messages)
        partitions = [await self.partition(message.topic, message.key) for message in messages]
        return await self._writer.publish(messages, partitions) if messages else []

    async def spans(self, topic: str) -> dict[int, Span]:
        await self._size(topic)
        return await self._cluster.retrying(lambda: self._cluster.spans(self._prefix + topic))

    async def follow(self, topic: str, partition: int, offset: int) -> AsyncGenerator[list[Record], None]:
        await self._wait_for_size(topic)
        await self._check_partition(topic, partition)
        cluster = Cluster(self._address, self._watchdog, self._patience)
        self._reading.add(cluster)
        try:
            async with aclosing(Reader(cluster, self._prefix, topic, partition, offset).batches()) as batches:
                async for batch in batches:
                    yield batch
        finally:
            await cluster.close()
            self._reading.remove(cluster)

    @asynccontextmanager
    async def join(self, group: str, topic: str) -> AsyncIterator[Membership]:
        await self._wait_for_size(topic)
        async with KafkaMembership(self._address, self._cluster, group, topic) as membership:
            yield membership

    async def committed(self, group: str, topic: str) -> dict[int, Commit]:
        size = await self._size(topic)
        group, topic = self._prefix + group, self._prefix + topic
        return await self._cluster.retrying(lambda: self._cluster.committed(group, topic, size))

    async def truncate(self, topic: str, partition: int, offset: int) -> None:
        await self._check_partition(topic, partition)
        if offset > 0:  # to Kafka, -1 means everything
            await self._cluster.retrying(lambda: self._cluster.truncate(self._prefix + topic, partition, offset))

    async def _size(self, topic: str) -> int:
        if topic not in self._sizes and topic not in await self.topics():
            await asyncio.sleep(SPREAD_SECONDS)
            if topic not in await self.topics():
                raise BadInput(f"the bus has no topic {topic}")
        return self._sizes[topic]

    async def _wait_for_size(self, topic: str) -> None:
        while topic not in self._sizes:
            try:
                await self._size(topic)
            except Outage as outage:
                log.warning("cannot read the bus", topic=topic, cause=str(outage))

    async def _check_partition(self, topic: str, partition: int) -> None:
        if not 0 <= partition < await self._size(topic):
            raise BadInput(f"the topic {topic} has no partition {partition}")
