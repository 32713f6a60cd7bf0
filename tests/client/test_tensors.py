import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow.client.groups import Group, Rollout, TrainingSample
from megaflow.client.tensors import Batch
from megaflow.schemas.errors import BadInput


def sample(prompt, reply, first=1):
    return TrainingSample(
        input_ids=list(range(first, first + prompt + reply)),
        loss_mask=[0] * prompt + [1] * reply,
        logprobs=[0.0] * prompt + [-0.5] * reply,
        versions=[-1] * prompt + [3] * reply,
    )


def graded(reward, *samples):
    return Rollout("id", "graded", reward, steps=1, training_samples=list(samples or [sample(1, 1)]))


def group(*rollouts):
    return Group("task", "key", list(rollouts))


FAILED = Rollout("failed", "failed", None, steps=1)


def test_a_failed_rollout_is_in_neither_the_baseline_nor_the_batch():
    with_failure = group(graded(1), FAILED, graded(0.5))

    assert with_failure.advantages(normalise=False) == [0.25, None, -0.25]
    assert with_failure.advantages() == [pytest.approx(0.5**0.5, 1e-4), None, pytest.approx(-(0.5**0.5), 1e-4)]
    assert Batch.of([with_failure]).padded()["rollout_index"][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("rollouts", [[graded(0.1)] * 3, [graded(1), FAILED], [FAILED]])
def test_a_group_with_no_spread_has_no_advantage(rollouts):
    assert not group(*rollouts).has_spread
    assert not any(group(*rollouts).advantages())


def test_a_rollout_counts_once_however_many_samples_it_split_into():
    split = graded(1, sample(2, 1), sample(1, 3), sample(2, 0))

    arrays = Batch.of([group(split, graded(0, sample(1, 2)))], normalise=False).padded(pad_id=9)

    assert arrays["input_ids"].tolist() == [[1, 2, 3, 9], [1, 2, 3, 4], [1, 2, 3, 9]]
    assert arrays["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 1, 0]]
    assert arrays["advantages"].tolist() == [[0, 0, 0.5, 0], [0, 0.5, 0.5, 0.5], [0, -0.5, -0.5, 0]]
    assert arrays["loss_weights"].tolist() == [[0, 0, 0.25, 0], [0, 0.25, 0.25, 0.25], [0, 0.5, 0.5, 0]]
    assert arrays["rollout_index"][:, 0].tolist() == [0, 0, 1]
    assert arrays["versions"][0].tolist() == [-1, -1, 3, -1]
    assert arrays["logprobs"][0].tolist() == [0, 0, -0.5, 0]


def by_sample(arrays):
    found = []
    for index in range(arrays["sample_index"].max() + 1):
        where = arrays["sample_index"] == index
        assert len(set(np.nonzero(where)[0])) == 1
        found.append([array[where].tolist() for name, array in arrays.items() if name != "sample_index"])
    return sorted(found)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=12), st.integers(18, 60))
def test_packing_holds_the_same_whole_samples_as_padding(lengths, most):
    batch = Batch.of([group(*(graded(n, sample(*it, first=100 * n)) for n, it in enumerate(lengths)))])

    packed = batch.packed(most)

    assert by_sample(packed) == by_sample(batch.padded())
    assert packed["input_ids"].shape[1] <= most


def test_short_samples_share_a_row():
    assert Batch.of([group(*[graded(1, sample(2, 3))] * 6)]).packed(15)["input_ids"].shape == (2, 15)


def test_a_sample_is_never_cut_to_fit():
    with pytest.raises(BadInput, match="has 7 tokens, and max_tokens is 6"):
        Batch.of([group(graded(1, sample(3, 4)))]).packed(6)


def test_rollouts_with_no_token_ids_are_refused():
    with pytest.raises(BadInput, match="no token ids"):
        Batch.of([group(Rollout("id", "graded", 1, steps=2))])


def test_a_batch_with_nothing_to_train_on_is_empty():
    assert Batch.of([group(FAILED)]).packed(8)["input_ids"].shape == (0, 0)
