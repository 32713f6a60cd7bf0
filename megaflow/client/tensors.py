"""A batch of groups as arrays, padded or packed."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from megaflow.client.groups import Group, TrainingSample
from megaflow.schemas.errors import BadInput

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Arrays = dict[str, NDArray]  # type: ignore[type-arg]


class TensorRow(NamedTuple):
    sample: TrainingSample
    advantage: float
    rollout: int
    """Its rollout's number among those of the batch that have tokens to train on."""
    rollout_tokens: int
    """The sampled tokens of all of that rollout's training samples."""


class Batch:
    """From `Batch.of`."""

    def __init__(self, rows: list[TensorRow]) -> None:
        self._rows = rows

    @classmethod
    def of(cls, groups: Sequence[Group], *, normalise: bool = True) -> Self:
        """Rollouts that were not graded are left out. So are those in which the model sampled nothing."""
        rows: list[TensorRow] = []
        for group in groups:
            for rollout, advantage in zip(group.rollouts, group.advantages(normalise=normalise), strict=True):
                if advantage is None:
                    continue
                if rollout.steps and not rollout.training_samples:
                    raise BadInput(
                        f"the rollout {rollout.rollout_id} has no token ids, and text is never tokenised again to "
                        "stand in for them: use a model on vllm, sglang or transformers"
                    )
                samples = [sample for sample in rollout.training_samples if any(sample.loss_mask)]
                number, tokens = rows[-1].rollout + 1 if rows else 0, sum(sum(it.loss_mask) for it in samples)
                rows += [TensorRow(sample, advantage, number, tokens) for sample in samples]
        return cls(rows)

    def padded(self, *, pad_id: int = 0) -> "Arrays":
        """A row for each training sample, padded on the right."""
        return _arrays([[row] for row in self._rows], pad_id)

    def packed(self, max_tokens: int, *, pad_id: int = 0) -> "Arrays":
        """Whole training samples end to end, in rows of at most `max_tokens`. Positions restart at each sample."""
        return _arrays(list(_packs(self._rows, max_tokens)), pad_id)


def _packs(rows: list[TensorRow], max_tokens: int) -> Iterator[list[TensorRow]]:
    """Each starts with the longest sample that is left, and is topped up with the shortest."""
    waiting = sorted(rows, key=lambda row: len(row.sample.input_ids))
    first, last = 0, len(waiting) - 1
    while first <= last:
        pack, room = [waiting[last]], max_tokens - len(waiting[last].sample.input_ids)
        if room < 0:
            raise BadInput(f"a training sample has {max_tokens - room} tokens, and max_tokens is {max_tokens}")
        last -= 1
        while first <= last and (length := len(waiting[first].sample.input_ids)) <= room:
            pack.append(waiting[first])
            first, room = first + 1, room - length
        yield pack


def _arrays(packs: list[list[TensorRow]], pad_id: int) -> "Arrays":
    import numpy as np

    shape = len(packs), max((sum(len(row.sample.input_ids) for row in pack) for pack in packs), default=0)
    whole = {"input_ids": pad_id, "attention_mask": 0, "position_ids": 0, "loss_mask": 0, "versions": -1}
    arrays: Arrays = {name: np.full(shape, fill, np.int64) for name, fill in whole.items()}
    arrays |= {name: np.full(shape, -1, np.int64) for name in ("sample_index", "rollout_index")}
    arrays |= {name: np.zeros(shape, np.float32) for name in ("logprobs", "advantages", "loss_weights")}

    number = 0
    for line, pack in enumerate(packs):
        start = 0
        for sample, advantage, rollout, tokens in pack:
            mask = np.array(sample.loss_mask)
            values = {name: getattr(sample, name) for name in ("input_ids", "loss_mask", "logprobs", "versions")}
            values |= {"attention_mask": 1, "position_ids": np.arange(len(mask))}
            values |= {"sample_index": number, "rollout_index": rollout}
            values |= {"advantages": advantage * mask, "loss_weights": mask / tokens}
            for name, value in values.items():
                arrays[name][line, start : start + len(mask)] = value
            start, number = start + len(mask), number + 1
    return arrays
