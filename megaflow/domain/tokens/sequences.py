"""A rollout's token sequences: stored as deltas, and merged into training samples.

Everything here takes the rollout's calls by step, with None for a step that has no tokens of this model's.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from megaflow.schemas.tokens import Experts, Tokens

THREADS = 8
"""How many recent conversations, a main agent's and its sub-agents', a prompt is compared with."""

Calls = Sequence[Tokens | None]


@dataclass
class Sample:
    """All lists but `steps` are of one length."""

    steps: list[int] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list)
    sampled_in: list[int] = field(default_factory=list)
    """For each token, the step that sampled it, or 0 if it was part of a prompt."""
    logprobs: list[float] = field(default_factory=list)

    def add(self, step: int, prompt_ids: list[int], tokens: Tokens) -> None:
        self.steps.append(step)
        self.input_ids += prompt_ids + tokens.output_ids
        self.sampled_in += [0] * len(prompt_ids) + [step] * len(tokens.output_ids)
        self.logprobs += [0.0] * len(prompt_ids) + tokens.logprobs


def sequence(calls: Calls, step: int) -> list[int]:
    """That call's whole prompt and what it sampled."""
    pieces, end = [], float("inf")
    for tokens in _ancestry(calls, step):
        if end > tokens.shared:
            pieces.append((tokens.prompt_ids + tokens.output_ids)[: int(min(end, tokens.length)) - tokens.shared])
            end = tokens.shared
    ids: list[int] = []
    for piece in reversed(pieces):
        ids += piece
    return ids


def as_delta(tokens: Tokens, calls: Calls, context: int | None = None) -> Tokens:
    """`context` is the step that the gateway was told to go on from. Otherwise `tokens` has the whole prompt."""
    parent, shared = context, tokens.shared
    if not shared:
        parent = None
        for step in _tips(calls):
            earlier = sequence(calls, step)
            common = next(compress(count(), map(ne, earlier, tokens.prompt_ids)), len(earlier))
            if (common := min(common, len(tokens.prompt_ids))) > shared:
                parent, shared = step, common
            if common == len(earlier):
                break

    experts = tokens.experts and _from(tokens.experts, max(shared - 1, 0))
    prompt_ids = tokens.prompt_ids[shared - tokens.shared :]
    return tokens.model_copy(update={"parent": parent, "shared": shared, "prompt_ids": prompt_ids, "experts": experts})


def merges(calls: Calls) -> list[list[int]]:
    """Each sample's steps. A call joins a sample if its prompt begins with all of that sample's tokens."""
    merged: list[list[int]] = []
    ends: dict[int | None, tuple[list[int], int]] = {}
    for step, tokens in enumerate(calls, 1):
        if tokens:
            steps, length = ends.get(tokens.parent, ([], -1))
            if length == tokens.shared:
                del ends[tokens.parent]
            else:
                merged.append(steps := [])
            steps.append(step)
            ends[step] = steps, tokens.length
    return merged


def samples(calls: Calls) -> Iterator[Sample]:
    for steps in merges(calls):
        sample = Sample()
        for step in steps:
            tokens = calls[step - 1]
            assert tokens
            is_first = tokens.parent and not sample.steps
            shared = sequence(calls, tokens.parent or 0)[: tokens.shared] if is_first else []
            sample.add(step, shared + tokens.prompt_ids, tokens)
        yield sample


def routed_experts(calls: Calls, step: int) -> Experts | None:
    """For the whole of that call's sequence, if the engine gave them all."""
    pieces: list[bytes] = []
    end: int | None = None
    for tokens in _ancestry(calls, step):
        experts = tokens.experts
        if experts is None:
            return None
        if end is None or end > experts.start:
            size = None if end is None else (end - experts.start) * experts.width * 2
            pieces.append(b64decode(experts.data)[:size])
            end = experts.start
        if end == 0:
            return Experts(start=0, width=experts.width, data=b64encode(b"".join(reversed(pieces))).decode())
    return None


def _ancestry(calls: Calls, step: int | None) -> Iterator[Tokens]:
    while step and (tokens := calls[step - 1]):
        yield tokens
        step = tokens.parent if tokens.parent and tokens.parent < step else None


def _tips(calls: Calls) -> Iterator[int]:
    """The last call of each conversation, newest first."""
    passed: set[int] = set()
    tips = 0
    for step in range(len(calls), 0, -1):
        if (tokens := calls[step - 1]) and tips < THREADS:
            parent = calls[tokens.parent - 1] if tokens.parent else None
            if tokens.parent and parent and tokens.shared >= parent.length - len(parent.output_ids):
                passed.add(tokens.parent)
            if step not in passed:
                tips += 1
                yield step


def _from(experts: Experts, start: int) -> Experts:
    if experts.start >= start:
        return experts
    rows = b64decode(experts.data)[(start - experts.start) * experts.width * 2 :]
    return Experts(start=start, width=experts.width, data=b64encode(rows).decode())


def merge_rate(calls: int, samples: int, rollouts: int) -> float:
    """The share of calls, after each rollout's first, that joined a sample."""
    return (calls - samples) / (calls - rollouts) if calls > rollouts else 1.0


def merging(calls: int, samples: int, rollouts: int) -> str:
    rate = merge_rate(calls, samples, rollouts)
    return f"{calls} calls of {rollouts} rollouts make {samples} training samples (merge rate {rate:.1%})"
