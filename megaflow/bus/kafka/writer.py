"""Publishes with an idempotent producer that is replaced after any failure."""

import asyncio
from collections.abc import Sequence
from typing import Any

from aiokafka import AIOKafkaProducer, errors

from megaflow.bus import Message
from megaflow.bus.kafka.address import Address
from megaflow.bus.kafka.cluster import Cluster
from megaflow.bus.kafka.failures import explained
from megaflow.bus.kafka.teardown import ClientTasks
from megaflow.schemas.errors import MegaFlowError

BATCH_BYTES = 256 * 1024


class Writer:
    def __init__(self, address: Address, cluster: Cluster, patience: float) -> None:
        self._address = address
        self._cluster = cluster
        self._patience = patience
        self._session: ProducerSession | None = None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def publish(self, messages: Sequence[Message], partitions: Sequence[int]) -> list[int]:
        session = self._session = self._session or ProducerSession(self._address, self._cluster, self._patience)
        try:
            with explained(self._address):
                return await session.publish(messages, partitions)
        except MegaFlowError:
            # A batch that failed leaves a hole in the producer's sequence, and the broker refuses all that follows.
            if session is self._session:
                await asyncio.shield(self.close())
            raise


class ProducerSession:
    """One producer, from its first message until its first failure."""

    def __init__(self, address: Address, cluster: Cluster, patience: float) -> None:
        self._address = address
        self._patience = patience
        self._watchdog = cluster.watchdog
        self._tasks = ClientTasks()
        self._producer: Any = None
        self._started = asyncio.create_task(self._start(cluster))
        self._deadlines: set[asyncio.Timeout] = set()

    async def close(self) -> None:
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        self._started.cancel()
        await asyncio.gather(self._started, return_exceptions=True)
        if self._producer:
            await self._tasks.abandon(self._producer.stop)

    async def publish(self, messages: Sequence[Message], partitions: Sequence[int]) -> list[int]:
        receipts: list[asyncio.Future[Any]] = []
        async with asyncio.timeout(self._patience) as deadline:  # an idempotent producer never gives up by itself
            self._deadlines.add(deadline)
            try:
                await self._wait_for_start()
                async with self._watchdog.watching(self._producer.client):
                    for message, partition in zip(messages, partitions, strict=True):
                        receipts.append(await self._send(message, partition))
                        if len(receipts) > 1:  # A long list may wait for room many times, and is not stuck for that.
                            deadline.reschedule(asyncio.get_running_loop().time() + self._patience)
                    return [(await receipt).offset for receipt in receipts]
            finally:
                self._deadlines.remove(deadline)
                for receipt in receipts:
                    receipt.cancel()  # this also keeps asyncio from reporting a failure that nobody read

    async def _start(self, cluster: Cluster) -> None:
        # The producer tries its servers one by one, so a frozen one from the URL would hold it up.
        options = self._address.options(bootstrap_servers=await cluster.retrying(cluster.live_servers))
        self._producer = AIOKafkaProducer(**options, acks="all", enable_idempotence=True, max_batch_size=BATCH_BYTES)
        with self._tasks.tracking():
            await self._producer.start()

    async def _wait_for_start(self) -> None:
        if not self._started.done():
            await asyncio.wait([self._started])
        if self._started.cancelled():
            raise errors.ProducerClosed()
        self._started.result()

    async def _send(self, message: Message, partition: int) -> Any:
        topic = self._address.prefix + message.topic
        # The producer would ask about an unknown topic by name, and that can create it.
        while self._producer.client.cluster.partitions_for_topic(topic) is None:
            await self._producer.client.force_metadata_update()
            if self._producer.client.cluster.partitions_for_topic(topic) is None:
                await asyncio.sleep(0.1)
        return await self._producer.send(topic, message.value, message.key.encode(), partition)
