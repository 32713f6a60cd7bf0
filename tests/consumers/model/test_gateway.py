import asyncio
import time
from itertools import pairwise

import pytest

from megaflow.consumers.model.gateway import cost
from megaflow.consumers.model.rate_limits import RateSchedule, set_rate
from megaflow.consumers.model.weight_labels import WeightLabel
from megaflow.infra.engines import ModelError
from megaflow.infra.engines.server.sampler import SamplerError
from megaflow.schemas import events as e
from megaflow.schemas.models import Sampling, Usage
from megaflow.schemas.settings import Prices
from megaflow.schemas.topics import CALLS, RATES
from tests.consumers.model.service import Gate, Service, call, until
from tests.services.fakes.sglang import FakeSglang
from tests.services.model import ScriptedModel, refusal
from tests.services.scripted_engine import ScriptedEngine, model_folder


async def test_the_runs_sampling_wins_and_what_the_client_added_is_recorded(tmp_path, model):
    async with Service(tmp_path, [model], engine="openai") as service:
        asked = Sampling(temperature=0, max_tokens=50, extra_body={"top_k": 1, "seed": 3})
        ours = Sampling(temperature=0.7, extra_body={"top_k": 20})
        answer = await (await service.gateway()).answer(call(sampling=ours, asked=asked))

    sent = {"temperature": 0.7, "max_tokens": 50, "top_k": 20, "seed": 3}
    assert sent.items() <= model.requests[0].items()
    assert answer.reply.sampling == Sampling(temperature=0.7, max_tokens=50, extra_body={"top_k": 20, "seed": 3})
    assert (answer.reply.tokens, answer.reply.weights) == (None, None)


async def test_in_token_in_mode_a_client_cannot_shape_the_distribution(tmp_path):
    with ScriptedEngine() as engine:
        async with Service(tmp_path, [engine]) as service:
            asked = Sampling(temperature=0, top_p=0.1, max_tokens=3)
            reply = (await (await service.gateway()).answer(call(token_in=True, asked=asked))).reply

    assert reply.sampling == Sampling(max_tokens=3)
    assert (len(reply.tokens.output_ids), reply.finish_reason) == (3, "length")


@pytest.mark.parametrize("token_in", [False, True])
async def test_a_prompt_that_does_not_fit_is_an_overflow(tmp_path, token_in):
    with ScriptedEngine(context_tokens=100) as engine:
        async with Service(tmp_path, [engine]) as service:
            with pytest.raises(ModelError) as raised:
                await (await service.gateway()).answer(call("word " * 200, token_in=token_in))

    assert raised.value.cause == "context_overflow"


@pytest.mark.parametrize("token_in", [False, True])
async def test_a_client_that_asks_for_more_tokens_than_fit_gets_what_is_left(tmp_path, token_in):
    with ScriptedEngine(context_tokens=1000) as engine:
        async with Service(tmp_path, [engine]) as service:
            answer = await (await service.gateway()).answer(call(token_in=token_in, asked=Sampling(max_tokens=32000)))

    assert answer.reply.finish_reason == "stop"


@pytest.mark.parametrize("short_by", [None, -50, 2])
async def test_the_room_that_sglang_keeps_back_is_not_the_agents_overflow(tmp_path, short_by):
    async with FakeSglang() as fake:
        fake.reserved, fake.says.content = 8, "!"
        settings = {"engine": "sglang", "api_key": fake.key, "tokenizer": str(model_folder())}
        async with Service(tmp_path, [fake], **settings) as service:
            gateway = await service.gateway()
            prompt = (await gateway.answer(call(token_in=True))).reply.usage.prompt_tokens
            limit = short_by and fake.context - 1 - prompt - short_by
            answer = await gateway.answer(call(token_in=True, sampling=Sampling(max_tokens=limit)))

    assert answer.reply.finish_reason == "stop"


async def test_a_clients_limit_above_what_the_model_can_write_is_dropped(tmp_path, model):
    too_high = "Range of max_tokens should be [1, 8192]"
    model.script = lambda body: refusal(400, too_high) if "max_tokens" in body else {"content": "Done."}
    async with Service(tmp_path, [model], engine="openai") as service:
        answer = await (await service.gateway()).answer(call(asked=Sampling(max_tokens=32000)))

    assert answer.reply.content == "Done."


async def test_a_wrong_key_for_an_engine_is_named_as_such(tmp_path):
    with ScriptedEngine(key="right") as engine:
        async with Service(tmp_path, [engine], api_key="wrong") as service:
            with pytest.raises(ModelError) as raised:
                await (await service.gateway()).answer(call())

    assert raised.value.cause == "model_unauthorized"


async def test_calls_wait_in_order_for_room_in_the_cache_and_the_wait_is_not_the_agents_time(tmp_path):
    gate = Gate()
    with ScriptedEngine(gate, kv_tokens=2048) as engine:
        async with Service(tmp_path, [engine]) as service:
            gateway = await service.gateway()
            texts = ["hold first " + "ab " * 1000, "second " + "ab " * 1000, "third is small"]
            began = time.monotonic()
            calls = [asyncio.create_task(gateway.answer(call(text, text[:5]))) for text in texts]
            await until(lambda: gate.held)
            await gateway.pool("policy").replicas[0].refresh()
            assert len(engine.prompts) == 1  # The third would fit, but may not pass the second.

            opened = time.monotonic()
            gate.open()
            answers = await asyncio.gather(*calls)
            assert answers[2].seconds <= time.monotonic() - opened < time.monotonic() - began
            assert gateway.pool("policy").replicas[0].reserved == 0


async def test_a_cancelled_call_gives_up_its_place(tmp_path):
    gate = Gate()
    with ScriptedEngine(gate, kv_tokens=16) as engine:
        async with Service(tmp_path, [engine]) as service:
            gateway = await service.gateway()
            held, waiting, last = [asyncio.create_task(gateway.answer(call(it))) for it in ("hold", "waits", "last")]
            await until(lambda: gate.held)
            waiting.cancel(), held.cancel()

            assert (await last).reply.content == "Done."
            assert len(engine.prompts) == 2


async def test_a_rollout_sticks_to_one_replica_on_any_gateway_and_moves_when_it_dies(tmp_path):
    with ScriptedEngine(lambda _: "one") as one, ScriptedEngine(lambda _: "two") as two:
        async with Service(tmp_path, [one, two]) as service:
            gateways = [await service.gateway(), await service.gateway()]

            async def places(gateway):
                return [(await gateway.answer(call(rollout=str(n)))).reply.content for n in range(30)]

            first = await places(gateways[0])
            assert set(first) == {"one", "two"}
            assert await places(gateways[0]) == await places(gateways[1]) == first

            one.__exit__()
            assert await places(gateways[0]) == ["two"] * 30
            two.__exit__()
            with pytest.raises(ModelError, match="no answer"):
                await places(gateways[0])


async def test_a_call_on_a_replica_that_froze_moves_to_another(tmp_path, monkeypatch):
    monkeypatch.setattr("megaflow.consumers.model.replicas.FROZEN", 2)
    frozen, is_over = [], asyncio.Event()

    def freeze_the_first(prompt):
        frozen.append(prompt)
        while len(frozen) == 1 and not is_over.is_set():
            time.sleep(0.05)  # On the server's own loop.
        return "Done."

    with ScriptedEngine(freeze_the_first) as one, ScriptedEngine(freeze_the_first) as two:
        async with Service(tmp_path, [one, two]) as service:
            try:
                answer = await (await service.gateway()).answer(call())
            finally:
                is_over.set()

    assert answer.reply.content == "Done."
    assert len(one.prompts) == len(two.prompts) == 1


async def test_a_plain_replica_that_answers_only_errors_is_passed_over(tmp_path, model):
    with ScriptedModel(lambda _: refusal(502, "Bad gateway")) as broken:
        async with Service(tmp_path, [broken, model], engine="openai") as service:
            gateway = await service.gateway()
            await asyncio.gather(*(gateway.answer(call(rollout=str(n))) for n in range(30)))

    assert broken.requests and len(model.requests) == 30


async def test_a_limit_on_requests_holds_across_gateways(tmp_path, model):
    async with Service(tmp_path, [model], engine="openai", requests_per_minute=1200) as service:
        gateways = [await service.gateway() for _ in range(3)]
        arrivals = []
        model.script = lambda _: arrivals.append(time.time()) or {"content": "Done."}
        await asyncio.gather(*(gateway.answer(call()) for gateway in gateways for _ in range(7)))
        schedule = RateSchedule()
        starts = [schedule.book(it) for it in await service.events(e.RateBooked, RATES)]

    assert len(starts) == 21
    assert all(later - earlier > 0.0499 for earlier, later in pairwise(starts))
    assert all(arrival > start - 0.002 for arrival, start in zip(sorted(arrivals), starts, strict=True))


async def test_a_limit_on_tokens_is_charged_what_a_call_really_took(tmp_path, model):
    async with Service(tmp_path, [model], engine="openai", tokens_per_minute=6000) as service:
        await (await service.gateway()).answer(call())
        charges = await service.events(e.RateBooked | e.RateSettled, RATES)

    assert sum(it.token_seconds for it in charges) == pytest.approx(13 / 100)


async def test_a_prompt_counts_towards_a_limit_on_tokens_before_it_is_sent(tmp_path, model):
    async with Service(tmp_path, [model], engine="openai", tokens_per_minute=60) as service:
        await (await service.gateway()).answer(call("a" * 35_000))
        (booking,) = await service.events(e.RateBooked, RATES)

    assert booking.token_seconds > 10_000


@pytest.mark.parametrize("engines, endpoint", [(1, {"kv_tokens": 100_000}), (2, {})])
async def test_a_prompt_takes_room_on_a_plain_endpoint_with_a_cache_size_or_replicas(tmp_path, engines, endpoint):
    gate = Gate()

    async def script(body):
        return {"content": await gate(body)}

    with ScriptedModel(script) as one, ScriptedModel(script) as two:
        async with Service(tmp_path, [one, two][:engines], engine="openai", **endpoint) as service:
            gateway = await service.gateway()
            held = asyncio.create_task(gateway.answer(call("hold" + "a" * 35_000)))
            await until(lambda: gate.held)
            assert sum(it.reserved for it in gateway.pool("policy").replicas) > 10_000
            gate.open()
            await held


async def test_a_new_rate_reaches_calls_that_wait_and_gateways_that_start_later(tmp_path, model):
    async def booked(count):
        while len(bookings := await service.events(e.RateBooked, RATES)) < count:
            await asyncio.sleep(0.01)
        return [it.request_seconds for it in bookings]

    async with asyncio.timeout(60), Service(tmp_path, [model], engine="openai", requests_per_minute=600) as service:
        await set_rate(service.stream, "policy", e.RateSet(tokens_per_minute=1))
        await set_rate(service.stream, "other", e.RateSet(requests_per_minute=7))
        model.script = lambda _: asyncio.Event().wait()
        gateways = [await service.gateway() for _ in range(2)]
        calls = [asyncio.create_task(gateway.answer(call())) for gateway in gateways]
        assert await booked(2) == [0.1, 0.1]
        await until(lambda: model.requests)
        assert len(model.requests) == 1

        await set_rate(service.stream, "policy", e.RateSet(requests_per_minute=1200))
        await until(lambda: len(model.requests) == 2)
        assert await booked(3) == [0.1, 0.1, 0.05]
        for waiting in calls:
            waiting.cancel()


def test_a_debt_of_tokens_delays_the_next_call_and_a_refund_never_beats_the_limit_on_requests():
    schedule, booking = RateSchedule(), e.RateBooked(earliest=0, request_seconds=1, token_seconds=2)
    assert schedule.book(booking) == 0
    schedule.settle(e.RateSettled(at=5, token_seconds=3))
    assert schedule.book(booking) == 8
    schedule.settle(e.RateSettled(at=8, token_seconds=-2))
    assert schedule.book(booking) == 9


def test_cached_tokens_have_their_own_prices():
    usage = Usage(prompt_tokens=1000, cached_tokens=600, cache_write_tokens=300, completion_tokens=10)

    assert cost(usage, Prices(input=3, output=15, cache_read=0.3, cache_write=3.75)) == pytest.approx(0.001755)
    assert cost(usage, Prices(input=3, output=15)) == pytest.approx(0.00315)


async def test_a_call_that_belongs_to_no_rollout_is_an_event_too(tmp_path):
    with ScriptedEngine() as engine:
        async with Service(tmp_path, [engine]) as service:
            gateway = await service.gateway()
            await gateway.answer(call())
            reply = (await gateway.answer(call(rollout=""))).reply
            while not (recorded := await service.events(e.CallAnswered, CALLS)):
                await asyncio.sleep(0.01)

    (tokens,) = [it.reply.tokens for it in recorded]
    assert (tokens.output_ids, tokens.length) == (reply.tokens.output_ids, reply.tokens.length)
    assert recorded[0].reply.weights.version == 0


async def test_a_call_that_one_replica_failed_does_not_wait_for_ever_for_another_that_never_serves(tmp_path):
    def fail(_):
        raise SamplerError("out of memory")

    with ScriptedEngine(fail) as failing, ScriptedEngine() as stuck:
        stuck.api.label = WeightLabel(load="broken", state="loading").model_dump_json()
        async with Service(tmp_path, [failing, stuck]) as service:
            gateway = await service.gateway()
            with pytest.raises(ModelError) as raised:
                await asyncio.wait_for(gateway.answer(call()), 15)

    assert raised.value.cause == "model_unavailable"


async def test_a_drain_ends_once_the_calls_that_waited_for_room_are_answered_and_recorded_too(tmp_path):
    gate = Gate()
    with ScriptedEngine(gate, kv_tokens=16) as engine:
        async with Service(tmp_path, [engine]) as service:
            async with service.crew() as crew:
                calls = [asyncio.create_task(crew.gateway.answer(call(it, rollout=""))) for it in ("hold", "waits")]
                await until(lambda: gate.held)
                gate.open()

                await crew.gateway.drain(60)

                assert [it.done() for it in calls] == [True, True]
            assert len(await service.events(e.CallAnswered, CALLS)) == 2
