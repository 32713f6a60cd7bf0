"""What an image's name stands for. This is a stored format."""

import hashlib
import os
from typing import Annotated, Any, Literal

from pydantic import Field

from megaflow.schemas.base import Data
from megaflow.schemas.rollouts import digest

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)
MOST_LAYERS = 127

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class Record(Data):
    id: Digest
    name: str
    """With its digest, or else the id."""
    source: Literal["registry", "engine", "archive", "build"]
    config: dict[str, Any]
    """Docker's `Config`."""
    layers: list[Digest] = Field(max_length=MOST_LAYERS)
    """The digests of their plain tar files, lowest first."""
    bases: dict[str, str] = {}
    """For a built image, the `fingerprint` of each image that its Dockerfile names."""

    @property
    def fingerprint(self) -> str:
        """Unlike the id, it is the same from every source."""
        return digest([self.layers, {key: value for key, value in self.config.items() if value}])


def file_name(name: str) -> str:
    """That of the name's record, for machines like this one."""
    return f"{hashlib.sha256(name.encode()).hexdigest()[:32]}-{ARCHITECTURE}"
