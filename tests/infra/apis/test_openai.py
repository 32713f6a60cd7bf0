"""OpenAI's own SDK against the gateway server."""

import openai
import pytest

from megaflow.infra.engines import ModelError
from megaflow.schemas.models import Prompt, Reply, Sampling
from megaflow.schemas.rollouts import Cause, StopReason
from tests.infra.apis.rig import CACHED, HI, PROVENANCE, SAMPLING, SIGNED, TOOL_CALLS, WORK

TOOL = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}


async def whole(gpt, **fields):
    return await gpt.chat.completions.create(**{"model": "policy", "messages": HI} | fields)


async def streamed(gpt, **fields):
    request = {"model": "policy", "messages": HI, "stream_options": {"include_usage": True}} | fields
    async with gpt.chat.completions.stream(**request) as stream:
        return await stream.get_final_completion()


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_tools_and_reasoning_come_back_on_the_next_turn(gateway, gpt, ask, field):
    gateway.outcome = WORK.model_copy(update={"reasoning_field": field, "thinking_blocks": SIGNED})
    first = await ask(gpt, tools=[TOOL])
    result = {"role": "tool", "tool_call_id": "a", "content": "x"}
    await ask(gpt, tools=[TOOL], messages=[*HI, first.choices[0].message.model_dump(), result])

    said = {"content": WORK.content, field: "Look.", "thinking_blocks": SIGNED, "tool_calls": TOOL_CALLS}
    assert gateway.calls[1].prompt == Prompt(messages=[*HI, {"role": "assistant", **said}, result], tools=[TOOL])
    assert first.choices[0].finish_reason == "tool_calls"
    assert (first.usage.total_tokens, first.usage.prompt_tokens_details.cached_tokens) == (102, 60)


async def test_only_known_fields_reach_the_model(gateway, gpt):
    parts = [{"type": "text", "text": "see", **CACHED}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    await whole(
        gpt,
        messages=[{"role": "developer", "content": "Be brief.", "mood": 1}, {"role": "user", "content": parts}],
        temperature=0,
        max_tokens=5,
        max_completion_tokens=9,
        seed=3,
        stop="END",
        tool_choice="auto",
        logit_bias={"1": 100},
        extra_body={"top_k": 20, "chat_template": "{{ 1 }}"},
    )

    [call] = gateway.calls
    assert call.prompt.messages == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert call.prompt.options == {"stop": ["END"], "tool_choice": "auto"}
    assert call.asked == Sampling(temperature=0, max_tokens=9, extra_body={"top_k": 20, "seed": 3})
    assert (call.model, call.sampling, call.rollout) == ("policy", SAMPLING, "")


async def test_response_says_what_was_sampled_and_by_which_weights(gateway, gpt):
    assert (await whole(gpt)).megaflow == PROVENANCE

    gateway.outcome = Reply(content="cut", finish_reason="length")
    completion = await whole(gpt)
    assert (completion.megaflow, completion.choices[0].finish_reason) == ({"weights": None}, "length")


@pytest.mark.parametrize("has_usage", [True, False])
async def test_last_chunk_says_what_was_sampled(gpt, has_usage):
    chunks = [chunk async for chunk in await whole(gpt, stream=True, stream_options={"include_usage": has_usage})]

    assert chunks[-1].megaflow == PROVENANCE
    assert (bool(chunks[-1].usage), bool(chunks[-1].choices)) == (has_usage, not has_usage)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n: "),
        ({"messages": []}, "messages: "),
        ({"messages": [{"content": "x"}]}, "messages.0.role: "),
        ({"messages": [{"role": "user"}]}, "messages.0: content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text.text: "),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0: tool_call_id"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name: "),
        ({"temperature": -1}, "temperature: "),
    ],
)
async def test_bad_request_names_its_field(gateway, gpt, fields, named):
    with pytest.raises(openai.BadRequestError) as caught:
        await whole(gpt, **fields)

    assert caught.value.body["message"].startswith(named)
    assert (caught.value.type, gateway.calls) == ("invalid_request_error", [])


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_overflow_has_the_words_that_litellm_looks_for(gateway, gpt, ask):
    gateway.outcome = ModelError(StopReason.CONTEXT_OVERFLOW, "429 tokens too many")
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is") as caught:
        await ask(gpt)

    assert caught.value.code == "context_length_exceeded"
    assert "429" not in str(caught.value)


async def test_wrong_upstream_key_does_not_look_like_a_wrong_token(gateway, gpt):
    with pytest.raises(openai.AuthenticationError, match="token") as refused:
        await whole(gpt.with_options(api_key="wrong"))
    assert refused.value.code == "invalid_api_key"

    gateway.outcome = ModelError(Cause.MODEL_UNAUTHORIZED, "401: Incorrect API key provided")
    with pytest.raises(openai.InternalServerError) as caught:
        await whole(gpt)
    assert "API key" not in str(caught.value)


async def test_busy_model_says_when_to_come_back(gateway, gpt):
    gateway.outcome = ModelError(Cause.MODEL_UNAVAILABLE, "full", retry_after=2.5, is_busy=True)
    with pytest.raises(openai.RateLimitError) as caught:
        await whole(gpt)

    assert caught.value.response.headers["retry-after"] == "3"


async def test_slow_answer_follows_the_keep_alives(gateway, gpt, monkeypatch):
    gateway.hold(monkeypatch)
    async with gpt.chat.completions.stream(model="policy", messages=HI) as stream:
        gateway.may_answer.set()
        assert (await stream.get_final_completion()).choices[0].message.content == WORK.content


async def test_late_error_is_raised_from_the_stream(gateway, gpt, monkeypatch):
    gateway.hold(monkeypatch)
    gateway.outcome = ModelError(Cause.MODEL_UNAVAILABLE, "every replica is down")
    stream = await whole(gpt, stream=True)
    gateway.may_answer.set()

    with pytest.raises(openai.APIError, match="every replica is down"):
        await anext(stream)


async def test_models_are_listed(gpt):
    assert [model.id async for model in gpt.models.list()] == ["policy", "judge"]
