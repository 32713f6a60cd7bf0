"""A run from its submitter's side: what an earlier start has sent, what is still to send, and its results."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import aclosing
from itertools import islice

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Stream
from megaflow.client.batches import Archives, RequestBatch, refuse_difference, refuse_other_work
from megaflow.infra.blobs import Blobs
from megaflow.producers.forks import retry
from megaflow.producers.run_names import beginning, claim_name
from megaflow.projections.stored_rollouts import WHOLE, Offsets, events_of, fold_each, onwards, results_of
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import MegaFlowError
from megaflow.wiring.deployment import Deployment

SEND_BATCH = 200


async def queued(stream: Stream, run: str, began: Offsets) -> AsyncIterator[tuple[Record, e.RolloutRequested]]:
    for topic in map(topics.requests, await stream.queues()):
        for partition, span in (await stream.spans(topic)).items():
            unread = onwards(began, topic, partition, span)
            async with aclosing(stream.read(topic, partition, unread, lambda record: record.key == run)) as deliveries:
                async for delivery in deliveries:
                    if isinstance(delivery.data, e.RolloutRequested) and delivery.data.run == run:
                        yield delivery.record, delivery.data


def requests_of(stream: Stream, run: str, began: Offsets = WHOLE) -> AsyncIterator[e.RolloutRequested]:
    return (request async for _, request in queued(stream, run, began))


async def retries_of(
    stream: Stream, failed: Mapping[str, e.RolloutRequested], began: Offsets
) -> dict[str, e.RolloutRequested]:
    """By the rollouts that they replace, in the same order."""
    found = {it.id: retry(failed[it.id], it) async for it in fold_each(events_of(stream, failed, began=began))}
    return {rollout: found.get(rollout) or retry(request, None) for rollout, request in failed.items()}


async def store_archives(blobs: Blobs, archives: Archives) -> None:
    for key, make in archives.items():
        await persist(blobs.put, key, await asyncio.to_thread(make))


async def send_requests(stream: Stream, queue: str, requests: Iterable[e.RolloutRequested]) -> None:
    topic, unsent = topics.requests(queue), iter(requests)
    while batch := list(islice(unsent, SEND_BATCH)):
        await stream.send([stream.letter(topic, it.rollout_id, it, key=it.run) for it in batch])


def requests_lost(lost: e.RequestsLost) -> MegaFlowError:
    return MegaFlowError(f"the broker deleted requests that waited in the queue {lost.queue!r}: submit them again")


class SubmittedRun:
    def __init__(self, deployment: Deployment, batch: RequestBatch, queue: str) -> None:
        self.deployment = deployment
        self.batch = batch
        self.name = batch.run
        self.queue = queue
        self.requests = {request.rollout_id: request for request in batch.requests}
        """All of its rollouts, those of earlier starts too, each in its latest retry."""
        self.sent: set[str] = set()
        self.results: dict[str, e.TrajectoryStored] = {}
        self.pause: e.RunPaused | None = None
        self.began: Offsets = {}
        self._is_cancelled = False
        self._lost: e.RequestsLost | None = None
        self._slots_from = 0
        self._results_from: dict[int, int] = {}

    async def open(self, retry_failed: bool) -> None:
        await claim_name(self.deployment, self.name)
        stream = self.deployment.stream
        self.began = await beginning(stream, self.deployment.blobs, self.name)
        self._slots_from = (await stream.spans(topics.SLOTS))[0].end
        self._results_from = {partition: span.end for partition, span in (await stream.spans(topics.RESULTS)).items()}
        if not self.batch.is_new:
            await self._take_up_earlier_starts()
        if self.sent:
            self._slots_from = await stream.post(topics.SLOTS, self.name, e.RunResumed(run=self.name))
        if retry_failed:
            await self._replace_failures()

    async def _take_up_earlier_starts(self) -> None:
        stream = self.deployment.stream
        by_place = {request.place: request for request in self.batch.requests}
        by_task = {(request.group, request.task.name): request for request in self.batch.requests}
        by_group = {request.group: request for request in self.batch.requests}
        async for earlier in requests_of(stream, self.name, self.began):
            same = by_place.get(earlier.place)
            like = same or by_task.get((earlier.group, earlier.task.name)) or by_group.get(earlier.group)
            refuse_difference(earlier, like or self.batch.requests[0])
            if same:
                refuse_other_work(earlier, same)
            self.requests[earlier.rollout_id] = earlier
            self.sent.add(earlier.rollout_id)

        latest = {it.place: it for it in sorted(self.requests.values(), key=lambda it: it.retry)}
        self.requests = {it.rollout_id: it for it in latest.values()}
        self.sent &= self.requests.keys()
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
        failures = {rollout for rollout, result in self.results.items() if result.status == "failed"}
        failed = {rollout: request for rollout, request in self.requests.items() if rollout in failures}
        for rollout, request in (await retries_of(self.deployment.stream, failed, self.began)).items():
            self.requests[request.rollout_id] = request
            self.sent.remove(rollout)
            del self.requests[rollout], self.results[rollout]

    async def store_archives(self) -> None:
        """Before any request names them."""
        unsent = {request.task.name for request in self._unsent()}
        archives = {key: make for task in unsent for key, make in self.batch.archives.get(task, {}).items()}
        await store_archives(self.deployment.blobs, archives)

    async def submit(self, requests: Iterator[e.RolloutRequested] | None = None) -> int:
        chosen = list(self._unsent() if requests is None else requests)
        await send_requests(self.deployment.stream, self.queue, chosen)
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
                if self._is_cancelled and await self.submit(unsent):  # A cancellation covers only what is queued.
                    await self.deployment.stream.post(topics.SLOTS, self.name, e.CancelRequested(run=self.name))
                room = None if at_once is None else max(0, at_once - len(self.sent) + len(self.results))
                await self.submit(islice(unsent, room))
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
                            await self.deployment.stream.post(topics.SLOTS, self.name, e.RunResumed(run=self.name))
                        case e.RunPaused(run=self.name) as pause:
                            self.pause = self.pause or pause
                        case e.CancelRequested(run=self.name):
                            self._is_cancelled = True
                        case e.RequestsLost(queue=self.queue) as lost:
                            self._lost = lost
                progress.set()


def _may_halt_a_run(record: Record) -> bool:
    return any(it.type.encode() in record.value for it in (e.RunPaused, e.CancelRequested, e.RequestsLost))
