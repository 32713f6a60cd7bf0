"""A connection's background work, whose failure must reach everyone who waits on it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from megaflow.schemas.errors import MegaFlowError

T = TypeVar("T")


class BackgroundTasks:
    """Unlike a task group, it never cancels the trainer's own task, nor wraps the trainer's errors."""

    def __init__(self) -> None:
        self._cause: asyncio.Future[MegaFlowError] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def on_failure(self, notify: Callable[[MegaFlowError], None]) -> None:
        self._cause.add_done_callback(lambda cause: notify(cause.result()))

    def check(self) -> None:
        if self._cause.done():
            raise self._cause.result()

    async def guard(self, work: Awaitable[T]) -> T:
        waiting = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [waiting, self._cause]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not waiting.done():
                self.check()
            return waiting.result()
        finally:
            waiting.cancel()

    async def close(self) -> None:
        self._fail(MegaFlowError("the connection is closed"))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if error := None if task.cancelled() else task.exception():
            self._fail(as_ours(error))

    def _fail(self, error: MegaFlowError) -> None:
        if not self._cause.done():
            self._cause.set_result(error)


def as_ours(error: BaseException) -> MegaFlowError:
    if isinstance(error, BaseExceptionGroup):
        return as_ours(error.exceptions[0])
    if isinstance(error, MegaFlowError):
        return error
    wrapped = MegaFlowError(f"an unexpected error: {error!r}")
    wrapped.__cause__ = error
    return wrapped
