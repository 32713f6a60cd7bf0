"""Any endpoint that speaks OpenAI's Chat Completions."""

import json
import re
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, Field

from megaflow.infra.engines import ModelError
from megaflow.infra.engines.finish_reasons import finish_reason, known_reason
from megaflow.infra.engines.http_client import HttpClient, HttpEngine, parse
from megaflow.infra.engines.prompts import options_of, parts_of, signed_thinking
from megaflow.infra.json_bodies import Json, Shape, pick
from megaflow.schemas.models import Prompt, Reply, Sampling, ToolCall, Usage
from megaflow.schemas.rollouts import Cause

EXTENSIONS = frozenset({"cache_control", "is_error", "thinking_blocks", "thinking_chunks"})
UNPARSED_CALL = re.compile(r"error parsing tool call|tool_use_failed")
"""Ollama and Groq answer with an error when the model writes a tool call that they cannot read."""


class SampledFunction(BaseModel):
    name: str | None = None
    arguments: Any = None


class SampledCall(BaseModel):
    id: str | None = None
    function: SampledFunction = SampledFunction()
    extra_content: Json | None = None


class ReplyPart(BaseModel, extra="allow"):
    type: str = "text"
    text: str = ""
    thinking: "str | list[ReplyPart]" = ""


class ReplyMessage(BaseModel):
    content: str | list[ReplyPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking_blocks: list[Json] | None = None
    tool_calls: list[SampledCall] | None = None
    refusal: str | None = None
    extra_content: Json | None = None
    reasoning_details: list[Json] | None = None


class Choice(BaseModel):
    message: ReplyMessage | None = None
    """Gemini leaves it out of a reply that it filtered."""
    finish_reason: str | None = "stop"
    """Some servers never send it. One that sends null has not finished."""
    native_finish_reason: str | None = None
    """OpenRouter's."""
    provider_specific_fields: Json | None = None
    """LiteLLM's, which has a `native_finish_reason` too."""


class CompletionUsage(Usage):
    prompt_tokens_details: Usage | None = None


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: CompletionUsage | None = None


class ErrorBody(BaseModel):
    """Servers and proxies that have already sent a 200 put their error in the body, or in its choice."""

    object: Any = None
    error: Any = None
    choices: "list[ErrorBody] | None" = None


class OpenAIEngine(HttpEngine):
    async def chat(self, prompt: Prompt, sampling: Sampling) -> Reply:
        # Gateways such as OpenRouter and LiteLLM need these keys for Claude, and other servers may refuse them.
        body = body_of(self._model, prompt, sampling, for_claude="claude" in self._model.lower())
        try:
            return reply_of(await complete(self._http, f"{self._http.base_url}/chat/completions", body, Completion))
        except ModelError as error:
            if not UNPARSED_CALL.search(str(error)):
                raise
            return Reply(finish_reason="malformed_call", usage=Usage(prompt_tokens=0, completion_tokens=0))


async def complete(http: HttpClient, url: str, body: Json, shape: type[Shape]) -> Shape:
    content = await http.post(url, body)
    if b'"error"' in content:  # Which spares most answers a second parse.
        answer = parse(content, ErrorBody)
        error = next((it.error for it in (answer, *(answer.choices or ())) if it.error), None)
        if error := json.loads(content) if answer.object == "error" else error:
            raise http.refusal(url, _status_of(error), json.dumps(error, ensure_ascii=False))
    return parse(content, shape)


def _status_of(error: Any) -> int:
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 500


def body_of(model: str, prompt: Prompt, sampling: Sampling, for_claude: bool = False) -> Json:
    """With `for_claude`, cache markers and Claude's own thinking blocks stay in."""
    messages = list(map(_for_claude if for_claude else _plain, prompt.messages))
    tools = {"tools": prompt.tools if for_claude else _unmarked(prompt.tools)} if prompt.tools else {}
    return {**options_of(prompt), "model": model, "messages": messages, **tools, **fields_of(sampling)}


def fields_of(sampling: Sampling) -> Json:
    return sampling.model_dump(exclude={"extra_body"}, exclude_none=True) | sampling.extra_body


def _plain(message: Json) -> Json:
    """Most messages need no change, and those are not copied."""
    if not EXTENSIONS.isdisjoint(message):
        message = _without(_with_thinking_chunks(message), EXTENSIONS)
    for key in ("content", "tool_calls"):
        if isinstance(items := message.get(key), list):
            for item in items:
                if isinstance(item, dict) and "cache_control" in item:
                    message = {**message, key: _unmarked(items)}
                    break
    return message


def _with_thinking_chunks(message: Json) -> Json:
    """Mistral takes reasoning back at the start of the content, and refuses it in any other field."""
    if not (chunks := [it for it in message.get("thinking_chunks") or () if it.get("type") == "thinking"]):
        return message
    return _without(message, frozenset({"reasoning", "reasoning_content"})) | {"content": chunks + parts_of(message)}


def _for_claude(message: Json) -> Json:
    blocks = signed_thinking(message)
    return _without(message, EXTENSIONS - {"cache_control"}) | ({"thinking_blocks": blocks} if blocks else {})


def _unmarked(items: list[Any]) -> list[Any]:
    return [
        _without(item, EXTENSIONS) if isinstance(item, dict) and "cache_control" in item else item for item in items
    ]


def _without(fields: Json, keys: frozenset[str]) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def reply_of(completion: Completion) -> Reply:
    choice, counts = completion.choices[0], completion.usage or CompletionUsage()
    message = choice.message or ReplyMessage()
    content = message.content or message.refusal or ""
    chunks = [] if isinstance(content, str) else [part for part in content if part.type == "thinking"]
    reasoning = message.reasoning_content or "".join(_text(chunk.thinking) for chunk in chunks)

    reason = _finish_reason(choice, message)
    is_empty = not (content or message.tool_calls) and counts.completion_tokens == 0
    if reason == "stop" and (is_empty or not choice.message):
        raise ModelError(Cause.MODEL_UNAVAILABLE, "the endpoint answered without sampling anything")

    provider_fields = pick(vars(message), "extra_content", "reasoning_details")
    if chunks:
        provider_fields["thinking_chunks"] = [chunk.model_dump(exclude_unset=True) for chunk in chunks]
    return Reply(
        content=_text(content),
        reasoning=reasoning or message.reasoning,
        reasoning_field="reasoning_content" if reasoning else "reasoning" if message.reasoning else None,
        thinking_blocks=message.thinking_blocks or [],
        provider_fields=provider_fields,
        tool_calls=[_tool_call(call) for call in message.tool_calls or ()],
        finish_reason=reason,
        usage=Usage(
            prompt_tokens=counts.prompt_tokens,
            completion_tokens=counts.completion_tokens,
            cached_tokens=(counts.prompt_tokens_details or counts).cached_tokens,
            cache_write_tokens=(counts.prompt_tokens_details or counts).cache_write_tokens,
        ),
    )


def _finish_reason(choice: Choice, message: ReplyMessage) -> str:
    reason = finish_reason(choice.finish_reason or ("tool_calls" if message.tool_calls else None))
    if reason == "stop":
        # LiteLLM says "stop" for any word that it does not know. OpenRouter does so only for some.
        native = choice.native_finish_reason or ""
        native = native if known_reason(native) or "error" in native.lower() else "stop"
        reason = finish_reason(str((choice.provider_specific_fields or {}).get("native_finish_reason") or native))
    if message.refusal:
        return "content_filter"
    return "malformed_call" if reason == "tool_calls" and not message.tool_calls else reason


def _text(content: str | list[ReplyPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _tool_call(call: SampledCall) -> ToolCall:
    arguments = call.function.arguments
    return ToolCall(
        id=call.id or f"call_{uuid4().hex[:24]}",
        name=call.function.name or "",
        arguments=arguments if isinstance(arguments, str) else json.dumps(arguments),
        extra_content=call.extra_content,
    )
