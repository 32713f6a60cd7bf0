"""Chooses tasks by filters and a slice, before the work of building them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from megaflow.schemas.errors import BadInput
from megaflow.tasksets.loaded import Loaded

NAME = ""
"""Stands for the task's name among columns."""


@dataclass(frozen=True)
class TaskCandidate:
    build: Callable[[], Loaded]
    columns: Mapping[str, object]
    """In lower case."""
    name: str | None
    """None if only building the task tells."""

    def cell(self, column: str) -> object:
        return (self.name or self.build().task.name) if column == NAME else self.columns.get(column)


def choose(candidates: Iterable[TaskCandidate], filters: Sequence[str], span: str | None) -> Iterator[Loaded]:
    """Filters on one column are alternatives, and each column must match."""
    patterns, bounds = _patterns(filters), _bounds(span)
    unseen = set(patterns) - {NAME}
    read = matched = chosen = 0

    def matching() -> Iterator[TaskCandidate]:
        nonlocal read, matched
        for candidate in candidates:
            read += 1
            unseen.difference_update(candidate.columns)
            if all(_matches(candidate.cell(column), patterns[column]) for column in patterns):
                matched += 1
                yield candidate

    for candidate in islice(matching(), *bounds):
        chosen += 1
        yield candidate.build()
    if matched and not chosen:
        raise BadInput(f"slice: {span} starts past the last of {matched} tasks")
    if read and not chosen:
        cause = f"no row has the column {min(unseen)!r}" if unseen else f"none of {read} tasks matches"
        raise BadInput(f"filters: {', '.join(filters)}: {cause}")


def _matches(cell: object, patterns: Sequence[re.Pattern[str]]) -> bool:
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return cell is not None and any(pattern.search(text) for pattern in patterns)


def _patterns(filters: Sequence[str]) -> dict[str, list[re.Pattern[str]]]:
    patterns: dict[str, list[re.Pattern[str]]] = {}
    for text in filters:
        named = re.fullmatch(r"\s*(\w+)\s*=\s*(.*)", text, re.DOTALL)
        column, pattern = (named[1].lower(), named[2]) if named else (NAME, text)
        try:
            patterns.setdefault(column, []).append(re.compile(pattern))
        except (re.error, OverflowError) as error:
            raise BadInput(f"filters: {pattern!r} is not a regular expression: {error}") from None
    return patterns


def _bounds(span: str | None) -> tuple[int, int | None, int]:
    if not isinstance(span, str | None):
        raise BadInput(f"slice: {span!r} must be text, such as '0:10'")
    match = re.fullmatch(r"(\d{0,15}):(\d{0,15})(?::(\d{0,15}))?", ":" if span is None else span.replace(" ", ""))
    if not match:
        raise BadInput(f"slice: {span!r} must be START:STOP or START:STOP:STEP, none negative, such as 0:10")
    start, stop, step = int(match[1] or 0), int(match[2]) if match[2] else None, int(match[3] or 1)
    if not step or (stop is not None and stop <= start):
        raise BadInput(f"slice: {span} chooses nothing")
    return start, stop, step
