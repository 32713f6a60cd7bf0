"""What a real broker forgets or deletes: an idle group's commits, and a partition's oldest records."""

import asyncio
import json

import pytest
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.admin import DeleteGroupsRequest

from megaflow.schemas import topics
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import wait_until
from tests.services.model import commands, step_of

GROUPS = {topics.SCHEDULERS: topics.SLOTS, topics.AGENTS: topics.ROLLOUTS}
QUEUE = topics.requests("default")


@pytest.fixture
def deployment(megaflow, kafka_url, model):
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 2}
    megaflow.use_model(model)
    write_task(megaflow.folder / "task")
    return megaflow


def on_the_bus(megaflow, work):
    async def connected():
        async with connect(Settings(home=megaflow.home, bus=megaflow.settings["bus"])) as it:
            return await work(it.stream.bus)

    return asyncio.run(connected())


def delete_records(megaflow, *names):
    """As a broker does that is short of disk."""

    async def delete(bus):
        for name in names:
            for partition, span in (await bus.spans(name)).items():
                await bus.truncate(name, partition, span.end)

    on_the_bus(megaflow, delete)


def forget_commits(megaflow, cluster):
    """As a broker does after `offsets.retention.minutes`. It fails while a group has a member."""
    prefix = megaflow.settings["bus"].rpartition("/")[2]

    async def forget(bus):
        admin = AIOKafkaAdminClient(bootstrap_servers=cluster.bootstrap)
        await admin.start()
        try:
            await admin._send_request(DeleteGroupsRequest([f"{prefix}.{group}" for group in GROUPS]), 0)
        finally:
            await admin.close()
        return not any([await bus.committed(*it) for it in GROUPS.items()])

    return on_the_bus(megaflow, forget)


def results(megaflow, run):
    return [json.loads(path.read_text()) for path in megaflow.home.glob(f"runs/{run}/results/*.json")]


def hold_the_second_step(body):
    return asyncio.Event().wait() if step_of(body) else commands(WRITE_ANSWER)(body)


def test_a_pruned_deployment_goes_on_after_kafka_has_forgotten_its_commits(deployment, model, kafka_cluster):
    megaflow, model.script = deployment, hold_the_second_step
    up = megaflow.worker("up")
    megaflow("run", "task", "--agent", "nop", "--name", "old")
    megaflow("submit", "task", "--name", "live")
    wait_until(lambda: len(model.requests) == 2 and list(megaflow.home.glob("ledgers/*/*.json")))
    up.interrupt()
    wait_until(lambda: forget_commits(megaflow, kafka_cluster))

    assert megaflow("prune", "old").out == "pruned old\n"
    assert on_the_bus(megaflow, lambda bus: bus.spans(topics.SLOTS))[0].start > 0
    model.script = commands(WRITE_ANSWER)
    megaflow.worker("up")

    assert [it["reward"] for it in wait_until(lambda: results(megaflow, "live"))] == [1]
    assert [step_of(body) for body in model.requests] == [0, 1, 1]
    assert megaflow("dead-letters").out == ""


def test_deleted_events_are_reported_and_fail_the_rollouts_that_needed_them(deployment, model):
    megaflow, model.script = deployment, hold_the_second_step
    up = megaflow.worker("up")
    megaflow("submit", "task", "-n", 2, "--name", "hit")
    wait_until(lambda: len(model.requests) == 4)
    up.interrupt()
    megaflow("submit", "task", "--name", "unread")

    delete_records(megaflow, topics.ROLLOUTS, QUEUE)
    model.script = commands(WRITE_ANSWER)
    megaflow.worker("up", "--concurrency", 1)

    wait_until(lambda: len(results(megaflow, "hit")) == 2)
    assert {(it["status"], it["cause"], it["reward"]) for it in results(megaflow, "hit")} == {
        ("failed", "events_lost", None)
    }
    assert megaflow("run", "task", "--name", "unread", "--json").lines[0]["reward"] == 1
    letters = megaflow("dead-letters", "--json").lines
    assert {it["topic"] for it in letters} == {topics.ROLLOUTS, QUEUE}
    assert all("the broker deleted" in it["reason"] for it in letters)
    assert [it["data"] for it in megaflow.events("requests.lost")] == [{"queue": "default"}]
