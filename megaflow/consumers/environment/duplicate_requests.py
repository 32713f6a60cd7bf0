"""Refusing a request that has an earlier one's id and asks for something else."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing

from megaflow.bus import Span
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Delivery, Stream
from megaflow.consumers.environment.queues import Queue
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.infra.blobs import Blobs
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import Result

OUR_SOURCE = "/megaflow/"
"""Our own commands and client compare a run's requests before they send any."""
MAY_DIFFER = {"sandbox"}
ADVICE = "give it another run, group, sample or retry"


class DuplicateRequests:
    def __init__(self, stream: Stream, blobs: Blobs, ledger: Ledger, queues: Mapping[str, Queue]) -> None:
        self._stream, self._blobs, self._ledger, self._queues = stream, blobs, ledger, queues

    async def refusals(self, batch: Sequence[Delivery]) -> dict[int, str]:
        """By offset. The queues are read again only for an id that is known to have been used."""
        requests = {
            record.offset: event.data
            for record, event, _ in batch
            if event and isinstance(event.data, e.RolloutRequested) and not event.source.startswith(OUR_SOURCE)
        }
        if not requests:
            return {}
        await self._claim_names({it.run for it in requests.values()})
        # A result is stored before its slot is freed, so in this order no rollout falls between the two looks.
        used = {it.rollout_id for it in requests.values() if it.run in self._ledger.paused}
        used |= {it.rollout_id for queue in self._queues.values() for it in queue.waiting.values() if it}
        used |= self._ledger.slots.keys()
        keys = {it.rollout_id: topics.result_key(it.run, it.rollout_id) for it in requests.values()}
        results = await asyncio.gather(*(persist(self._blobs.get, key) for key in keys.values()))
        ended = {rollout for rollout, result in zip(keys, results, strict=True) if result}
        graded = {
            it.rollout_id for it in map(Result.model_validate_json, filter(None, results)) if it.reward is not None
        }

        firsts = await self._first_requests((used | ended) & keys.keys())
        refusals = {}
        for offset, request in requests.items():
            rollout = request.rollout_id
            if rollout in graded and rollout not in firsts:
                refusals[offset] = f"the rollout {rollout} has a reward, and its request is gone: {ADVICE}"
            elif fields := _differences(firsts.setdefault(rollout, request), request):
                refusals[offset] = f"{', '.join(fields)}: not as in the first request for {rollout}: {ADVICE}"
        return refusals

    async def _claim_names(self, runs: set[str]) -> None:
        """A command that is given one of them then compares its requests with the earlier ones."""
        for key in map(topics.owner_key, runs):
            if await persist(self._blobs.get, key) is None:
                await persist(self._blobs.put, key, self._stream.bus.identity.encode())

    async def _first_requests(self, rollouts: Collection[str]) -> dict[str, e.RolloutRequested]:
        found: dict[str, e.RolloutRequested] = {}
        for name in await self._stream.queues() if rollouts else ():
            topic = topics.requests(name)
            read = self._queues[name].position if name in self._queues else self._ledger.position(name)
            span = Span((await self._stream.spans(topic))[0].start, read)
            async with aclosing(self._stream.read(topic, 0, span)) as deliveries:
                async for delivery in deliveries:
                    request = delivery.data
                    if not isinstance(request, e.RolloutRequested) or request.rollout_id not in rollouts:
                        continue
                    if request.rollout_id not in found and not await self._stream.was_rejected(delivery.record):
                        found[request.rollout_id] = request
                    if len(found) == len(rollouts):
                        return found
        return found


def _differences(first: e.RolloutRequested, repeat: e.RolloutRequested) -> list[str]:
    if first is repeat:
        return []
    before, now = (it.model_dump(exclude=MAY_DIFFER) for it in (first, repeat))
    fields = [name for name in now if name != "task" and now[name] != before[name]]
    return [f"task.{name}" for name, value in now["task"].items() if value != before["task"][name]] + fields
