"""How a step's rollouts are cut into minibatches, and those into each rank's forward passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from os.path import commonprefix
from typing import NamedTuple, TypeVar

from megaflow import Group, TrainingSample

T = TypeVar("T")


class Episode(NamedTuple):
    """What the loss needs of a rollout."""

    samples: list[TrainingSample]
    advantage: float


Pass = list[Episode]
FILLER: Pass = [Episode([TrainingSample([0, 0], [0, 1], [0, 0], [-1, -1])], advantage=0)]
"""It adds no gradient. Each forward pass gathers weights from all ranks, so they must all make equally many."""


@dataclass(frozen=True)
class Minibatch:
    """One rank's share of it."""

    passes: list[Pass]
    rollouts: int
    """Of all ranks, and with those that are in no pass because their advantage is 0."""


def plan(groups: Sequence[Group], minibatch: int, ranks: int, pass_tokens: int) -> list[list[Minibatch]]:
    """For each rank, its share of each minibatch. Groups stay together, so that their prompts can be shared."""
    episodes = [episode for group in groups for episode in _episodes(group)]
    shares: list[list[Minibatch]] = [[] for _ in range(ranks)]
    for chosen in _split(episodes, ceil(len(episodes) / minibatch) or 1):  # Even if no token was sampled.
        useful = sorted((it for it in chosen if it.advantage), key=lambda it: it.samples[0].input_ids)
        passes = [list(_fill(part, pass_tokens)) for part in _split(useful, ranks)]
        count = max(1, *map(len, passes))
        for share, own in zip(shares, passes, strict=True):
            share.append(Minibatch(own + [FILLER] * (count - len(own)), len(chosen) or 1))
    return shares


def _episodes(group: Group) -> Iterator[Episode]:
    """Its graded rollouts in which the model sampled something."""
    for rollout, advantage in zip(group.rollouts, group.advantages(), strict=True):
        samples = [sample for sample in rollout.training_samples if any(sample.loss_mask)]
        if samples and advantage is not None:
            yield Episode(samples, advantage)


def _split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def _fill(episodes: Sequence[Episode], pass_tokens: int) -> Iterator[Pass]:
    """A rollout is never split, because its ratio needs all of its tokens."""
    filling: Pass = []
    for episode in episodes:
        if filling and len(PrefixTree([*filling, episode]).ids) > pass_tokens:
            yield filling
            filling = []
        filling.append(episode)
    if filling:
        yield filling


class PrefixTree:
    """Training samples in one row, where each leaves out the beginning that it shares with the one before."""

    def __init__(self, episodes: Pass) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = []
        """For each training sample, where its tokens are in the row."""
        last: list[int] = []
        for ids in (context(sample) for episode in episodes for sample in episode.samples):
            shared = len(commonprefix([last, ids]))  # noqa: RUF071 (these are no paths)
            stem = self.paths[-1][:shared] if shared else []
            self.paths.append([*stem, *range(len(self.ids), len(self.ids) + len(ids) - shared)])
            self.ids += ids[shared:]
            self.positions += range(shared, len(ids))
            last = ids


def context(sample: TrainingSample) -> list[int]:
    """The tokens that the model must read: those before the last that it sampled."""
    return sample.input_ids[: -1 - sample.loss_mask[::-1].index(1)]
