"""OpenAI's Responses API, with nothing stored there."""

from collections.abc import AsyncIterator

from pydantic import BaseModel

from megaflow.infra.engines import Unreachable
from megaflow.infra.engines.finish_reasons import finish_reason
from megaflow.infra.engines.http_client import HttpEngine, events, parse
from megaflow.infra.engines.prompts import encrypted_reasoning, options_of, parts_of, stops_of, translating
from megaflow.infra.json_bodies import Json, pick
from megaflow.schemas.models import Prompt, Reply, Sampling, ToolCall, Usage

ERROR_STATUSES = {
    None: 500,
    "server_error": 500,
    "server_is_overloaded": 529,
    "slow_down": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}


class OutputPart(BaseModel, extra="allow"):
    text: str = ""
    refusal: str = ""


class Item(BaseModel, extra="allow"):
    type: str
    content: list[OutputPart] | None = None
    summary: list[OutputPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""


class ResponseUsage(BaseModel):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Usage | None = None


class ResponseError(BaseModel):
    code: str | None = None
    message: str = ""


class Incomplete(BaseModel):
    reason: str | None = None


class Response(BaseModel):
    status: str | None = None
    usage: ResponseUsage | None = None
    error: ResponseError | None = None
    incomplete_details: Incomplete | None = None


class ResponseEvent(ResponseError):
    type: str
    item: Item | None = None
    response: Response | None = None
    error: ResponseError | None = None
    """An error's fields are documented at the top of its event, and also come in here."""


class ResponsesEngine(HttpEngine):
    async def chat(self, prompt: Prompt, sampling: Sampling) -> Reply:
        with translating("OpenAI's Responses"):
            body, stops = _body(self._model, prompt, sampling), stops_of(prompt)

        url = f"{self._http.base_url}/responses"
        async with self._http.open("POST", url, body) as response:
            return _cut(await self._read(url, events(response)), stops)

    async def _read(self, url: str, stream: AsyncIterator[bytes]) -> Reply:
        items: list[Item] = []
        ending: Response | None = None
        async for data in stream:
            if ending:
                continue  # Reading to the end keeps the connection for the next call.
            event = parse(data, ResponseEvent)
            if event.type in ("error", "response.failed") or (event.response and event.response.error):
                failure = (event.response or event).error or event
                status = ERROR_STATUSES.get(failure.code, 400)
                raise self._http.refusal(url, status, f"{failure.code}: {failure.message}")
            if event.type == "response.output_item.done" and event.item:
                items.append(event.item)
            elif event.type in ("response.completed", "response.incomplete"):
                ending = event.response

        if not ending:
            raise Unreachable(f"the stream from {self._http.name} ended before its answer did")
        return _reply(items, ending)


def _reply(items: list[Item], ending: Response) -> Reply:
    parts = [part for item in items if item.type == "message" for part in item.content or ()]
    thoughts = [item for item in items if item.type == "reasoning"]
    calls = [ToolCall(id=c.call_id, name=c.name, arguments=c.arguments) for c in items if c.type == "function_call"]
    counts = ending.usage or ResponseUsage()
    cache = counts.input_tokens_details or Usage()
    return Reply(
        content="".join(part.text or part.refusal for part in parts),
        reasoning="\n\n".join(part.text for item in thoughts for part in item.content or item.summary or ()) or None,
        thinking_blocks=[item.model_dump(exclude_unset=True) for item in thoughts],
        tool_calls=calls,
        finish_reason=_finish_reason(ending, parts, calls),
        usage=cache.model_copy(
            update={"prompt_tokens": counts.input_tokens, "completion_tokens": counts.output_tokens}
        ),
    )


def _finish_reason(ending: Response, parts: list[OutputPart], calls: list[ToolCall]) -> str:
    if ending.incomplete_details:
        return finish_reason(ending.incomplete_details.reason)
    reason = finish_reason(ending.status or "completed")
    if any(part.refusal for part in parts):
        return "content_filter"
    return "tool_calls" if calls else reason


def _cut(reply: Reply, stops: list[str]) -> Reply:
    """This API has no stop sequences, so what the model wrote past one is dropped here."""
    if not (ends := [reply.content.index(stop) for stop in stops if stop in reply.content]):
        return reply
    return reply.model_copy(update={"content": reply.content[: min(ends)], "tool_calls": [], "finish_reason": "stop"})


def _body(model: str, prompt: Prompt, sampling: Sampling) -> Json:
    body = {
        "include": ["reasoning.encrypted_content"],
        **_options(prompt),
        **pick(dict(sampling), "temperature", "top_p"),
    }
    if prompt.tools:
        body["tools"] = [_tool(tool) for tool in prompt.tools]
    if sampling.max_tokens:
        body["max_output_tokens"] = sampling.max_tokens
    body |= sampling.extra_body
    if sampling.reasoning_effort:
        body["reasoning"] = {**body.get("reasoning", {}), "effort": sampling.reasoning_effort}

    items = [item for message in prompt.messages for item in _items(message)]
    return body | {"model": model, "input": items, "store": False, "stream": True}


def _items(message: Json) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": _content(message)}]
    if message["role"] != "assistant":
        return [{"role": message["role"], "content": _content(message)}]

    text = "".join(part.get("text", "") for part in parts_of(message))
    items: list[Json] = [{"role": "assistant", "content": text}] if text else []
    for call in message.get("tool_calls") or ():
        items.append({"type": "function_call", "call_id": call["id"], **pick(call["function"], "name", "arguments")})
    # The API refuses reasoning that led to nothing.
    return encrypted_reasoning(message) + items if items else []


def _content(message: Json) -> str | list[Json]:
    content = message.get("content") or ""
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Json) -> Json:
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "input_text", "text": part["text"]}


def _tool(tool: Json) -> Json:
    # Tools are strict here unless they say otherwise, which is the reverse of Chat Completions.
    function = pick(tool["function"], "name", "description", "parameters", "strict")
    return {"type": "function", "parameters": None, "strict": False, **function}


def _options(prompt: Prompt) -> Json:
    options = options_of(prompt)
    fields = pick(options, "tool_choice", "parallel_tool_calls")
    if isinstance(choice := fields.get("tool_choice"), dict):
        fields["tool_choice"] = {"type": "function", "name": choice["function"]["name"]}
    if shape := options.get("response_format"):
        fields["text"] = {"format": {"type": shape["type"], **shape.get("json_schema", {})}}
    return fields
