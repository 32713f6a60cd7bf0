"""A sandbox at one moment: what has changed in it since its image, in the blob store."""

from typing import Annotated

from pydantic import Field

from megaflow.schemas.base import Data

LISTED_PATHS = 20


class Checkpoint(Data):
    base: str
    """The kind of sandbox and the image that it can be restored on."""
    layers: list[Annotated[str, Field(pattern=r"^runs/")]] = Field(min_length=1)
    """The blob keys of gzipped tar files, to be unpacked in this order."""
    size: int = 0
    """The bytes of all files that differ from the image."""
    changes: int = 0
    """How many files were written or removed since the checkpoint before it."""
    written: list[str] = []
    """The first few of those that were written. The last layer lists all."""
    removed: list[str] = []
    """The first few of those that were removed."""
    processes: list[str] = []
    """The command lines of what was running, which a restore starts again."""
    obstacle: str | None = None
    """Why it cannot be restored, although its files can be read."""

    @property
    def kind(self) -> str:
        """Of the sandbox that it was taken in."""
        return self.base.partition(" ")[0].removesuffix(",")
