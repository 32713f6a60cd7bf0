"""Stops aiokafka's clients by force: left to themselves, they wait for ever when the broker is gone."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

CLOSE_SECONDS = 0.5

Close = Callable[[], Awaitable[None]]

_tracked: ContextVar[set[asyncio.Task[Any]] | None] = ContextVar("tracked", default=None)


async def disconnect(close: Close) -> None:
    with suppress(TimeoutError):  # a frozen broker never acknowledges the end of a TLS connection
        async with asyncio.timeout(CLOSE_SECONDS):
            await close()


class ClientTasks:
    """The background tasks of one client, which aiokafka does not hand out."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        loop = asyncio.get_running_loop()
        if not isinstance(factory := loop.get_task_factory(), _TrackingFactory):
            loop.set_task_factory(_TrackingFactory(factory))

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """A task that is started in this block is the client's, and so is any that such a task starts."""
        token = _tracked.set(self._tasks)
        try:
            yield
        finally:
            _tracked.reset(token)

    async def abandon(self, close: Close) -> None:
        """With its tasks cancelled first, `close` has only the connections to wait for."""
        await self._cancel()
        with self.tracking():
            await disconnect(close)
        await self._cancel()

    async def _cancel(self) -> None:
        while self._tasks:  # Some answer a cancellation by waiting for something else, so one round is not enough.
            for task in self._tasks:
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait(self._tasks, timeout=0.01)


@dataclass
class _TrackingFactory:
    """Before Python 3.12, a task's context can be seen only as the task is made."""

    earlier: Callable[..., Any] | None

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = self.earlier(loop, coro, **options) if self.earlier else asyncio.Task(coro, loop=loop, **options)
        if (tasks := _tracked.get()) is not None:
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        return task
