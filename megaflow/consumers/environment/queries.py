"""Turns a program's prompts into queries: what each adds to an earlier one, less what would reach the network."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from megaflow.schemas.models import Prompt, Sampling
from megaflow.schemas.programs import Mark, Query

THREADS = 8
"""How many recent conversations, a main agent's and its sub-agents', a prompt is compared with."""

ANTHROPIC_OPTIONS = ("thinking", "output_config", "context_management", "betas")
"""Others, such as `mcp_servers` and `container`, have the model's maker fetch things for the sandbox."""
OWN_TOOLS = ("bash_", "text_editor_", "memory_")
"""Anthropic's built-in tools that the client runs."""
LEFT_OUT = {"type": "text", "text": "[Left out: a sandbox cannot have the model fetch an address.]"}

Json = dict[str, Any]


class Tip(NamedTuple):
    """A conversation's last call, as hashes."""

    step: int
    messages: list[int]
    tools: int
    options: int


class Queries:
    """For one run of one program."""

    def __init__(self, exit_code: re.Pattern[str] | None, *, is_resumable: bool = False) -> None:
        self._exit_code, self._is_resumable = exit_code, is_resumable
        self._tips: deque[Tip] = deque(maxlen=THREADS)

    def next(self, step: int, prompt: Prompt, asked: Sampling, seconds: float) -> Query:
        marks: list[Mark] = []
        messages = [_plain(message, index, marks) for index, message in enumerate(prompt.messages)]
        options = _confined(prompt.options)
        tip = Tip(step, [_hash(message) for message in messages], _hash(prompt.tools), _hash(options))

        parent = max(self._tips, key=lambda earlier: _shared(earlier, tip), default=None)
        kept = _shared(parent, tip) if parent else 0
        if parent and kept == len(parent.messages):
            self._tips.remove(parent)
        elif parent:  # One of the policy's commands is calling, and no checkpoint holds a command in mid-run.
            self._is_resumable = False
        self._tips.appendleft(tip)
        return Query(
            parent=parent.step if parent else None,
            kept=kept,
            messages=messages[kept:],
            tools=None if parent and parent.tools == tip.tools else prompt.tools,
            options=None if parent and parent.options == tip.options else options,
            marks=marks,
            asked=asked,
            exit_codes=list(self._exit_codes(messages[kept:])),
            seconds=seconds,
            is_resumable=self._is_resumable,
        )

    def _exit_codes(self, messages: list[Json]) -> Iterator[str]:
        for message in messages:
            if self._exit_code and message["role"] == "tool":
                content = message["content"]
                text = content if isinstance(content, str) else "\n".join(it.get("text", "") for it in content)
                found = self._exit_code.search(text)
                yield found[1][:20] if found else ""


def _hash(value: object) -> int:
    return hash(to_json(value))


def _shared(earlier: Tip, later: Tip) -> int:
    return sum(takewhile(bool, map(int.__eq__, earlier.messages, later.messages)))


def _plain(message: Json, index: int, marks: list[Mark]) -> Json:
    """Clients turn a text into a list of one part in order to mark it, and back when the marker moves on."""

    def unmarked(item: Json, *path: int | str) -> Json:
        if isinstance(marker := item.get("cache_control"), dict):
            marks.append(Mark(path=[index, *path], cache_control=marker))
        return {key: value for key, value in item.items() if key != "cache_control"}

    plain = unmarked(message)
    for field in ("content", "tool_calls"):
        if isinstance(plain.get(field), list):
            plain[field] = [unmarked(item, field, place) for place, item in enumerate(plain[field])]
    if "tool_calls" in plain:
        plain["tool_calls"] = list(map(_readable, plain["tool_calls"]))
    if isinstance(parts := plain["content"], list):
        parts = [LEFT_OUT if _names_an_address(part) else part for part in parts]
        plain["content"] = parts[0]["text"] if len(parts) == 1 and parts[0].keys() == {"type", "text"} else parts
    return plain


def _readable(call: Json) -> Json:
    """Servers refuse a request whose earlier calls are not JSON, so a policy could fail its rollout with a bad one."""
    with suppress(ValueError):
        if isinstance(from_json(call["function"]["arguments"]), dict):
            return call
    return call | {"function": call["function"] | {"arguments": "{}"}}


def _names_an_address(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_names_an_address, value))
    if not isinstance(value, dict):
        return False
    is_remote = "file_id" in value or not str(value.get("url", "data:")).startswith("data:")
    return is_remote or any(map(_names_an_address, value.values()))


def _confined(options: Json) -> Json:
    given = options.get("anthropic") or {}
    own = {name: given[name] for name in ANTHROPIC_OPTIONS if name in given}
    if "tools" in given:
        own["tools"] = [it for it in given["tools"] if (it.get("type") or "custom").startswith(("custom", *OWN_TOOLS))]
    return {name: value for name, value in (options | {"anthropic": own}).items() if value not in (None, {})}
