"""What the topics say of slots, instances, weights, rates and dead letters. Asked again, it reads only what is new."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field

from megaflow.bus import Span
from megaflow.bus.stream import Stream
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.domain.fleet.state import FleetState
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.infra.blobs import Blobs
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.envelope import Event

RECENT = 20
FAR_BEHIND = 20_000
"""Past so many records, a worker's last snapshot is the shorter way."""


@dataclass
class Model:
    history: WeightHistory = field(default_factory=WeightHistory)
    live_since: str | None = None
    replicas: dict[str, Event] = field(default_factory=dict)
    """The last `weights.loaded` of each."""
    recent: deque[Event] = field(default_factory=lambda: deque(maxlen=RECENT))
    """The answers to its updates, newest first."""

    def apply(self, event: Event, offset: int) -> None:
        self.history.apply(data := event.data, offset, event.id)
        if isinstance(data, e.WeightsLoaded):
            self.replicas[data.replica] = event
        elif not isinstance(data, e.WeightsUpdated):
            self.recent.appendleft(event)
        if self.history.live is data:
            self.live_since = event.time


class Tail:
    """A place in a topic that has one partition."""

    def __init__(self, stream: Stream, topic: str) -> None:
        self.position = 0
        self.start = 0
        """The oldest offset that the topic held when it was last read."""
        self.lock = asyncio.Lock()
        self._stream = stream
        self._topic = topic

    async def is_left_behind(self) -> bool:
        start, end = (await self._stream.spans(self._topic))[0]
        return self.position < max(start, end - FAR_BEHIND)

    async def unread(self) -> AsyncIterator[tuple[int, Event]]:
        self.start, end = (await self._stream.spans(self._topic))[0]
        async with aclosing(self._stream.read(self._topic, 0, Span(max(self.start, self.position), end))) as deliveries:
            async for record, event, _ in deliveries:
                self.position = record.offset + 1
                if event:
                    yield record.offset, event


class DeadLetters:
    """A message that a new owner rejects again has the same id, and is one letter."""

    def __init__(self, stream: Stream) -> None:
        self._tail = Tail(stream, topics.DEAD_LETTERS)
        self._letters: dict[str, tuple[int, str, e.DeadLetter]] = {}
        self._resent: set[str] = set()

    async def unsent(self) -> dict[str, e.DeadLetter]:
        """By id, oldest first, less those that were sent again or pruned."""
        async with self._tail.lock:
            async for offset, event in self._tail.unread():
                if isinstance(event.data, e.DeadLetter):
                    self._letters[event.subject] = offset, event.time, event.data
                elif isinstance(event.data, e.MessageResent):
                    self._resent.add(event.subject)
        start = self._tail.start
        return {it: letter for it, (at, _, letter) in self._letters.items() if at >= start and it not in self._resent}

    def time_of(self, letter_id: str) -> str:
        return self._letters[letter_id][1]


class DeploymentState:
    def __init__(self, stream: Stream, blobs: Blobs) -> None:
        self.dead_letters = DeadLetters(stream)
        self._stream = stream
        self._blobs = blobs
        self._slots = Tail(stream, topics.SLOTS)
        self._instances = Tail(stream, topics.INSTANCES)
        self._control = Tail(stream, topics.CONTROL)
        self._ledger: Ledger | None = None
        self._fleet: FleetState | None = None
        self._models = defaultdict[str, Model](Model)
        self._rates: dict[str, e.RateSet] = {}

    async def ledger(self) -> Ledger:
        async with self._slots.lock:
            if self._ledger is None or await self._slots.is_left_behind():
                self._ledger = await Snapshots(self._stream, self._blobs).load()
                self._slots.position = self._ledger.offset
            async for offset, event in self._slots.unread():
                self._ledger.apply(event, offset)
            return self._ledger

    async def fleet(self) -> FleetState:
        async with self._instances.lock:
            if self._fleet is None or await self._instances.is_left_behind():
                stored = await self._blobs.get(topics.fleet_state_key(self._stream.bus.identity))
                self._fleet = FleetState.model_validate_json(stored) if stored else FleetState()
                self._instances.position = self._fleet.offset
            async for _, event in self._instances.unread():
                self._fleet.apply(event)
            return self._fleet

    async def models(self) -> dict[str, Model]:
        await self._read_control()
        return dict(sorted(self._models.items()))

    async def rates(self) -> dict[str, e.RateSet]:
        await self._read_control()
        return {model: rate for model, rate in self._rates.items() if rate != e.RateSet()}

    async def _read_control(self) -> None:
        async with self._control.lock:
            async for offset, event in self._control.unread():
                if isinstance(event.data, e.WeightsLoaded | e.WeightsUpdated | e.WeightsLive | e.WeightsFailed):
                    self._models[event.data.model].apply(event, offset)
                elif isinstance(event.data, e.RateSet):
                    self._rates[event.subject] = event.data
