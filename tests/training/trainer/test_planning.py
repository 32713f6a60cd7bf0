"""The parts of the trainer that need no torch."""

import pytest

from megaflow import BadInput, Group, Rollout, TrainingSample
from megaflow.training.trainer.checkpoints import FIXED, Checkpoints, State
from megaflow.training.trainer.config import TrainerConfig
from megaflow.training.trainer.passes import FILLER, Minibatch, PrefixTree, plan
from megaflow.training.trainer.rewards import shaped
from tests.training.trainer.made_up import RECIPE, groups


def config(output="out", **changes):
    return TrainerConfig(**RECIPE | changes, output=str(output))


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_ranks_make_equally_many_passes_and_a_rollout_with_no_advantage_is_only_counted(ranks):
    shares = plan(groups(1), minibatch=5, ranks=ranks, pass_tokens=120)

    assert len({tuple((len(it.passes), it.rollouts) for it in share) for share in shares}) == 1
    assert [it.rollouts for it in shares[0]] == [4, 4, 4]
    passes = [episodes for share in shares for it in share for episodes in it.passes if episodes != FILLER]
    assert sum(map(len, passes)) == 9
    assert all(len(episodes) == 1 or len(PrefixTree(episodes).ids) <= 120 for episodes in passes)


def test_a_batch_whose_prompts_all_filled_the_context_is_a_step_with_no_gradient():
    group = Group("task", "key", [Rollout("r", "graded", 0, stop_reason="context_overflow")] * 2)

    assert plan([group], minibatch=2, ranks=2, pass_tokens=5) == [[Minibatch([FILLER], rollouts=1)]] * 2


def test_a_prompt_that_rollouts_share_is_read_once():
    endings = {1: [4, 5], 0: [4, 6, 7]}
    samples = {it: [TrainingSample([1, 2, 3, *end], [0] * 3 + [1] * len(end), [], [])] for it, end in endings.items()}
    group = Group("task", "key", [Rollout("r", "graded", it, training_samples=samples[it]) for it in samples])

    (episodes,) = plan([group], minibatch=2, ranks=1, pass_tokens=5)[0][0].passes

    assert (PrefixTree(episodes).ids, PrefixTree(episodes).paths) == ([1, 2, 3, 4, 6], [[0, 1, 2, 3], [0, 1, 2, 3, 4]])


def test_not_submitting_costs_half_a_point_and_a_failure_stays_out():
    rollouts = [Rollout("r", "graded", reward, submitted=it) for reward in (0, 1) for it in (True, False)]
    (group,) = shaped([Group("task", "key", [Rollout("r", "failed", None), *rollouts])], config(), 1)
    assert [rollout.reward for rollout in group.rollouts] == [0, -0.5, 1, 0.5]


def test_the_control_deals_rewards_out_within_a_group_and_alike_when_a_step_is_taken_again():
    given = [Group(task, "key", [Rollout("r", "graded", it) for it in range(12)]) for task in "ab"]
    first, again, later = (shaped(given, config(shuffle_rewards=True), step) for step in (1, 1, 2))
    assert first == again != later
    assert all(group.rewards != sorted(group.rewards) == list(range(12)) for group in first)


def commit(checkpoints, step):
    checkpoints.draft.mkdir(parents=True)
    checkpoints.commit(State(run="run", step=step, fixed=config().model_dump(include=FIXED)))


def test_the_last_whole_checkpoint_is_resumed_from_and_only_a_few_are_kept(tmp_path):
    checkpoints = Checkpoints(config(tmp_path))
    for step in (8, 9, 10):
        commit(checkpoints, step)
    checkpoints.draft.mkdir()
    (checkpoints.draft / "state.json").write_text('{"run": "run", "step": 11, "fixed": {}}')

    assert checkpoints.latest().step == 10
    assert [checkpoints.of(step).exists() for step in (8, 9, 10)] == [False, True, True]


def test_a_resumed_run_may_go_on_for_longer_but_not_with_another_seed(tmp_path):
    commit(Checkpoints(config(tmp_path)), 2)
    assert Checkpoints(config(tmp_path, steps=9)).latest().step == 2
    with pytest.raises(BadInput, match=r"seed: .* began with 0"):
        Checkpoints(config(tmp_path, seed=1)).latest()


def test_a_second_trainer_is_kept_out_of_the_folder(tmp_path):
    first, second = Checkpoints(config(tmp_path)), Checkpoints(config(tmp_path))
    with first.locked(), pytest.raises(BadInput, match="another trainer"), second.locked():
        pass
