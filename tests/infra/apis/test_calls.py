"""A worker's remote gateway against the gateway server, and against replicas that fail."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from megaflow.infra.apis.server import listening
from megaflow.infra.engines import ModelError, Unreachable
from megaflow.infra.engines.remote import RemoteGateway
from megaflow.schemas.models import Answer, Call, Context, Prompt, Sampling
from megaflow.schemas.rollouts import Cause, StopReason
from tests.infra.apis.rig import HI, TOKEN, WORK, serving

CALL = Call(
    model="policy",
    prompt=Prompt(messages=HI),
    sampling=Sampling(top_p=0.5),
    rollout="r",
    token_in=True,
    context=Context(ids=[1, 2], messages=1),
)
ANSWER = Answer(reply=WORK, seconds=0.5)


@asynccontextmanager
async def replica(handler):
    app = web.Application()
    app.router.add_post("/v1/calls", handler)
    async with listening(app, "127.0.0.1", 0) as port:
        yield f"http://127.0.0.1:{port}"


async def dies_before_the_last_chunk(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(ANSWER.model_dump_json().encode())
    request.transport.close()
    return response


async def ends_halfway(request):
    return web.Response(text=ANSWER.model_dump_json()[:-1])


async def is_a_proxy_with_nothing_behind_it(request):
    return web.json_response({"message": f"no upstream for {request.headers['Authorization']}"}, status=502)


async def test_replicas_take_calls_in_turn_and_unchanged(gateway):
    async with serving() as other, RemoteGateway([gateway.url, f"{other.url}/v1/"], TOKEN) as remote:
        assert [await remote.answer(CALL) for _ in range(4)] == [ANSWER] * 4

    assert gateway.calls == other.calls == [CALL] * 2


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("cause", [Cause.MODEL_UNAVAILABLE, Cause.MODEL_UNAUTHORIZED, StopReason.CONTEXT_OVERFLOW])
async def test_models_error_arrives_whole_and_is_not_tried_elsewhere(gateway, monkeypatch, cause, is_late):
    gateway.outcome = ModelError(cause, "why", retry_after=1.5, is_busy=True)
    if is_late:
        gateway.hold(monkeypatch)
        asyncio.get_running_loop().call_later(0.1, gateway.may_answer.set)

    async with RemoteGateway([gateway.url] * 2, TOKEN) as remote:
        with pytest.raises(ModelError, match=r"^why$") as caught:
            await remote.answer(CALL)

    assert caught.value.cause is cause
    assert (caught.value.retry_after, caught.value.is_busy, len(gateway.calls)) == (1.5, True, 1)


async def test_keep_alives_carry_a_call_past_the_limit_on_silence(gateway, monkeypatch):
    monkeypatch.setattr("megaflow.infra.engines.remote.SILENCE", 0.5)
    gateway.hold(monkeypatch)
    asyncio.get_running_loop().call_later(0.8, gateway.may_answer.set)

    async with RemoteGateway([gateway.url], TOKEN) as remote:
        assert await remote.answer(CALL) == ANSWER


@pytest.mark.parametrize("handler", [dies_before_the_last_chunk, ends_halfway, is_a_proxy_with_nothing_behind_it])
async def test_broken_body_is_never_an_answer(gateway, handler):
    async with replica(handler) as url, RemoteGateway([url], TOKEN) as alone:
        with pytest.raises(Unreachable) as caught:
            await alone.answer(CALL)
        async with RemoteGateway([url, gateway.url], TOKEN) as pair:
            assert await pair.answer(CALL) == ANSWER

    assert TOKEN not in str(caught.value)
    assert gateway.calls == [CALL]


async def test_call_moves_on_from_a_replica_that_is_down(gateway):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with RemoteGateway([f"http://127.0.0.1:{closed.getsockname()[1]}", gateway.url], TOKEN) as remote:
            assert await remote.answer(CALL) == ANSWER


async def test_frozen_replica_is_given_up_even_during_the_upload(monkeypatch):
    monkeypatch.setattr("megaflow.infra.engines.remote.SILENCE", 0.2)
    large = Call(model="policy", prompt=Prompt(messages=[{"role": "user", "content": "x" * 2**24}]))

    with socket.create_server(("127.0.0.1", 0)) as frozen:
        async with RemoteGateway([f"http://127.0.0.1:{frozen.getsockname()[1]}"], TOKEN) as remote:
            with pytest.raises(Unreachable, match="silent"):
                await remote.answer(large)


async def test_wrong_token_is_named_and_not_shown(gateway):
    async with RemoteGateway([gateway.url], "a-wrong-secret") as remote:
        with pytest.raises(ModelError, match="the gateway's token") as caught:
            await remote.answer(CALL)

    assert caught.value.cause == Cause.MODEL_UNAUTHORIZED
    assert "a-wrong-secret" not in str(caught.value)


async def test_hundreds_of_calls_are_open_at_once(gateway):
    gateway.may_answer.clear()
    async with RemoteGateway([gateway.url], TOKEN) as remote:
        answers = asyncio.gather(*(remote.answer(CALL) for _ in range(300)))
        for _ in range(300):
            await gateway.arrivals.acquire()
        gateway.may_answer.set()

        assert await answers == [ANSWER] * 300
