"""Events that the broker deleted and we did not prune: reporting them, and failing the rollouts that needed them."""

from collections.abc import Callable, Mapping

import structlog

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.bus.stream import OutgoingEvent, Stream
from megaflow.consumers.environment.queues import Queue, request_at
from megaflow.domain.scheduling.ledger import Ledger, Slot
from megaflow.infra.blobs import Blobs
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import Cause, Request
from megaflow.schemas.topics import HOSTS, INSTANCES, RESULTS, ROLLOUTS, SLOTS

WATCHED = (SLOTS, ROLLOUTS, RESULTS, INSTANCES)
"""With the queues. A command on `hosts` that gets no answer is sent again."""

log = structlog.get_logger()


async def account_for(stream: Stream, blobs: Blobs, topic: str, partition: int, start: int) -> None:
    """Note that the records below `start` are not to be reported as lost."""
    await persist(blobs.put, topics.start_key(stream.bus.identity, topic, partition), str(start).encode())


def failure(stream: Stream, rollout: str, slot: Slot, request: Request | None, topic: str) -> list[OutgoingEvent]:
    """Its worker may know nothing of it, so it is started again in order to be ended. A stored result stands."""
    stand_in = request.stand_in() if request else slot.identity and slot.identity.stand_in(slot.run)
    outgoing = []
    if slot.host and slot.wanted:
        outgoing.append(stream.outgoing(HOSTS, rollout, e.Close(sandbox=slot.wanted.sandbox), key=slot.host))
    if not stand_in:
        return [*outgoing, stream.outgoing(SLOTS, rollout, e.SlotFreed(number=slot.number))]
    failed = e.RolloutFailed(cause=Cause.EVENTS_LOST, detail=f"the broker deleted events on {topic} that it needed")
    admitted = e.RolloutAdmitted(slot=slot.number, request=stand_in)
    return [*outgoing, stream.outgoing(ROLLOUTS, rollout, admitted), stream.outgoing(ROLLOUTS, rollout, failed)]


class LostEvents:
    """Kafka deletes only a partition's oldest records, so a loss shows as a start that has moved."""

    def __init__(
        self,
        stream: Stream,
        blobs: Blobs,
        ledger: Ledger,
        queues: Mapping[str, Queue],
        announce_again: Callable[[], None],
    ) -> None:
        """`announce_again` repeats the admissions that no worker has acted on, which then lose nothing."""
        self._announce_again = announce_again
        self._stream, self._blobs, self._ledger, self._queues = stream, blobs, ledger, queues
        self._starts: dict[tuple[str, int], int] = {}
        self._has_missed_slots = False

    async def pass_deleted_slots(self) -> None:
        """Pruning never passes a saved ledger, so entries that are gone before they were read were lost."""
        start = (await self._stream.spans(SLOTS))[0].start
        if self._ledger.offset < start:
            self._ledger.offset, self._has_missed_slots = start, True

    async def check(self, may_be_pruned: bool = False) -> None:
        """With `may_be_pruned`, missing records are reported only if a rollout needed them or had yet to start."""
        if self._has_missed_slots:  # There is no telling which slots were freed or cancelled meanwhile.
            self._has_missed_slots = False
            await self._fail(dict(self._ledger.slots), SLOTS)
        for topic in (*WATCHED, *map(topics.requests, await self._stream.queues())):
            for partition, span in (await self._stream.spans(topic)).items():
                if span.start > self._starts.get((topic, partition), 0):
                    await self._examine(topic, partition, span.start, may_be_pruned)
                    self._starts[topic, partition] = span.start

    async def _examine(self, topic: str, partition: int, start: int, may_be_pruned: bool) -> None:
        stored = await persist(self._blobs.get, topics.start_key(self._stream.bus.identity, topic, partition))
        if start <= (first := int(stored or 0)):
            return
        touched = await self._without_admission(partition) if topic == ROLLOUTS else {}
        await self._fail(touched, topic)
        if topic == ROLLOUTS:
            self._announce_again()
        if (queue := topic.removeprefix(topics.QUEUE_PREFIX)) != topic:
            may_be_pruned &= start <= self._ledger.position(queue)
            if not may_be_pruned:
                await self._tell_submitters(queue, start)
        if touched or not may_be_pruned:
            reason = (
                f"the broker deleted the offsets {first} to {start - 1}, which were not pruned: "
                "check the topic's retention and the broker's disk"
            )
            log.error("events were lost", topic=topic, partition=partition, first=first, last=start - 1)
            await self._stream.reject(Record(topic, partition, start - 1, "", b""), reason)
        await account_for(self._stream, self._blobs, topic, partition, start)

    async def _tell_submitters(self, queue: str, start: int) -> None:
        """A paused run's requests wait behind the head."""
        if any(since.get(queue, 0) < start for since in self._ledger.paused.values()):
            await self._stream.post(SLOTS, queue, e.RequestsLost(queue=queue))
        if queue in self._queues:
            await self._queues[queue].pass_deleted()

    async def _without_admission(self, partition: int) -> dict[str, Slot]:
        """A rollout's admission is its first event, so one that still has it has lost none."""
        begun = [(rollout, slot) for rollout, slot in self._ledger.slots.items() if slot.wanted]
        slots = {
            rollout: slot
            for rollout, slot in begun
            if await persist(self._stream.bus.partition, ROLLOUTS, rollout) == partition
        }
        span = (await self._stream.spans(ROLLOUTS))[partition]
        admission = e.RolloutAdmitted.type.encode()
        async for delivery in self._stream.read(ROLLOUTS, partition, span, lambda it: admission in it.value):
            if isinstance(delivery.data, e.RolloutAdmitted):
                slots.pop(delivery.record.key, None)
        return slots

    async def _fail(self, slots: Mapping[str, Slot], topic: str) -> None:
        for rollout, slot in slots.items():
            if self._ledger.slots.get(rollout) is slot:
                request = await request_at(self._stream, slot.queue, slot.offset)
                await self._stream.send(failure(self._stream, rollout, slot, request, topic))
