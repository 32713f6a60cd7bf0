"""Streams a run's rollouts from the index, through the filters, into a format."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator
from typing import Generic

from megaflow.exports import Format, Piece
from megaflow.exports.candidates import Candidate, LeftOut, Reason
from megaflow.exports.filters import Filters
from megaflow.projections.index import RolloutEntry, RolloutIndex

READS_IN_FLIGHT = 8

# A task's rollouts come together, so only one task's samples are ever being counted.
IN_ORDER = 'SELECT id FROM rollouts WHERE run = ? AND is_latest ORDER BY task, "group", sample'


class ExportSelection(Generic[Piece]):
    def __init__(self, form: Format[Piece], filters: Filters) -> None:
        self.written = 0
        self.left_out: Counter[Reason] = Counter()
        self._form, self._filters = form, filters
        self._task, self._kept = "", 0

    async def write(self) -> None:
        reads: deque[tuple[str, asyncio.Task[Piece]]] = deque()
        previous = None
        try:
            for entry in _entries(self._form.monitor.index, self._form.run):
                if self._is_full(entry.task) or (self._form.first_sample_only and entry.task == previous):
                    self.left_out[Reason.EXTRA_SAMPLE] += 1
                    await asyncio.sleep(0)  # Or Ctrl-C would wait for the end of a large task.
                else:
                    reads.append((entry.task, asyncio.create_task(self._read(entry))))
                previous = entry.task
                if len(reads) == READS_IN_FLIGHT:
                    await self._finish(*reads.popleft())
            while reads:
                await self._finish(*reads.popleft())
        finally:
            await _drop(*(read for _, read in reads))

    async def _read(self, entry: RolloutEntry) -> Piece:
        candidate = Candidate(entry, self._form.monitor.blobs)
        self._form.admit(candidate)
        await self._filters.admit(candidate)
        return await self._form.read(candidate)

    async def _finish(self, task: str, read: asyncio.Task[Piece]) -> None:
        try:
            if self._is_full(task):
                await _drop(read)
                raise LeftOut(Reason.EXTRA_SAMPLE)
            self._form.write(await read)
        except LeftOut as refusal:
            self.left_out[refusal.reason] += 1
            refusal.__traceback__ = None  # Its frames hold the trajectory, in a cycle through the read.
        else:
            self.written += 1
            self._task, self._kept = task, self._kept + 1 if task == self._task else 1

    def _is_full(self, task: str) -> bool:
        return task == self._task and self._kept == self._filters.samples_per_task


def _entries(index: RolloutIndex, run: str) -> Iterator[RolloutEntry]:
    return filter(None, (index.rollout(rollout) for (rollout,) in index.select(IN_ORDER, run)))


async def _drop(*reads: asyncio.Task[Piece]) -> None:
    for read in reads:
        read.cancel()
    await asyncio.gather(*reads, return_exceptions=True)
