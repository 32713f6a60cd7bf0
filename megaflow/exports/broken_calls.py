"""Takes the tool calls that a model broke out of a conversation, since a trainer may learn from every turn of it."""

import json
from collections.abc import Collection

from pydantic_core import from_json

from megaflow.domain.rollout.prompts import Json


def arguments_of(text: str) -> Json | None:
    """None unless they are a JSON object."""
    try:
        is_object = isinstance(from_json(text := text.strip() or "{}", allow_inf_nan=False), dict)
    except ValueError:
        return None
    return json.loads(text, parse_int=_loadable) if is_object else None


def _loadable(digits: str) -> int | str:
    """One number past 64 bits makes `datasets` misread the whole file."""
    return number if abs(number := int(digits)) < 2**63 else digits


def without_broken_calls(messages: list[Json], tools: list[Json], unreadable: Collection[str]) -> list[Json]:
    """Their results go too, and so does a turn that has no other call.

    `unreadable` are the ids of calls that were no JSON object, which a later prompt shows with stand-in arguments.
    """
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    kept: list[Json] = []
    unanswered: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            sound = [call for call in calls if _is_sound(call, schemas, unreadable)]
            unanswered = [call["id"] for call in sound]
            if sound:
                kept.append(message | {"tool_calls": sound})
        elif message["role"] == "tool":
            if message["tool_call_id"] in unanswered:
                unanswered.remove(message["tool_call_id"])
                kept.append(message)
        elif not (tools and message["role"] == "assistant" and "<tool_call>" in message["content"]):
            kept.append(message)  # A server leaves a call that it could not parse in the text.
    return kept


def _is_sound(call: Json, schemas: dict[str, Json], unreadable: Collection[str]) -> bool:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if arguments is None or (call["id"] in unreadable and arguments.keys() <= {"malformed_arguments"}):
        return False
    if name not in schemas:
        return not schemas

    properties, required = schemas[name].get("properties"), schemas[name].get("required")
    texts = {
        key
        for key, schema in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(schema, dict) and schema.get("type") == "string"
    }
    has_required = not isinstance(required, list) or all(arguments.get(str(key)) is not None for key in required)
    return has_required and all(isinstance(arguments.get(key), str | None) for key in texts)
