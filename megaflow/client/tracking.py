"""From requests to results, and from a result to what a trainer is handed."""

import asyncio
from base64 import b64decode
from collections.abc import Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from pydantic import ValidationError

from megaflow.bus.backoff import persist
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.client.groups import Rollout, TrainingSample
from megaflow.client.waiting import Pending, Waiting, abandon
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.exports.token_rows import rows_of
from megaflow.producers.submitter import Submitter
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import MegaFlowError, explain
from megaflow.schemas.trajectories import Trajectory

BLOBS_AT_ONCE = 32


class Tracker:
    """Sends, watches and cancels the rollouts of one run."""

    def __init__(self, submitter: Submitter, background: BackgroundTasks, waiting: Waiting) -> None:
        self._submitter, self._run = submitter, submitter.run
        self._stream, self._blobs = submitter.deployment.stream, submitter.deployment.blobs
        self._background, self._waiting = background, waiting

    async def start(self, requests: Sequence[e.RolloutRequested]) -> list[Pending]:
        """Send those that have no result yet. A future raises if the run is paused or the connection fails."""
        futures = await self.watch([request.rollout_id for request in requests])
        try:
            unfinished = [request for request, future in zip(requests, futures, strict=True) if not future.done()]
            await self._submitter.send(unfinished)
        except BaseException:
            abandon(futures)
            raise
        return futures

    async def watch(self, rollout_ids: Sequence[str]) -> list[Pending]:
        """For rollouts that have been sent before."""
        self._waiting.check(self._run)
        futures = [self._waiting.expect(self._run, rollout) for rollout in rollout_ids]
        try:
            for start in range(0, len(rollout_ids), BLOBS_AT_ONCE):
                await asyncio.gather(*map(self._look_up, rollout_ids[start : start + BLOBS_AT_ONCE]))
        except BaseException:
            abandon(futures)
            raise
        return futures

    async def rollout(self, result: e.TrajectoryStored) -> Rollout:
        samples = []
        if result.status == "graded" and result.token_exact:
            key = topics.trajectory_key(result.run, result.rollout_id)
            stored = await persist(self._blobs.get, key)
            samples = await asyncio.to_thread(_training_samples, stored, self._blobs.locate(key))
        names = "rollout_id", "status", "reward", "stop_reason", "error", "submitted", "steps", "weights", "trajectory"
        return Rollout(**{name: getattr(result, name) for name in names}, training_samples=samples)

    async def cancel(self, rollout_ids: Iterable[str]) -> None:
        """Each still gets a result: `cancelled`, unless it ended first."""
        self._background.check()
        stream = self._stream
        await stream.send([stream.outgoing(topics.SLOTS, it, e.CancelRequested(rollout=it)) for it in rollout_ids])

    async def withdraw(self, starting: asyncio.Task[dict[str, Pending]]) -> None:
        """Cancel what a start sends, once it has: a cancellation covers only the requests that are queued."""
        with suppress(MegaFlowError):
            futures = await starting
            abandon(futures.values())
            await self.cancel(rollout for rollout, future in futures.items() if future.cancelled())

    async def cancel_run(self) -> None:
        """It returns once the scheduler has accepted it, so that what is added next is not cancelled too."""
        self._background.check()
        offset = await self._submitter.cancel()
        await self._background.guard(self._acceptance(offset))

    async def _acceptance(self, offset: int) -> None:
        async with aclosing(self._stream.follow(topics.SLOTS, 0, offset)) as batches:
            async for batch in batches:
                if any(isinstance(it.data, e.CancelAccepted) and it.data.sweep == offset for it in batch):
                    return

    async def _look_up(self, rollout: str) -> None:
        if stored := await persist(self._blobs.get, topics.result_key(self._run, rollout)):
            self._waiting.settle(e.TrajectoryStored.model_validate_json(stored))


def _training_samples(stored: bytes | None, place: str) -> list[TrainingSample]:
    if stored is None:
        raise MegaFlowError(f"{place} is missing: a client needs the blob store of its deployment's workers")
    try:
        trajectory = Trajectory.model_validate_json(stored)
    except ValidationError as error:
        raise MegaFlowError(f"{place}: {explain(error)}") from None
    names = "input_ids", "loss_mask", "logprobs", "versions", "logprobs_kind"
    return [
        TrainingSample(**{name: row[name] for name in names}, routed_experts=_array(row["routed_experts"]))
        for row in rows_of(trajectory, WeightHistory())
    ]


def _array(experts: Any) -> Any:
    if experts is None:
        return None
    import numpy as np

    return np.frombuffer(b64decode(experts.data), "<u2").reshape(-1, experts.width)
