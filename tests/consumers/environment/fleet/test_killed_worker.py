"""`megaflow worker fleet` on Kafka and S3, calling the ECS fake through the real SDK."""

import asyncio
import json
import math
from collections import Counter
from contextlib import aclosing

from megaflow.domain.scheduling.ledger import Ledger
from megaflow.schemas import events as e
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import INSTANCES, SLOTS
from megaflow.wiring.deployment import connect
from tests.consumers.environment.fleet.bench import SMALL, cpus, demand
from tests.services.cli import wait_until
from tests.services.fakes.alibaba_ecs import ZONES, fake_ecs  # noqa: F401

BURST = 2500


async def subjects(stream, topic, kind, number):
    found = set()
    async with aclosing(stream.follow(topic, 0, 0)) as batches:
        while len(found) < number:
            found |= {it.event.subject for it in await anext(batches) if isinstance(it.data, kind)}
    return found


async def test_killing_the_worker_in_a_launch_of_2500_leaks_and_doubles_none(megaflow, kafka_url, s3_server, fake_ecs):  # noqa: F811
    fleet = {"cloud": "ecs", "types": {"ecs.c8a.xlarge": SMALL}, "zones": ZONES, "max_instances": 2 * BURST}
    fleet |= {"idle_seconds": 0, "reconcile_seconds": 5, "alibaba": fake_ecs.settings().model_dump()}
    megaflow.variables |= s3_server.environment
    megaflow.settings |= {"bus": kafka_url, "blobs": "s3://megaflow/fleet", "s3__endpoint": s3_server.endpoint}
    megaflow.settings |= {"sandbox": "docker", "fleet": json.dumps(fleet)}
    rollouts = [f"rollout-{number}" for number in range(BURST)]

    async def until(condition):
        await asyncio.to_thread(wait_until, condition)

    async def kill_a_worker_at(fault):
        worker = await asyncio.to_thread(megaflow.worker, "worker", "fleet")
        await until(fault.reached.is_set)
        worker.kill()
        worker.wait()
        fake_ecs.mend()
        assert 0 < len(fake_ecs.launched) < BURST

    async with connect(Settings(bus=kafka_url, home=megaflow.home)) as deployment:
        stream = deployment.stream
        await stream.send([stream.outgoing(SLOTS, *it) for it in demand(Ledger(), rollouts, cpus(1), "ephemeral")])

        # The first dies when its eighth call has launched instances of which it has not heard, and lists lag.
        fake_ecs.lists_at_once = False
        await kill_a_worker_at(fake_ecs.hold("RunInstances", after=7))
        fake_ecs.show()
        fake_ecs.drop("RunInstances", after=3)
        await kill_a_worker_at(fake_ecs.throttle("RunInstances", after=10, times=math.inf))

        fake_ecs.lists_at_once = True
        fake_ecs.show()
        await asyncio.to_thread(megaflow.worker, "worker", "fleet")
        await subjects(stream, INSTANCES, e.LaunchAnswered, BURST // 100)
        assert len(fake_ecs.machines) == BURST

        await stream.send([stream.outgoing(SLOTS, it, e.SlotFreed(number=n)) for n, it in enumerate(rollouts)])
        forgotten = await subjects(stream, SLOTS, e.InstanceForgotten, BURST)
        assert not fake_ecs.machines
        assert forgotten == {machine.id for machine in fake_ecs.launched}
        assert forgotten == await subjects(stream, INSTANCES, e.InstanceBilled, BURST)

    tokens = Counter(call["ClientToken"] for call in fake_ecs.called("RunInstances"))
    assert len(tokens) == BURST // 100
    assert sum(calls > 1 for calls in tokens.values()) >= 3
