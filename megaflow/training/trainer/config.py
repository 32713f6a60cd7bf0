"""What `megaflow train` is told. The defaults are the paper's recipe."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from megaflow.schemas.base import Count, Section
from megaflow.schemas.errors import as_bad_input
from megaflow.schemas.toml import parse_toml

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Location = Annotated[Text, AfterValidator(expanduser)]
Tasks = Annotated[list[Location], Field(min_length=1)]
"""As `megaflow run` takes them."""
NOT_SETTINGS = ("model", "samples", "token_in")
OF_THE_FEED = {"model", "seed", "samples", "groups", "ahead", "drop_flat", "extra_samples", "extra_groups"}


class ConfigSection(Section):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class EvaluationConfig(ConfigSection):
    tasks: Tasks
    every: Count = 10
    """Steps between evaluations. There is also one before the first step and one after the last."""
    samples: Count = 1
    temperature: float | None = Field(default=None, ge=0)
    """Defaults to that of training."""


class TrainerConfig(ConfigSection):
    model: Text
    """The name that the gateway knows it by."""
    weights: Location | None = None
    """The folder or Hugging Face name to start from. Defaults to `model`."""
    tasks: Tasks
    steps: Count
    output: Location
    """The folder for checkpoints and metrics."""
    seed: int = Field(default=0, ge=0, lt=2**63)

    groups: Count = 64
    """Tasks in a step."""
    samples: int = Field(default=16, ge=2, le=10**7)
    """Rollouts of each task."""
    temperature: float = Field(default=1, gt=0)
    drop_flat: bool = True
    """Replace groups whose rewards are all the same."""
    ahead: int = Field(default=1, ge=0, le=1000)
    """Steps that sampling may run ahead of training."""
    max_staleness: int | None = Field(default=None, ge=0)
    """Versions that a rollout may be behind. Defaults to `ahead`."""
    extra_samples: int = Field(default=0, ge=0, le=10**7)
    extra_groups: int = Field(default=0, ge=0, le=10**7)
    unsubmitted_penalty: float = Field(default=0.5, ge=0)
    """Taken from the reward of a rollout that did not submit."""
    shuffle_rewards: bool = False
    """A control: deal each group's rewards out at random, so that there is nothing to learn."""

    minibatch: Count = 64
    """Rollouts in one update."""
    epochs: Count = 2
    """Times that a step goes over its rollouts."""
    clip_low: float = Field(default=2e-4, gt=0, lt=1)
    clip_high: float = Field(default=4e-4, gt=0)
    learning_rate: float = Field(default=1e-6, gt=0)
    max_grad_norm: float = Field(default=1, gt=0)
    frozen_layers: int = Field(default=0, ge=0)
    """Above 0, the embeddings and this many of the first layers get no gradient."""
    pass_tokens: int = Field(default=2048, ge=1, le=2**15)
    """The most tokens in a forward pass that rollouts share. It changes speed and memory, and not the update."""

    checkpoint_every: Count = 1
    keep_checkpoints: Count = 2
    evaluation: EvaluationConfig | None = None
    settings: dict[str, Any] = {}
    """Any of megaflow.toml's, such as `base_url`, `engine`, `agent`, `max_steps` and `sampling.max_tokens`."""

    @property
    def feed_options(self) -> dict[str, Any]:
        bound = self.ahead if self.max_staleness is None else self.max_staleness
        return self.model_dump(include=OF_THE_FEED | {"temperature"}) | {"max_staleness": bound, "token_in": True}

    @model_validator(mode="after")
    def _keeps_what_it_samples_ahead(self) -> Self:
        if self.max_staleness is not None and self.max_staleness < self.ahead:
            raise ValueError(f"max_staleness: it must be at least ahead, which is {self.ahead}")
        return self

    @model_validator(mode="after")
    def _says_nothing_twice(self) -> Self:
        sampling = self.settings.get("sampling")
        if isinstance(sampling, dict) and "temperature" in sampling:
            raise ValueError("settings.sampling.temperature: give it at the top of the file, as temperature")
        for name in NOT_SETTINGS:
            if name in self.settings:
                raise ValueError(f"settings.{name}: the trainer sets this itself")
        return self


def read_config(path: Path) -> TrainerConfig:
    with as_bad_input(path, ValueError):
        return TrainerConfig.model_validate(parse_toml(path.read_text(encoding="utf-8-sig")))
