import asyncio
import struct
from base64 import b64decode

import pytest
from openai import AsyncOpenAI

from megaflow.infra.engines import Inspection, ModelError
from megaflow.infra.engines.sglang import SglangEngine
from megaflow.schemas.models import Sampling
from tests.services.fakes.conversations import HELLO, HI
from tests.services.fakes.sglang import EXPERTS_IN_A_ROW, FakeSglang, experts_at

IDS = [1, 2, 3, 4]
WITH_EXPERTS = Sampling(max_tokens=3, extra_body={"return_routed_experts": True})


@pytest.fixture
async def fake():
    async with FakeSglang() as server:
        yield server


@pytest.fixture
def engine(fake, link_to):
    return SglangEngine(link_to(fake), fake.model)


async def test_openais_sdk_reads_the_fakes_chat(fake):
    async with AsyncOpenAI(base_url=fake.url, api_key=fake.key, _strict_response_validation=True) as sdk:
        completion = await sdk.chat.completions.create(model=fake.model, messages=[HI])

    assert completion.choices[0].message.content == fake.says.content


async def test_generate_sends_the_sampling_under_its_own_names(fake, engine):
    reply = await engine.generate(IDS, Sampling(temperature=0.5, top_p=0.9, extra_body={"seed": 7}), ["END"])

    expected = {"max_new_tokens": None, "stop": ["END"], "temperature": 0.5, "top_p": 0.9, "sampling_seed": 7}
    assert fake.requests[-1]["sampling_params"] == expected
    assert (reply.tokens.logprobs_kind, reply.tokens.experts, reply.usage.cached_tokens) == ("tempered", None, 3)


async def test_routed_experts_have_a_row_for_each_token_that_was_run(engine):
    chatted = (await engine.chat(HELLO, WITH_EXPERTS)).tokens
    generated = (await engine.generate(IDS, WITH_EXPERTS, [], experts_from=2)).tokens

    for tokens, start in ((chatted, 0), (generated, 2)):
        numbers = [number for (number,) in struct.iter_unpack("<H", b64decode(tokens.experts.data))]
        assert (tokens.experts.start, tokens.experts.width) == (start, EXPERTS_IN_A_ROW)
        assert numbers == [number for place in range(start, tokens.length - 1) for number in experts_at(place)]


@pytest.mark.parametrize("left_out", [{"response_token_ids", "output_ids"}, {"output_token_logprobs"}])
async def test_without_ids_chat_has_no_tokens_and_generate_fails(fake, engine, left_out):
    fake.left_out = left_out

    reply = await engine.chat(HELLO, Sampling())

    assert (reply.content, reply.tokens) == (fake.says.content, None)
    with pytest.raises(ModelError, match="no token ids"):
        await engine.generate(IDS, Sampling(), [])


async def test_failures_that_come_as_200_are_errors(fake, engine, tmp_path):
    fake.fault = "error"

    with pytest.raises(ModelError, match="abort"):
        await engine.generate(IDS, Sampling(), [])
    with pytest.raises(ModelError, match="Failed to get weights"):
        await engine.load(tmp_path)


async def test_the_kv_pool_is_that_of_all_ranks(engine):
    assert await engine.inspect() == Inspection("org/base", 1999, 9000 * 2 * 3)


async def test_a_proxy_without_control_routes_has_no_label(model, link_to):
    assert await SglangEngine(link_to(model), "policy").label() is None


async def test_a_pause_does_not_wait_for_ever_on_calls_that_an_earlier_one_froze(fake, engine, link_to):
    fake.may_finish.clear()
    call = asyncio.create_task(engine.generate(IDS, Sampling(), []))
    await fake.has_begun.wait()
    await link_to(fake).post(f"{fake.root}/pause_generation", {"mode": "in_place"})
    fake.may_finish.set()

    await engine.pause()

    assert (await call).finish_reason == "stop"
