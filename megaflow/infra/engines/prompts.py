"""Reading a prompt, for the engines that put it into another API's words."""

from collections.abc import Iterator
from contextlib import contextmanager

from megaflow.infra.engines import ModelError
from megaflow.infra.json_bodies import Json, pick
from megaflow.schemas.models import Prompt
from megaflow.schemas.rollouts import Cause


@contextmanager
def translating(api: str) -> Iterator[None]:
    """A prompt's insides are as the client sent them, so one that cannot be read is refused and is no crash."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(Cause.MODEL_REJECTED, f"the prompt cannot be put to {api}: {error!r:.200}") from None


def options_of(prompt: Prompt) -> Json:
    """Those of Chat Completions. The APIs refuse a choice of tools where there are none."""
    names = ("stop", "response_format", *(("tool_choice", "parallel_tool_calls") if prompt.tools else ()))
    return pick(prompt.options, *names)


def stops_of(prompt: Prompt) -> list[str]:
    stop = prompt.options.get("stop") or []
    return [stop] if isinstance(stop, str) else [str(text) for text in stop if text]


def parts_of(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def signed_thinking(message: Json) -> list[Json]:
    """The thinking blocks that came from Claude."""
    return [block for block in _thinking(message) if block.get("signature") or block.get("type") == "redacted_thinking"]


def encrypted_reasoning(message: Json) -> list[Json]:
    """The thinking blocks that came from OpenAI's Responses."""
    return [
        block for block in _thinking(message) if block.get("type") == "reasoning" and block.get("encrypted_content")
    ]


def _thinking(message: Json) -> list[Json]:
    blocks = message.get("thinking_blocks")
    return [block for block in blocks if isinstance(block, dict)] if isinstance(blocks, list) else []
