"""JSON as model servers and their clients send it."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

Json = dict[str, Any]
Shape = TypeVar("Shape", bound=BaseModel)


def given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def pick(fields: Mapping[str, Any], *names: str) -> Json:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def as_utf8(text: bytes | str) -> bytes:
    """Text that was cut inside an emoji holds half a surrogate pair, which is JSON but cannot be stored as UTF-8."""
    try:
        return json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
    except RecursionError:
        raise ValueError("it is nested too deep") from None
