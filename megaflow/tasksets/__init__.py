"""Turns what a user names as TASKS into portable tasks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import EntryPoint, entry_points
from itertools import chain
from pathlib import Path

from megaflow.infra.scratch import scratch
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.tasksets import (
    harbor,
    hub,
    humanevalfix,
    multiswe,
    rows,
    selection,
    swebench,
    sweflow,
    swesmith,
)
from megaflow.tasksets.loaded import Loaded
from megaflow.tasksets.selection import TaskCandidate

__all__ = ["Loaded", "load"]

EXAMPLES = Path(__file__).parents[1] / "examples"
DATA_SETS = [humanevalfix.DATA_SET, *swebench.DATA_SETS, swesmith.DATA_SET, multiswe.DATA_SET, sweflow.DATA_SET]


def load(sources: Sequence[str], filters: Sequence[str] = (), slice: str | None = None) -> Iterator[Loaded]:
    """Yield tasks in order, reading only as far as asked: `BadInput` may come after some good tasks."""
    try:
        yield from _distinct(selection.choose(chain.from_iterable(map(_candidates, sources)), filters, slice))
    except BadInput as error:
        # Paths and keys are quoted in messages, and may hold line breaks.
        raise BadInput(" ".join(str(error).splitlines())) from error


def _data_sets() -> list[rows.DataSet]:
    return [*DATA_SETS, *map(_plugged_in, entry_points(group="megaflow.data_sets"))]


def _plugged_in(plugin: EntryPoint) -> rows.DataSet:
    try:
        data_set: rows.DataSet = plugin.load()
    except (ImportError, AttributeError) as error:
        raise BadInput(f"the task set plug-in {plugin.value} does not load ({error}): mend or uninstall it") from error
    return data_set


def _distinct(tasks: Iterable[Loaded]) -> Iterator[Loaded]:
    with scratch("CREATE TABLE seen (name TEXT PRIMARY KEY, source BLOB) WITHOUT ROWID") as seen:
        for loaded in tasks:
            name, source = loaded.name, os.fsencode(loaded.source)
            if not seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (name, source)).rowcount:
                (first,) = seen.execute("SELECT source FROM seen WHERE name = ?", (name,)).fetchone()
                raise BadInput(f"two tasks are named {name!r}: {os.fsdecode(first)} and {loaded.source}")
            yield loaded


def _candidates(source: str) -> Iterator[TaskCandidate]:
    with as_bad_input(source):
        if source.lower() == "examples":  # First, since many repositories have a folder of that name, as ours does.
            yield from _on_disk(EXAMPLES)
        elif source and Path(source).exists():
            yield from _on_disk(Path(source))
        elif hub.PREFIX.match(source):
            yield from hub.candidates(source, _data_sets())
        else:
            hint = f"; for a Hugging Face data set, write hf:{source}" if hub.is_bare_name(source) else ""
            raise BadInput(f"{source or repr(source)}: no such file or folder{hint}")


def _on_disk(path: Path) -> Iterator[TaskCandidate]:
    if path.is_dir():
        yield from harbor.candidates(path)
    elif path.suffix.lower() in rows.SUFFIXES:
        with path.open("rb") as file:
            yield from rows.candidates(file, str(path), _data_sets())
    else:
        raise BadInput(f"{path}: give a Harbor task folder, a folder of them, or a .parquet, .jsonl or .json file")
