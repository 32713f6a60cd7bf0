"""Membership of a Kafka consumer group, which only assigns partitions and keeps commits: readers do the reading.

So it takes aiokafka's group coordinator alone, on a client of its own that it can close when the broker is gone.
"""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

import structlog
from aiokafka import AIOKafkaClient, ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import SubscriptionState

from megaflow.bus import Commit
from megaflow.bus.kafka.address import Address
from megaflow.bus.kafka.assignor import StickyAssignor
from megaflow.bus.kafka.cluster import Cluster
from megaflow.bus.kafka.failures import explained
from megaflow.bus.kafka.teardown import ClientTasks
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
        self._tasks = ClientTasks()
        self._subscription: Any = None
        self._coordinator: Any = None
        self._share: frozenset[int] | None = None
        self._settled = asyncio.Event()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._membership_task = asyncio.create_task(self._keep_joining())
        self._membership_task.add_done_callback(lambda _: self._announce())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._membership_task.cancel()
        await asyncio.shield(asyncio.gather(self._membership_task, return_exceptions=True))

    async def assignments(self) -> AsyncGenerator[frozenset[int], None]:
        reported = None
        while not self._membership_task.done():
            changed = self._changed
            if self._share is not None and self._share != reported:
                yield (reported := self._share)
            await changed.wait()
        if not self._membership_task.cancelled():
            self._membership_task.result()

    async def commit(self, commits: Mapping[int, Commit]) -> None:
        async def save() -> None:
            await self._settled.wait()  # only the end of a rebalance tells whether a partition is still ours
            if owned := commits.keys() & (self._share or ()):
                offsets = {TopicPartition(self._topic, n): OffsetAndMetadata(*commits[n]) for n in owned}
                with self._tasks.tracking():
                    await self._coordinator.commit_offsets(self._subscription.subscription.assignment, offsets)

        await self._cluster.retrying(save)

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        """Kafka revokes everything at each rebalance and gives most of it back, so nothing is reported yet."""
        self._settled.clear()

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self._share = frozenset(place.partition for place in assigned)
        self._settled.set()
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _keep_joining(self) -> None:
        while True:
            try:
                with explained(self._address):
                    await self._join()
            except Outage as outage:
                log.warning("cannot stay in a group", group=self._group, cause=str(outage))
            await asyncio.sleep(1)

    async def _join(self) -> None:
        # A request to join is held until a dead member's session ends, so it must be allowed longer than that.
        options = self._address.options(client_id=self._name, request_timeout_ms=SESSION_MS + 2000)
        client = AIOKafkaClient(**options, metadata_max_age_ms=10_000)
        self._subscription, self._coordinator = SubscriptionState(), None
        try:
            with self._tasks.tracking():
                await client.bootstrap()
                self._coordinator = self._new_coordinator(client)
            # Subscribing by name could create the topic, and a pattern cannot.
            self._subscription.subscribe_pattern(re.compile(f"{re.escape(self._topic)}$"), listener=self)
            client.set_topics([])
            with self._subscription.fetch_context():  # Outside it, a member counts as idle and leaves the group.
                while True:
                    await asyncio.sleep(HEARTBEAT_MS / 1000)
                    self._coordinator.check_errors()
        finally:
            self._settled.clear()
            await asyncio.shield(self._leave(client))

    def _new_coordinator(self, client: Any) -> Any:
        return GroupCoordinator(
            client,
            self._subscription,
            group_id=self._group,
            assignors=[self._assignor],
            enable_auto_commit=False,
            session_timeout_ms=SESSION_MS,
            rebalance_timeout_ms=SESSION_MS,
            heartbeat_interval_ms=HEARTBEAT_MS,
        )

    async def _leave(self, client: Any) -> None:
        if self._coordinator:
            with self._tasks.tracking():
                leaving = asyncio.gather(self._coordinator.close(), return_exceptions=True)
            await asyncio.wait([leaving], timeout=LEAVE_SECONDS)
        await self._tasks.abandon(client.close)
        self._settled.clear()  # The coordinator may have finished a rebalance while it was closing.
