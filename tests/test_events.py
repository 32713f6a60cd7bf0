"""Users' stream applications, on FastStream's test broker. tests/end_to_end/test_watch.py runs one on Kafka."""

import pytest
from faststream.kafka import TestKafkaBroker
from faststream.specification import AsyncAPI

from megaflow import BadInput
from megaflow.events import EventRouter, RolloutFailed, RolloutGraded, RolloutRequested, TypedEvent, application
from tests import builders

GRADED = RolloutGraded(reward=1, stop_reason="finished")


@pytest.fixture
def seen():
    return []


@pytest.fixture
def app(seen, tmp_path):
    router = EventRouter()

    @router.on(RolloutGraded)
    async def graded(event: TypedEvent[RolloutGraded]):
        seen.append((event.subject, event.data))

    @router.on(RolloutRequested, queue="night")
    async def requested(event: TypedEvent[RolloutRequested]):
        seen.append((event.subject, event.data))

    return application(router, bus="kafka://127.0.0.1:1/team", home=tmp_path)


async def test_a_handler_gets_its_kind_of_event_and_nothing_else(app, seen):
    request = builders.request()
    async with TestKafkaBroker(app.broker) as broker:
        for value in (b"junk", builders.event(RolloutFailed(cause="no_host")).encode(), b'{"type": "new.kind"}'):
            await broker.publish(value, "team.rollouts")
        await broker.publish(builders.event(GRADED, "one").encode(), "team.rollouts")
        await broker.publish(builders.event(request).encode(), "team.requests.night")

    assert seen == [("one", GRADED), (request.rollout_id, request)]


async def test_a_large_event_comes_with_its_data_from_the_blob_store(app, seen, tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "events/large").write_text(GRADED.model_dump_json())
    async with TestKafkaBroker(app.broker) as broker:
        await broker.publish(builders.event(GRADED, "one").encode(dataref="events/large"), "team.rollouts")
        with pytest.raises(BadInput, match="MEGAFLOW_BLOBS"):
            await broker.publish(builders.event(GRADED).encode(dataref="events/missing"), "team.rollouts")

    assert seen == [("one", GRADED)]


def test_faststream_describes_the_application_with_our_types(app):
    document = AsyncAPI(app.broker).to_specification().to_jsonable()

    assert "stop_reason" in document["components"]["schemas"]["RolloutGraded"]["properties"]


def test_it_needs_kafka(monkeypatch):
    monkeypatch.delenv("MEGAFLOW_BUS", raising=False)
    with pytest.raises(BadInput, match="MEGAFLOW_BUS"):
        application(EventRouter())
