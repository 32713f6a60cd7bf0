"""Chat Completions messages, put in the shape that chat templates expect."""

import json
from itertools import groupby
from typing import Any

from megaflow.schemas.errors import BadInput

Message = dict[str, Any]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}

RESULT = "<tool_response>\n{}\n</tool_response>"
TOOLS_NOTICE = """You can call these tools:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>"""


def plain_message(message: Message) -> Message:
    if message.get("role") not in ROLES:
        raise BadInput(f"a message's role must be one of {', '.join(ROLES)}")

    plain: Message = {"role": ROLES[message["role"]], "content": _text(message.get("content"))}
    plain |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key)}
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        plain["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def plain_tool(tool: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tool.items() if key != "cache_control"}


def spell_out_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Write tools, calls and results into plain messages in the Hermes convention, for a template that knows none."""
    spelled: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (RESULT.format(message["content"]) for message in group)
            spelled.append({"role": "user", "content": "\n".join(results)})
        else:
            spelled += map(_spell_out_calls, group)
    if not tools:
        return spelled

    notice = TOOLS_NOTICE.format(tools="\n".join(map(_json, tools)))
    if spelled[0]["role"] == "system":
        notice = f"{spelled.pop(0)['content']}\n\n{notice}"
    return [{"role": "system", "content": notice}, *spelled]


def _spell_out_calls(message: Message) -> Message:
    rest = dict(message)
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in rest.pop("tool_calls", [])]
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise BadInput("a message may hold only text here, and no image, sound or file")
    return "\n".join(part["text"] for part in content)


def _plain_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": _object(call["function"].get("arguments") or {})}
    return {"id": call.get("id", ""), "type": "function", "function": function}


def _object(arguments: Any) -> dict[str, Any]:
    """Templates loop over the arguments, so those of a broken call are wrapped."""
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"raw": arguments}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
