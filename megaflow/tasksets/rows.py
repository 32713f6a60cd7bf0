"""Reads a data set file, and hands each row to the data set whose columns it has."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

from pydantic import BaseModel, ValidationError

from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.tasks import Task
from megaflow.tasksets import json_values, parquet
from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.loaded import MAX_INSTRUCTION_BYTES, Loaded
from megaflow.tasksets.selection import TaskCandidate

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
NAME_COLUMNS = ("instance_id", "task_id")
MAX_COLUMNS_SHOWN = 25
IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)

Row = Mapping[str, object]


@dataclass(frozen=True)
class DataSet:
    name: str
    columns: tuple[str, ...]
    """Those that a row must have, in lower case."""
    build: Callable[[Row, Bundler], Task]
    """Raises pydantic's `ValidationError`, or `BadInput`, for a bad row."""


def required_columns(model: type[BaseModel]) -> tuple[str, ...]:
    return tuple(name for name, field in model.model_fields.items() if field.is_required())


def candidates(file: IO[bytes], name: str, data_sets: Sequence[DataSet]) -> Iterator[TaskCandidate]:
    is_parquet = name.lower().endswith(".parquet")
    is_empty = True
    for number, value in parquet.stream(file, name) if is_parquet else json_values.stream(file, name):
        is_empty = False
        source = f"{name}: row {number}" if is_parquet else f"{name}:{number}"
        if not isinstance(value, dict):
            raise BadInput(f"{source}: a row must be a JSON object")
        if _is_a_whole_table(value):
            raise BadInput(f'{source}: this is a table, not a row; from pandas, save it with orient="records"')
        row = _columns(value, source)
        task = next((cell.strip() for column in NAME_COLUMNS if isinstance(cell := row.get(column), str)), None)
        yield TaskCandidate(partial(_build, row, value, source, data_sets), row, task)
    if is_empty:
        raise BadInput(f"{name}: the file has no rows")


def _build(row: Row, original: Row, source: str, data_sets: Sequence[DataSet]) -> Loaded:
    data_set = _recognise(row, source, data_sets)
    bundler = Bundler(source)
    try:
        task = data_set.build(row, bundler)
    except ValidationError as error:
        raise BadInput(f"{source}: {explain(error)}") from error
    except BadInput as error:
        raise BadInput(f"{source}: {str(error).removeprefix(f'{source}: ')}") from error
    if len(task.instruction.encode()) > MAX_INSTRUCTION_BYTES:
        raise BadInput(f"{source}: the instruction is over the limit of {MAX_INSTRUCTION_BYTES >> 10} KiB")
    if (image := task.environment.image) and not IMAGE.fullmatch(image):
        raise BadInput(f"{source}: {image[:200]!r} cannot be an image's name")
    return Loaded(task, source, bundler.archives, original)


def _is_a_whole_table(value: Row) -> bool:
    """As pandas writes one by default: each column is an object of its cells."""
    return len(value) > 1 and all(isinstance(cell, dict) for cell in value.values())


def _columns(value: Row, source: str) -> Row:
    row: dict[str, object] = {}
    for spelling, cell in value.items():
        column = spelling.strip().lower()
        if column in row:
            raise BadInput(f"{source}: the column {column!r} is given twice")
        row[column] = cell
    return row


def _recognise(row: Row, source: str, data_sets: Sequence[DataSet]) -> DataSet:
    """The set that explains the most columns wins. A table of several sets leaves the others' columns empty."""
    if fitting := [data_set for data_set in data_sets if all(map(row.__contains__, data_set.columns))]:
        return min(fitting, key=lambda fit: (sum(row[column] is None for column in fit.columns), -len(fit.columns)))

    missing = {data_set: [column for column in data_set.columns if column not in row] for data_set in data_sets}
    shares = {data_set: len(missing[data_set]) / len(data_set.columns) for data_set in data_sets}
    if (least := min(shares.values())) < 1 / 2:
        needs = (f"a {near.name} row needs {', '.join(missing[near])}" for near in shares if shares[near] == least)
        raise BadInput(f"{source}: {'; '.join(needs)}")

    found = [column[:40] for column in row][:MAX_COLUMNS_SHOWN]
    known = "; ".join(f"{data_set.name} ({', '.join(data_set.columns)})" for data_set in data_sets)
    raise BadInput(f"{source}: no known data set has the columns {found}; known: {known}")
