"""Anthropic's Messages, as clients call it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from megaflow.infra.apis import BadRequest, ClientRequest, Problem, is_overflow, message_of, status_of
from megaflow.infra.apis.blocks import AnthropicMessage, Part, blocks_of, marker, messages_of
from megaflow.infra.apis.wire import ApiRequest, frame, parse, provenance, text_or
from megaflow.infra.json_bodies import Json, given
from megaflow.schemas.models import Prompt, Reply, Sampling, Usage

OVERFLOW = "prompt is too long: it does not fit this model's context window"
"""Claude Code and LiteLLM look for its first four words."""

BYTES_PER_TOKEN = 4
IMAGE_TOKENS = 1600
TOOL_FIELDS = frozenset({"type", "name", "description", "input_schema", "strict", "cache_control"})
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


@with_config(ConfigDict(extra="allow"))
class AnthropicTool(TypedDict, total=False):
    type: str | None
    name: str
    description: str | None
    input_schema: Json


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


def _checked(tool: Json) -> Json:
    if tool.get("type") in (None, "custom") and not {"name", "input_schema"} <= tool.keys():
        raise ValueError("name and input_schema are required")
    return given(tool)


class MessagesRequest(ApiRequest):
    model_config = ConfigDict(extra="allow")

    messages: list[AnthropicMessage] = Field(min_length=1)
    system: Annotated[Any, text_or(list[Part] | None)] = None
    tools: list[Annotated[AnthropicTool, AfterValidator(_checked)]] | None = None
    tool_choice: ToolChoice | None = None
    stop_sequences: list[str] | None = None


class AnthropicApi:
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def read(self, body: bytes, headers: Mapping[str, str]) -> ClientRequest:
        request = parse(body, MessagesRequest)
        if request.max_tokens is None:
            raise BadRequest(400, "max_tokens: Field required")

        asked = Sampling(
            temperature=request.temperature,
            top_p=request.top_p,
            max_tokens=request.max_tokens,
            extra_body=given({"top_k": request.top_k}),
        )
        betas = headers.get("anthropic-beta", "").replace(",", " ").split()
        return ClientRequest(request.model, _prompt(request, betas), asked, bool(request.stream))

    def count_tokens(self, body: bytes) -> bytes:
        """An estimate from the prompt's size, with no tokenizer."""
        prompt = _prompt(parse(body, MessagesRequest), [])
        lists = [message["content"] for message in prompt.messages if isinstance(message["content"], list)]
        images = [part for parts in lists for part in parts if part["type"] == "image_url"]
        size = len(to_json([prompt.messages, prompt.tools])) - len(to_json(images))
        return to_json({"input_tokens": size // BYTES_PER_TOKEN + IMAGE_TOKENS * len(images)})

    def response(self, ask: ClientRequest, reply: Reply) -> bytes:
        return to_json(_message(ask, reply) | provenance(reply))

    def frames(self, ask: ClientRequest, reply: Reply) -> list[bytes]:
        message = _message(ask, reply)
        usage = message["usage"] | {"output_tokens": 0}
        opening: Json = message | {"content": [], "stop_reason": None, "usage": usage}
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        return [
            _event("message_start", message=opening),
            *(event for index, block in enumerate(message["content"]) for event in _block_events(index, block)),
            _event("message_delta", delta=ending, usage=message["usage"], **provenance(reply)),
            _event("message_stop"),
        ]

    def error(self, problem: Problem) -> bytes:
        return to_json({"type": "error", "error": _error(problem)})

    def error_frame(self, problem: Problem) -> bytes:
        return _event("error", error=_error(problem))


def _prompt(request: MessagesRequest, betas: list[str]) -> Prompt:
    messages = messages_of("system", request.system) if request.system else []
    for turn in request.messages:
        messages += messages_of(turn["role"], turn["content"])

    tools: list[Any] = request.tools or []
    own = given({**(request.model_extra or {}), "betas": betas or None})
    if any("input_schema" not in tool or tool.keys() - TOOL_FIELDS for tool in tools):
        # Chat Completions has no form for Anthropic's built-in tools, or for fields such as `defer_loading`.
        own["tools"] = tools

    options = {"stop": request.stop_sequences or None, **_choice(request.tool_choice), "anthropic": own or None}
    functions = [_function(tool) for tool in tools if "input_schema" in tool]
    return Prompt(messages=messages, tools=functions, options=given(options))


def _function(tool: Json) -> Json:
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": tool["input_schema"],
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": given(function), **marker(tool)}


def _choice(choice: ToolChoice | None) -> Json:
    if choice is None:
        return {}
    if choice.type == "tool" and not choice.name:
        raise BadRequest(400, "tool_choice.name: Field required")
    return {
        "tool_choice": TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }


def _message(ask: ClientRequest, reply: Reply) -> Json:
    return {
        "id": f"msg_{uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": ask.model,
        "content": blocks_of(reply),
        "stop_reason": STOP_REASONS.get(reply.finish_reason or "", "tool_use" if reply.tool_calls else "end_turn"),
        "stop_sequence": None,
        "usage": _usage(reply.usage),
    }


def _usage(usage: Usage) -> Json:
    read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    return {
        "input_tokens": max((usage.prompt_tokens or 0) - read - written, 0),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": usage.completion_tokens or 0,
    }


def _block_events(index: int, block: Json) -> list[bytes]:
    """A block starts empty, since clients build it from the deltas alone."""
    empty: Json = {}
    deltas: list[Json] = []
    if block["type"] == "text":
        empty, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    elif block["type"] == "tool_use":
        empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": to_json(block["input"]).decode()}]
    elif block["type"] == "thinking":
        empty = {"thinking": "", "signature": ""}
        deltas = [{"type": f"{name}_delta", name: block.get(name, "")} for name in empty]

    return [
        _event("content_block_start", index=index, content_block=block | empty),
        *(_event("content_block_delta", index=index, delta=delta) for delta in deltas),
        _event("content_block_stop", index=index),
    ]


def _event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + frame({"type": kind, **fields})


def _error(problem: Problem) -> Json:
    message = OVERFLOW if is_overflow(problem) else message_of(problem)
    return {"type": ERROR_TYPES.get(status_of(problem), "api_error"), "message": message}
