"""Anthropic's content blocks, to and from the messages of Chat Completions."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Discriminator, Tag, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from megaflow.infra.apis import BadRequest
from megaflow.infra.apis.wire import load, text_or
from megaflow.infra.json_bodies import Json, given
from megaflow.schemas.models import Reply, ToolCall

UNSIGNED = "megaflow-unsigned"
"""The signature of plain reasoning."""
FOREIGN = "megaflow-block:"
"""Starts a redacted block that carries another API's encrypted reasoning."""
THINKING = ("thinking", "redacted_thinking")


@with_config(ConfigDict(extra="allow"))
class Block(TypedDict):
    type: str


def _by_type(**shapes: Any) -> Any:
    """Blocks of these types are checked, and those of any other pass as they are."""
    names = tuple(shapes)
    union: Any = Annotated[Block, Tag("block")]
    for name, shape in shapes.items():
        union |= Annotated[shape, Tag(name)]

    def tag(block: Any) -> str:
        return block["type"] if isinstance(block, dict) and block.get("type") in names else "block"

    return Annotated[union, Discriminator(tag)]


class Text(Block):
    text: str


class Inline(Block):
    media_type: str
    data: str


class Linked(Block):
    url: str


Source: Any = _by_type(base64=Inline, url=Linked)


class Image(Block):
    source: Source


Part: Any = _by_type(text=Text, image=Image)


class ToolUse(Block):
    id: str
    name: str
    input: Json


class ToolResult(Block):
    tool_use_id: str
    content: NotRequired[Annotated[Any, text_or(list[Part] | None)]]
    is_error: NotRequired[bool | None]


class Thinking(Block):
    thinking: str
    signature: NotRequired[str | None]


class Redacted(Block):
    data: str


AnyBlock: Any = _by_type(
    text=Text, image=Image, tool_use=ToolUse, tool_result=ToolResult, thinking=Thinking, redacted_thinking=Redacted
)


class AnthropicMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Any, text_or(list[AnyBlock])]


def messages_of(role: str, content: str | list[Json]) -> list[Json]:
    """One turn, which becomes several messages if it holds tools' results."""
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    if role == "assistant":
        return [_assistant(content)]

    results = [_result(block) for block in content if block["type"] == "tool_result"]
    parts = [_part(block) for block in content if block["type"] != "tool_result"]
    return results if results and not parts else [*results, {"role": role, "content": parts or ""}]


def blocks_of(reply: Reply) -> list[Json]:
    blocks = [block if block.get("type") in THINKING else _wrapped(block) for block in reply.thinking_blocks]
    if reply.reasoning and not any(block["type"] == "thinking" for block in blocks):
        blocks.insert(0, {"type": "thinking", "thinking": reply.reasoning, "signature": UNSIGNED})
    if reply.content:
        blocks.append({"type": "text", "text": reply.content})
    return blocks + [_tool_use(call) for call in reply.tool_calls]


def marker(block: Json) -> Json:
    return {"cache_control": block["cache_control"]} if block.get("cache_control") else {}


def _assistant(blocks: list[Json]) -> Json:
    parts, calls, plain, signed = [], [], [], []
    for block in blocks:
        if block["type"] == "tool_use":
            calls.append(_tool_call(block))
        elif block["type"] == "thinking" and block.get("signature") in (None, "", UNSIGNED):
            plain.append(block["thinking"])
        elif block["type"] in THINKING:
            signed.append(_unwrapped(block))
        else:
            parts.append(_part(block))

    rest = {"reasoning_content": "".join(plain), "thinking_blocks": signed, "tool_calls": calls}
    return {"role": "assistant", "content": parts or "", **{name: value for name, value in rest.items() if value}}


def _part(block: Json) -> Json:
    if block["type"] != "image" or (source := block["source"])["type"] not in ("base64", "url"):
        return given(block)
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}, **marker(block)}


def _result(block: Json) -> Json:
    content = block.get("content") or ""
    return {
        "role": "tool",
        "content": content if isinstance(content, str) else [_part(part) for part in content],
        "tool_call_id": block["tool_use_id"],
        **given({"is_error": block.get("is_error")}),
        **marker(block),
    }


def _tool_call(block: Json) -> Json:
    function = {"name": block["name"], "arguments": to_json(block["input"]).decode()}
    return {"id": block["id"], "type": "function", "function": function, **marker(block)}


def _tool_use(call: ToolCall) -> Json:
    arguments = _object(call.arguments.strip() or "{}")
    # The client's own check of the input then tells the model what it did wrong.
    fields = {"malformed_arguments": call.arguments} if arguments is None else arguments
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": fields}


def _wrapped(block: Json) -> Json:
    return {"type": "redacted_thinking", "data": FOREIGN + to_json(block).decode()}


def _unwrapped(block: Json) -> Json:
    if block["type"] == "thinking" or not block["data"].startswith(FOREIGN):
        return block
    if (inner := _object(block["data"].removeprefix(FOREIGN))) is None:
        raise BadRequest(400, "messages: the data of a redacted_thinking block has been changed")
    return inner


def _object(text: str) -> Json | None:
    try:
        value = load(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
