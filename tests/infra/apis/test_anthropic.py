"""Anthropic's own SDK against the gateway server."""

import anthropic
import pytest

from megaflow.infra.engines import ModelError
from megaflow.schemas.models import Reply, Sampling, ToolCall
from megaflow.schemas.rollouts import Cause, StopReason
from tests.infra.apis.rig import CACHED, HI, PROVENANCE, SIGNED, TOOL_CALLS, WORK

REQUEST = {"model": "policy", "max_tokens": 50, "messages": HI}
TOOL = {"name": "bash", "description": "Run it.", "input_schema": {"type": "object"}}
FUNCTION = {
    "type": "function",
    "function": {"name": "bash", "description": "Run it.", "parameters": {"type": "object"}},
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
ENCRYPTED = [{"type": "reasoning", "id": "rs_1", "encrypted_content": "eA", "summary": []}]


async def whole(claude, **fields):
    return await claude.messages.create(**REQUEST | fields)


async def streamed(claude, **fields):
    async with claude.messages.stream(**REQUEST | fields) as stream:
        return await stream.get_final_message()


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    ("blocks", "back"),
    [
        ([], {"reasoning_content": "Look."}),
        (SIGNED, {"thinking_blocks": SIGNED}),
        (ENCRYPTED, {"reasoning_content": "Look.", "thinking_blocks": ENCRYPTED}),
    ],
    ids=["plain", "signed", "of another API"],
)
async def test_tools_and_thinking_come_back_on_the_next_turn(gateway, claude, ask, blocks, back):
    gateway.outcome = WORK.model_copy(update={"thinking_blocks": blocks})
    first = await ask(claude)
    results = [{"type": "tool_result", "tool_use_id": name, "content": "x"} for name in "ab"]
    await ask(
        claude, messages=[*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    )

    assert gateway.calls[1].prompt.messages == [
        *HI,
        {"role": "assistant", "content": [text(WORK.content)], "tool_calls": TOOL_CALLS, **back},
        *({"role": "tool", "tool_call_id": name, "content": "x"} for name in "ab"),
    ]
    assert (first.stop_reason, first.content[0].thinking) == ("tool_use", "Look.")
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens, first.usage.output_tokens) == (30, 60, 2)


async def test_request_in_claude_codes_manner_loses_nothing(gateway, claude):
    use = {"type": "tool_use", "id": "a", "name": "bash", "input": {"command": "ls"}, **CACHED}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("no"), IMAGE], "is_error": True, **CACHED}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "notes"}}
    own = {"thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"}, "betas": ["one", "two"]}
    await claude.beta.messages.create(
        model="policy",
        max_tokens=50,
        system=[text("Be brief.") | CACHED],
        messages=[
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result, document]},
            {"role": "system", "content": "Hurry."},
        ],
        tools=[TOOL | CACHED],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        stop_sequences=["END"],
        extra_body={"temperature": 0.5, "top_k": 4, "novelty": 1},
        **own,
    )

    [call] = gateway.calls
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}
    assert call.prompt.messages == [
        {"role": "system", "content": [text("Be brief.") | CACHED]},
        {"role": "assistant", "content": "", "tool_calls": [TOOL_CALLS[0] | CACHED]},
        {"role": "tool", "tool_call_id": "a", "content": [text("no"), image], "is_error": True, **CACHED},
        {"role": "user", "content": [document]},
        {"role": "system", "content": "Hurry."},
    ]
    assert call.prompt.tools == [FUNCTION | CACHED]
    options = {"stop": ["END"], "tool_choice": "required", "parallel_tool_calls": False}
    assert call.prompt.options == options | {"anthropic": own | {"novelty": 1}}
    assert call.asked == Sampling(temperature=0.5, max_tokens=50, extra_body={"top_k": 4})


async def test_tools_that_only_anthropic_knows_are_kept_for_it_alone(gateway, claude):
    tools = [TOOL | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]
    await whole(claude, tools=tools)

    assert gateway.calls[0].prompt.tools == [FUNCTION]
    assert gateway.calls[0].prompt.options == {"anthropic": {"tools": tools}}


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_malformed_arguments_still_make_a_tool_use(gateway, claude, ask):
    broken = ['{"command": "l', "[1]", '{"n": NaN}']
    gateway.outcome = Reply(tool_calls=[ToolCall(id="a", name="bash", arguments=each) for each in [*broken, ""]])

    inputs = [block.input for block in (await ask(claude)).content]
    assert inputs == [*({"malformed_arguments": each} for each in broken), {}]


async def test_response_says_what_was_sampled_and_by_which_weights(claude):
    events = [event async for event in await whole(claude, stream=True)]

    assert (await whole(claude)).megaflow == events[-2].megaflow == PROVENANCE


@pytest.mark.parametrize(
    ("finish", "stop"), [(None, "end_turn"), ("length", "max_tokens"), ("content_filter", "refusal")]
)
async def test_stop_reason_is_in_anthropics_words(gateway, claude, finish, stop):
    gateway.outcome = Reply(finish_reason=finish)

    assert (await streamed(claude)).stop_reason == stop


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role: "),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text.text: "),
        ({"messages": [{"role": "user", "content": [{"type": []}]}]}, "messages.0.content.0.block.type: "),
        ({"system": [IMAGE | {"source": {"type": "url"}}]}, "system.0.image.source.url.url: "),
        ({"tools": [{"name": "bash"}]}, "tools.0: name and input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name: "),
    ],
)
async def test_bad_request_names_its_field(gateway, claude, fields, named):
    with pytest.raises(anthropic.BadRequestError) as caught:
        await whole(claude, extra_body=fields)

    assert caught.value.body["error"]["message"].startswith(named)
    assert (caught.value.body["error"]["type"], gateway.calls) == ("invalid_request_error", [])


async def test_overflow_has_the_words_that_claude_code_looks_for(gateway, claude):
    gateway.outcome = ModelError(StopReason.CONTEXT_OVERFLOW, "too many")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await streamed(claude)


async def test_wrong_upstream_key_does_not_look_like_a_wrong_token(gateway, claude):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await whole(claude.with_options(api_key="wrong"))

    gateway.outcome = ModelError(Cause.MODEL_UNAUTHORIZED, "401: invalid x-api-key")
    with pytest.raises(anthropic.InternalServerError) as caught:
        await whole(claude)
    assert "x-api-key" not in str(caught.value)


async def test_slow_answer_follows_the_keep_alives(gateway, claude, monkeypatch):
    gateway.hold(monkeypatch)
    async with claude.messages.stream(**REQUEST) as stream:
        gateway.may_answer.set()
        assert await stream.get_final_text() == WORK.content


async def test_late_error_is_raised_from_the_stream(gateway, claude, monkeypatch):
    gateway.hold(monkeypatch)
    gateway.outcome = ModelError(StopReason.CONTEXT_OVERFLOW, "too many")
    stream = await whole(claude, stream=True)
    gateway.may_answer.set()

    with pytest.raises(anthropic.APIStatusError, match="prompt is too long"):
        await anext(stream)


async def test_token_estimate_counts_text_by_size_and_an_image_as_one(gateway, claude):
    large = IMAGE | {"source": IMAGE["source"] | {"data": "A" * 100_000}}
    messages = [{"role": "user", "content": [text("word" * 1000), large]}]

    assert 2600 < (await claude.messages.count_tokens(model="policy", messages=messages)).input_tokens < 2650
    assert gateway.calls == []


async def test_models_are_listed(claude):
    assert [model.id async for model in claude.models.list()] == ["policy", "judge"]
