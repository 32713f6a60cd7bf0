"""Which pulls and builds may run now."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class PullTicket:
    is_needed: bool = False
    """A sandbox waits for it. Otherwise it is a prefetch."""


class PullQueue:
    """First come, first served, but prefetches go last and leave half of the places free."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: dict[PullTicket, asyncio.Event] = {}
        self._running: set[PullTicket] = set()

    def promote(self, ticket: PullTicket) -> None:
        ticket.is_needed = True
        self._admit()

    @asynccontextmanager
    async def take(self, ticket: PullTicket) -> AsyncIterator[None]:
        admitted = self._waiting[ticket] = asyncio.Event()
        try:
            self._admit()
            await admitted.wait()
            yield
        finally:
            self._waiting.pop(ticket, None)
            self._running.discard(ticket)
            self._admit()

    def _admit(self) -> None:
        for ticket in sorted(self._waiting, key=lambda it: not it.is_needed):
            places = self._limit if ticket.is_needed else max(1, self._limit // 2)
            if len(self._running) < places:
                self._running.add(ticket)
                self._waiting.pop(ticket).set()
