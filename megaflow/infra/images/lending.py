"""Lends images to sandboxes, with one pull or build however many want it, for every kind of sandbox."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from megaflow.infra.images.cache_index import Lease
from megaflow.infra.images.pull_queue import PullQueue, PullTicket

TIDY_SECONDS = 60


@dataclass(frozen=True)
class LocalImage:
    id: str
    name: str
    """With its digest, or else the id."""
    config: dict[str, Any]
    build_log: str = ""


ImageT = TypeVar("ImageT", bound=LocalImage)


@dataclass(eq=False)
class Loan:
    """One getting of an image, and the leases that keep it from eviction for as long as anyone holds it."""

    ticket: PullTicket = field(default_factory=PullTicket)
    leases: list[Lease] = field(default_factory=list)
    has_brought: bool = False
    users: int = 0

    def release(self) -> None:
        while self.leases:
            self.leases.pop().close()


class Cache(Protocol):
    """Where a host keeps images."""

    @property
    def held(self) -> dict[str, list[str]]: ...

    @property
    def is_full(self) -> bool:
        """Images that are in use or awaited leave no room for another."""

    async def tidy(self) -> None:
        """Evict what is over the budget, and bring `held` and `is_full` up to date."""


class Lender(Generic[ImageT]):
    """Remembers only what is under way, so a failure or an evicted image is fetched again."""

    def __init__(self, cache: Cache, pulls: PullQueue) -> None:
        self._cache, self._pulls = cache, pulls
        self._under_way: dict[str, tuple[Loan, asyncio.Task[ImageT]]] = {}
        self._is_untidy = asyncio.Event()
        self._has_grown = False
        self._tidying = asyncio.create_task(self._keep_tidy())

    @asynccontextmanager
    async def lend(
        self, key: str, get: Callable[[Loan], Awaitable[ImageT]], *, is_needed: bool
    ) -> AsyncIterator[ImageT]:
        loan, task = self._join(key, get)
        loan.users += 1
        if is_needed:
            self._pulls.promote(loan.ticket)
        try:
            yield await asyncio.shield(task)
        finally:
            loan.users -= 1
            self._end_if_unwanted(loan, task)

    async def close(self) -> None:
        tasks = [self._tidying, *(task for _, task in self._under_way.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def settle(self) -> None:
        """Evict what the last sandboxes have kept over the budget."""
        if self._cache.is_full or self._has_grown:
            await self._cache.tidy()

    def _join(self, key: str, get: Callable[[Loan], Awaitable[ImageT]]) -> tuple[Loan, asyncio.Task[ImageT]]:
        def forget(task: asyncio.Task[ImageT]) -> None:
            if self._under_way.get(key) == (loan, task):
                del self._under_way[key]
            if not task.cancelled():
                task.exception()  # Every waiter may have left.
            self._end_if_unwanted(loan, task)

        if key in self._under_way and not self._under_way[key][1].done():
            return self._under_way[key]
        loan = Loan()
        task = asyncio.create_task(self._get(key, loan, get))
        task.add_done_callback(forget)
        self._under_way[key] = loan, task
        return loan, task

    async def _get(self, key: str, loan: Loan, get: Callable[[Loan], Awaitable[ImageT]]) -> ImageT:
        image = await get(loan)
        if key not in self._cache.held and loan.ticket.is_needed:
            self._is_untidy.set()
        return image

    def _end_if_unwanted(self, loan: Loan, task: asyncio.Task[ImageT]) -> None:
        if task.done() and not loan.users:
            loan.release()
            self._has_grown |= loan.has_brought and not loan.ticket.is_needed
            if self._cache.is_full or not loan.ticket.is_needed:
                self._is_untidy.set()

    async def _keep_tidy(self) -> None:
        """The timer is for what other processes and the user do to the cache."""
        while True:
            self._is_untidy.clear()
            await self._cache.tidy()
            with suppress(TimeoutError):
                async with asyncio.timeout(TIDY_SECONDS):
                    await self._is_untidy.wait()
