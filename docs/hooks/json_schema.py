"""One JSON Schema for all events, made from their models. It is in draft 7, the one that AsyncAPI's tools read."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from docs.hooks.reference import field_docstrings
from megaflow.schemas.envelope import Envelope
from megaflow.schemas.events import PAYLOADS, Payload
from megaflow.schemas.rollouts import Cause, StopReason

DEFINITIONS = "#/definitions/"


class Event(Envelope):
    """CloudEvents' attributes. MegaFlow writes all of them, and another client needs to give only `type` and `data`."""

    specversion: str = "1.0"


def event_schema() -> dict[str, Any]:
    """Each type is a definition under its own name, and so is the model of its data."""
    adapters = [TypeAdapter[Any](it) for it in (Event, Cause, StopReason, *PAYLOADS.values())]
    _, models = TypeAdapter.json_schemas(
        [(number, "validation", adapter) for number, adapter in enumerate(adapters)],
        ref_template=DEFINITIONS + "{model}",
        union_format="primitive_type_array",
        schema_generator=_Draft7,
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `make schemas`.",
        "title": "A MegaFlow event",
        "allOf": [_ref(Event.__name__), *map(_if_of_type, PAYLOADS)],
        "definitions": {name: _event_of(payload) for name, payload in PAYLOADS.items()} | models["$defs"],
    }


def _ref(name: str) -> dict[str, str]:
    return {"$ref": DEFINITIONS + name}


def _if_of_type(name: str) -> dict[str, Any]:
    """Unlike `oneOf`, this lets unknown types pass, and a validator names the field that is wrong."""
    return {"if": {"required": ["type"], "properties": {"type": {"const": name}}}, "then": _ref(name)}


def _event_of(payload: type[Payload]) -> dict[str, Any]:
    data = _ref(payload.__name__)
    own = {"type": {"const": payload.type}, "data": data, "abridged": {"anyOf": [data, {"type": "null"}]}}
    by_reference = {"required": ["dataref"], "properties": {"dataref": {"type": "string"}}}
    return {"allOf": [_ref(Event.__name__)], "properties": own, "anyOf": [{"required": ["data"]}, by_reference]}


class _Draft7(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        for name, text in field_docstrings(schema["cls"]).items():
            if name in made["properties"]:
                made["properties"][name].setdefault("description", " ".join(text.split()))
        return made

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        made = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in made.items()}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """Pydantic refuses a key that misses its pattern, and its schema would let one pass."""
        made = super().dict_schema(schema)
        return made | {"additionalProperties": False} if "patternProperties" in made else made

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value
