"""Writes the topics' AsyncAPI document, and the JSON Schema that it refers to, into the folder that it is given."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml
from faststream.kafka import KafkaBroker
from faststream.specification import AsyncAPI

from docs.hooks.json_schema import DEFINITIONS, event_schema
from megaflow.bus import Topic
from megaflow.bus.stream import STANDING_TOPICS
from megaflow.events import EventRouter
from megaflow.schemas.catalog import CHANNELS, REQUESTS, WRITABLE, channel_name, is_stable
from megaflow.schemas.envelope import FORMAT
from megaflow.schemas.events import Payload
from megaflow.schemas.topics import DEFAULT_QUEUE

DOCUMENT = "asyncapi.yaml"
SCHEMA = "events.schema.json"
WIDTH = 200

ABOUT = (
    "Every step of every rollout, as CloudEvents in JSON. Clients may write what MegaFlow receives. "
    "With a bus URL that ends in /PREFIX, each topic's name starts with PREFIX and a dot."
)
TAGS = {"stable": "Later releases keep it, and may add fields.", "internal": "Any release may change it."}


def files() -> dict[str, str]:
    text = yaml.safe_dump(document(), sort_keys=False, default_flow_style=None, width=WIDTH)
    return {DOCUMENT: f"# Written by `make schemas`.\n{text}", SCHEMA: _json(event_schema()) + "\n"}


def document() -> dict[str, Any]:
    """FastStream describes the application. It knows one message for a channel and no settings, so those are added."""
    about = AsyncAPI(_broker(), title="MegaFlow", version=str(FORMAT), description=ABOUT)
    made = about.to_specification().to_jsonable()
    channels, operations = {}, {}
    for topic in STANDING_TOPICS:  # FastStream's own order changes from run to run.
        name = channel_name(topic.name)
        channels[_id(name)] = made["channels"][_id(name)] | _details(name, topic)
        operations |= _operations(name, made["operations"][_id(name)])
    tags = {name: {"name": name, "description": text} for name, text in TAGS.items()}
    return made | {"channels": channels, "operations": operations, "components": {"tags": tags}}


def _broker() -> KafkaBroker:
    """It is only described, and never connects."""
    router = EventRouter()
    for name, channel in CHANNELS.items():
        router.publisher(name, title=_id(name), description=channel.about)
    return KafkaBroker("127.0.0.1:9092", routers=[router])


def _id(name: str) -> str:
    return name.partition(".")[0]


def _details(name: str, topic: Topic) -> dict[str, Any]:
    configuration = {
        "cleanup.policy": ["compact" if topic.compacted else "delete"],
        "retention.ms": round(topic.retention * 1000) if topic.retention else -1,
    }
    return {
        **({"parameters": {"queue": {"default": DEFAULT_QUEUE}}} if name == REQUESTS else {}),
        "bindings": {"kafka": ({} if topic.keyed else {"partitions": 1}) | {"topicConfiguration": configuration}},
        "messages": {payload.type: _message(name, payload) for payload in CHANNELS[name].payloads},
    }


def _message(name: str, payload: type[Payload]) -> dict[str, Any]:
    return {
        "summary": payload.__doc__,
        "tags": [{"$ref": "#/components/tags/" + ("stable" if is_stable(name, payload) else "internal")}],
        "payload": {"$ref": f"./{SCHEMA}{DEFINITIONS}{payload.type}"},
        "bindings": {"kafka": {"key": {"type": "string", "description": CHANNELS[name].key}}},
    }


def _operations(name: str, send: dict[str, Any]) -> dict[str, Any]:
    del send["messages"]  # An operation that lists none has all of its channel's.
    channel, operations = send["channel"]["$ref"], {f"send-{_id(name)}": send}
    if messages := [{"$ref": f"{channel}/messages/{it.type}"} for it in CHANNELS[name].payloads if it in WRITABLE]:
        operations[f"receive-{_id(name)}"] = {"action": "receive", "channel": {"$ref": channel}, "messages": messages}
    return operations


def _json(value: Any, indent: str = "") -> str:
    """What fits on a line stays on one, so that a field is a line to read and to compare."""
    line, inner = json.dumps(value), indent + "  "
    if len(line) <= WIDTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _json(item, inner) for item in value) + f"\n{indent}]"
    members = (f"{inner}{json.dumps(key)}: {_json(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


if __name__ == "__main__":
    for file, content in files().items():
        Path(sys.argv[1], file).write_text(content)
