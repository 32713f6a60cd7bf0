"""The label that we keep in each engine, so that the engine itself says which weights it has.

A restart wipes it, and each load gives it a new `load`. So a call that has the same `load` before and after was sampled
by those weights alone, whatever any gateway believed meanwhile.
"""

from typing import Literal, Self

from pydantic import ValidationError

from megaflow.schemas.base import Data
from megaflow.schemas.weights import Weights

AT_START = "default"
"""What vLLM and SGLang say until they are told otherwise."""


class WeightLabel(Data):
    load: str
    weights: Weights | None = None
    deployment: str = ""
    model: str = ""
    """The name that its weights are published under."""
    update: int | None = None
    """The offset of the `weights.updated`. None for the weights that the engine started with."""
    state: Literal["serving", "draining", "loading"] = "serving"

    @classmethod
    def read(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            return cls(load=text, weights=Weights(version=0) if text == AT_START else None)

    def is_still(self, before: "WeightLabel") -> bool:
        return self.load == before.load and self.state != "loading"

    def has_caught_up(self, deployment: str, live: Weights | None) -> bool:
        if live is None:
            return True
        is_ours = self.deployment == deployment and self.update is not None
        return is_ours and self.weights is not None and self.weights.rank >= live.rank
