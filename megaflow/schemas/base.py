"""The model and the field types that all stored data builds on."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
"""A run or a queue. It is safe in a path, a URL and a topic's name."""

Seconds = Annotated[float, Field(gt=0, le=30 * 24 * 3600)]

Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]

Count = Annotated[int, Field(ge=1, le=10**7)]

SandboxKind = Annotated[str, Field(pattern=NAME_PATTERN)]
"""The name of a kind of sandbox: `docker`, `local`, or a plug-in's."""


class Data(BaseModel):
    """Immutable, and deaf to unknown fields so that an older reader can take a newer writer's events."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Section(BaseModel):
    """A table of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True)
