"""Which weights a model has."""

from typing import Self

from pydantic import Field, model_validator

from megaflow.schemas.base import Data, Name


class Weights(Data):
    """Those that an engine starts with are version 0 of generation 0."""

    generation: int = Field(default=0, ge=0, le=10**9)
    """Raised by a trainer that goes back to a checkpoint."""
    version: int = Field(ge=0, le=10**15)

    @property
    def rank(self) -> tuple[int, int]:
        return self.generation, self.version


class Probe(Data):
    """What a replica must make of some tokens once it has loaded a checkpoint."""

    ids: list[int] = Field(min_length=2, max_length=2048)
    logprobs: list[float]
    """Of each token after the first."""
    tolerance: float = Field(default=0.1, gt=0)
    """For the mean difference."""

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        if len(self.logprobs) != len(self.ids) - 1:
            raise ValueError("needs one logprob for each id after the first")
        return self


INITIAL = "initial"


class Checkpoint(Weights):
    model: str = Field(min_length=1, max_length=300)
    path: str = Field(min_length=1, max_length=4096)
    """A Hugging Face model folder with safetensors, as an absolute path or as `s3://bucket/prefix`.

    The word `initial` stands for the weights that the engine was started with.
    """
    run: Name | None = None
    """The feed whose trainer made these weights. A new feed does not start from them."""
    restored: int | None = Field(default=None, ge=0)
    """For a new generation, the version that the trainer went back to, if that is not this one."""
    probe: Probe | None = None
