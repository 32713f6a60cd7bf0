"""A rollout's raw events, as JSON: whole for a download, and shortened for a page."""

import json
from typing import Any, NamedTuple

from megaflow.bus import Record
from megaflow.bus.stream import Delivery

NUMBERS_SHOWN = 8
STRING_LENGTH = 1000
EVENT_LENGTH = 12_000
IN_GIST = ("attempt", "sandbox", "stage", "step", "action", "host", "cause", "reward", "stop_reason", "command")


class EventRow(NamedTuple):
    record: Record
    type: str
    time: str
    gist: dict[str, str]
    json: str
    problem: str | None


def whole(delivery: Delivery) -> Any:
    """As it is on the bus, but with the data that a large one keeps in the blob store."""
    record, event, problem = delivery
    try:
        value = json.loads(record.value)
    except (ValueError, RecursionError):
        return {"unreadable": record.value.decode(errors="replace")}
    if event and not problem and isinstance(value, dict) and value.get("dataref"):
        value["data"] = event.data.model_dump(mode="json")
    return value


def row(delivery: Delivery) -> EventRow:
    record, event, problem = delivery
    fields = dict(event.data) if event else {}
    gist = {name: str(fields[name])[:200] for name in IN_GIST if fields.get(name) is not None}
    value = _shortened(whole(delivery))
    envelope = value if isinstance(value, dict) else {}
    text = json.dumps(value, indent=2, ensure_ascii=False)
    kind, time = str(envelope.get("type", "no event"))[:100], str(envelope.get("time"))
    return EventRow(record, kind, time, gist, _clipped(text, EVENT_LENGTH), problem)


def _shortened(value: Any, depth: int = 50) -> Any:
    match value:
        case list() | dict() if not depth:
            return "…"
        case [int() | float(), *_] if len(value) > NUMBERS_SHOWN:
            return f"[{', '.join(map(str, value[:NUMBERS_SHOWN]))}, … {len(value):,} in all]"
        case list():
            return [_shortened(item, depth - 1) for item in value]
        case dict():
            return {name: _shortened(item, depth - 1) for name, item in value.items()}
        case str():
            return _clipped(value, STRING_LENGTH)
    return value


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}… {len(text) - length:,} more characters"
