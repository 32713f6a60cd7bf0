import asyncio
import time

import pytest

from megaflow.consumers.model import stalls
from megaflow.consumers.model.stalls import StallDetector
from tests.builders import reply
from tests.consumers.model.service import Service, call


def of(tokens):
    return reply(usage={"prompt_tokens": 0, "completion_tokens": tokens})


def test_a_long_reply_counts_in_full_and_a_stall_counts_as_a_usual_call():
    model = StallDetector()
    assert model.agent_seconds(of(3), 62) < 1
    assert [model.agent_seconds(of(980), 10), model.agent_seconds(of(9980), 110)] == [10, 110]

    stalled = [model.agent_seconds(of(980), 72) for _ in range(200)]

    assert stalled == [pytest.approx(10.5)] * 200


def test_a_reply_with_no_counts_goes_by_its_length():
    assert StallDetector().agent_seconds(reply(content="word" * 4000), 60) == 60


async def test_a_servers_stall_is_not_the_agents_time(tmp_path, model, monkeypatch):
    async def slowly(_):
        await asyncio.sleep(1)
        return {"content": "Done."}

    monkeypatch.setattr(stalls, "SHORTEST_STALL", 0)
    monkeypatch.setattr(stalls, "FIRST_PACE", 0.001)
    model.script = slowly
    async with Service(tmp_path, [model], engine="openai") as service:
        answer = await (await service.gateway()).answer(call())

    assert answer.seconds < 0.03 < answer.stalled


async def test_a_freeze_in_the_middle_of_a_call_is_not_the_agents_time(tmp_path, model, monkeypatch):
    monkeypatch.setattr(stalls, "SHORTEST_STALL", float("inf"))
    loop = asyncio.get_running_loop()
    model.script = lambda _: loop.call_soon_threadsafe(time.sleep, 1.5) and {"content": "Done."}
    async with Service(tmp_path, [model], engine="openai") as service:
        gateway, began = await service.gateway(), time.monotonic()
        answer = await gateway.answer(call())

        assert answer.seconds + answer.stalled < time.monotonic() - began - 1
