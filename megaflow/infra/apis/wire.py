"""What the APIs share on the wire: JSON bodies, server-sent events and the `megaflow` object."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, ValidationError
from pydantic_core import core_schema, from_json, to_json

from megaflow.infra.apis import BadRequest
from megaflow.infra.json_bodies import Json, Shape, as_utf8, given
from megaflow.schemas.errors import explain
from megaflow.schemas.models import Reply

MaxTokens = Annotated[int, Field(ge=1, le=10**9)]


class ApiRequest(BaseModel):
    """The fields that both makers' requests have."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str = Field(min_length=1, max_length=300)
    stream: bool | None = None
    max_tokens: MaxTokens | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = None


def text_or(shape: Any) -> GetPydanticSchema:
    """Takes a string or `shape`. A plain union would bury the wrong field under an error for each of its members."""
    return GetPydanticSchema(
        lambda _, schema_of: core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if isinstance(value, str) else validate(value), schema_of(shape)
        )
    )


def parse(body: bytes, shape: type[Shape]) -> Shape:
    try:
        fields = load(body)
    except ValueError as error:
        raise BadRequest(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadRequest(400, "the body must be a JSON object")
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        raise BadRequest(400, explain(error)[:1000]) from None


def load(text: bytes | str) -> Any:
    """Raise `ValueError` for what is not JSON, or is nested more than 200 deep."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return from_json(as_utf8(text), allow_inf_nan=False)


def frame(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def tool_calls_of(reply: Reply) -> list[Json]:
    """As Chat Completions writes them."""
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | given({"extra_content": call.extra_content})
        for call in reply.tool_calls
    ]


def provenance(reply: Reply) -> Json:
    """Which weights sampled a reply and, if the engine says, which tokens."""
    fields: Json = {"weights": reply.weights}
    if tokens := reply.tokens:
        fields |= {"output_ids": tokens.output_ids, "logprobs": tokens.logprobs, "logprobs_kind": tokens.logprobs_kind}
    return {"megaflow": fields}
