"""Reading a queue of requests: a short way ahead of its head, or over a range for a sweep."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import cast

import structlog

from megaflow.bus import Span, Topic
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Delivery, OutgoingEvent, Stream
from megaflow.domain.scheduling.ledger import Sweep
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput

READ_AHEAD = 256
SWEEP_BATCH = 200

Check = Callable[[Sequence[Delivery]], Awaitable[Mapping[int, str]]]

log = structlog.get_logger()


class Queue:
    """It stops reading while enough requests wait, so a full queue costs little and blocks no other."""

    def __init__(self, stream: Stream, name: str, position: int, check: Check) -> None:
        """`check` gives the reason to refuse each request of a batch that has one, by offset."""
        self.position = position
        """The next offset to read."""
        self.waiting: OrderedDict[int, e.RolloutRequested | None] = OrderedDict()
        self._stream = stream
        self._name, self._topic = name, topics.requests(name)
        self._check = check
        self._has_room = asyncio.Event()

    async def fill(self, notify: Callable[[], None]) -> None:
        try:  # Another client may have had the broker make the topic, with a retention that would drop requests.
            await persist(self._stream.bus.create, [Topic(self._topic)])
        except BadInput as problem:
            log.error("only this queue's first partition is read", topic=self._topic, cause=str(problem))

        await self.pass_deleted()
        async with aclosing(self._stream.follow(self._topic, 0, self.position)) as batches:
            async for batch in batches:
                if batch[0].record.offset > self.position:
                    await self.pass_deleted()
                refusals = await self._check(batch)
                for delivery in batch:
                    record, data = delivery.record, delivery.data
                    if reason := delivery.problem or refusals.get(record.offset):
                        await self._stream.reject(record, reason)
                    is_request = isinstance(data, e.RolloutRequested) and record.offset not in refusals
                    if record.offset >= self.position:
                        self.waiting[record.offset] = cast(e.RolloutRequested, data) if is_request else None
                        self.position = record.offset + 1
                notify()
                while len(self.waiting) >= READ_AHEAD:
                    self._has_room.clear()
                    await self._has_room.wait()

    async def pass_deleted(self) -> None:
        """Pruning never passes the head, so what is gone from here on was deleted by the broker."""
        start = (await self._stream.spans(self._topic))[0].start
        if self.position < start:
            self.waiting[start - 1], self.position = None, start
            await self._stream.post(topics.SLOTS, self._name, e.RequestsLost(queue=self._name))

    def forget_before(self, position: int) -> None:
        while self.waiting and next(iter(self.waiting)) < position:
            self.waiting.popitem(last=False)
            self._has_room.set()

    async def request_at(self, offset: int) -> e.RolloutRequested | None:
        """One that an earlier scheduler took has to be read again."""
        if offset in self.waiting:
            return self.waiting[offset]
        return await request_at(self._stream, self._name, offset)


async def request_at(stream: Stream, queue: str, offset: int) -> e.RolloutRequested | None:
    topic = topics.requests(queue)
    kept = (await stream.spans(topic))[0]
    span = Span(max(offset, kept.start), min(offset + 1, kept.end))
    found = [it.data async for it in stream.read(topic, 0, span, lambda it: it.offset == offset)]
    return found[0] if found and isinstance(found[0], e.RolloutRequested) else None


async def carry_out(sweeps: Sequence[Sweep], stream: Stream) -> None:
    """End each waiting request that a cancellation covers, or put a resumed run's skipped requests at the tail.

    The sweeps differ only in their rollouts.
    """
    sweep, rollouts = sweeps[0], {it.rollout for it in sweeps}
    outgoing: list[OutgoingEvent] = []
    for queue, end in (sweep.until or {}).items():
        topic = topics.requests(queue)
        kept = (await stream.spans(topic))[0]
        span = Span(max(sweep.since.get(queue, 0), kept.start), min(end, kept.end))
        async with aclosing(stream.read(topic, 0, span)) as deliveries:
            async for delivery in deliveries:
                request = delivery.data
                if not isinstance(request, e.RolloutRequested):
                    continue
                if request.run == sweep.run or request.rollout_id in rollouts:
                    outgoing.append(_outgoing(sweep, stream, topic, request))
                if len(outgoing) >= SWEEP_BATCH:
                    await stream.send(outgoing)
                    outgoing = []
    await stream.send(outgoing)


def _outgoing(sweep: Sweep, stream: Stream, topic: str, request: e.RolloutRequested) -> OutgoingEvent:
    if sweep.purpose == "cancel":
        return stream.outgoing(topics.ROLLOUTS, request.rollout_id, e.RolloutCancelled(request=request))
    return stream.outgoing(topic, request.rollout_id, request, key=request.run)
