import asyncio
import os
import shutil

import pytest

from megaflow.consumers.environment.endpoint import MAX_WAITING, SOCKET, SandboxEndpoint, remove_dead, serving
from megaflow.infra.engines import ModelError
from megaflow.schemas.models import Call, Prompt
from tests.builders import reply


def ask(endpoint, text):
    call = Call(model="scripted", prompt=Prompt(messages=[{"role": "user", "content": text}]))
    return asyncio.create_task(endpoint.answer(call))


async def test_a_client_that_timed_out_and_asks_again_makes_no_second_call(tmp_path):
    endpoint = SandboxEndpoint(tmp_path)
    first = ask(endpoint, "same")
    await endpoint.arrival()
    taken = endpoint.take()
    first.cancel()
    await asyncio.wait([first])

    again = ask(endpoint, "same")
    taken.reply.set_result(reply("ls"))

    assert ((await again).reply, endpoint.take()) == (reply("ls"), None)


async def test_calls_side_by_side_wait_in_order_and_a_flood_is_refused(tmp_path):
    endpoint = SandboxEndpoint(tmp_path)
    *waiting, excess = [ask(endpoint, str(number)) for number in range(MAX_WAITING + 1)]

    with pytest.raises(ModelError):
        await excess
    while taken := endpoint.take():
        taken.reply.set_result(reply(content=taken.call.prompt.messages[0]["content"]))
    assert [it.reply.content for it in await asyncio.gather(*waiting)] == [str(it) for it in range(MAX_WAITING)]


async def test_under_a_path_of_any_length_a_dead_hosts_socket_is_removed_and_a_live_one_is_kept(tmp_path):
    sockets = tmp_path / ("long" * 50)
    async with serving(sockets) as dead:
        shutil.copytree(dead.folder, sockets / "dead", copy_function=os.link)

    async with serving(sockets) as live:
        for path in sockets.glob(f"*/{SOCKET}"):
            os.utime(path, (0, 0))
        remove_dead(sockets)

        assert list(sockets.iterdir()) == [live.folder]
