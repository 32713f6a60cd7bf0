"""The jobs that are decoded together, over one cache that is padded on the left."""

import math
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import torch

from megaflow.infra.engines.server.model import LoadedModel
from megaflow.infra.engines.server.sampler import Job, Output, SamplerError

PREFILL_TOKENS = 256
GREEDY_BELOW = 1e-5


class DecodeRow:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.output = Output()
        self.result: Future[Output] = Future()
        self.opening: Any = None
        """The logprobs from which its first token was drawn."""
        self._random = torch.Generator()
        if job.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(job.seed)

    @property
    def length(self) -> int:
        return len(self.job.ids) + len(self.output.ids)

    def advance(self, logprobs: Any, end_ids: frozenset[int]) -> None:
        if logprobs.isnan().any() or not all(map(math.isfinite, self._unchecked_scores())):
            settle(
                self.result, SamplerError("the model's logits are NaN: its weights are broken, or its dtype overflows")
            )
            return
        token = self._choose(logprobs)
        self.output.add(token, float(logprobs[token]), self.job, end_ids)
        if self.output.finish_reason:
            settle(self.result, self.output)

    def _unchecked_scores(self) -> list[float]:
        return [] if self.output.ids else self.output.prompt_logprobs

    def _choose(self, logprobs: Any) -> int:
        job = self.job
        if job.logit_bias:
            logprobs = logprobs.clone()
            logprobs[list(job.logit_bias)] += logprobs.new_tensor(list(job.logit_bias.values()))
        if job.temperature < GREEDY_BELOW:
            return int(logprobs.argmax())

        chances, tokens = (logprobs.double() / job.temperature).softmax(-1), None
        if job.top_k > 0 or job.top_p < 1:
            chances, tokens = chances.topk(min(job.top_k, len(chances)) if job.top_k > 0 else len(chances))
            chances = chances[chances.cumsum(-1) - chances < job.top_p * chances.sum()]
        totals = chances.cumsum(-1)
        point = (1 - float(torch.rand((), generator=self._random, dtype=torch.float64))) * totals[-1]
        place = int(torch.searchsorted(totals, point))
        return place if tokens is None else int(tokens[place])


class DecodeBatch:
    """The cache holds each row's tokens but the last, and is as wide as the longest."""

    def __init__(self, network: LoadedModel) -> None:
        self.rows: list[DecodeRow] = []
        self._network = network
        self._cache: Any = None

    def prefill(self, row: DecodeRow) -> Any:
        """Sample a row's first token on its own, and give its cache."""
        twin = next((other for other in self.rows if other.job.ids == row.job.ids), None)
        if twin and not row.job.scores_prompt:
            row.opening, cache = twin.opening, self._prompt_cache(twin)
        else:
            cache = self._read_prompt(row)
        if not row.result.done():
            row.advance(row.opening, self._network.end_ids)
        return cache

    def _prompt_cache(self, row: DecodeRow) -> Any:
        """The samples of a group have one prompt, so it is read once. All rows have the same weights."""
        place, cache = self.rows.index(row), self._network.new_cache()
        for number, layer in enumerate(self._cache.layers):
            start = layer.keys.shape[-2] - (row.length - 1)
            part = slice(place, place + 1), slice(None), slice(start, start + len(row.job.ids))
            cache.update(layer.keys[part], layer.values[part], number)
        return cache

    def _read_prompt(self, row: DecodeRow) -> Any:
        ids, cache = row.job.ids, self._network.new_cache()
        for start in range(0, len(ids), PREFILL_TOKENS):
            if row.result.done():
                return cache
            chunk = ids[start : start + PREFILL_TOKENS]
            keep = len(chunk) if row.job.scores_prompt else 1
            [logprobs] = self._network.forward(cache, [chunk], [start + len(chunk)], keep)
            if row.job.scores_prompt:
                following = ids[start + 1 : start + 1 + len(chunk)]
                row.output.prompt_logprobs += logprobs[list(range(len(following))), following].tolist()
        row.opening = logprobs[-1].clone()  # A view would keep a whole chunk's logprobs alive.
        return cache

    def join(self, row: DecodeRow, cache: Any) -> None:
        self.rows.append(row)
        if len(self.rows) == 1:
            self._cache = cache
            return
        for ours, theirs in zip(self._cache.layers, cache.layers, strict=True):
            ours.keys, ours.values = _stack(ours.keys, theirs.keys), _stack(ours.values, theirs.values)

    def step(self) -> None:
        last, lengths = [row.output.ids[-1:] for row in self.rows], [row.length for row in self.rows]
        for row, logprobs in zip(self.rows, self._network.forward(self._cache, last, lengths), strict=True):
            row.advance(logprobs[-1], self._network.end_ids)

    def drop_ended(self) -> None:
        kept = [place for place, row in enumerate(self.rows) if not row.result.done()]
        if len(kept) == len(self.rows):
            return
        self.rows = [self.rows[place] for place in kept]
        if not kept:
            self._cache = None
            return
        width = max(row.length for row in self.rows) - 1
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys[kept, :, -width:], layer.values[kept, :, -width:]


def settle(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # Its client may go away at any moment.
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _stack(*states: Any) -> Any:
    width = max(state.shape[-2] for state in states)
    return torch.cat([torch.nn.functional.pad(state, (0, 0, width - state.shape[-2], 0)) for state in states])
