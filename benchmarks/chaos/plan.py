"""The size of a trial, and what it runs on."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    rollouts: int = 1000
    steps: int = 3
    concurrency: int = 12
    """With more, a small machine queues its container starts, and the time to recover measures that queue."""
    faults: int = 100
    failovers: int = 4
    workers: int = 3
    bus: str = "kafka"
    sandbox: str = "docker"
    broker_session: int = 6
    """Kafka's own default is 9."""

    def __post_init__(self) -> None:
        if self.bus not in ("kafka", "embedded") and not self.bus.startswith("kafka://"):
            raise ValueError("the bus must be kafka, embedded or a kafka:// URL")
        if self.sandbox not in ("docker", "local", "images"):
            raise ValueError("the sandbox must be docker, local or images")
        if min(self.steps, self.workers) < 2 or min(self.rollouts, self.concurrency) < 1:
            raise ValueError("a trial needs a rollout, a slot, two steps and two workers")

    @property
    def time_limit(self) -> float:
        return 150 + 1.5 * self.rollouts + 5 * self.faults

    def dice(self, *purpose: object) -> random.Random:
        """A sequence for each purpose, so that no choice depends on the timing of another."""
        return random.Random(repr((self.seed, *purpose)))
