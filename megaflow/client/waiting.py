"""Who waits for which rollout, across a connection's runs, and the events that end each wait."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import aclosing
from functools import partial

from megaflow.bus import Record
from megaflow.bus.stream import Stream
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import MegaFlowError

Pending = asyncio.Future[e.TrajectoryStored]


class Waiting:
    """It holds only the rollouts that somebody waits for, and cancelling a future just ends that wait."""

    def __init__(self, stream: Stream, background: BackgroundTasks) -> None:
        self._stream, self._background = stream, background
        self._futures: dict[str, dict[Pending, str]] = {}
        """By rollout, each with its run."""
        self._pauses: dict[str, MegaFlowError] = {}
        self._pauses_from: dict[str, int] = {}
        self.queues: dict[str, str] = {}
        """By run."""
        self.despite: dict[str, Collection[str]] = {}
        """By run, the causes of a pause that its feed deals with, so that such a pause is lifted."""

    async def open(self) -> None:
        """A result is stored before it is announced, so what is not in the blob store comes after these offsets."""
        self._background.on_failure(self._fail)
        self._background.spawn(self._watch_for_pauses((await self._stream.spans(topics.SLOTS))[0].end))
        for partition, span in (await self._stream.spans(topics.RESULTS)).items():
            self._background.spawn(self._collect(partition, span.end))

    async def forget_pauses(self, run: str) -> None:
        """Earlier pauses no longer count, even those that we have yet to read."""
        self._pauses_from[run] = (await self._stream.spans(topics.SLOTS))[0].end
        self._pauses.pop(run, None)

    def check(self, run: str) -> None:
        self._background.check()
        if run in self._pauses:
            raise self._pauses[run]

    def expect(self, run: str, rollout: str) -> Pending:
        future: Pending = asyncio.get_running_loop().create_future()
        self._futures.setdefault(rollout, {})[future] = run
        future.add_done_callback(partial(self._forget, rollout))
        return future

    def settle(self, result: e.TrajectoryStored) -> None:
        for future in self._futures.get(result.rollout_id, ()):
            if not future.done():
                future.set_result(result)

    def _fail(self, error: MegaFlowError, only: str | None = None) -> None:
        for futures in self._futures.values():
            for future, run in futures.items():
                if only in (None, run) and not future.done():
                    future.set_exception(error)

    def _forget(self, rollout: str, future: Pending) -> None:
        if not future.cancelled():
            future.exception()  # Or asyncio logs one pause for each rollout that nobody awaited.
        del self._futures[rollout][future]
        if not self._futures[rollout]:
            del self._futures[rollout]

    async def _collect(self, partition: int, offset: int) -> None:
        batches = self._stream.follow(topics.RESULTS, partition, offset, lambda it: it.key in self._futures)
        async with aclosing(batches):
            async for batch in batches:
                for delivery in batch:
                    if isinstance(delivery.data, e.TrajectoryStored):
                        self.settle(delivery.data)

    async def _watch_for_pauses(self, offset: int) -> None:
        async with aclosing(self._stream.follow(topics.SLOTS, 0, offset, _may_be_a_pause)) as batches:
            async for batch in batches:
                for delivery in batch:
                    pause = delivery.data
                    if isinstance(pause, e.RequestsLost):
                        for run in [run for run, queue in self.queues.items() if queue == pause.queue]:
                            self._fail(requests_lost(pause), only=run)
                    elif isinstance(pause, e.RunPaused) and pause.cause in self.despite.get(pause.run, ()):
                        await self._stream.post(topics.SLOTS, pause.run, e.RunResumed(run=pause.run))
                    elif isinstance(pause, e.RunPaused) and delivery.record.offset >= self._pauses_from.get(
                        pause.run, 0
                    ):
                        reason = f"the run {pause.run!r} is paused ({pause.cause}: {pause.detail})"
                        self._pauses[pause.run] = MegaFlowError(f"{reason}: mend that, and open it again by its name")
                        self._fail(self._pauses[pause.run], only=pause.run)


def requests_lost(lost: e.RequestsLost) -> MegaFlowError:
    return MegaFlowError(f"the broker deleted requests that waited in the queue {lost.queue!r}: submit them again")


def abandon(futures: Iterable[Pending]) -> None:
    for future in futures:
        future.cancel()


def _may_be_a_pause(record: Record) -> bool:
    return e.RunPaused.type.encode() in record.value or e.RequestsLost.type.encode() in record.value
