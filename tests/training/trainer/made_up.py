"""Groups of made-up tokens, with all that makes a batch awkward."""

from random import Random

from megaflow import Group, Rollout, TrainingSample

RECIPE = {
    "model": "policy",
    "tasks": ["unused"],
    "steps": 2,
    "minibatch": 6,
    "temperature": 0.7,
    "learning_rate": 1e-4,
    "clip_low": 0.002,
    "clip_high": 0.004,
}
REWARDS = [[1, 0, 0, None, 0.25], [0, 0.5, 1], [1, 1], [0, 1, 1]]
"""A failed rollout, one at its group's mean, and a flat group."""


def groups(step):
    random = Random(step)

    def tokens(most):
        return [random.randrange(10, 1000) for _ in range(random.randint(1, most))]

    def sample(prompt):
        parts = [(prompt, 0), (tokens(9), 1), (tokens(5), 0), (tokens(9), 1), (tokens(3), 0)]
        mask = [flag for ids, flag in parts for _ in ids]
        return TrainingSample([it for ids, _ in parts for it in ids], mask, [-10.0 * it for it in mask], mask)

    def rollout(number, prompt, reward):
        samples = [sample(prompt), *(sample(tokens(9)) for _ in range(number % 3))]
        return Rollout(f"r{number}", "failed" if reward is None else "graded", reward, training_samples=samples)

    system = tokens(20)
    return [
        Group(f"task-{task}", "key", [rollout(number, prompt, reward) for number, reward in enumerate(rewards)])
        for task, rewards in enumerate(REWARDS)
        for prompt in [system + tokens(9)]
    ]
