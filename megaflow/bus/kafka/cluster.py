"""Questions to the brokers, asked again through a failover.

These are aiokafka's protocol requests. Its admin client overlooks error codes, so that a group whose coordinator is
still loading seems to have no commits, and it lets a question about a topic create that topic.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.protocol.admin import DeleteRecordsRequest
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from megaflow.bus import Commit, Span
from megaflow.bus.kafka.address import REQUEST_SECONDS, Address
from megaflow.bus.kafka.connection_check import discover
from megaflow.bus.kafka.failures import check, explained
from megaflow.bus.kafka.teardown import disconnect
from megaflow.bus.kafka.watchdog import BrokerWatchdog
from megaflow.schemas.errors import BadInput, Outage

T = TypeVar("T")

LATEST, EARLIEST = -1, -2


class Cluster:
    """Topics and groups go by their full names here. It connects when first used."""

    def __init__(self, address: Address, watchdog: BrokerWatchdog, patience: float) -> None:
        self.watchdog = watchdog
        self._address = address
        self._patience = patience
        self._client = AIOKafkaClient(**address.options())
        self._lost = True
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        await disconnect(self._client.close)

    async def retrying(self, question: Callable[[], Awaitable[T]]) -> T:
        """Ask until there is an answer, or raise `Outage` with the last reason why there was none."""
        outage = Outage(f"{self._address} does not answer")

        async def ask() -> T:
            nonlocal outage
            try:
                with explained(self._address):
                    await self._find_brokers()
                    async with self.watchdog.watching(self._client):
                        return await question()
            except Outage as failure:
                outage, self._lost = failure, True
                raise

        try:
            async with asyncio.timeout(self._patience):
                with suppress(Outage):
                    return await ask()  # Setting up a retry costs a third as much as a fetch.
                again = AsyncRetrying(retry=retry_if_exception_type(Outage), wait=wait_exponential(0.02, max=0.5))
                return await again(ask)
        except TimeoutError:
            raise outage from outage.__cause__

    async def send(self, request: Any, broker: int | None = None) -> Any:
        try:
            return await self._client.send(self._client.get_random_node() if broker is None else broker, request)
        except KeyError as error:  # when two requests time out together, both try to drop the connection
            raise errors.RequestTimedOutError() from error

    def brokers(self) -> list[int]:
        return [broker.nodeId for broker in self._client.cluster.brokers()]

    async def metadata(self, topics: list[str] | None, broker: int | None = None) -> Any:
        metadata = await self.send(MetadataRequest(topics, allow_auto_topic_creation=False), broker)
        self._client.cluster.update_metadata(metadata)
        return metadata

    async def live_servers(self) -> list[str]:
        self._lost = True  # a new producer follows a failure, so the brokers that we knew of may include a frozen one
        await self._find_brokers()
        brokers = (await self.metadata([])).brokers
        return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for _, host, port, _ in brokers]

    async def layout(self) -> dict[str, list[list[int]]]:
        """For each topic, the brokers that hold each of its partitions."""
        return {
            topic: [replicas for _, _, _, replicas, *_ in partitions]
            for _, topic, internal, partitions in (await self.metadata(None)).topics
            if partitions and not internal
        }

    async def leaders(self, topic: str, broker: int | None = None) -> dict[int, int]:
        [(code, _, _, partitions)] = (await self.metadata([topic], broker)).topics
        check(code, topic)
        return {partition: leader for _, partition, leader, *_ in partitions}

    async def spans(self, topic: str) -> dict[int, Span]:
        led = defaultdict(list)
        for partition, leader in (await self.leaders(topic)).items():
            led[leader].append(partition)

        spans: dict[int, Span] = {}
        for leader, partitions in led.items():
            starts = await self.offsets(leader, topic, partitions, EARLIEST)
            ends = await self.offsets(leader, topic, partitions, LATEST)
            spans |= {partition: Span(starts[partition], ends[partition]) for partition in partitions}
        return dict(sorted(spans.items()))

    async def offsets(self, leader: int, topic: str, partitions: list[int], edge: int) -> dict[int, int]:
        request = OffsetRequest(-1, 0, [(topic, [(partition, edge) for partition in partitions])])
        [(_, answers)] = (await self.send(request, leader)).topics
        for _, code, _, _ in answers:
            check(code, topic)
        return {partition: offset for partition, _, _, offset in answers}

    async def committed(self, group: str, topic: str, partitions: int) -> dict[int, Commit]:
        coordinator = await self._client.coordinator_lookup(CoordinationType.GROUP, group)
        reply = await self.send(OffsetFetchRequest(group, [(topic, list(range(partitions)))]), coordinator)
        check(reply.error_code, group)
        [(_, answers)] = reply.topics
        for *_, code in answers:
            check(code, group)
        return {partition: Commit(offset, note or "") for partition, offset, note, _ in answers if offset >= 0}

    async def truncate(self, topic: str, partition: int, offset: int) -> None:
        leader = (await self.leaders(topic))[partition]
        end = (await self.offsets(leader, topic, [partition], LATEST))[partition]
        request = DeleteRecordsRequest([(topic, [(partition, min(offset, end))])], REQUEST_SECONDS * 1000)
        [(_, [(_, _, code, *_)], *_)] = (await self.send(request, leader)).topics
        check(code, topic)

    async def _find_brokers(self) -> None:
        """After a failure, start again from the URL, because every broker that we knew of may be gone."""
        if self._closed:
            raise RuntimeError("the bus is closed")
        if self._lost:
            try:
                self._client.cluster.update_metadata(await discover(self._address))
            except BadInput as error:  # these settings have worked, and a broker that is starting may refuse them
                raise Outage(str(error)) from error
            self._lost = False
