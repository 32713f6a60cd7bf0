"""Which events a reader wants, decided as early as can be: by topic, then by a record's bytes, then once parsed."""

import asyncio
import re
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime

from megaflow.bus import Record, Span
from megaflow.bus.stream import Stream
from megaflow.projections.times import moment
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.catalog import CHANNELS, REQUESTS, channel_name
from megaflow.schemas.envelope import Event

ONLY_ON_REQUEST = {topics.HEARTBEATS, topics.RATES}
OF_RUNS = {REQUESTS, topics.SLOTS, topics.ROLLOUTS, topics.HOSTS, topics.RESULTS, topics.DEAD_LETTERS}


@dataclass
class EventSelection:
    types: frozenset[str] = frozenset()
    run: str | None = None
    rollout: str | None = None
    """One of `run`'s."""
    since: datetime | None = None
    until: datetime | None = None

    undated: int = field(default=0, init=False)
    """How many events were left out only because they do not say when they happened."""
    _members: set[str] = field(default_factory=set, init=False)
    _learnt: dict[str, int] = field(default_factory=dict, init=False)
    _learning: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    def reads(self, topic: str) -> bool:
        name = channel_name(topic)
        if self.run and name not in OF_RUNS:
            return False
        if self.types:
            return any(payload.type in self.types for payload in CHANNELS[name].payloads)
        return name not in ONLY_ON_REQUEST

    async def learn_members(self, stream: Stream) -> None:
        """A request comes before the rest of its rollout, so this covers every record that was read before the call."""
        if self.rollout:
            self._members.add(self.rollout)
        elif self.run:
            async with self._learning:
                for queue in await stream.queues():
                    await self._learn_from(stream, topics.requests(queue))

    def may_hold(self, record: Record) -> bool:
        """It errs only towards yes, since a field of the same name may be nested in the data."""
        if self.types and self.types.isdisjoint(_strings(b"type", record)):
            return False
        if self.run and not self._may_concern(record):
            return False
        times = [moment(it) for it in _strings(b"time", record)] if self.since or self.until else []
        return not times or any(time is None or self._is_within(time) for time in times)

    def holds(self, event: Event, arrival: datetime | None = None) -> bool:
        """`arrival` stands in for the time of an event that has none."""
        if (self.types and event.data.type not in self.types) or (self.run and not self._concerns(event)):
            return False
        if not (self.since or self.until):
            return True
        time = moment(event.time) or arrival
        self.undated += time is None
        return time is not None and self._is_within(time)

    async def _learn_from(self, stream: Stream, topic: str) -> None:
        start, end = (await stream.spans(topic))[0]
        unread = Span(max(start, self._learnt.get(topic, 0)), end)
        async with aclosing(stream.read(topic, 0, unread, self._may_concern)) as deliveries:
            async for delivery in deliveries:
                if isinstance(request := delivery.data, e.RolloutRequested) and request.run == self.run:
                    self._members.add(request.rollout_id)
        self._learnt[topic] = end

    def _may_concern(self, record: Record) -> bool:
        names = _strings(b"subject|run|rollout|key", record)
        is_unnamed = not names and b'"dataref"' in record.value
        return is_unnamed or self.run in names or not self._members.isdisjoint(names)

    def _concerns(self, event: Event) -> bool:
        match event.data:
            case e.DeadLetter(key=key):
                return key in self._members or (key == self.run and not self.rollout)
            case e.CancelRequested(rollout=str(rollout)):
                return rollout in self._members
        return event.subject in self._members or (getattr(event.data, "run", None) == self.run and not self.rollout)

    def _is_within(self, time: datetime) -> bool:
        return (self.since is None or self.since <= time) and (self.until is None or time < self.until)


def _strings(fields: bytes, record: Record) -> list[str]:
    found = re.findall(rb'"(?:%b)"\s*:\s*"([^"]*)"' % fields, record.value)
    return [it.decode(errors="replace") for it in found]
