"""Reading and writing the events on `control` that tell of models' weights."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing

from megaflow.bus.stream import Delivery, OutgoingEvent, Stream
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.schemas import events as e
from megaflow.schemas.topics import CONTROL


class WeightHistories(defaultdict[str, WeightHistory]):
    """By model."""

    def __init__(self, stream: Stream, on_record: Callable[[Delivery], None] = lambda _: None) -> None:
        """`on_record` is handed every record, so that a process reads `control` once."""
        super().__init__(WeightHistory)
        self.changed = asyncio.Event()
        self.position = 0
        self._stream = stream
        self._on_record = on_record

    async def catch_up(self) -> None:
        async for delivery in self._stream.read(CONTROL, 0, (await self._stream.spans(CONTROL))[0]):
            self._hear(delivery)

    async def follow(self) -> None:
        async with aclosing(self._stream.follow(CONTROL, 0, self.position)) as batches:
            async for batch in batches:
                for delivery in batch:
                    self._hear(delivery)
                    if delivery.problem:
                        await self._stream.reject(delivery.record, delivery.problem)
                self.changed.set()
                self.changed = asyncio.Event()

    async def reach(self, offset: int) -> None:
        while self.position <= offset:
            await self.changed.wait()

    def _hear(self, delivery: Delivery) -> None:
        record, event, _ = delivery
        self.position = record.offset + 1
        self._on_record(delivery)
        if event and isinstance(event.data, e.WeightsUpdated | e.WeightsFailed | e.WeightsLive | e.WeightsRevoked):
            self[event.data.model].apply(event.data, record.offset, event.id)


WeightsPayload = e.WeightsUpdated | e.WeightsLoaded | e.WeightsLive | e.WeightsFailed | e.WeightsRevoked


def weights_event(stream: Stream, data: WeightsPayload, replica: str = "") -> OutgoingEvent:
    """The key is what compaction keeps one of."""
    return stream.outgoing(CONTROL, data.model, data, key="/".join(filter(None, [data.type, data.model, replica])))


async def announce(stream: Stream, data: WeightsPayload, replica: str = "") -> int:
    (offset,) = await stream.send([weights_event(stream, data, replica)])
    return offset
