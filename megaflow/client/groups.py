"""What a trainer is handed: groups of rollouts, and their tokens."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from megaflow.schemas.rollouts import Status
from megaflow.schemas.tokens import LogprobsKind
from megaflow.schemas.weights import Weights

EPSILON = 1e-6


@dataclass(frozen=True)
class TrainingSample:
    """One token sequence. The lists are of one length, and each value is for the token at its own place."""

    input_ids: list[int]
    loss_mask: list[int]
    """1 where the model sampled the token in this rollout."""
    logprobs: list[float]
    """The engine's, and 0 where the mask is 0."""
    versions: list[int]
    """Of the weights that sampled each token. -1 where the mask is 0, or the engine could not say."""
    logprobs_kind: LogprobsKind = "raw"
    routed_experts: Any = None
    """If the engine gave them, a NumPy array with a row for each token but the last."""


@dataclass(frozen=True)
class Rollout:
    rollout_id: str
    status: Status
    reward: float | None
    """None unless it was graded. It must then be left out of the loss and the baseline, and never be taken for 0."""
    stop_reason: str | None = None
    error: str | None = None
    submitted: bool | None = None
    steps: int = 0
    weights: list[Weights] = field(default_factory=list)
    """Those that sampled it."""
    trajectory: str = ""
    """The path or URL of its ATIF file."""
    training_samples: list[TrainingSample] = field(default_factory=list, repr=False)
    """Several if its history was rewritten, and none if it was not graded or has no token ids."""


@dataclass(frozen=True)
class Group:
    """The rollouts of one task that are compared with one another."""

    task: str
    key: str
    """Tells the groups of one task apart, as in different epochs."""
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def has_spread(self) -> bool:
        return len(set(self.rewards)) > 1

    def advantages(self, *, normalise: bool = True) -> list[float | None]:
        """For each rollout, its reward less the group's mean, over their standard deviation. None if it has no reward.

        A rollout counts once, however many training samples it has.
        """
        rewards = self.rewards
        if not self.has_spread:
            return [None if rollout.reward is None else 0.0 for rollout in self.rollouts]
        mean, scale = fmean(rewards), stdev(rewards) + EPSILON if normalise else 1
        return [None if rollout.reward is None else (rollout.reward - mean) / scale for rollout in self.rollouts]
