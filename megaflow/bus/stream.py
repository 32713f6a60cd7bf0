"""Typed events over a bus: large ones through the blob store, unreadable ones to dead letters."""

import hashlib
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple, Protocol

import structlog

from megaflow.bus import Bus, Message, Record, Span, Topic
from megaflow.bus.backoff import persist
from megaflow.schemas import topics
from megaflow.schemas.envelope import MAX_EVENT_BYTES, Envelope, Event, read_own
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import DeadLetter, Payload, RolloutRequested
from megaflow.schemas.rollouts import digest

INLINE_BYTES = MAX_EVENT_BYTES // 2

STANDING_TOPICS = (
    Topic(topics.requests(topics.DEFAULT_QUEUE)),
    Topic(topics.SLOTS),
    Topic(topics.ROLLOUTS, keyed=True),
    Topic(topics.HOSTS, keyed=True),
    Topic(topics.RESULTS, keyed=True),
    Topic(topics.CONTROL, compacted=True),
    Topic(topics.INSTANCES),
    Topic(topics.RATES, retention=3600),
    Topic(topics.CALLS, retention=7 * 24 * 3600),
    Topic(topics.HEARTBEATS, retention=600),
    Topic(topics.DEAD_LETTERS),
)

log = structlog.get_logger()

Filter = Callable[[Record], bool]


class Store(Protocol):
    """What a stream needs of the blob store."""

    async def put(self, key: str, data: bytes) -> None: ...

    async def get(self, key: str) -> bytes | None: ...


class OutgoingEvent(NamedTuple):
    """An event with its address."""

    topic: str
    key: str
    event: Event

    def with_id(self, event_id: str, time: str | None = None) -> "OutgoingEvent":
        """For an event that may be sent again, so that readers can tell that it is the same one."""
        return self._replace(event=replace(self.event, id=event_id, time=time or self.event.time))


class Delivery(NamedTuple):
    record: Record
    event: Event | None = None
    """None when the record was filtered out or is of an unknown type. With a `problem`, None or abridged."""
    problem: str | None = None

    @property
    def data(self) -> Payload | None:
        return self.event.data if self.event else None


class Stream:
    """One process's view of a deployment. Every method waits out outages."""

    def __init__(self, bus: Bus, store: Store, source: str) -> None:
        self.bus = bus
        self._store = store
        self._source = source

    def outgoing(self, topic: str, subject: str, data: Payload, key: str | None = None) -> OutgoingEvent:
        return OutgoingEvent(topic, key or subject, Event.new(self._source, subject, data))

    async def send(self, events: Sequence[OutgoingEvent]) -> list[int]:
        """Return their offsets once they are stored. An outage may store some twice."""
        messages = [Message(topic, key, await self._encode(event)) for topic, key, event in events]
        return await persist(self.bus.publish, messages) if messages else []

    async def post(self, topic: str, subject: str, data: Payload, key: str | None = None) -> int:
        (offset,) = await self.send([self.outgoing(topic, subject, data, key)])
        return offset

    async def spans(self, topic: str) -> dict[int, Span]:
        return await persist(self.bus.spans, topic)

    async def queues(self) -> list[str]:
        names = await persist(self.bus.topics)
        return sorted(name.removeprefix(topics.QUEUE_PREFIX) for name in names if name.startswith(topics.QUEUE_PREFIX))

    async def follow(
        self, topic: str, partition: int, offset: int, only: Filter | None = None
    ) -> AsyncGenerator[list[Delivery], None]:
        """Yield batches for ever. Records that `only` turns down are not parsed."""
        async with aclosing(self.bus.follow(topic, partition, offset)) as batches:
            async for batch in batches:
                yield [await self.open(record) if not only or only(record) else Delivery(record) for record in batch]

    async def read(
        self, topic: str, partition: int, span: Span, only: Filter | None = None
    ) -> AsyncGenerator[Delivery, None]:
        """Yield the records of a span and stop."""
        if span.start >= span.end:
            return
        async with aclosing(self.follow(topic, partition, span.start, only)) as batches:
            async for batch in batches:
                for delivery in batch:
                    if delivery.record.offset < span.end:
                        yield delivery
                if batch[-1].record.offset >= span.end - 1:
                    return

    async def history(self, topic: str, only: Filter | None = None) -> AsyncGenerator[Event, None]:
        """Yield every readable event that a topic holds now, a partition at a time."""
        for partition, span in (await self.spans(topic)).items():
            async with aclosing(self.read(topic, partition, span, only)) as deliveries:
                async for delivery in deliveries:
                    if delivery.event:
                        yield delivery.event

    async def open(self, record: Record) -> Delivery:
        if event := read_own(record.value):
            return Delivery(record, event)
        if not record.key and not record.value:  # This is how the marker of another client's transaction reads.
            return Delivery(record)
        try:
            envelope = Envelope.parse(record.value)
            stored = await persist(self._store.get, envelope.dataref) if envelope.dataref else None
            if envelope.dataref and stored is None:
                problem = f"its data, {envelope.dataref}, is not in this worker's blob store"
                return Delivery(record, envelope.open() if envelope.abridged else None, problem)
            if envelope.type == RolloutRequested.type:
                return Delivery(record, await self._open_request(record, envelope, stored))
            return Delivery(record, envelope.open(stored))
        except BadInput as problem:
            return Delivery(record, problem=str(problem))

    async def reject(self, record: Record, reason: str) -> None:
        """Send a record to dead letters, whole, under an id that is the same however often it is rejected."""
        place, blob = self._place(record), self._dead_letter_key(record)
        log.warning("sent a message to dead letters", place=place, reason=reason[:300])
        await persist(self._store.put, blob, record.value)

        data = DeadLetter(
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            key=record.key[:300],
            reason=reason[:2000],
            excerpt=record.value[:500].decode(errors="replace"),
            blob=blob,
        )
        event_id = digest(blob)[:10]
        await self.send([self.outgoing(topics.DEAD_LETTERS, event_id, data).with_id(event_id)])

    async def was_rejected(self, record: Record) -> bool:
        return await persist(self._store.get, self._dead_letter_key(record)) is not None

    def _place(self, record: Record) -> str:
        return f"{record.topic}/{record.partition}/{record.offset}"

    def _dead_letter_key(self, record: Record) -> str:
        return f"dead-letters/{self.bus.identity}/{self._place(record)}"

    async def _open_request(self, record: Record, envelope: Envelope, stored: bytes | None) -> Event | None:
        """A misspelt field would leave its default in force. Requests from before that was refused are read as then."""
        try:
            return envelope.open(stored, extra="forbid")
        except BadInput:
            offsets = await persist(self._store.get, topics.strict_key(self.bus.identity))
            if offsets and record.offset >= json.loads(offsets).get(record.topic, 0):
                raise
            return envelope.open(stored)

    async def _encode(self, event: Event) -> bytes:
        value = event.encode()
        if len(value) <= INLINE_BYTES:
            return value

        data = event.data.model_dump_json().encode()
        key = f"events/{event.subject}/{hashlib.sha256(data).hexdigest()}"
        await persist(self._store.put, key, data)
        return event.encode(dataref=key)
