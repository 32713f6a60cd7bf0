"""OpenAI's Chat Completions, as clients call it."""

import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, Required
from uuid import uuid4

from pydantic import AfterValidator, Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from megaflow.infra.apis import ClientRequest, Problem, is_overflow, message_of, status_of
from megaflow.infra.apis.wire import ApiRequest, MaxTokens, frame, parse, provenance, text_or, tool_calls_of
from megaflow.infra.json_bodies import Json, given
from megaflow.schemas.models import Prompt, Reply, Sampling, Usage

OVERFLOW = "This model's maximum context length is exceeded. Please reduce the length of the messages."
"""LiteLLM looks for its first six words. It has no figures, since LiteLLM takes a 429 among them for a rate limit."""

KNOBS = ("top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty")
CODES = {401: "invalid_api_key", 404: "model_not_found", 413: "request_too_large", 429: "rate_limit_exceeded"}


class Cacheable(TypedDict):
    cache_control: NotRequired[Json | None]


class TextPart(Cacheable):
    type: Literal["text"]
    text: str


class Url(TypedDict):
    url: str
    detail: NotRequired[str | None]


class ImagePart(Cacheable):
    type: Literal["image_url"]
    image_url: Url


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ChatToolCall(Cacheable):
    id: str
    type: Annotated[Literal["function"], Field(default="function")]
    function: FunctionCall
    extra_content: NotRequired[Json | None]


Part = Annotated[TextPart | ImagePart, Field(discriminator="type"), AfterValidator(given)]


class ChatMessage(Cacheable, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: Annotated[Any, text_or(list[Part] | None)]
    name: str | None
    tool_calls: list[Annotated[ChatToolCall, AfterValidator(given)]] | None
    tool_call_id: str | None
    is_error: bool | None
    reasoning: str | None
    reasoning_content: str | None
    thinking_blocks: list[Json] | None
    extra_content: Json | None
    reasoning_details: list[Json] | None
    thinking_chunks: list[Json] | None


class FunctionDefinition(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]
    strict: NotRequired[bool | None]


class ChatTool(Cacheable):
    type: Literal["function"]
    function: Annotated[FunctionDefinition, AfterValidator(given)]


class StreamOptions(TypedDict, total=False):
    include_usage: bool | None


def _tidied(sent: Json) -> Json:
    message = given(sent)
    if message["role"] != "assistant" and "content" not in message:
        raise ValueError("content is required")
    if message["role"] == "tool" and "tool_call_id" not in message:
        raise ValueError("tool_call_id is required")
    if message["role"] == "developer":
        message["role"] = "system"
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    message.setdefault("content", "")
    return message


class ChatRequest(ApiRequest):
    """Fields that are not named here, at any level, are dropped."""

    messages: list[Annotated[ChatMessage, AfterValidator(_tidied)]] = Field(min_length=1)
    tools: list[Annotated[ChatTool, AfterValidator(given)]] | None = None
    tool_choice: Annotated[Any, text_or(Json | None)] = None
    parallel_tool_calls: bool | None = None
    stop: Annotated[Any, text_or(list[str] | None)] = None
    response_format: Json | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    max_completion_tokens: MaxTokens | None = None
    reasoning_effort: str | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None


class OpenAIApi:
    keep_alive = b": keep-alive\n\n"

    def read(self, body: bytes, headers: Mapping[str, str]) -> ClientRequest:
        request = parse(body, ChatRequest)
        streams_usage = bool(request.stream_options and request.stream_options.get("include_usage"))
        return ClientRequest(request.model, _prompt(request), _asked(request), bool(request.stream), streams_usage)

    def response(self, ask: ClientRequest, reply: Reply) -> bytes:
        choices = _choices("message", _message(reply), _finish_reason(reply))
        return to_json(_head(ask, "chat.completion") | choices | {"usage": _usage(reply.usage)} | provenance(reply))

    def frames(self, ask: ClientRequest, reply: Reply) -> list[bytes]:
        message = _message(reply)
        opening = {"role": message.pop("role"), "content": "" if reply.content else None}
        calls = [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.pop("tool_calls", ()))]
        deltas = [opening, *({name: value} for name, value in message.items() if value), *calls]

        chunks = [*(_choices("delta", delta) for delta in deltas), _choices("delta", {}, _finish_reason(reply))]
        if ask.streams_usage:
            chunks.append({"choices": [], "usage": _usage(reply.usage)})
        chunks[-1] |= provenance(reply)

        head = _head(ask, "chat.completion.chunk")
        return [*(frame(head | chunk) for chunk in chunks), b"data: [DONE]\n\n"]

    def error(self, problem: Problem) -> bytes:
        return to_json(_error(problem))

    def error_frame(self, problem: Problem) -> bytes:
        return frame(_error(problem))


def _prompt(request: ChatRequest) -> Prompt:
    options = {
        "stop": ([request.stop] if request.stop and isinstance(request.stop, str) else request.stop) or None,
        "tool_choice": request.tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls,
        "response_format": request.response_format,
    }
    return Prompt.model_validate(
        {"messages": request.messages, "tools": request.tools or [], "options": given(options)}
    )


def _asked(request: ChatRequest) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_p=request.top_p,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        reasoning_effort=request.reasoning_effort,
        extra_body=given({name: getattr(request, name) for name in KNOBS}),
    )


def _head(ask: ClientRequest, kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid4().hex}", "object": kind, "created": int(time.time()), "model": ask.model}


def _choices(key: str, message: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, key: message, "logprobs": None, "finish_reason": finish_reason}]}


def _message(reply: Reply) -> Json:
    calls = tool_calls_of(reply)
    reasoning = {
        reply.reasoning_field or "reasoning_content": reply.reasoning,
        "thinking_blocks": reply.thinking_blocks,
        **reply.provider_fields,
    }
    return {
        "role": "assistant",
        **{name: value for name, value in reasoning.items() if value},
        **({"content": reply.content or None, "tool_calls": calls} if calls else {"content": reply.content}),
    }


def _finish_reason(reply: Reply) -> str:
    if reply.finish_reason in ("length", "content_filter"):
        return reply.finish_reason
    return "tool_calls" if reply.tool_calls else "stop"


def _usage(usage: Usage) -> Json:
    prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens or 0},
    }


def _error(problem: Problem) -> Json:
    status = status_of(problem)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    error = {"message": message_of(problem), "type": kind, "param": None, "code": CODES.get(status)}
    if is_overflow(problem):
        error |= {"message": OVERFLOW, "param": "messages", "code": "context_length_exceeded"}
    return {"error": error}
