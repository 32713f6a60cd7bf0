"""What the server lets in, and what it does with clients that misbehave."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from megaflow.infra.apis.server import listening, model_app
from megaflow.schemas.errors import BadInput
from tests.infra.apis.rig import HI, SAMPLING, TOKEN, Scripted, serving

BODY = {"model": "policy", "max_tokens": 5, "messages": HI, "prompt": {"messages": HI}}
CHAT, MESSAGES, CALLS = PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/calls"]
KEY = {"x-api-key": TOKEN}


@pytest.fixture
async def gateway():
    async with serving() as models:
        yield models


@pytest.fixture
async def http(gateway):
    async with aiohttp.ClientSession(gateway.url) as session:
        yield session


async def status_before_the_body(gateway, path, token, length):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(gateway.url.rpartition(":")[2]))
    writer.write(f"POST {path} HTTP/1.1\r\nHost: h\r\nx-api-key: {token}\r\nContent-Length: {length}\r\n\r\n".encode())
    line = await reader.readline()
    writer.close()
    return int(line.split()[1])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"Authorization": f"bearer {TOKEN}", "x-api-key": "another"}, 200),
        ({}, 401),
        ({"Authorization": f"Basic {TOKEN}"}, 401),
        ({"x-api-key": f"{TOKEN}é"}, 401),
    ],
)
async def test_every_route_but_health_needs_the_token(http, headers, status):
    for path in [*PATHS, f"{MESSAGES}/count_tokens"]:
        assert (await http.post(path, json=BODY, headers=headers)).status == status
    assert (await http.get("/v1/models", headers=headers)).status == status
    assert (await http.get("/health", headers=headers)).status == 200


async def test_engines_control_routes_are_not_served(http):
    for path in ["/pause", "/collective_rpc", "/update_weights_from_disk", "/v1/completions"]:
        assert (await http.post(path, headers=KEY)).status == 404


@pytest.mark.parametrize(("path", "limit"), [(CHAT, 2**25), (MESSAGES, 2**25), (CALLS, 2**26)])
async def test_wrong_token_and_stated_size_are_refused_before_the_body_is_sent(gateway, path, limit):
    assert await status_before_the_body(gateway, path, "wrong", 100) == 401
    assert await status_before_the_body(gateway, path, TOKEN, limit + 1) == 413


@pytest.mark.parametrize(("path", "field"), [(CHAT, "code"), (MESSAGES, "type")])
async def test_oversized_body_of_unstated_size_gets_that_apis_error(http, path, field):
    async def chunks():
        for _ in range(33):
            yield b" " * 2**20

    response = await http.post(path, data=chunks(), headers=KEY)

    assert (response.status, (await response.json())["error"][field]) == (413, "request_too_large")


@pytest.mark.parametrize("path", PATHS)
async def test_malformed_body_is_a_bad_request(gateway, http, path):
    nested = [json.dumps(BODY)[:-1] + ', "x": ' + "[" * depth + "]" * depth + "}" for depth in (300, 100_000)]
    for body in [b"", b"{", b"[]", b"{}", b'"\xff"', json.dumps(BODY | {"x": float("nan")}), *nested]:
        response = await http.post(path, data=body, headers=KEY)
        assert (response.status, "error" in await response.json()) == (400, True)

    assert (await http.post(path, data=b"no gzip", headers=KEY | {"Content-Encoding": "gzip"})).status == 400
    assert gateway.calls == []


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_half_an_emoji_is_replaced(gateway, http, path):
    await http.post(path, json=BODY | {"messages": [{"role": "user", "content": "🙂 \ud83d"}]}, headers=KEY)

    assert gateway.calls[0].prompt.messages[0]["content"] == "🙂 ?"


@pytest.mark.parametrize("path", PATHS)
async def test_fault_in_the_gateway_is_an_outage_that_shows_nothing(gateway, http, path):
    gateway.outcome = RuntimeError("a secret")
    response = await http.post(path, json=BODY, headers=KEY)

    assert response.status == 503
    assert "secret" not in json.dumps((await response.json())["error"])


@pytest.mark.parametrize(("path", "stream"), [(CHAT, False), (MESSAGES, True), (CALLS, False)])
async def test_client_that_goes_away_cancels_its_call(gateway, http, path, stream):
    gateway.may_answer.clear()
    request = asyncio.ensure_future(http.post(path, json=BODY | {"stream": stream}, headers=KEY))
    await gateway.arrivals.acquire()
    request.cancel()

    await asyncio.wait_for(gateway.was_cancelled.wait(), 5)


@pytest.mark.parametrize(("path", "line"), [(CHAT, b": keep-alive\n"), (MESSAGES, b"event: ping\n"), (CALLS, b"\n")])
async def test_waiting_call_is_kept_alive_until_its_client_leaves(gateway, http, monkeypatch, path, line):
    gateway.hold(monkeypatch)
    response = await http.post(path, json=BODY | {"stream": True}, headers=KEY)

    assert [await response.content.readline() for _ in range(6)].count(line) >= 2
    response.close()
    await asyncio.wait_for(gateway.was_cancelled.wait(), 5)


async def test_port_in_use_is_bad_input():
    async with listening(web.Application(), "127.0.0.1", 0) as port:
        with pytest.raises(BadInput, match=f"cannot listen on 127.0.0.1:{port}"):
            async with listening(web.Application(), "127.0.0.1", port):
                pass


def test_empty_token_is_refused():
    with pytest.raises(BadInput, match="token"):
        model_app(Scripted(), "", SAMPLING, [])
