"""The local cloud. Here its instances run a small program, and in the end-to-end tests a real host."""

import asyncio
import os
import signal
import sys
import time
from contextlib import aclosing
from pathlib import Path

import pytest

from megaflow.infra.clouds import OutOfStock
from megaflow.infra.clouds.local import LocalCloud
from megaflow.schemas.errors import Outage
from megaflow.schemas.machines import Offer
from tests.infra.clouds.contract import CloudContract, listed

ANNOUNCE = "echo $$ $PPID $MEGAFLOW_HOST__INSTANCE $ORDERED ${DOCKER_HOST:-none}; exec sleep 300"


@pytest.fixture
def offer():
    return Offer(instance_type="small", zone="local")


@pytest.fixture
async def open_cloud(tmp_path, monkeypatch):
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    opened = []

    def open_one(label="ours", engines=(), variables=lambda order: {"ORDERED": order.token}, command=None):
        opened.append(LocalCloud(tmp_path / label, variables, engines, command or ["bash", "-c", ANNOUNCE]))
        return opened[-1]

    yield open_one
    for cloud in opened:
        await cloud.release([instance.id for instance in await cloud.instances()])


@pytest.fixture
def cloud(open_cloud):
    return open_cloud()


@pytest.fixture
def neighbour(open_cloud):
    return open_cloud("theirs")


@pytest.fixture
def said(tmp_path):
    async def read(instance):
        return (await until((tmp_path / f"ours/logs/{instance}.log").read_text)).split()

    return read


async def until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


class TestLocalCloud(CloudContract):
    async def test_an_instance_is_a_process_that_ends_with_its_release(self, cloud, order, said):
        (instance,) = await cloud.launch(order())
        host, _, *variables = await said(instance)
        assert (is_alive(host), variables) == (True, [instance, "order-1", "none"])

        await cloud.release([instance])
        assert not is_alive(host)

    async def test_an_instance_ends_by_itself_and_cannot_be_extended_afterwards(self, cloud, order, said):
        (instance,) = await cloud.launch(order())
        host, supervisor, *_ = await said(instance)

        await cloud.extend([instance], time.time() + 0.3)
        await until(lambda: not is_alive(host) and not is_alive(supervisor))

        await cloud.extend([instance], time.time() + 3600)
        assert await cloud.instances() == []

    async def test_a_host_that_will_not_stop_is_killed(self, open_cloud, order, said):
        program = "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.getpid()); time.sleep(300)"
        cloud = open_cloud(command=[sys.executable, "-uc", program])
        (instance,) = await cloud.launch(order())
        (host,) = await said(instance)

        await cloud.release([instance])
        await until(lambda: not is_alive(host))

    @pytest.mark.parametrize("victim", ["host", "supervisor"])
    async def test_changes_follow_an_instance_through_a_crash(self, cloud, order, said, victim):
        async with aclosing(cloud.changes()) as changes:
            (instance,) = await cloud.launch(order())
            assert await anext(changes) == (instance, "running")
            host, supervisor, *_ = await said(instance)

            os.kill(int({"host": host, "supervisor": supervisor}[victim]), signal.SIGKILL)
            assert await anext(changes) == (instance, "stopped")
            await until(lambda: not is_alive(host))

            await cloud.release([instance])
            assert await anext(changes) == (instance, "gone")

    async def test_an_order_that_was_cut_short_is_finished_by_the_next_worker(self, open_cloud, order, said):
        calls = iter([{"ORDERED": "first"}])

        def fails_after_one(_):
            return next(calls, None) or os.fstat(-1)

        with pytest.raises(Outage):
            await open_cloud(variables=fails_after_one).launch(order(amount=3))

        cloud = open_cloud()
        ids = await cloud.launch(order(amount=3))
        await listed(cloud, ids)
        assert [(await said(instance))[3] for instance in ids] == ["first", "order-1", "order-1"]

    async def test_the_stock_is_one_instance_for_each_engine(self, open_cloud, order, said):
        cloud = open_cloud(engines=["engine-a", "engine-b"])
        first, second = await cloud.launch(order(amount=3))
        assert [(await said(instance))[4] for instance in (first, second)] == ["engine-a", "engine-b"]
        with pytest.raises(OutOfStock):
            await cloud.launch(order("order-2"))

        await cloud.release([second])
        assert await cloud.launch(order(amount=3)) == [first, second]
        (third,) = await cloud.launch(order("order-2"))
        assert (await said(third))[4] == "engine-b"
