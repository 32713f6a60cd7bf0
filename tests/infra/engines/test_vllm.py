"""What is vLLM's own, against canned answers. The contract suite covers the rest, on real servers too."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener

from megaflow.infra.engines import Inspection, ModelError
from megaflow.infra.engines.vllm import TransformersEngine, VllmEngine
from megaflow.infra.tensors import HEAD_SHARD
from megaflow.schemas.models import Prompt, Sampling
from tests.infra.test_weight_files import write

IDS = [5, 6, 7]
HELLO = Prompt(messages=[{"role": "user", "content": "Hi"}])
COMPLETIONS, CHAT, RPC = "/v1/completions", "/v1/chat/completions", "/collective_rpc"


def completion(**changes):
    choice = {"prompt_token_ids": IDS, "token_ids": [8, 9], "logprobs": {"token_logprobs": [-1, -2]}}
    return {"choices": [choice | {"finish_reason": "stop"} | changes]}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.fixture
async def server():
    """A route's answer is JSON, text, or a list of responses to give in turn."""
    card = {"id": "m", "root": "/models/m", "max_model_len": 100}
    server = SimpleNamespace(key="sk-right", bodies=[], answers={"/v1/models": {"data": [card]}, RPC: {}})
    server.answers[COMPLETIONS] = completion()

    async def answer(request):
        if request.can_read_body:
            server.bodies.append(await request.json())
        match server.answers.get(request.path):
            case None:
                return web.Response(status=404)
            case list(responses):
                return responses.pop(0)
            case content:
                return web.Response(text=content if isinstance(content, str) else json.dumps(content))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with Listener(app) as listener:
        server.url = str(listener.make_url("/v1"))
        yield server


@pytest.fixture
def engine(server, link_to):
    return VllmEngine(link_to(server), "m")


async def test_a_server_without_its_extra_routes_still_serves(engine):
    assert await engine.inspect() == Inspection("/models/m", 100, None)
    assert await engine.label() is None
    assert (await engine.generate(IDS, Sampling(), [])).tokens.logprobs_kind == "raw"


async def test_the_caches_of_all_ranks_are_added_up(engine, server):
    server.answers["/metrics"] = (
        "# TYPE vllm:cache_config_info gauge\n"
        'vllm:cache_config_info{block_size="16",engine="0",kv_cache_size_tokens="100",num_gpu_blocks="10"} 1.0\n'
        'vllm:cache_config_info{block_size="16",engine="1",hash_block_size="4",num_gpu_blocks="10"} 1.0\n'
    )
    assert (await engine.inspect()).kv_tokens == 260


async def test_the_kind_of_logprobs_is_the_servers_and_logits_are_refused(engine, server):
    config = {"logprobs_mode": "processed_logprobs"}
    server.answers["/server_info"] = {"vllm_config": {"model_config": config}}
    assert (await engine.generate(IDS, Sampling(), [])).tokens.logprobs_kind == "processed"

    config["logprobs_mode"] = "raw_logits"
    with pytest.raises(ModelError, match="--logprobs-mode"):
        await engine.inspect()


async def test_generate_fills_the_context_and_sends_nothing_that_only_chat_knows(engine, server):
    extra_body = {"top_k": 5, "chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": False}

    await engine.generate(IDS, Sampling(reasoning_effort="low", extra_body=extra_body), ["END"], experts_from=2)

    ours = {"model": "m", "prompt": IDS, "return_token_ids": True, "logprobs": 0, "routed_experts_prompt_start": 2}
    assert server.bodies == [ours | {"max_tokens": 97, "top_k": 5, "stop": ["END"]}]


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"finish_reason": "abort"}, "broke off"),
        ({"prompt_token_ids": [1, *IDS]}, "as they were"),
        ({"token_ids": None}, "no token ids"),
        ({"token_ids": [8]}, "a logprob for each token"),
        ({"logprobs": {"token_logprobs": [-1, float("nan")]}}, "a logprob for each token"),
        ({"routed_experts": "AAAA"}, "routed experts"),
        ({"routed_experts": npy(np.zeros((9, 1, 1), np.uint8))}, "routed experts"),
    ],
)
async def test_an_answer_that_is_not_exact_is_an_error(engine, server, changes, detail):
    server.answers[COMPLETIONS] = completion(**changes)
    with pytest.raises(ModelError, match=detail):
        await engine.generate(IDS, Sampling(), [])


async def test_a_chat_answer_without_ids_has_no_tokens(engine, server):
    server.answers[CHAT] = {"choices": [{"message": {"content": "Hello"}}]}
    reply = await engine.chat(HELLO, Sampling())
    assert (reply.content, reply.tokens) == ("Hello", None)


async def test_a_limit_that_we_worked_out_is_never_the_agents_overflow(engine, server):
    too_much = web.Response(status=400, text="This model's maximum context length is 50 tokens.")
    server.answers[COMPLETIONS] = [too_much, web.json_response(completion())]
    with pytest.raises(ModelError, match="less room") as raised:
        await engine.generate(IDS, Sampling(), [])
    assert raised.value.cause == "model_unavailable"


async def test_a_prompt_that_just_fills_the_context_is_an_overflow(engine, server):
    server.answers[CHAT] = [web.Response(status=400, text="max_tokens must be at least 1, got 0.")]
    with pytest.raises(ModelError) as raised:
        await engine.chat(HELLO, Sampling())
    assert raised.value.cause == "context_overflow"


@pytest.mark.parametrize(("dtype", "step"), [(np.uint8, 1), (np.uint16, 100), (np.int32, 100)])
async def test_routed_experts_keep_their_numbers_and_their_place(engine, server, dtype, step):
    routed = (np.arange(18) * step).astype(dtype).reshape(3, 2, 3)
    server.answers[COMPLETIONS] = completion(routed_experts=npy(routed))

    experts = (await engine.generate(IDS, Sampling(), [], experts_from=1)).tokens.experts

    assert (experts.start, experts.width) == (1, 6)
    assert base64.b64decode(experts.data) == routed.astype("<u2").tobytes()


async def test_a_prefix_cache_that_was_not_reset_is_an_error(engine, server):
    server.answers["/reset_prefix_cache"] = {"success": False}
    with pytest.raises(ModelError, match="prefix cache"):
        await engine.reset_cache()


@pytest.mark.parametrize("kind", [VllmEngine, TransformersEngine])
async def test_only_vllm_is_given_a_tied_output_layer(kind, server, link_to, tmp_path):
    await kind(link_to(server), "m").load(folder := write(tmp_path / "staged"))

    assert server.bodies == [{"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}]
    assert (folder / HEAD_SHARD).exists() == (kind is VllmEngine)


async def test_after_a_failed_reload_the_next_is_made_twice(engine, server, tmp_path):
    server.answers[RPC] = responses = [web.Response(status=status) for status in (500, 500, 200, 200)]
    folder = write(tmp_path / "staged")

    with pytest.raises(ModelError):
        await engine.load(folder)
    await engine.load(folder)
    await engine.load(folder)

    assert not responses
