"""What the scheduler makes of other clients' requests, and of records that were deleted, with real workers."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest

from megaflow.bus import Message
from megaflow.client.batches import RequestBatch
from megaflow.client.submitted_run import SubmittedRun
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.producers.run_names import claim_name
from megaflow.producers.submissions import open_submission
from megaflow.producers.submitter import requests_of
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from megaflow.wiring.workers import start_workers
from tests.builders import request, task

QUEUE = topics.requests("default")
REQUEST = request(agent="oracle", model=None).model_dump(mode="json", exclude_defaults=True)


class Site:
    def __init__(self, deployment, settings):
        self.deployment, self.stream, self.settings = deployment, deployment.stream, settings

    @asynccontextmanager
    async def workers(self, *roles):
        async with (
            connect(self.settings) as own,
            start_workers(own, self.settings, *([roles] if roles else [])) as crew,
        ):
            running = asyncio.create_task(crew.run())
            try:
                yield
            finally:
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)

    async def send(self, *requests):
        values = [json.dumps({"type": "rollout.requested", "data": it}).encode() for it in requests]
        await self.stream.bus.publish([Message(QUEUE, "run", value) for value in values])

    async def heard(self, topic, kind, count=1):
        async with asyncio.timeout(60):
            while len(found := [it.data async for it in self.stream.history(topic) if type(it.data) is kind]) < count:
                await asyncio.sleep(0.05)
        return found

    async def delete(self, topic):
        for partition, span in (await self.stream.spans(topic)).items():
            await self.stream.bus.truncate(topic, partition, span.end)


@pytest.fixture
async def site(tmp_path):
    settings = Settings(home=tmp_path, sandbox="local")
    async with connect(settings) as deployment:
        yield Site(deployment, settings)


async def test_a_misspelt_field_is_refused_by_name_and_the_mended_request_runs(site):
    misspelt = [{"max_step": 3}, {"sampling": {"temprature": 1}}, {"task": REQUEST["task"] | {"enviroment": {}}}]
    await site.send(*(REQUEST | it for it in misspelt))
    async with site.workers():
        letters = await site.heard(topics.DEAD_LETTERS, e.DeadLetter, 3)
        assert [it async for it in requests_of(site.stream, "run")] == []
        await site.send(REQUEST)
        (result,) = await site.heard(topics.RESULTS, e.TrajectoryStored)

    assert [it.reason.split(": ")[1] for it in letters] == ["max_step", "sampling.temprature", "task.enviroment"]
    assert result.reward == 1


async def test_a_request_from_before_unknown_fields_were_refused_is_still_read(site):
    await Snapshots(site.stream, site.deployment.blobs).save(Ledger(number=1))
    await site.send(REQUEST | {"note": "mine"})
    async with site.workers():
        (result,) = await site.heard(topics.RESULTS, e.TrajectoryStored)
        await site.send(REQUEST | {"note": "mine", "sample": 1})
        (letter,) = await site.heard(topics.DEAD_LETTERS, e.DeadLetter)

    assert (result.reward, letter.offset) == (1, 1)
    assert [it.sample async for it in requests_of(site.stream, "run")] == [0]


async def test_an_old_id_is_refused_for_anything_but_the_same_request(site):
    other_task = REQUEST | {"task": REQUEST["task"] | {"instruction": "Write 43."}}
    await site.send(REQUEST, other_task)
    async with site.workers():
        await site.heard(topics.SLOTS, e.SlotFreed)
        await site.send(other_task, REQUEST | {"agent": "nop"}, REQUEST)
        letters = await site.heard(topics.DEAD_LETTERS, e.DeadLetter, 3)
        await site.heard(topics.RESULTS, e.TrajectoryStored, 2)

    named = [(it.offset, it.reason.partition(":")[0]) for it in letters]
    assert named == [(1, "task.instruction"), (2, "task.instruction"), (3, "agent")]
    assert [it.offset for it in await site.heard(topics.SLOTS, e.SlotTaken)] == [0, 4]


async def test_a_command_cannot_take_another_clients_unfinished_run_for_a_new_one(site):
    await site.send(REQUEST)
    async with site.workers("scheduler"):
        await site.heard(topics.SLOTS, e.SlotTaken)

    assert await claim_name(site.deployment, "run") is False


async def test_whoever_waits_for_a_deleted_request_is_told(site):
    asked = request(agent="oracle", model=None)
    async with open_submission(site.deployment, "run", "default") as submission:
        await submission.send([asked])
        run = SubmittedRun(submission, RequestBatch("run", [asked], is_new=True))
        await run.open(retry_failed=False)
        await site.delete(QUEUE)

        async with site.workers("scheduler"):
            with pytest.raises(MegaFlowError, match="the broker deleted requests"):
                await asyncio.wait_for(run.complete(lambda _: None), 60)


async def test_a_slot_whose_later_entries_were_deleted_is_failed_and_freed(site):
    await site.send(REQUEST)
    async with site.workers("scheduler"):
        await site.heard(topics.ROLLOUTS, e.RolloutAdmitted)
    ledger = Ledger()
    async for event in site.stream.history(topics.SLOTS):
        ledger.apply(event, ledger.offset)
        ledger.offset += 1
    await Snapshots(site.stream, site.deployment.blobs).save(ledger)
    await site.stream.post(topics.SLOTS, "run", e.CancelRequested(run="run"))
    await site.delete(topics.SLOTS)

    async with site.workers("scheduler", "agent"):
        (freed,) = await site.heard(topics.SLOTS, e.SlotFreed)
        (letter,) = await site.heard(topics.DEAD_LETTERS, e.DeadLetter)

    assert (freed.cause, letter.topic) == ("events_lost", topics.SLOTS)


async def test_an_agent_worker_that_reads_past_deleted_events_fails_its_rollouts(site, monkeypatch):
    bus, wanted = site.stream.bus, request(agent="oracle", model=None, task=task("hit"))
    await site.stream.post(topics.ROLLOUTS, wanted.rollout_id, e.RolloutAdmitted(slot=0, request=wanted))
    follow, may_read = type(bus).follow, asyncio.Event()

    async def slowly(self, topic, partition, offset):
        async with aclosing(follow(self, topic, partition, offset)) as batches:
            async for batch in batches:
                yield batch
                if topic == topics.ROLLOUTS:
                    await may_read.wait()

    monkeypatch.setattr(type(bus), "follow", slowly)
    async with site.workers("agent"):
        await site.heard(topics.SLOTS, e.EnvRequested)
        await site.stream.post(topics.ROLLOUTS, wanted.rollout_id, e.EnvPlaced(sandbox=1, host="host"))
        await site.delete(topics.ROLLOUTS)
        await site.stream.post(topics.ROLLOUTS, wanted.rollout_id, e.EnvReady(sandbox=1, seconds=1))
        may_read.set()
        (result,) = await site.heard(topics.RESULTS, e.TrajectoryStored)

    assert (result.status, result.cause) == ("failed", "events_lost")
