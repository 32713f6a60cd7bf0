"""A rollout that may be exported, and the reasons why it may not."""

from dataclasses import dataclass
from enum import Enum

from megaflow.bus.backoff import persist
from megaflow.infra.blobs import Blobs
from megaflow.projections.index import RolloutEntry
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.topics import trajectory_key
from megaflow.schemas.trajectories import Trajectory

ENDED = ("graded", "failed", "cancelled")


class Reason(Enum):
    """In the order in which they are tried. Each value completes "left out"."""

    EXTRA_SAMPLE = "as further samples of their tasks"
    NOT_ENDED = "as not ended"
    NOT_GRADED = "as not graded"
    REWARD = "for their reward"
    STOP_REASON = "for their stop reason"
    STEPS = "for having too many steps"
    TOKENS = "for having too many tokens"
    TOKENS_UNKNOWN = "for having no token counts"
    NOT_EXACT = "for having no token ids"
    NO_TURNS = "for having no model turn of their own"
    NO_PATCH = "for having no patch"
    NOT_UTF8 = "for a patch that is not UTF-8"


class LeftOut(Exception):
    def __init__(self, reason: Reason) -> None:
        self.reason = reason


@dataclass
class Candidate:
    entry: RolloutEntry
    blobs: Blobs
    _stored: tuple[bytes, Trajectory] | None = None

    async def trajectory(self) -> Trajectory:
        return (await self.stored())[1]

    async def stored(self) -> tuple[bytes, Trajectory]:
        if self._stored is None:
            key = trajectory_key(self.entry.run, self.entry.id)
            data = await self.blob(key, f": `megaflow replay {self.entry.run} -o DIR` rebuilds it")
            with as_bad_input(self.blobs.locate(key)):
                self._stored = data, Trajectory.model_validate_json(data)
        return self._stored

    async def blob(self, key: str, remedy: str = "") -> bytes:
        if (data := await persist(self.blobs.get, key)) is None:
            raise BadInput(f"{self.blobs.locate(key)} is missing{remedy}")
        return data
