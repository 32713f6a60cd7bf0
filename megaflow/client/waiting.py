"""Who waits for which rollout, in a command's run or a connection's, and the events that end each wait."""

import asyncio
from collections.abc import Callable, Collection, Iterable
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
        self._slots_from = 0
        self._results_from: dict[int, int] = {}
        self._pauses_from: dict[str, int] = {}
        self.pauses: dict[str, e.RunPaused] = {}
        """By run."""
        self.queues: dict[str, str] = {}
        """By run."""
        self.despite: dict[str, Collection[str]] = {}
        """By run, the causes of a pause that its owner deals with, so that such a pause is lifted."""
        self.on_cancel: dict[str, Callable[[], None]] = {}
        """By run, what to call when somebody cancels it."""

    async def open(self) -> None:
        """A result is stored before it is announced, so what is not in the blob store comes after these offsets."""
        self._slots_from = (await self._stream.spans(topics.SLOTS))[0].end
        self._results_from = {it: span.end for it, span in (await self._stream.spans(topics.RESULTS)).items()}

    def start(self) -> None:
        """Read on from where `open` found the topics. A result that nobody expects by then is passed over."""
        self._background.on_failure(self._fail)
        self._background.spawn(self._watch_for_halts())
        for partition, offset in self._results_from.items():
            self._background.spawn(self._collect(partition, offset))

    def forget_pauses(self, run: str, before: int) -> None:
        """Pauses before this offset of `slots` no longer count, even those that we have yet to read."""
        self._pauses_from[run] = before
        self.pauses.pop(run, None)

    def check(self, run: str) -> None:
        self._background.check()
        if run in self.pauses:
            raise _paused(self.pauses[run])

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

    async def _watch_for_halts(self) -> None:
        async with aclosing(self._stream.follow(topics.SLOTS, 0, self._slots_from, _may_halt_a_run)) as batches:
            async for batch in batches:
                for delivery in batch:
                    await self._halt(delivery.data, delivery.record.offset)

    async def _halt(self, event: e.Payload | None, offset: int) -> None:
        match event:
            case e.RequestsLost(queue=queue):
                lost = f"the broker deleted requests that waited in the queue {queue!r}: submit them again"
                for run in [run for run, its_queue in self.queues.items() if its_queue == queue]:
                    self._fail(MegaFlowError(lost), only=run)
            case e.RunPaused(run=run) if event.cause in self.despite.get(run, ()):
                await self._stream.post(topics.SLOTS, run, e.RunResumed(run=run))
            case e.RunPaused(run=run) if offset >= self._pauses_from.get(run, 0):
                self._fail(_paused(self.pauses.setdefault(run, event)), only=run)
            case e.CancelRequested(run=str(run)) if run in self.on_cancel:
                self.on_cancel[run]()


def _paused(pause: e.RunPaused) -> MegaFlowError:
    reason = f"the run {pause.run!r} is paused ({pause.cause}: {pause.detail})"
    return MegaFlowError(f"{reason}: mend that, and open it again by its name")


def abandon(futures: Iterable[Pending]) -> None:
    for future in futures:
        future.cancel()


def _may_halt_a_run(record: Record) -> bool:
    return any(it.type.encode() in record.value for it in (e.RunPaused, e.CancelRequested, e.RequestsLost))
