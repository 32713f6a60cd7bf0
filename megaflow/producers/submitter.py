"""The one way in which a run's requests reach its queue, for the commands and the Python client alike."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing
from itertools import islice

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Stream
from megaflow.infra.blobs import Blobs
from megaflow.infra.spool import Content
from megaflow.producers.forks import retry
from megaflow.producers.run_names import beginning, claim_name
from megaflow.projections.stored_rollouts import WHOLE, Offsets, events_of, fold_each, onwards
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.wiring.deployment import Deployment

SEND_BATCH = 200

Archives = Mapping[str, Callable[[], Content | None]]
"""By key, the blobs that a request needs and how to make them. One that it can do without may give None."""


def copying(blobs: Blobs, key: str) -> Callable[[], Content | None]:
    """How to make a copy of a blob. Archives are made in a thread, and one at a time."""
    loop = asyncio.get_running_loop()
    return lambda: asyncio.run_coroutine_threadsafe(persist(blobs.open, key), loop).result()


class Submitter:
    """It holds no requests, so its memory is flat for a run of any size."""

    def __init__(self, deployment: Deployment, run: str, queue: str) -> None:
        self.deployment, self.run, self.queue = deployment, run, queue
        self.began: Offsets = {}
        """Where the topics ended when the run was first started. It is known once the name is claimed."""
        self.count = 0
        """How many requests this start has sent."""
        self._stream = deployment.stream

    async def claim(self, option: str = "--name") -> bool:
        """Say whether the name is new. A refusal tells the user to change `option`."""
        is_new = await claim_name(self.deployment, self.run, option)
        self.began = await beginning(self._stream, self.deployment.blobs, self.run)
        return is_new

    def queued(self) -> AsyncIterator[e.RolloutRequested]:
        """The run's requests that the queues still hold, from every start."""
        return requests_of(self._stream, self.run, self.began)

    async def resume(self) -> int:
        """Lift the run's pause, and return the offset in `slots` from which a pause counts again."""
        return await self._stream.post(topics.SLOTS, self.run, e.RunResumed(run=self.run))

    async def cancel(self) -> int:
        """Cancel what is queued so far, and return the cancellation's offset in `slots`."""
        return await self._stream.post(topics.SLOTS, self.run, e.CancelRequested(run=self.run))

    async def store(self, archives: Archives) -> None:
        """Call it before sending a request that names them."""
        for key, make in archives.items():
            if (data := await asyncio.to_thread(make)) is not None:
                await persist(self.deployment.blobs.put, key, data)

    async def send(self, requests: Iterable[e.RolloutRequested]) -> None:
        await send_requests(self._stream, self.queue, requests, self._record_sent)

    async def retries(self, failed: Collection[str]) -> dict[str, e.RolloutRequested]:
        """For each of these rollouts the request that replaces it, in the queue's order. They are not sent yet."""
        if not failed:
            return {}
        requests = {it.rollout_id: it async for it in self.queued() if it.rollout_id in failed}
        states = fold_each(events_of(self._stream, requests, began=self.began))
        found = {it.id: retry(requests[it.id], it) async for it in states}
        return {rollout: found.get(rollout) or retry(request, None) for rollout, request in requests.items()}

    def _record_sent(self, requests: Sequence[e.RolloutRequested]) -> None:
        self.count += len(requests)


async def send_requests(
    stream: Stream,
    queue: str,
    requests: Iterable[e.RolloutRequested],
    on_sent: Callable[[Sequence[e.RolloutRequested]], None] = lambda _: None,
) -> None:
    topic, unsent = topics.requests(queue), iter(requests)
    while batch := list(islice(unsent, SEND_BATCH)):
        await stream.send([stream.outgoing(topic, it.rollout_id, it, key=it.run) for it in batch])
        on_sent(batch)


async def records_of(stream: Stream, run: str, began: Offsets) -> AsyncIterator[tuple[Record, e.RolloutRequested]]:
    for topic in map(topics.requests, await stream.queues()):
        for partition, span in (await stream.spans(topic)).items():
            unread = onwards(began, topic, partition, span)
            async with aclosing(stream.read(topic, partition, unread, lambda record: record.key == run)) as deliveries:
                async for delivery in deliveries:
                    if isinstance(delivery.data, e.RolloutRequested) and delivery.data.run == run:
                        yield delivery.record, delivery.data


def requests_of(stream: Stream, run: str, began: Offsets = WHOLE) -> AsyncIterator[e.RolloutRequested]:
    return (request async for _, request in records_of(stream, run, began))
