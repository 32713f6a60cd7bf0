"""The rollouts of a simulated run. They are drawn once, so every policy gets the same ones."""

from random import Random
from typing import NamedTuple

from megaflow.simulator.inputs import Inputs

STEPS = 20
"""Each stands for several real ones. When CPUs are shared evenly, the mean delay does not depend on bursts' lengths."""


class SimulatedStep(NamedTuple):
    model_seconds: float
    cpu_seconds: float


class Profile(NamedTuple):
    """What one rollout asks of a host."""

    image: str
    steps: list[SimulatedStep]
    resting_mb: float
    burst_mb: float


def draw(inputs: Inputs, rollouts: int) -> list[Profile]:
    random = Random(inputs.seed)
    busy = inputs.used_cpus / inputs.burst_cpus
    mean_resting_mb = inputs.used_memory_mb / (1 - busy + busy * inputs.burst_memory)

    profiles = []
    for number in range(rollouts):
        seconds = 60 * inputs.rollout_minutes * _factor(random, inputs.rollout_spread)
        waits, bursts = _split(random, seconds * (1 - busy)), _split(random, seconds * inputs.used_cpus)
        resting_mb = mean_resting_mb * _factor(random, inputs.memory_spread)
        image = number // inputs.rollouts_per_image
        name = f"project-{image * inputs.rollouts_per_image * inputs.projects // rollouts}-task-{image}"
        profiles.append(
            Profile(name, list(map(SimulatedStep, waits, bursts)), resting_mb, resting_mb * inputs.burst_memory)
        )
    return profiles


def _factor(random: Random, spread: float) -> float:
    """Log-normal, with a mean of 1."""
    return random.lognormvariate(-(spread**2) / 2, spread)


def _split(random: Random, total: float) -> list[float]:
    weights = [random.expovariate(1) for _ in range(STEPS)]
    scale = total / sum(weights)
    return [weight * scale for weight in weights]
