"""Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from itertools import takewhile
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from megaflow.infra.engines import ModelError, Unreachable
from megaflow.infra.engines.finish_reasons import finish_reason
from megaflow.infra.engines.http_client import HttpEngine, events, parse
from megaflow.infra.engines.prompts import options_of, parts_of, signed_thinking, stops_of, translating
from megaflow.infra.json_bodies import Json, pick
from megaflow.schemas.models import Prompt, Reply, Sampling, ToolCall, Usage
from megaflow.schemas.rollouts import StopReason

DEFAULT_MAX_TOKENS = 32_000
"""The API needs a limit, and every model since Claude 4 takes this one."""
SMALLER_LIMITS = (8000, 2000, 500)
MIN_THINKING_BUDGET = 1024

ROLES = {"system": "system", "developer": "system", "user": "user", "tool": "user", "assistant": "assistant"}
ERROR_STATUSES = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 529}


class StreamedBlock(BaseModel, extra="allow"):
    type: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}


class Delta(BaseModel):
    text: str = ""
    thinking: str = ""
    partial_json: str = ""
    signature: str = ""
    stop_reason: str | None = None


class AnthropicUsage(BaseModel):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class MessageEvent(BaseModel):
    type: str
    index: int = 0
    opening_usage: AnthropicUsage | None = Field(None, validation_alias=AliasPath("message", "usage"))
    content_block: StreamedBlock | None = None
    delta: Delta | None = None
    usage: AnthropicUsage | None = None
    error: Json | None = None


class PartialMessage:
    """A message, as far as its events have come."""

    def __init__(self) -> None:
        self._blocks: dict[int, StreamedBlock] = {}
        self._deltas: dict[int, list[Delta]] = defaultdict(list)
        self._counts = AnthropicUsage()
        self._stop_reason: str | None = None

    def add(self, event: MessageEvent) -> None:
        if counts := event.opening_usage or event.usage:
            self._counts = self._counts.model_copy(update=counts.model_dump(exclude_none=True))
        if event.content_block:
            self._blocks[event.index] = event.content_block
        elif event.delta and event.type == "message_delta":
            self._stop_reason = event.delta.stop_reason
        elif event.delta:
            self._deltas[event.index].append(event.delta)

    def reply(self) -> Reply:
        return Reply(
            content="".join(self._joined(index, "text") for index in self._indices("text")),
            reasoning="\n\n".join(filter(None, (self._joined(i, "thinking") for i in self._indices("thinking"))))
            or None,
            thinking_blocks=[self._thinking(index) for index in self._indices("thinking", "redacted_thinking")],
            tool_calls=[self._tool_call(index) for index in self._indices("tool_use")],
            finish_reason=finish_reason(self._stop_reason),
            usage=_usage(self._counts),
        )

    def _indices(self, *types: str) -> list[int]:
        return [index for index, block in self._blocks.items() if block.type in types]

    def _joined(self, index: int, field: str) -> str:
        start = getattr(self._blocks[index], field, None) or ""
        return f"{start}" + "".join(getattr(delta, field) for delta in self._deltas[index])

    def _thinking(self, index: int) -> Json:
        block = self._blocks[index]
        streamed = ("thinking", "signature") if block.type == "thinking" else ()
        return block.model_dump(exclude_unset=True) | {field: self._joined(index, field) for field in streamed}

    def _tool_call(self, index: int) -> ToolCall:
        block = self._blocks[index]
        arguments = self._joined(index, "partial_json") or json.dumps(block.input)
        return ToolCall(id=block.id, name=block.name, arguments=arguments)


class AnthropicEngine(HttpEngine):
    async def chat(self, prompt: Prompt, sampling: Sampling) -> Reply:
        """Where the limit is our own default, it may be all that does not fit, so smaller ones are tried."""
        for smaller in () if sampling.max_tokens else SMALLER_LIMITS:
            try:
                return await self._ask(prompt, sampling)
            except ModelError as error:
                if error.cause != StopReason.CONTEXT_OVERFLOW:
                    raise
            sampling = sampling.model_copy(update={"max_tokens": smaller})
        return await self._ask(prompt, sampling)

    async def _ask(self, prompt: Prompt, sampling: Sampling) -> Reply:
        with translating("Anthropic's Messages"):
            body = _body(self._model, prompt, sampling)
            headers = {
                "Authorization": f"Bearer {self._http.key}",
                "anthropic-version": "2023-06-01",
                **_betas(body.pop("betas", [])),
            }

        url, draft, is_whole = f"{self._http.root}/v1/messages", PartialMessage(), False
        async with self._http.open("POST", url, body, headers) as response:
            async for data in events(response):
                event = parse(data, MessageEvent)
                if event.error is not None:
                    status = ERROR_STATUSES.get(str(event.error.get("type")), 500)
                    raise self._http.refusal(url, status, data.decode(errors="replace"))
                draft.add(event)
                is_whole |= event.type == "message_stop"

        if not is_whole:
            raise Unreachable(f"the stream from {self._http.name} ended before its answer did")
        return draft.reply()


def _usage(counts: AnthropicUsage) -> Usage:
    read, written = counts.cache_read_input_tokens, counts.cache_creation_input_tokens
    return Usage(
        prompt_tokens=None if counts.input_tokens is None else counts.input_tokens + (read or 0) + (written or 0),
        completion_tokens=counts.output_tokens,
        cached_tokens=read,
        cache_write_tokens=written,
    )


def _betas(names: list[str]) -> dict[str, str]:
    if not isinstance(names, list) or not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):
        raise ValueError("betas must be a list of names")
    return {"anthropic-beta": ",".join(names)} if names else {}


def _body(model: str, prompt: Prompt, sampling: Sampling) -> Json:
    body = {"max_tokens": DEFAULT_MAX_TOKENS, **prompt.options.get("anthropic", {})}
    body |= _conversation(prompt) | _options(prompt, body) | pick(dict(sampling), "temperature", "top_p", "max_tokens")
    body |= _effort(sampling.reasoning_effort, body)
    body |= _fitted_thinking(body)
    if not _has_markers(body):
        body["cache_control"] = {"type": "ephemeral"}
    return body | sampling.extra_body | {"model": model, "stream": True}


def _conversation(prompt: Prompt) -> Json:
    leading = list(takewhile(lambda message: ROLES[message["role"]] == "system", prompt.messages))
    turns: list[Json] = []
    for message in prompt.messages[len(leading) :]:
        role, blocks = ROLES[message["role"]], _blocks(message)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})

    system = [block for message in leading for block in _blocks(message)]
    tools = prompt.options.get("anthropic", {}).get("tools") or [_tool(tool) for tool in prompt.tools]
    return {"messages": turns} | ({"system": system} if system else {}) | ({"tools": tools} if tools else {})


def _blocks(message: Json) -> list[Json]:
    # The API refuses text that is blank.
    blocks = [_part(part) for part in parts_of(message) if part["type"] != "text" or part["text"].strip()]
    if message["role"] == "tool":
        blocks = [_tool_result(message, blocks)]
    blocks += [_tool_use(call) for call in message.get("tool_calls") or ()]
    if blocks:
        blocks[-1] = blocks[-1] | pick(message, "cache_control")
    return signed_thinking(message) + blocks


def _part(part: Json) -> Json:
    if part["type"] != "image_url":
        return part
    url = part["image_url"]["url"]
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        media_type, data = url.removeprefix("data:").split(";base64,", 1)
        source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "image", "source": source, **pick(part, "cache_control")}


def _tool_result(message: Json, blocks: list[Json]) -> Json:
    # The API takes markers on a message's own blocks, not on those inside them.
    marker = next(filter(None, (pick(block, "cache_control") for block in blocks)), {})
    content = [{key: value for key, value in block.items() if key != "cache_control"} for block in blocks]
    result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], **pick(message, "is_error"), **marker}
    return result | ({"content": content} if content else {})


def _tool_use(call: Json) -> Json:
    try:
        arguments = json.loads(call["function"]["arguments"])
    except (ValueError, RecursionError):
        arguments = None
    # A call that was cut off is no object, and the API takes nothing else.
    fields = {"name": call["function"]["name"], "input": arguments if isinstance(arguments, dict) else {}}
    return {"type": "tool_use", "id": call["id"], **fields, **pick(call, "cache_control")}


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    function = tool["function"]
    schema = function.get("parameters") or {"type": "object"}
    return {**pick(function, "name", "description", "strict"), "input_schema": schema, **pick(tool, "cache_control")}


def _options(prompt: Prompt, body: Json) -> Json:
    options = options_of(prompt)
    fields: Json = {"stop_sequences": stops} if (stops := stops_of(prompt)) else {}
    if "tool_choice" in options or "parallel_tool_calls" in options:
        fields["tool_choice"] = _tool_choice(
            options.get("tool_choice", "auto"), options.get("parallel_tool_calls", True)
        )
    if (shape := options.get("response_format", {"type": "text"}))["type"] != "text":
        output_format = {"type": "json_schema", "schema": shape["json_schema"]["schema"]}
        fields["output_config"] = {**body.get("output_config", {}), "format": output_format}
    return fields


def _tool_choice(choice: str | Json, is_parallel: bool) -> Json:
    serial = {} if is_parallel or choice == "none" else {"disable_parallel_tool_use": True}
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice, **serial}
    return {"type": "tool", "name": choice["function"]["name"], **serial}


def _effort(effort: str | None, body: Json) -> Json:
    if effort is None:
        return {}
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    config = {**body.get("output_config", {}), "effort": "low" if effort == "minimal" else effort}
    return {"thinking": body.get("thinking", {"type": "adaptive"}), "output_config": config}


def _fitted_thinking(body: Json) -> Json:
    """A client's budget may be more than the run's limit leaves, which the API refuses."""
    room = body["max_tokens"] - 1
    if body.get("thinking", {}).get("budget_tokens", 0) <= room:
        return {}
    return {
        "thinking": body["thinking"] | {"budget_tokens": room} if room >= MIN_THINKING_BUDGET else {"type": "disabled"}
    }


def _has_markers(body: Json) -> bool:
    blocks = (block for turn in body["messages"] for block in turn["content"])
    return any(item.get("cache_control") for item in (body, *body.get("tools", ()), *body.get("system", ()), *blocks))
