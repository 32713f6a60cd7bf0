"""Limits on requests and tokens a minute that hold across gateways.

Before a limited call, a gateway writes what the call takes of the minute to `rates`. All fold the same records into the
same schedule, and each waits for the start that its own record got.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from megaflow.bus.stream import Delivery, Stream
from megaflow.schemas import events as e
from megaflow.schemas.settings import Endpoint
from megaflow.schemas.topics import CONTROL, RATES

LOOK_BACK = 1000


@dataclass
class RateSchedule:
    """Calls are spaced evenly, so no minute holds more than its limit and one call."""

    requests_free: float = 0
    tokens_free: float = 0

    def book(self, booking: e.RateBooked) -> float:
        start = max(booking.earliest, self.free)
        self.requests_free = start + booking.request_seconds
        self.tokens_free = start + booking.token_seconds
        return start

    def settle(self, settled: e.RateSettled) -> None:
        """A debt is owed from when it became known."""
        since = max(self.tokens_free, settled.at) if settled.token_seconds > 0 else self.tokens_free
        self.tokens_free = since + settled.token_seconds

    @property
    def free(self) -> float:
        return max(self.requests_free, self.tokens_free)


class Rate(NamedTuple):
    schedule: str
    """The key of its bookings. Each `rate.set` starts a new one, so that nobody waits out the old limit's debts."""
    requests_per_minute: int | None
    tokens_per_minute: int | None


class Rates:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._changed: dict[str, Rate] = {}
        self._changes: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._schedules: defaultdict[str, RateSchedule] = defaultdict(RateSchedule)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._starts: dict[str, asyncio.Future[float]] = {}
        self._is_wanted = asyncio.Event()
        self._is_reading = asyncio.Event()

    async def run(self) -> None:
        await self._is_wanted.wait()
        start, end = (await self._stream.spans(RATES))[0]
        self._is_reading.set()
        async with aclosing(self._stream.follow(RATES, 0, max(start, end - LOOK_BACK))) as batches:
            async for batch in batches:
                for record, event, _ in batch:
                    if event and isinstance(event.data, e.RateBooked):
                        begins = self._schedules[record.key].book(event.data)
                        if (waiting := self._starts.get(event.id)) and not waiting.done():
                            waiting.set_result(begins)
                    elif event and isinstance(event.data, e.RateSettled):
                        self._schedules[record.key].settle(event.data)

    def hear(self, delivery: Delivery) -> None:
        """A record of `control`."""
        record, event, _ = delivery
        if event and isinstance(data := event.data, e.RateSet):
            model = event.subject
            self._changed[model] = Rate(f"{model}/{record.offset}", data.requests_per_minute, data.tokens_per_minute)
            self._changes.pop(model, asyncio.Event()).set()

    def is_limited(self, model: str, endpoint: Endpoint) -> bool:
        rate = self._rate(model, endpoint)
        return bool(rate.requests_per_minute or rate.tokens_per_minute)

    async def wait(self, model: str, endpoint: Endpoint, tokens: int) -> Rate:
        """Return the rate that the call was let through at."""
        async with self._locks[model]:  # With one booking out at a time, a correction reaches the very next call.
            while True:
                rate, change = self._rate(model, endpoint), self._changes[model]
                if not self.is_limited(model, endpoint):
                    return rate
                start = await self._book(model, rate, tokens)
                try:
                    async with asyncio.timeout(start - time.time()):
                        await change.wait()
                except TimeoutError:
                    return rate

    async def settle(self, model: str, rate: Rate, more_tokens: int) -> None:
        """Correct a booking by what the call really took."""
        if seconds := _seconds(more_tokens, rate.tokens_per_minute):
            settled = e.RateSettled(at=time.time(), token_seconds=seconds)
            await self._stream.post(RATES, model, settled, key=rate.schedule)

    def _rate(self, model: str, endpoint: Endpoint) -> Rate:
        schedule, requests, tokens = self._changed.get(model, (model, None, None))
        return Rate(schedule, requests or endpoint.requests_per_minute, tokens or endpoint.tokens_per_minute)

    async def _book(self, model: str, rate: Rate, tokens: int) -> float:
        self._is_wanted.set()
        await self._is_reading.wait()
        booking = e.RateBooked(
            earliest=max(time.time(), self._schedules[rate.schedule].free),
            request_seconds=_seconds(1, rate.requests_per_minute),
            token_seconds=_seconds(tokens, rate.tokens_per_minute),
        )
        outgoing = self._stream.outgoing(RATES, model, booking, key=rate.schedule)
        start = self._starts[outgoing.event.id] = asyncio.Future()
        try:
            await self._stream.send([outgoing])
            return await start
        finally:
            del self._starts[outgoing.event.id]


async def set_rate(stream: Stream, model: str, rate: e.RateSet) -> int:
    """The key is what compaction keeps one of."""
    return await stream.post(CONTROL, model, rate, key=f"{rate.type}/{model}")


async def change_rate(stream: Stream, model: str, change: Mapping[str, int | None]) -> None:
    """Compaction keeps one `rate.set`, so each is whole. One that overwrote another's change is written again."""
    ours: list[int] = []
    before, written = e.RateSet(), None
    while True:
        async for record, event, _ in stream.read(CONTROL, 0, (await stream.spans(CONTROL))[0]):
            is_earlier = not ours or (record.offset < ours[-1] and record.offset not in ours)
            if is_earlier and event and event.subject == model and isinstance(event.data, e.RateSet):
                before = event.data
        wanted = before.model_copy(update=change)
        if wanted == written:
            return
        written = wanted
        ours.append(await set_rate(stream, model, wanted))


def _seconds(amount: int, per_minute: int | None) -> float:
    return 60 * amount / per_minute if per_minute else 0
