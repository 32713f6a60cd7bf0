"""The files that a step changed, read from its checkpoints."""

from collections.abc import Iterable
from typing import NamedTuple

from megaflow.infra.blobs import Blobs
from megaflow.infra.checkpoints.recorder import ChangedPaths, read_changes
from megaflow.schemas.checkpoints import Checkpoint


class ChangedFile(NamedTuple):
    path: str
    change: str
    """`written` or `removed`. A removed folder stands for all that was in it."""


def listed_files(taken: Iterable[Checkpoint]) -> list[ChangedFile]:
    """The first few, which their events hold."""
    return _merged(ChangedPaths(it.written, it.removed) for it in taken)


async def all_files(blobs: Blobs, taken: Iterable[Checkpoint]) -> list[ChangedFile]:
    """Raises `NoCheckpoint`."""
    return _merged([await read_changes(blobs, it) for it in taken])


def _merged(actions: Iterable[ChangedPaths]) -> list[ChangedFile]:
    changes: dict[str, str] = {}
    for written, removed in actions:
        changes |= dict.fromkeys(removed, "removed") | dict.fromkeys(written, "written")
    return [ChangedFile(*it) for it in sorted(changes.items())]
