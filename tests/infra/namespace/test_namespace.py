"""Workers are root in a namespace of their own, get open files, and end with their call."""

import asyncio
import os
import signal
import time

import pytest

from megaflow.infra.namespace.client import Descriptor, NamespaceUnavailable, UserNamespace
from megaflow.infra.namespace.ids import _subordinate
from tests.infra.sandboxes.rig import eventually
from tests.services import unavailable


@pytest.fixture
async def namespace():
    try:
        async with UserNamespace() as namespace:
            yield namespace
    except NamespaceUnavailable as error:
        unavailable(str(error))


async def test_a_worker_is_root_inside_and_never_the_real_root(namespace, tmp_path):
    folder = os.open(namespace.own(tmp_path / "own"), os.O_PATH)
    await namespace.call(os.fchdir, Descriptor(folder))
    await namespace.call(os.mkdir, "made")
    os.close(folder)
    assert await namespace.call(os.getuid) == 0
    assert (tmp_path / "own/made").stat().st_uid == namespace.ids.root_outside[0] != 0
    with pytest.raises(PermissionError):
        await namespace.call(os.mkdir, "/etc/made")


async def test_a_large_message_arrives_whole(namespace):
    data = os.urandom(5 * 2**20)
    assert await namespace.call(bytes, data) == data


async def test_cancelling_a_call_kills_its_worker_alone(namespace):
    pid = await namespace.call(os.getpid)
    sleeping = asyncio.create_task(namespace.call(time.sleep, 1000))
    await asyncio.sleep(0)
    other = await namespace.call(os.getpid)
    sleeping.cancel()
    await eventually(lambda: not os.path.exists(f"/proc/{pid}"))  # noqa: PTH110
    assert await namespace.call(os.getpid) == other != pid


async def test_a_namespace_whose_process_was_killed_is_made_again(namespace):
    server, worker = await namespace.call(os.getppid), await namespace.call(os.getpid)
    os.kill(server, signal.SIGKILL)
    os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
    assert await namespace.call(os.getpid) != worker
    assert await namespace.call(os.getuid) == 0


def test_a_users_range_is_found_by_number_among_other_lines(tmp_path):
    (tmp_path / "subuid").write_text("# note\r\n\r\nother:1:65536\n4242:7:10\n4242:200000:65536\r\n")
    assert _subordinate(tmp_path / "subuid", 4242) == ((1, 200000, 65535),)
    assert _subordinate(tmp_path / "subuid", 4243) == _subordinate(tmp_path / "none", 4242) == ()
