"""A rollout's model calls, merged into the fewest conversations in which each reply follows just what it was asked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from megaflow.domain.rollout.prompts import Json, StepPrompt, next_prompt, text_of
from megaflow.domain.rollout.state import ProgramSegment, RolloutState
from megaflow.domain.rollout.steps import calls_of
from megaflow.exports.broken_calls import arguments_of, without_broken_calls
from megaflow.infra.templates.messages import plain_tool
from megaflow.schemas.models import Reply

Seal = tuple[str, ...]
"""What tells one reply's signed or encrypted reasoning from another's."""


@dataclass
class Conversation:
    tools: list[Json]
    messages: list[Json] = field(default_factory=list)
    trained: dict[int, int] = field(default_factory=dict)
    """By place in `messages`, the steps whose replies were sampled on just the messages before them."""

    def leads_to(self, messages: list[Json], tools: list[Json]) -> bool:
        return messages[: len(self.messages)] == self.messages and tools == self.tools


def conversations_of(rollout: RolloutState) -> list[Conversation]:
    """The steps that a fork copied are trained on in their own rollout, so here they are only context."""
    request = rollout.request
    copied = request.origin.forked if request.origin else 0
    tokens = calls_of(rollout.steps, request.model)
    replies = [step.reply for step in rollout.steps if step.reply]
    sealed = {_seal(it.thinking_blocks): it.reasoning for it in replies if it.thinking_blocks}
    unreadable = {call.id for it in replies for call in it.tool_calls if arguments_of(call.arguments) is None}
    conversations: list[Conversation] = []
    ends: dict[int, tuple[Conversation, int]] = {}

    for step, asked, reply in _calls(rollout):
        messages, tools = asked.prompt.messages, list(map(plain_tool, asked.prompt.tools))
        if request.token_in and asked.follows and tokens[asked.follows - 1]:
            # The engine got the ids that it had sampled, however the agent wrote its replies back.
            earlier, end = ends[asked.follows]
            seen = earlier.messages[:end] + [_plain(it, sealed) for it in messages[asked.followed :]]
        else:
            seen = [_plain(it, sealed) for it in messages]
        seen = without_broken_calls(seen, tools, unreadable)
        said = [] if reply.finish_reason == "malformed_call" else [_plain(_message(reply), sealed)]
        said = without_broken_calls(said, tools, unreadable)

        conversation = next((it for it in reversed(conversations) if it.leads_to(seen, tools)), None)
        if conversation is None:
            conversations.append(conversation := Conversation(tools))
        conversation.messages = seen + said
        ends[step] = conversation, len(conversation.messages)
        if said and step > copied:
            conversation.trained[len(seen)] = step
    return [replace(it, messages=it.messages[: max(it.trained) + 1]) for it in conversations if it.trained]


def _calls(rollout: RolloutState) -> Iterator[tuple[int, StepPrompt, Reply]]:
    """Each question is made again by the worker's own code, from the rollout as it stood then."""
    for before, step in enumerate(rollout.steps):
        if step.reply:
            then = replace(
                rollout,
                steps=rollout.steps[:before],
                stages=[stage for stage in rollout.stages if stage.first_step <= before],
                units=[ProgramSegment(0, before + 1, 0, False, step.query)],
            )
            yield before + 1, next_prompt(then), step.reply


def _message(reply: Reply) -> Json:
    return {
        "role": "assistant",
        "content": reply.content,
        "reasoning": reply.reasoning,
        "thinking_blocks": reply.thinking_blocks,
        "tool_calls": [{"id": call.id, "function": vars(call)} for call in reply.tool_calls],
    }


def _plain(message: Json, sealed: Mapping[Seal, str | None]) -> Json:
    """One form for all the ways of writing a message that a server reads alike."""
    content = message["content"]
    if isinstance(content, list):
        is_text = all(part["type"] == "text" for part in content)
        content = text_of(message) if is_text else list(map(plain_tool, content))
    more = {
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id"),
        "reasoning_content": _reasoning(message, sealed),
        "tool_calls": [_call(call["id"], call["function"]) for call in message.get("tool_calls", ())],
    }
    return {"role": message["role"], "content": content} | {name: value for name, value in more.items() if value}


def _reasoning(message: Json, sealed: Mapping[Seal, str | None]) -> str | None:
    """An API that seals its reasoning takes it back in no other form."""
    if blocks := message.get("thinking_blocks"):
        return sealed.get(_seal(blocks))
    text = message.get("reasoning_content") or message.get("reasoning")
    return None if text in sealed.values() else text


def _seal(blocks: list[Json]) -> Seal:
    return tuple(str(block.get(key)) for block in blocks for key in ("thinking", "data", "encrypted_content"))


def _call(call_id: str, function: Json) -> Json:
    """Chat templates take arguments as an object. Given text, they encode it again or raise."""
    arguments = arguments_of(function["arguments"])
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
