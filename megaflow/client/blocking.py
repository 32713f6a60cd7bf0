"""The client without `await`. Its event loop has a thread of its own, so it also works where one already runs."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from megaflow.client.feed import Feed
from megaflow.client.feed_plan import FeedStats
from megaflow.client.flow import Flow, connect
from megaflow.client.groups import Group
from megaflow.client.run import Run
from megaflow.client.tasks import Source, Tasks
from megaflow.schemas.errors import MegaFlowError

CLEAN_UP_SECONDS = 10.0

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")


class LoopThread:
    """An event loop in a thread of its own, and the ways to wait for it from another."""

    def __enter__(self) -> Self:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            started.set_result((asyncio.get_running_loop(), closing := asyncio.Event()))
            await closing.wait()

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), name="megaflow", daemon=True)
        self._thread.start()
        self._loop, self._closing = started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Ctrl-C cancels the call, and lets it clean up before it is raised. A second one does not wait."""
        over = threading.Event()

        async def work() -> T:
            try:
                return await function()
            finally:
                over.set()

        if self._loop.is_closed():
            raise MegaFlowError("the connection is closed")
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            if future.cancel():
                over.wait(CLEAN_UP_SECONDS)

    def read(self, function: Callable[[], T]) -> T:
        """Between two steps of the loop, so that it sees nothing half changed."""

        async def work() -> T:
            return function()

        return function() if self._loop.is_closed() else self.call(work)

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        with suppress(StopAsyncIteration):
            while True:
                yield self.call(items.__anext__)

    @contextmanager
    def enter(self, context: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """It is left as after a normal end: the client's contexts close in the same way whatever was raised."""
        value = self.call(context.__aenter__)
        try:
            yield value
        finally:
            self.call(lambda: context.__aexit__(None, None, None))


class BlockingWrapper(Generic[Inner]):
    """The blocking form of one of the client's objects."""

    def __init__(self, thread: LoopThread, inner: Inner) -> None:
        self._thread, self._inner = thread, inner


def _blocking(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingWrapper[Inner], P], T]:
    @wraps(method)
    def call(wrapper: BlockingWrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wrapper._thread.call(lambda: method(wrapper._inner, *args, **kwargs))

    return call


class BlockingRun(BlockingWrapper[Run]):
    add = _blocking(Run.add)
    sample = _blocking(Run.sample)
    cancel = _blocking(Run.cancel)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def cursor(self) -> str:
        return self._thread.read(lambda: self._inner.cursor)

    def groups(self) -> Iterator[Group]:
        return self._thread.iterate(self._inner.groups())


class BlockingFeed(BlockingWrapper[Feed]):
    @property
    def cursor(self) -> str:
        return self._thread.read(lambda: self._inner.cursor)

    @property
    def stats(self) -> FeedStats:
        return self._thread.read(lambda: self._inner.stats)

    @property
    def set_aside(self) -> dict[str, str]:
        return self._thread.read(lambda: self._inner.set_aside)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Group]:
        return next(self._thread.iterate(self._inner))


class BlockingFlow(BlockingWrapper[Flow]):
    publish_weights = _blocking(Flow.publish_weights)
    restore_weights = _blocking(Flow.restore_weights)
    weights = _blocking(Flow.weights)

    def submit(
        self, tasks: Tasks = (), *, name: str | None = None, group: str = "", cursor: str | None = None, **settings: Any
    ) -> BlockingRun:
        run = self._thread.call(lambda: self._inner.submit(tasks, name=name, group=group, cursor=cursor, **settings))
        return BlockingRun(self._thread, run)

    @contextmanager
    def feed(
        self, tasks: Tasks, *, name: str | None = None, cursor: str | None = None, **options: Any
    ) -> Iterator[BlockingFeed]:
        unopened = self._thread.read(lambda: self._inner.feed(tasks, name=name, cursor=cursor, **options))
        with self._thread.enter(unopened) as feed:
            yield BlockingFeed(self._thread, feed)


@contextmanager
def connect_blocking(bus: str | None = None, *, home: Source | None = None, **settings: Any) -> Iterator[BlockingFlow]:
    """Takes what `connect` takes."""
    with LoopThread() as thread, thread.enter(connect(bus, home=home, **settings)) as flow:
        yield BlockingFlow(thread, flow)
