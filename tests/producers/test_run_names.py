"""Where a run began, and the cases in which that must not be trusted."""

import pytest

from megaflow.cli.lookup import find_rollout
from megaflow.producers.run_names import beginning, claim_name
from megaflow.producers.submitter import Submitter, requests_of
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests import builders

QUEUE = topics.requests(topics.DEFAULT_QUEUE), 0


@pytest.fixture(params=["embedded", "kafka"])
def settings(request, tmp_path):
    bus = request.getfixturevalue("kafka_url") if request.param == "kafka" else None
    return Settings(home=tmp_path, bus=bus, kafka={"partitions": 3})


@pytest.fixture
async def deployment(settings):
    async with connect(settings) as connected:
        await send(connected, "past", range(3))
        yield connected


async def send(deployment, run, samples):
    await Submitter(deployment, run, topics.DEFAULT_QUEUE).send(builders.request(run=run, sample=it) for it in samples)


async def began(deployment):
    return await beginning(deployment.stream, deployment.blobs, "run")


async def samples_found(deployment):
    return [it.sample async for it in requests_of(deployment.stream, "run", await began(deployment))]


async def test_a_run_is_read_from_where_its_first_start_found_the_queue(deployment):
    assert await claim_name(deployment, "run")
    await send(deployment, "run", [0])
    assert not await claim_name(deployment, "run")
    await send(deployment, "run", [1])

    assert await began(deployment) == {QUEUE: 3}
    assert await samples_found(deployment) == [0, 1]


async def test_a_run_that_has_results_and_no_owner_is_read_from_the_start(deployment):
    await send(deployment, "run", [0])
    await deployment.blobs.put(topics.result_key("run", builders.request().rollout_id), b"{}")

    assert not await claim_name(deployment, "run")
    assert await samples_found(deployment) == [0]


async def test_a_run_whose_owner_gives_no_beginning_is_read_from_the_start(deployment):
    await send(deployment, "run", [0])
    await deployment.blobs.put(topics.owner_key("run"), deployment.stream.bus.identity.encode())

    assert not await claim_name(deployment, "run")
    assert await samples_found(deployment) == [0]


async def test_a_beginning_is_forgotten_when_the_log_is_shorter_than_it(deployment):
    owner = f'{deployment.stream.bus.identity}\n[["{QUEUE[0]}", 0, 5]]'
    await deployment.blobs.put(topics.owner_key("run"), owner.encode())

    await claim_name(deployment, "run")
    await send(deployment, "run", range(4))

    assert await samples_found(deployment) == [0, 1, 2, 3]


async def test_a_rollout_that_another_client_began_before_the_name_was_claimed_is_found(deployment, settings):
    asked = builders.request()
    await send(deployment, "run", [0])
    await deployment.stream.post(topics.ROLLOUTS, asked.rollout_id, e.RolloutAdmitted(slot=0, request=asked))
    await claim_name(deployment, "run")

    _, state = await find_rollout(settings, asked.rollout_id)

    assert state.request.task == asked.task
