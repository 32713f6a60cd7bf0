"""A task fresh from its source, with the archives that must be stored before it travels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from megaflow.infra.spool import Content
from megaflow.schemas.tasks import Task

MAX_INSTRUCTION_BYTES = 256 * 2**10
"""An instruction travels inside the request, and a Kafka message holds 1 MB."""


@dataclass(frozen=True)
class Loaded:
    """Users know it as `megaflow.LoadedTask`, of which only `name` is public."""

    task: Task
    source: str
    """The task's folder, or where its row is."""
    archives: Mapping[str, Callable[[], Content]]
    """For each `Archive.key` in the task, a function that makes the tar file. It reads the disk, so it blocks."""
    row: Mapping[str, object] | None = None
    """The columns as they were read, or None for a folder."""

    @property
    def name(self) -> str:
        return self.task.name
