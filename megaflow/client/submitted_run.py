"""A command's run on the client's `Waiting`: its requests, how many are out at once, and their results."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from megaflow.bus.backoff import persist
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.client.batches import RequestBatch
from megaflow.client.waiting import Pending, Waiting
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
        self._submission = submission
        self._background = BackgroundTasks()
        self._waiting = Waiting(self.deployment.stream, self._background)
        self._progress = asyncio.Event()
        self._is_cancelled = False

    @property
    def pause(self) -> e.RunPaused | None:
        return self._waiting.pauses.get(self.name)

    async def open(self, retry_failed: bool) -> None:
        submission = self._submission
        await self._waiting.open()

        latest = {request.place: request for request in self.batch.requests}
        if not self.batch.is_new:
            await submission.read_earlier_starts(self.batch.requests, lambda it: latest.update({it.place: it}))
        self.requests = {request.rollout_id: request for request in latest.values()}
        self.sent = set(submission.rollouts())
        if self.sent:
            await self._read_earlier_results()
            self._waiting.forget_pauses(self.name, await submission.resume())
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
        waiting = self._waiting
        waiting.queues[self.name], waiting.despite[self.name] = self.queue, despite
        waiting.on_cancel[self.name] = self._note_cancellation
        ended: asyncio.Queue[Pending] = asyncio.Queue()
        for rollout in self.requests.keys() - self.results.keys():
            waiting.expect(self.name, rollout).add_done_callback(ended.put_nowait)
        waiting.start()
        try:
            async with asyncio.TaskGroup() as tasks:
                collecting = tasks.create_task(self._collect(ended, on_result))
                collecting.add_done_callback(lambda _: self._progress.set())
                await self._send_until(collecting.done, at_once)
        finally:
            await self._background.close()
        if (failure := collecting.result()) and not self.pause:
            raise failure

    async def _send_until(self, is_over: Callable[[], bool], at_once: int | None) -> None:
        unsent = self._unsent()
        while not is_over():
            self._progress.clear()
            if self._is_cancelled and await self._send(unsent):  # A cancellation covers only what is queued.
                await self._submission.cancel()
            room = None if at_once is None else max(0, at_once - len(self.sent) + len(self.results))
            await self._send(islice(unsent, room))
            await self._progress.wait()

    async def _collect(
        self, ended: asyncio.Queue[Pending], on_result: Callable[[e.TrajectoryStored], None]
    ) -> BaseException | None:
        """Return what cut the wait short, if anything did."""
        while len(self.results) < len(self.requests):
            future = await ended.get()
            if failure := future.exception():
                return failure
            result = future.result()
            self.results[result.rollout_id] = result
            on_result(result)
            self._progress.set()
        return None

    def _note_cancellation(self) -> None:
        self._is_cancelled = True
        self._progress.set()

    def _unsent(self) -> Iterator[e.RolloutRequested]:
        return (request for rollout, request in self.requests.items() if rollout not in self.sent)
