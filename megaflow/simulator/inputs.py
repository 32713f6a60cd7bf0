"""What a simulation takes as given. docs/reference/simulate.md says where each default comes from."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from megaflow.schemas.base import Count, Price, Section
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.tasks import Environment
from megaflow.schemas.toml import parse_toml

Cpus = Annotated[float, Field(ge=0.01, le=1024)]
Spread = Annotated[float, Field(ge=0, le=1.5)]
"""The standard deviation of the logarithm."""
Delay = Annotated[float, Field(ge=0, le=3600)]
Bandwidth = Annotated[float, Field(ge=1, le=10**6)]


class Inputs(Section):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    seed: int = 0

    rollout_minutes: float = Field(default=94, ge=0.1, le=1440)
    """The mean, once its sandbox is ready, on a host with CPUs to spare."""
    rollout_spread: Spread = 0.4
    rollouts_per_image: Count = 16
    image_mb: float = Field(default=3300, ge=0, le=10**5)
    """What a host has to download of each image."""
    next_image_mb: float | None = Field(default=None, ge=0, le=10**5)
    """What it has to download in place of that, if it holds another image of the same project."""
    projects: Count = 1
    """How many the images are of. Each has an equal part of the run."""
    open_seconds: Delay = 15
    """From holding the image to a ready sandbox."""

    declared_cpus: Cpus = 4
    declared_memory_mb: int = Field(default=8192, ge=16, le=2**24)
    used_cpus: float = Field(default=0.6, ge=0.001, le=1024)
    """The mean over a rollout, model waits and all."""
    burst_cpus: Cpus = 2
    """How many its actions keep busy, if they may."""
    used_memory_mb: float = Field(default=1966, ge=1, le=2**24)
    """The mean over all rollouts and their time."""
    memory_spread: Spread = 0.3
    burst_memory: float = Field(default=1.5, ge=1, le=100)
    """How many times as much a sandbox holds in an action as between actions."""

    boot_seconds: Delay = 60
    instance_mbps: Bandwidth = 100
    spot_discount: float = Field(default=0.6, ge=0, le=1)
    """For types that have no `spot_price`."""
    interruptions_per_hour: float = Field(default=0.05, ge=0, le=2)
    """Of one spot instance."""

    paper_price: Price = 0.30
    centralised_price: Price = 20

    @model_validator(mode="after")
    def _uses_no_more_than_its_bursts(self) -> Self:
        if self.used_cpus > self.burst_cpus:
            raise ValueError("used_cpus cannot be more than burst_cpus")
        return self

    @property
    def environment(self) -> Environment:
        return Environment(cpus=self.declared_cpus, memory_mb=self.declared_memory_mb)


def read_inputs(path: Path) -> Inputs:
    with as_bad_input(path, ValueError):
        inputs = Inputs.model_validate(parse_toml(path.read_text(encoding="utf-8-sig")))
    if not inputs.model_fields_set:
        raise BadInput(f"{path} sets no input: for the paper's, leave out --inputs")
    return inputs
