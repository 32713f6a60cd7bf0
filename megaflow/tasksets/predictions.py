"""Reads SWE-bench predictions: JSON Lines, a JSON list, or an object keyed by instance id."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.tasksets import json_values

MAX_BYTES = 512 * 2**20

STRING = r'"(?:[^"\\\n]|\\.)*+"'
OPENS_WITH_AN_OBJECT = re.compile(rf"\s*\{{\s*{STRING}\s*:\s*\{{")
MEMBER = re.compile(rf"\s*[{{,]\s*({STRING})\s*:\s*")


class Prediction(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    instance_id: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    model_patch: str | None


def read(path: Path) -> dict[str, bytes]:
    """Each instance's patch, which is empty if it has none."""
    patches: dict[str, bytes] = {}
    lines: dict[str, int] = {}
    for line, value in _rows(path):
        row = _prediction(value, f"{path}:{line}")
        if row.instance_id in lines:
            raise BadInput(f"{path}:{line}: {row.instance_id!r} has a prediction on line {lines[row.instance_id]} too")
        patch = row.model_patch or ""
        lines[row.instance_id], patches[row.instance_id] = line, patch.encode(errors="replace") * bool(patch.strip())
    if not patches:
        raise BadInput(f"{path}: the file has no predictions")
    return patches


def _prediction(value: object, source: str) -> Prediction:
    if not isinstance(value, dict):
        raise BadInput(f"{source}: a prediction must be a JSON object with instance_id and model_patch")
    with as_bad_input(source):
        return Prediction.model_validate({name.strip().lower(): cell for name, cell in value.items()})


def _rows(path: Path) -> Iterator[tuple[int, object]]:
    with as_bad_input(path):
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path}: over the limit of {MAX_BYTES >> 20} MiB; split it")
        yield from _keyed_rows(path) or json_values.read(path)


def _keyed_rows(path: Path) -> list[tuple[int, object]]:
    """None at all if the file has another form, or is broken in a way that the reader of rows will name."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        members = list(_members(text)) if OPENS_WITH_AN_OBJECT.match(text) else []
    except (ValueError, RecursionError):
        return []
    return [(line, {"instance_id": key} | row if isinstance(row, dict) else row) for line, key, row in members]


def _members(text: str) -> Iterator[tuple[int, str, object]]:
    """One by one, because a parsed object has lost its lines and its repeated keys."""
    line, counted, end = 1, 0, 0
    while member := MEMBER.match(text, end):
        line, counted = line + text.count("\n", counted, member.start(1)), member.start(1)
        key, (value, end) = json.loads(member[1]), json.JSONDecoder().raw_decode(text, member.end())
        if key.lower() == "instance_id":
            raise ValueError("this object is one row")
        yield line, key, value
    if text[end:].strip() != "}":
        raise ValueError("this object is not the whole file")
