"""What the APIs share on the wire: JSON bodies, server-sent events and the `megaflow` object."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, ValidationError
from pydantic_core import core_schema, from_json, to_json

from megaflow.infra.apis import BadRequest
from megaflow.schemas.errors import explain
from megaflow.schemas.models import Reply

Json = dict[str, Any]
MaxTokens = Annotated[int, Field(ge=1, le=10**9)]
Shape = TypeVar("Shape", bound=BaseModel)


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
        # JavaScript clients cut long output inside an emoji, and half a surrogate pair cannot be stored as UTF-8.
        try:
            mended = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        except RecursionError:
            raise ValueError("it is nested too deep") from None
        return from_json(mended, allow_inf_nan=False)


def given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def frame(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


def provenance(reply: Reply) -> Json:
    """Which weights sampled a reply and, if the engine says, which tokens."""
    fields: Json = {"weights": reply.weights}
    if tokens := reply.tokens:
        fields |= {"output_ids": tokens.output_ids, "logprobs": tokens.logprobs, "logprobs_kind": tokens.logprobs_kind}
    return {"megaflow": fields}
