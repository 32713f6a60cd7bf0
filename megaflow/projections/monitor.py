"""The monitor: it reads what is new in the topics into the index. It joins no group, and writes nothing to the bus."""

import asyncio
from contextlib import aclosing, suppress

from megaflow.bus import Record, Span
from megaflow.bus.stream import Delivery, Stream
from megaflow.infra.blobs import Blobs
from megaflow.projections.deployment_state import DeploymentState
from megaflow.projections.index import RolloutEntry, RolloutIndex
from megaflow.projections.indexer import Emptied, Indexer, fingerprint
from megaflow.schemas import events as e
from megaflow.schemas import topics

Spans = dict[tuple[str, int], Span]

BATCH = 2000
BATCH_BYTES = 4 * 2**20
IGNORED = tuple(f'"type":"{it.type}"'.encode() for it in (e.EnvRequested, e.EnvPlaced, e.SlotFreed))


class Monitor:
    def __init__(self, stream: Stream, blobs: Blobs, index: RolloutIndex, indexer: Indexer) -> None:
        self.stream = stream
        self.blobs = blobs
        self.index = index
        self.folds = DeploymentState(stream, blobs)
        self.backlog = 0
        """How many records the `catch_up` that is going on has yet to read."""
        self._indexer = indexer
        self._is_checked = False
        self._lock = asyncio.Lock()

    async def catch_up(self, timed: bool = False) -> None:
        """`timed` reads `rollouts` too, which is most of a log, for phases and for where each rollout's events are."""
        async with self._lock:
            while True:
                with suppress(Emptied):
                    return await self._catch_up(timed)
                self.folds = DeploymentState(self.stream, self.blobs)

    async def events(self, entry: RolloutEntry, after: int | None = None) -> list[Delivery]:
        """Its request and its events in `rollouts`, or only those past the offset `after`."""
        found: list[Delivery] = []
        if after is None:
            found += await self._read(topics.requests(entry.queue), 0, entry.request_offset, entry.request_offset)
        if entry.partition is not None and entry.first_offset is not None and entry.last_offset is not None:
            first = entry.first_offset if after is None else max(entry.first_offset, after + 1)
            found += await self._read(topics.ROLLOUTS, entry.partition, first, entry.last_offset, entry.id)
        return found

    async def _read(self, topic: str, partition: int, first: int, last: int, key: str | None = None) -> list[Delivery]:
        kept = (await self.stream.spans(topic))[partition]
        span = Span(max(first, kept.start), min(last + 1, kept.end))
        deliveries = self.stream.read(topic, partition, span, lambda record: key in (None, record.key))
        return [it async for it in deliveries if key in (None, it.record.key)]

    async def _catch_up(self, timed: bool) -> None:
        positions = {(it[0], it[1]): it[2:] for it in self.index.select("SELECT * FROM positions")}
        spans = await self._spans(timed)
        if await self._is_of_another_log(positions, spans):
            await asyncio.to_thread(self._indexer.empty)
            raise Emptied
        await self._drop_pruned(spans)

        reached = {place: positions.get(place, (0,))[0] for place in spans}
        unread = {place: Span(max(span.start, reached[place]), span.end) for place, span in spans.items()}
        self.backlog = sum(end - start for start, end in unread.values())
        try:
            for place, span in unread.items():
                await self._fold(*place, span, reached[place])
        finally:
            self.backlog = 0

    async def _spans(self, timed: bool) -> Spans:
        """In the order for reading. They are asked for backwards, so that every event comes after its request."""
        later = [topics.SLOTS, topics.RESULTS, *[topics.ROLLOUTS] * timed]
        found = {topic: await self.stream.spans(topic) for topic in reversed(later)}
        queues = [topics.requests(queue) for queue in await self.stream.queues()]
        found |= {topic: await self.stream.spans(topic) for topic in queues}
        return {(topic, partition): span for topic in queues + later for partition, span in found[topic].items()}

    async def _is_of_another_log(self, positions: dict[tuple[str, int], tuple[int, int]], spans: Spans) -> bool:
        """Topics that are deleted and made again, or a log that is put back from a copy, keep their identity."""
        is_first, self._is_checked = not self._is_checked, True
        for (topic, partition), (position, expected) in positions.items():
            span = spans.get((topic, partition))
            if topic == topics.ROLLOUTS and span is None:
                continue
            if span is None or position > span.end:
                return True
            if is_first and topic not in (topics.ROLLOUTS, topics.RESULTS):
                last = await self._read(topic, partition, position - 1, position - 1)
                if last and fingerprint(last[0].record) != expected:
                    return True
        return False

    async def _drop_pruned(self, spans: Spans) -> None:
        for (topic, _), (start, _) in spans.items():
            queue, sql = topic.removeprefix(topics.QUEUE_PREFIX), "queue = ? AND request_offset < ? LIMIT 1"
            if start and queue != topic and self.index.entries(sql, queue, start):
                await asyncio.to_thread(self._indexer.drop, queue, start)

    async def _fold(self, topic: str, partition: int, span: Span, position: int) -> None:
        batch: list[Delivery] = []
        size = 0
        async with aclosing(self.stream.read(topic, partition, span, _is_to_be_parsed)) as deliveries:
            async for delivery in deliveries:
                batch.append(delivery)
                size += len(delivery.record.value)
                if len(batch) == BATCH or size > BATCH_BYTES:
                    position, batch, size = await self._store(position, batch), [], 0
        if batch:
            await self._store(position, batch)

    async def _store(self, position: int, batch: list[Delivery]) -> int:
        await asyncio.to_thread(self._indexer.fold, position, batch)
        self.backlog -= len(batch)
        return batch[-1].record.offset + 1


def _is_to_be_parsed(record: Record) -> bool:
    """The indexer takes what it needs of `rollouts` from the bytes."""
    if record.topic == topics.SLOTS:
        return not any(kind in record.value for kind in IGNORED)
    return record.topic != topics.ROLLOUTS
