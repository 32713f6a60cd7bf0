"""A run written out for other tools. Each format is a module here, and this is what they have in common."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from megaflow.exports.candidates import Candidate, LeftOut, Reason
from megaflow.projections.monitor import Monitor

Piece = TypeVar("Piece")

Counts = dict[Reason, int]


class Format(ABC, Generic[Piece]):
    """Several rollouts are read at a time, and written one by one in their order."""

    statuses: ClassVar[tuple[str, ...]] = ("graded",)
    is_folder: ClassVar[bool] = False
    first_sample_only: ClassVar[bool] = False

    def __init__(self, monitor: Monitor, run: str) -> None:
        self.monitor = monitor
        self.run = run

    @abstractmethod
    async def open(self, path: Path, stack: ExitStack) -> None:
        """Closing `stack` completes what is at `path`. Its folder is for scratch files too."""

    @abstractmethod
    async def read(self, candidate: Candidate) -> Piece:
        """Raise `LeftOut` if the format has no use for this rollout."""

    @abstractmethod
    def write(self, piece: Piece) -> None: ...

    def totals(self, rollouts: int, left_out: Counts) -> dict[str, Any]:
        """Its own fields of the summary."""
        return {}

    def describe(self, rollouts: int) -> str:
        return f"{rollouts} rollouts"

    def admit(self, candidate: Candidate) -> None:
        if candidate.entry.status not in self.statuses:
            raise LeftOut(Reason.NOT_ENDED if "failed" in self.statuses else Reason.NOT_GRADED)
