"""The forms in which a trainer may name tasks."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from megaflow import tasksets
from megaflow.schemas.errors import BadInput
from megaflow.tasksets import Loaded

LoadedTask = Loaded
Source = str | os.PathLike[str]
Tasks = Source | Loaded | Iterable[Source | Loaded]


def load_tasks(*paths: Source, filters: Sequence[str] = (), slice: str | None = None) -> list[Loaded]:
    """Read what `megaflow run` takes as TASKS."""
    if wrong := [it for it in paths if not isinstance(it, str | os.PathLike)]:
        raise BadInput(f"a task is a path, or one that `load_tasks` gave, and not a {type(wrong[0]).__name__}")
    patterns = [filters] if isinstance(filters, str) else filters
    named = [it if isinstance(it, str) else str(Path(it).absolute()) for it in paths]  # A Path drops a leading ./
    return list(tasksets.load(named, patterns, slice))


def as_loaded(tasks: Tasks, filters: Sequence[str] = (), slice: str | None = None) -> list[Loaded]:
    """It reads the disk, so it blocks. `filters` and `slice` choose among those that are given as paths."""
    given = list(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    found = [it for it in given if isinstance(it, Loaded)]
    if sources := [it for it in given if not isinstance(it, Loaded)]:
        found += load_tasks(*sources, filters=filters, slice=slice)
    for name, count in Counter(it.name for it in found).most_common(1):
        if count > 1:
            raise BadInput(f"two tasks are named {name!r}: to sample one again, add it under another group")
    return found
