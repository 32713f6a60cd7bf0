"""Membership of a Kafka consumer group, which only deals out partitions and keeps commits: readers do the reading."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

import structlog
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition

from megaflow.bus import Commit
from megaflow.bus.kafka.address import Address
from megaflow.bus.kafka.assignor import StickyAssignor
from megaflow.bus.kafka.cluster import Cluster
from megaflow.bus.kafka.failures import explained
from megaflow.bus.kafka.teardown import abandon
from megaflow.schemas.errors import Outage

log = structlog.get_logger()

SESSION_MS = 6000
HEARTBEAT_MS = 500
"""Members learn of a rebalance from their heartbeats, so this is how long a hand-over takes."""
LEAVE_SECONDS = 2


class KafkaMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, address: Address, cluster: Cluster, group: str, topic: str) -> None:
        self._address = address
        self._cluster = cluster
        self._group = address.prefix + group
        self._topic = address.prefix + topic
        self._name = f"megaflow-{time.time_ns()}"  # A partition that has no owner goes to the oldest.
        self._assignor = StickyAssignor(self._topic)
        self._consumer: Any = None
        self._share: frozenset[int] | None = None
        self._settled = asyncio.Event()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._staying = asyncio.create_task(self._stay())
        self._staying.add_done_callback(lambda _: self._announce())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._staying.cancel()
        await asyncio.shield(asyncio.gather(self._staying, return_exceptions=True))

    async def assignments(self) -> AsyncGenerator[frozenset[int], None]:
        reported = None
        while not self._staying.done():
            changed = self._changed
            if self._share is not None and self._share != reported:
                yield (reported := self._share)
            await changed.wait()
        if not self._staying.cancelled():
            self._staying.result()

    async def commit(self, commits: Mapping[int, Commit]) -> None:
        async def save() -> None:
            await self._settled.wait()  # only the end of a rebalance tells whether a partition is still ours
            if owned := commits.keys() & (self._share or ()):
                await self._consumer.commit({TopicPartition(self._topic, n): tuple(commits[n]) for n in owned})

        await self._cluster.patiently(save)

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Kafka revokes everything at each rebalance and gives most of it back, so nothing is reported yet."""
        self._settled.clear()

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._share = frozenset(place.partition for place in assigned)
        self._settled.set()
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _stay(self) -> None:
        while True:
            self._consumer = self._new_consumer()
            try:
                with explained(self._address):
                    await self._take_part()
            except Outage as outage:
                log.warning("cannot stay in a group", group=self._group, cause=str(outage))
            finally:
                self._settled.clear()
                await asyncio.shield(_leave(self._consumer))
            await asyncio.sleep(1)

    async def _take_part(self) -> None:
        await self._consumer.start()
        # Subscribing by name could create the topic, and a pattern cannot.
        self._consumer.subscribe(pattern=f"{re.escape(self._topic)}$", listener=self)
        while True:
            await self._consumer.getmany(timeout_ms=1000)  # it gives no records, but it raises the group's errors

    def _new_consumer(self) -> Any:
        return AIOKafkaConsumer(
            # A request to join is held until a dead member's session ends, so it must be allowed longer than that.
            **self._address.options(client_id=self._name, request_timeout_ms=SESSION_MS + 2000),
            group_id=self._group,
            partition_assignment_strategy=[self._assignor],
            enable_auto_commit=False,
            session_timeout_ms=SESSION_MS,
            heartbeat_interval_ms=HEARTBEAT_MS,
            metadata_max_age_ms=10_000,
        )


async def _leave(consumer: Any) -> None:
    stopping = asyncio.create_task(consumer.stop())
    await asyncio.wait([stopping], timeout=LEAVE_SECONDS)
    await abandon(consumer, consumer._client)
    await asyncio.gather(stopping, return_exceptions=True)
