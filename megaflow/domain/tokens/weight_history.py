"""What `control` says of a model's weights, as a pure fold."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from megaflow.bus.stream import Delivery, OutgoingEvent, Stream
from megaflow.schemas import events as e
from megaflow.schemas.topics import CONTROL
from megaflow.schemas.weights import Weights


@dataclass
class WeightHistory:
    live: e.WeightsLive | None = None
    """No replica may serve anything older. It holds all that must outlast the topic's compaction."""
    pending: dict[int, e.WeightsUpdated] = field(default_factory=dict)
    """Updates that have no answer yet, by offset."""
    restored: dict[int, int] = field(default_factory=dict)
    """For each generation, the version that it went on from."""
    runs: defaultdict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each generation, the feeds whose trainers published in it."""
    revoked: set[str] = field(default_factory=set)
    """Loads that were taken over. A gateway that had frozen in one may yet write its label."""
    is_overwritten: bool = False
    """Such a gateway wrote an older `weights.live` last, and that is the one that compaction would keep."""
    _seen: set[tuple[str, tuple[int, int]]] = field(default_factory=set)

    @property
    def newest(self) -> e.WeightsLive | e.WeightsUpdated | None:
        """What serves, or will once every update has its answer."""
        known: list[e.WeightsLive | e.WeightsUpdated | None] = [self.live, *self.pending.values()]
        return max(filter(None, known), key=lambda it: it.rank, default=None)

    @property
    def generation(self) -> int:
        return self.newest.generation if self.newest else 0

    def apply(self, data: e.Payload, offset: int, event_id: str = "") -> None:
        match data:
            case e.WeightsUpdated() if not (event_id and (event_id, data.rank) in self._seen):
                self._seen.add((event_id, data.rank))
                self.pending[offset] = data
                if data.generation > (self.live.generation if self.live else 0):
                    start = data.version if data.restored is None else data.restored
                    self.restored[data.generation] = min(start, self.restored.get(data.generation, start))
            case e.WeightsFailed():
                self.pending.pop(data.update, None)
            case e.WeightsRevoked():
                self.revoked.add(data.load)
            case e.WeightsLive():
                live = self.live
                self.is_overwritten = bool(live and data.rank <= live.rank and data.update != live.update)
                if not self.is_overwritten:
                    self.live = data
                    self.restored |= data.branches
                    for generation, runs in [*data.runs.items(), (data.generation, [data.run] if data.run else [])]:
                        self.runs[generation].update(runs)
                    answered = data.update, data.confirms
                    self.pending = {
                        at: it for at, it in self.pending.items() if it.rank >= data.rank and at not in answered
                    }

    def is_abandoned(self, weights: Weights, run: str | None = None) -> bool:
        """Whether a trainer has since gone back to a checkpoint from before these.

        Given the run that they sampled for, a trainer that is known to be another experiment's does not count.
        """
        branches = self.live.branches if self.live else {}
        back = [later for later, start in branches.items() if later > weights.generation and start < weights.version]
        if run and (owners := self.runs.get(weights.generation)):
            return any(not self.runs.get(later) or self.runs[later] & {run, *owners} for later in back)
        return bool(back)


class WeightHistories(defaultdict[str, WeightHistory]):
    """By model."""

    def __init__(self, stream: Stream, overhear: Callable[[Delivery], None] = lambda _: None) -> None:
        """`overhear` is handed every record, so that a process reads `control` once."""
        super().__init__(WeightHistory)
        self.changed = asyncio.Event()
        self.position = 0
        self._stream = stream
        self._overhear = overhear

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
        self._overhear(delivery)
        if event and isinstance(event.data, e.WeightsUpdated | e.WeightsFailed | e.WeightsLive | e.WeightsRevoked):
            self[event.data.model].apply(event.data, record.offset, event.id)


News = e.WeightsUpdated | e.WeightsLoaded | e.WeightsLive | e.WeightsFailed | e.WeightsRevoked


def letter_of(stream: Stream, data: News, replica: str = "") -> OutgoingEvent:
    """The key is what compaction keeps one of."""
    return stream.letter(CONTROL, data.model, data, key="/".join(filter(None, [data.type, data.model, replica])))


async def announce(stream: Stream, data: News, replica: str = "") -> int:
    (offset,) = await stream.send([letter_of(stream, data, replica)])
    return offset
