"""Reads one partition by long polls, with no group.

One fetch at a time, and only when the caller wants more: unlike a consumer, it keeps no tasks and reads nothing ahead.
"""

from collections.abc import AsyncGenerator
from typing import Any

import structlog
from aiokafka import errors
from aiokafka.consumer.fetcher import READ_COMMITTED, PartitionRecords
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record import MemoryRecords
from aiokafka.structs import TopicPartition

from megaflow.bus import Record
from megaflow.bus.kafka.cluster import EARLIEST, Cluster
from megaflow.bus.kafka.failures import check
from megaflow.schemas.errors import Outage

log = structlog.get_logger()

POLL_MS = 1000
"""The broker answers as soon as there is a record, so this bounds only an empty poll."""
FETCH_BYTES = 512 * 1024
"""A larger record comes whole all the same."""


class Reader:
    """`cluster` must be its own, because a long poll holds up everything behind it on the connection."""

    def __init__(self, cluster: Cluster, prefix: str, topic: str, partition: int, offset: int) -> None:
        self._cluster = cluster
        self._topic = topic
        self._place = TopicPartition(prefix + topic, partition)
        self._offset = offset
        self._leader: int | None = None

    async def batches(self) -> AsyncGenerator[list[Record], None]:
        while True:
            try:
                batch = await self._cluster.retrying(self._fetch)
            except Outage as outage:
                log.warning("cannot read the bus", topic=self._topic, cause=str(outage))
                continue
            if batch:
                self._offset = batch[-1].offset + 1
                yield batch

    async def _fetch(self) -> list[Record]:
        topic, partition = self._place
        leader, self._leader = self._leader, None  # it is kept only if this fetch works
        if leader is None:
            leader = (await self._cluster.leaders(topic))[partition]

        wanted = [(topic, [(partition, self._offset, FETCH_BYTES)])]
        reply = await self._cluster.send(FetchRequest(POLL_MS, 1, FETCH_BYTES, READ_COMMITTED, wanted), leader)
        [(_, [(_, code, _, _, _, aborted, *_, data)])] = reply.topics
        if code == errors.OffsetOutOfRangeError.errno:
            start = (await self._cluster.offsets(leader, topic, [partition], EARLIEST))[partition]
            if self._offset < start:
                self._offset = start
                return []
        check(code, topic)

        self._leader = leader
        return self._unpack(data, aborted)

    def _unpack(self, data: bytes, aborted: Any) -> list[Record]:
        fetched = PartitionRecords(
            self._place, MemoryRecords(data), aborted, self._offset, None, None, True, READ_COMMITTED
        )
        batch = [self._record(record.offset, record.key, record.value) for record in fetched]

        # A transaction's marker, or an aborted record, takes up an offset. A blank shows that the reader is past it.
        last = fetched.next_fetch_offset - 1
        if last >= (batch[-1].offset + 1 if batch else self._offset):
            batch.append(self._record(last, None, None))
        return batch

    def _record(self, offset: int, key: bytes | None, value: bytes | None) -> Record:
        return Record(self._topic, self._place.partition, offset, (key or b"").decode(errors="replace"), value or b"")
