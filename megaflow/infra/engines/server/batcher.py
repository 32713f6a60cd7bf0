"""Continuous batching: one thread owns the model, and lets waiting jobs in, first come first, between its steps."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Self

import structlog

from megaflow.infra.engines.server.batch import DecodeBatch, DecodeRow, settle
from megaflow.infra.engines.server.model import LoadedModel
from megaflow.infra.engines.server.sampler import Job, Output, SamplerError
from megaflow.infra.templates.template import cause_of
from megaflow.schemas.errors import BadInput

log = structlog.get_logger()


class ReloadJob(NamedTuple):
    folder: Path
    result: Future[None]


class Batcher:
    def __init__(self, network: LoadedModel, max_batch: int, context_tokens: int | None, kv_bytes: int | None) -> None:
        self.kv_tokens = network.kv_tokens(kv_bytes)
        self.vocabulary_size = network.vocabulary_size
        longest = min(network.context_tokens, self.kv_tokens)
        self.context_tokens = context_tokens or longest
        if not 1 < self.context_tokens <= longest:
            raise BadInput(
                f"--max-model-len must be from 2 to what the model takes ({network.context_tokens} tokens) "
                f"and --kv-cache-memory-bytes holds ({self.kv_tokens})"
            )

        self._network = network
        self._max_batch = max_batch
        self._batch = DecodeBatch(network)
        self._waiting: deque[DecodeRow | ReloadJob] = deque()
        self._woken = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._woken.set()
        self._thread.join()

    async def sample(self, job: Job) -> Output:
        row = DecodeRow(job)
        self._enqueue(row)
        return await asyncio.wrap_future(row.result)

    async def load(self, folder: Path) -> None:
        reload = ReloadJob(folder, Future())
        self._enqueue(reload)
        await asyncio.wrap_future(reload.result)

    def _enqueue(self, work: DecodeRow | ReloadJob) -> None:
        self._waiting.append(work)
        self._woken.set()

    def _work(self) -> None:
        while not self._is_closed:
            try:
                self._turn()
            except Exception as error:  # Such as a GPU out of memory, which leaves the cache half written.
                log.exception("a batch failed")
                for row in self._batch.rows:
                    settle(row.result, SamplerError(cause_of(error)))
                self._batch = DecodeBatch(self._network)

    def _turn(self) -> None:
        self._batch.drop_ended()
        if self._waiting and self._may_start(self._waiting[0]):
            self._start(self._waiting.popleft())
        elif self._batch.rows:
            self._batch.step()
        else:
            self._woken.wait()
            self._woken.clear()

    def _may_start(self, work: DecodeRow | ReloadJob) -> bool:
        if work.result.done() or not self._batch.rows:
            return True
        if isinstance(work, ReloadJob):
            return False  # No reply is sampled from two sets of weights.
        rows = [*self._batch.rows, work]
        widest = max(len(row.job.ids) + row.job.max_tokens for row in rows)
        return len(rows) <= self._max_batch and len(rows) * widest <= self.kv_tokens

    def _start(self, work: DecodeRow | ReloadJob) -> None:
        if work.result.done():
            return
        try:
            if isinstance(work, ReloadJob):
                self._network.reload(work.folder)
                settle(work.result, None)
                return
            cache = self._batch.prefill(work)
        except Exception as error:
            settle(work.result, SamplerError(cause_of(error)))
            return
        if not work.result.done():
            self._batch.join(work, cache)
