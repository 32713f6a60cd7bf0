"""Submitting a run, and checking that each of its rollouts gets one result, the right one."""

import asyncio
import hashlib
from collections import defaultdict

from benchmarks.scale.rig import requested
from megaflow.bus.stream import Stream
from megaflow.producers.submitter import send_requests
from megaflow.schemas import events as e
from megaflow.schemas import topics

RUN_PATIENCE = 900


async def submit(stream: Stream, run: str, size: int) -> set[str]:
    requests = [requested(run, number) for number in range(size)]
    await send_requests(stream, topics.DEFAULT_QUEUE, requests)
    return {it.rollout_id for it in requests}


class Results:
    """Each rollout's announcements, of the runs that are not yet pruned. One may be repeated, and never changed."""

    def __init__(self, actions: int) -> None:
        self.runs: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self.repeated = 0
        self._steps = actions + 1

    async def follow(self, stream: Stream, partition: int) -> None:
        async for batch in stream.follow(topics.RESULTS, partition, 0):
            for delivery in batch:
                result = delivery.data
                assert isinstance(result, e.TrajectoryStored), delivery
                assert (result.status, result.reward, result.steps) == ("graded", 1, self._steps), result
                digest, heard = hashlib.sha256(result.model_dump_json().encode()).digest(), self.runs[result.run]
                self.repeated += result.rollout_id in heard
                assert heard.setdefault(result.rollout_id, digest) == digest, f"a second result: {result}"

    async def all_of(self, run: str, rollouts: set[str]) -> None:
        async with asyncio.timeout(RUN_PATIENCE):
            while len(self.runs[run]) < len(rollouts):
                await asyncio.sleep(0.05)
        assert self.runs[run].keys() == rollouts
