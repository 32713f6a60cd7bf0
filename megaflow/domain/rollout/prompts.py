"""What the model is asked for a rollout's next step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from megaflow.domain.rollout import agents
from megaflow.domain.rollout.state import RolloutState
from megaflow.domain.rollout.steps import Step
from megaflow.schemas.models import Prompt, Reply, Sampling
from megaflow.schemas.programs import Conversation, Mark, Query

Json = dict[str, Any]


class StepPrompt(NamedTuple):
    prompt: Prompt
    asked: Sampling = Sampling()
    follows: int | None = None
    """The step whose prompt and reply this prompt begins with."""
    followed: int = 0
    """How many of its messages those are."""


def next_prompt(rollout: RolloutState) -> StepPrompt:
    asked = _of_agent(rollout)
    own = (step.reply for step in rollout.steps if step.reply and step.model in (None, rollout.request.model))
    if signed := [reply for reply in own if reply.has_provider_fields]:
        return asked._replace(prompt=_with_provider_fields(asked.prompt, signed))
    return asked


def _with_provider_fields(prompt: Prompt, replies: list[Reply]) -> Prompt:
    """A provider needs these back and scaffolds drop them, so each is put back on its reply, found by id or text."""
    by_key = {it.tool_calls[0].id if it.tool_calls else it.content.strip(): it for it in replies}
    extras = {
        call.id: {"extra_content": call.extra_content} for it in replies for call in it.tool_calls if call.extra_content
    }

    def restored(message: Json) -> Json:
        if message["role"] != "assistant":
            return message
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | extras.get(call["id"], {}) for call in calls]}
        reply = by_key.get(calls[0]["id"] if calls else text_of(message).strip())
        return message | reply.provider_fields if reply else message

    return prompt.model_copy(update={"messages": list(map(restored, prompt.messages))})


def _of_agent(rollout: RolloutState) -> StepPrompt:
    if isinstance(query := rollout.last_message, Query):
        return program_prompt(rollout.steps, query, rollout.request.token_in)

    stage = rollout.stage
    prompt = agents.AGENTS[stage.request.agent].prompt(stage.request, rollout.steps[stage.first_step :])
    for count in range(len(prompt.messages), 0, -1):
        if prompt.messages[count - 1]["role"] == "assistant":
            return StepPrompt(prompt, follows=len(rollout.steps), followed=count)
    return StepPrompt(prompt)


def program_prompt(steps: Sequence[Step], query: Query, token_in: bool) -> StepPrompt:
    asked = _of_program(steps, query)
    return asked._replace(prompt=_as_text(asked.prompt)) if token_in else asked


def conversation_at(steps: Sequence[Step], query: Query) -> Conversation:
    line = _line_of(steps, query)
    seconds = sum(it.seconds + (steps[it.parent - 1].seconds if it.parent else 0) for it in line)
    return Conversation.model_construct(messages=_messages_of(line), answered=len(line) - 1, seconds=seconds)


def _line_of(steps: Sequence[Step], query: Query) -> list[Query]:
    """With the calls that it builds on, the latest first."""
    line = [query]
    while line[-1].parent and (parent := steps[line[-1].parent - 1].query):
        line.append(parent)
    return line


def _messages_of(line: Sequence[Query]) -> list[Json]:
    messages: list[Json] = []
    for earlier in reversed(line):
        messages[earlier.kept :] = earlier.messages
    return messages


def _of_program(steps: Sequence[Step], query: Query) -> StepPrompt:
    """Earlier messages are the recorded ones, even if a rebuild showed the program other outputs."""
    line = _line_of(steps, query)
    messages = _messages_of(line)
    for mark in query.marks:
        _put(mark, messages)
    tools = next((it.tools for it in line if it.tools is not None), [])
    options = next((it.options for it in line if it.options is not None), {})
    prompt = Prompt.model_construct(messages=messages, tools=tools, options=options)

    if query.parent and query.tools is None and _goes_on(query, line[1], steps[query.parent - 1].reply):
        return StepPrompt(prompt, query.asked, query.parent, query.kept + 1)
    return StepPrompt(prompt, query.asked)


def _as_text(prompt: Prompt) -> Prompt:
    """Token-in mode refuses an image, and a policy could erase a bad episode by having its scaffold read one."""

    def plain(message: Json) -> Json:
        has_others = isinstance(parts := message["content"], list) and any(it["type"] != "text" for it in parts)
        return message | {"content": text_of(message)} if has_others else message

    return prompt.model_copy(update={"messages": list(map(plain, prompt.messages))})


def _put(mark: Mark, messages: list[Json]) -> None:
    """On a copy, since the recorded messages serve later calls too."""
    index, *inside = mark.path
    marker = {"cache_control": mark.cache_control}
    message = messages[int(index)] = dict(messages[int(index)])
    if inside and isinstance(items := message.get(str(inside[0])), list):
        message[str(inside[0])] = [item | marker if place == inside[1] else item for place, item in enumerate(items)]
    else:
        message |= marker


def _goes_on(query: Query, parent: Query, reply: Reply | None) -> bool:
    """Programs write a reply back in their own way, so it is known by its calls, or else by its text."""
    if not (reply and len(query.messages) > 1 and query.kept == parent.kept + len(parent.messages)):
        return False
    echo = query.messages[0]
    if echo["role"] != "assistant":
        return False
    if reply.tool_calls:
        return [call["function"]["name"] for call in echo.get("tool_calls", [])] == [it.name for it in reply.tool_calls]
    return text_of(echo).strip() == reply.content.strip()


def text_of(message: Json) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(it.get("text", f"[{it['type']}]") for it in content)
