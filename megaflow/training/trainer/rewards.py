"""From the verifier's rewards to those that are trained on, and their summary."""

from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Any

from megaflow import Group
from megaflow.training.trainer.config import TrainerConfig


def shaped(groups: list[Group], config: TrainerConfig, step: int) -> list[Group]:
    """In a random order, since they come with the quickest first."""
    random = Random(f"{config.seed}/{step}")
    ordered = sorted(groups, key=lambda group: (group.key, group.task))
    return [_shape(group, config, random) for group in random.sample(ordered, len(ordered))]


def _shape(group: Group, config: TrainerConfig, random: Random) -> Group:
    graded = [rollout for rollout in group.rollouts if rollout.reward is not None]
    penalties = [config.unsubmitted_penalty if rollout.submitted is False else 0 for rollout in graded]
    rewards = [reward - penalty for reward, penalty in zip(group.rewards, penalties, strict=True)]
    if config.shuffle_rewards:
        random.shuffle(rewards)
    return replace(group, rollouts=[replace(it, reward=reward) for it, reward in zip(graded, rewards, strict=True)])


def summary(groups: list[Group]) -> dict[str, Any]:
    rewards = [reward for group in groups for reward in group.rewards]
    return {
        "reward": fmean(rewards) if rewards else None,
        "success": fmean(reward >= 1 for reward in rewards) if rewards else None,
        "graded": len(rewards),
        "ungraded": sum(len(group.rollouts) for group in groups) - len(rewards),
        "groups": [
            {"task": group.task, "key": group.key, "rewards": [rollout.reward for rollout in group.rollouts]}
            for group in groups
        ],
    }
