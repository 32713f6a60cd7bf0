"""What servers and providers really send when something goes wrong, and whose doing we take it for."""

import html
import json
from urllib.parse import quote

import pytest
from aiohttp import web

from megaflow.infra.engines import ModelError
from megaflow.infra.engines.anthropic import AnthropicEngine
from megaflow.infra.engines.failures import cause_of
from megaflow.infra.engines.openai import OpenAIEngine
from megaflow.infra.engines.redaction import public_url, redact
from megaflow.infra.engines.responses import ResponsesEngine
from megaflow.schemas.models import Sampling
from tests.services import free_port
from tests.services.fakes import require
from tests.services.fakes.anthropic import FakeAnthropic
from tests.services.fakes.conversations import HELLO
from tests.services.fakes.openai import FakeResponses
from tests.services.model import call, refusal

OVERFLOWS = {
    "OpenAI": "Input tokens exceed the configured limit of 272000 tokens.",
    "OpenAI Responses": "Your input exceeds the context window of this model.",
    "Anthropic": "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000",
    "vLLM": "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
    "vLLM, no room": "max_tokens must be at least 1, got -31.",
    "vLLM Responses": "The engine prompt length 5000 exceeds the max_model_len 4096. Please reduce prompt.",
    "SGLang": "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    "llama.cpp": '{"message": "try increasing it", "type": "exceed_context_size_error"}',
    "TGI": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000",
    "TGI, prompt": "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000",
    "Ollama": "prompt too long; exceeded max context length by 9 tokens",
    "DashScope": "InternalError.Algo.InvalidParameter: Range of input length should be [1, 30720]",
    "DeepSeek": "This model's maximum context length is 65536 tokens. However, you requested 70000 tokens",
    "GLM": '{"code": "1261", "message": "Prompt exceeds max length"}',
    "Gemini": "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
    "Mistral": "Prompt contains 140000 tokens, too large for model with 131072 maximum context length",
    "LiteLLM": "litellm.ContextWindowExceededError: Input is too long for requested model.",
}


@pytest.mark.parametrize("status", [400, 422, 500])
@pytest.mark.parametrize("server", OVERFLOWS)
def test_each_servers_words_for_an_overflow_are_known(server, status):
    assert cause_of(status, OVERFLOWS[server]) == "context_overflow"


@pytest.mark.parametrize(
    ("status", "text", "cause"),
    [
        (500, "Context size has been exceeded.", "model_unavailable"),
        (400, "litellm.ContextWindowExceededError: Context size has been exceeded.", "model_unavailable"),
        (500, "failed to allocate the KV cache for context size 8192", "model_unavailable"),
        (504, "context deadline exceeded", "model_unavailable"),
        (413, "Request too large on tokens per minute (TPM), reduce the length of the messages", "model_unavailable"),
        (400, '{"msg": "Field required", "input": "Explain what a context window is"}', "model_rejected"),
        (400, "Range of max_tokens should be [1, 8192]", "model_rejected"),
        (402, "Insufficient Balance", "model_unauthorized"),
        (400, "API key not valid. Please pass a valid API key.", "model_unauthorized"),
    ],
)
def test_an_error_that_only_resembles_an_overflow_is_no_reward(status, text, cause):
    assert cause_of(status, text) == cause


@pytest.fixture
def answer(model, link_to):
    """What the engine makes of a 200 with this body."""

    def chat(body):
        model.script = lambda _: web.json_response(body)
        return OpenAIEngine(link_to(model), "policy").chat(HELLO, Sampling())

    return chat


def ending(reason, message=None, **more):
    return {"choices": [{"message": message or {"content": "Half"}, "finish_reason": reason, **more}]}


@pytest.mark.parametrize(
    "body",
    [
        ending("insufficient_system_resource"),
        ending("network_error", {"tool_calls": [call("ls")]}),
        ending("a word of next year"),
        ending(None),
        ending("stop", provider_specific_fields={"native_finish_reason": "insufficient_system_resource"}),
        ending("stop", native_finish_reason="network_error"),
        ending("stop", error={"code": 502, "message": "The provider went away"}),
        ending("stop", {"content": ""}) | {"usage": {"completion_tokens": 0}},
        {"choices": [{"finish_reason": "stop"}]},
    ],
)
async def test_an_ending_that_is_not_known_to_be_the_models_is_tried_again(answer, body):
    with pytest.raises(ModelError) as raised:
        await answer(body)

    assert raised.value.cause == "model_unavailable"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (ending("eos_token") | {"error": None}, "stop"),
        (ending("stop", native_finish_reason="a provider's own"), "stop"),
        (ending(None, {"tool_calls": [call("ls")]}), "tool_calls"),
        (ending("model_length"), "length"),
        (ending("model_context_window_exceeded"), "length"),
        (ending("repetition"), "length"),
        (ending("sensitive"), "content_filter"),
        (ending("stop", {"refusal": "No."}), "content_filter"),
        ({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, "content_filter"),
        (ending("function_call_filter: MALFORMED_FUNCTION_CALL"), "malformed_call"),
        (ending("stop", native_finish_reason="MALFORMED_FUNCTION_CALL"), "malformed_call"),
        (ending("tool_calls"), "malformed_call"),
        ({"error": {"message": "error parsing tool call: raw='{', err=unexpected end"}}, "malformed_call"),
    ],
)
async def test_the_models_own_endings_are_put_into_our_words(answer, body, reason):
    assert (await answer(body)).finish_reason == reason


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"error": {"message": "Alas, the maximum context length is 8"}}, "context_overflow"),
        ({"error": "Alas, the prompt is too long"}, "context_overflow"),
        ({"object": "error", "message": "Alas, the prompt is too long", "code": 400}, "context_overflow"),
        (ending("error", error={"code": 400, "message": "Alas, the prompt is too long"}), "context_overflow"),
        ({"error": {"code": 429, "message": "Alas"}}, "model_unavailable"),
        ({"error": {"code": 400, "message": "Alas"}}, "model_rejected"),
    ],
)
async def test_an_error_inside_a_200_keeps_its_cause_and_its_message(answer, body, cause):
    with pytest.raises(ModelError, match="Alas") as raised:
        await answer(body)

    assert raised.value.cause == cause


@pytest.mark.parametrize(
    ("kind", "engine", "field"),
    [(FakeAnthropic, AnthropicEngine, "stop_reason"), (FakeResponses, ResponsesEngine, "incomplete")],
)
async def test_the_other_apis_do_not_take_an_unknown_ending_for_the_models(link_to, kind, engine, field):
    async with kind() as fake:
        setattr(fake, field, "network_error")
        with pytest.raises(ModelError, match="network_error") as raised:
            await engine(link_to(fake), fake.model).chat(HELLO, Sampling())

    assert raised.value.cause == "model_unavailable"


async def test_our_default_limit_for_anthropics_api_does_not_overflow_a_small_context(link_to):
    class Small(FakeAnthropic):
        async def body_of(self, request):
            body = await super().body_of(request)
            require(body["max_tokens"] < 4096, "input length and `max_tokens` exceed context limit")
            return body

    async with Small() as fake:
        reply = await AnthropicEngine(link_to(fake), fake.model).chat(HELLO, Sampling())

    assert reply.content == fake.says.content


KEY = 'sk-a/b+c="d<e&SECRET'


@pytest.mark.parametrize(
    "echo",
    [
        json.dumps(KEY),
        json.dumps(KEY).replace("/", r"\/").replace("<", r"\u003C"),
        json.dumps(json.dumps(KEY).replace("+", r"\u002b")),
        quote(KEY, safe=""),
        html.escape(KEY),
    ],
)
async def test_a_key_is_hidden_however_the_server_escapes_it(model, link_to, echo):
    async def in_two_pieces():
        yield f"Bad key {echo}"[:-3].encode()
        yield echo[-3:].encode()

    model.script = lambda _: web.Response(status=401, body=in_two_pieces())

    with pytest.raises(ModelError, match=r"Bad key \W*\*\*\*\W*$"):
        await OpenAIEngine(link_to(model, KEY), "policy").chat(HELLO, Sampling())


async def test_a_token_in_the_path_is_in_no_error(model, link_to):
    model.script = lambda _: refusal(400, "No")
    for root in (model.url.removesuffix("/v1"), f"http://127.0.0.1:{free_port()}"):
        with pytest.raises(ModelError, match=rf"{root}/\*\*\*\w+/v1") as raised:
            await OpenAIEngine(link_to(model, url=f"{root}/SECRET-7/v1"), "policy").chat(HELLO, Sampling())

        assert "SECRET" not in str(raised.value)
    assert redact("Cannot POST /SECRET-7/v1", "http://a/SECRET-7/v1") == "Cannot POST /***/v1"


def test_a_public_url_keeps_plain_paths_and_tells_replicas_apart():
    assert public_url("https://a:1/api/v1") == "https://a:1/api/v1"
    assert public_url("http://a/one/v1") != public_url("http://a/two/v1")
