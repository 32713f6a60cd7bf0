"""A command's run while it waits: its requests, how many are out at once, and their results."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import aclosing
from itertools import islice

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.client.batches import RequestBatch
from megaflow.client.waiting import requests_lost
from megaflow.producers.submissions import Submission
from megaflow.projections.stored_rollouts import results_of
from megaflow.schemas import events as e
from megaflow.schemas import topics


class SubmittedRun:
    def __init__(self, submission: Submission, batch: RequestBatch) -> None:
        self.deployment, self.queue, self.began = submission.deployment, submission.queue, submission.began
        self.batch = batch
        self.name = batch.run
        self.requests: dict[str, e.RolloutRequested] = {}
        """All of its rollouts, those of earlier starts too, each in its latest retry."""
        self.sent: set[str] = set()
        self.results: dict[str, e.TrajectoryStored] = {}
        self.pause: e.RunPaused | None = None
        self._submission = submission
        self._is_cancelled = False
        self._lost: e.RequestsLost | None = None
        self._slots_from = 0
        self._results_from: dict[int, int] = {}

    async def open(self, retry_failed: bool) -> None:
        stream, submission = self.deployment.stream, self._submission
        self._slots_from = (await stream.spans(topics.SLOTS))[0].end
        self._results_from = {partition: span.end for partition, span in (await stream.spans(topics.RESULTS)).items()}

        latest = {request.place: request for request in self.batch.requests}
        if not self.batch.is_new:
            await submission.read_earlier_starts(self.batch.requests, lambda it: latest.update({it.place: it}))
        self.requests = {request.rollout_id: request for request in latest.values()}
        self.sent = set(submission.rollouts())
        if self.sent:
            await self._read_earlier_results()
            self._slots_from = await submission.resume()
        if retry_failed:
            await self._replace_failures()

    async def _read_earlier_results(self) -> None:
        stream = self.deployment.stream
        self.results = await results_of(stream, self.sent, self.began)
        spans = await stream.spans(topics.RESULTS)
        if any(span.start > self.began.get((topics.RESULTS, partition), 0) for partition, span in spans.items()):
            await self._look_up(self.sent - self.results.keys())

    async def _look_up(self, rollouts: Iterable[str]) -> None:
        """The broker may have deleted the announcement of a result, which is then never made again."""
        for rollout in rollouts:
            if stored := await persist(self.deployment.blobs.get, topics.result_key(self.name, rollout)):
                self.results[rollout] = e.TrajectoryStored.model_validate_json(stored)

    async def _replace_failures(self) -> None:
        failed = {rollout for rollout, result in self.results.items() if result.status == "failed"}
        for rollout, retry in (await self._submission.retries(failed)).items():
            self.requests[retry.rollout_id] = retry
            self.sent.remove(rollout)
            del self.requests[rollout], self.results[rollout]

    async def store_archives(self) -> None:
        """Before any request names them."""
        for task in {request.task.name for request in self._unsent()}:
            await self._submission.store(self.batch.archives.get(task, {}))

    async def _send(self, requests: Iterable[e.RolloutRequested]) -> int:
        chosen = list(requests)
        await self._submission.send(chosen)
        self.sent.update(request.rollout_id for request in chosen)
        return len(chosen)

    async def complete(
        self, on_result: Callable[[e.TrajectoryStored], None], at_once: int | None = None, despite: Collection[str] = ()
    ) -> None:
        """Submit, with no more than `at_once` out at a time, and wait for every result or for a pause.

        A pause whose cause is in `despite` is lifted.
        """
        progress = asyncio.Event()
        unsent = self._unsent()
        async with asyncio.TaskGroup() as tasks:
            watchers = [tasks.create_task(self._watch_for_a_halt(progress, despite))]
            watchers += [
                tasks.create_task(self._collect(*it, on_result, progress)) for it in self._results_from.items()
            ]
            while len(self.results) < len(self.requests) and not (self.pause or self._lost):
                progress.clear()
                if self._is_cancelled and await self._send(unsent):  # A cancellation covers only what is queued.
                    await self._submission.cancel()
                room = None if at_once is None else max(0, at_once - len(self.sent) + len(self.results))
                await self._send(islice(unsent, room))
                await progress.wait()
            for watcher in watchers:
                watcher.cancel()
        if self._lost and len(self.results) < len(self.requests):
            raise requests_lost(self._lost)

    def _unsent(self) -> Iterator[e.RolloutRequested]:
        return (request for rollout, request in self.requests.items() if rollout not in self.sent)

    async def _collect(
        self, partition: int, offset: int, on_result: Callable[[e.TrajectoryStored], None], progress: asyncio.Event
    ) -> None:
        batches = self.deployment.stream.follow(topics.RESULTS, partition, offset, lambda it: it.key in self.requests)
        async with aclosing(batches):
            async for batch in batches:
                for record, event, _ in batch:
                    if event and isinstance(event.data, e.TrajectoryStored) and record.key not in self.results:
                        self.results[record.key] = event.data
                        on_result(event.data)
                        progress.set()

    async def _watch_for_a_halt(self, progress: asyncio.Event, despite: Collection[str]) -> None:
        batches = self.deployment.stream.follow(topics.SLOTS, 0, self._slots_from, _may_halt_a_run)
        async with aclosing(batches):
            async for batch in batches:
                for delivery in batch:
                    match delivery.data:
                        case e.RunPaused(run=self.name, cause=cause) if cause in despite:
                            await self._submission.resume()
                        case e.RunPaused(run=self.name) as pause:
                            self.pause = self.pause or pause
                        case e.CancelRequested(run=self.name):
                            self._is_cancelled = True
                        case e.RequestsLost(queue=self.queue) as lost:
                            self._lost = lost
                progress.set()


def _may_halt_a_run(record: Record) -> bool:
    return any(it.type.encode() in record.value for it in (e.RunPaused, e.CancelRequested, e.RequestsLost))
