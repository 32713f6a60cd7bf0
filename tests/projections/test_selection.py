"""Which events a feed selects, and how little it reads to find them."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from megaflow.bus import Message, Record
from megaflow.projections import event_feed
from megaflow.projections.selection import EventSelection
from megaflow.projections.times import ago, moment
from megaflow.schemas import events as e
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests.builders import request

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
MINE, OTHER = request(run="default"), request(run="other")


@pytest.fixture
async def stream(tmp_path):
    async with connect(Settings(home=tmp_path)) as deployment:
        for it in (MINE, OTHER):
            await deployment.stream.post("requests.default", it.rollout_id, it)
        yield deployment.stream


async def selected(stream, selection):
    return [event async for _, event in event_feed.merged(stream, await event_feed.spans(stream, selection), selection)]


async def test_only_the_topics_that_can_hold_a_type_are_read(stream):
    async def topics(*types, **more):
        return {topic for topic, _ in await event_feed.spans(stream, EventSelection(frozenset(types), **more))}

    assert await topics("env.placed") == {"slots", "rollouts"}
    assert await topics("worker.heartbeat") == {"heartbeats"}
    assert await topics("weights.live", "rollout.requested", run="default") == {"requests.default"}
    assert (await topics()).isdisjoint({"heartbeats", "rates"})


@pytest.mark.parametrize(
    "selection",
    [{"types": frozenset({"env.ready"})}, {"run": "default"}, {"since": NOON}],
    ids=lambda it: next(iter(it)),
)
async def test_what_is_filtered_out_is_not_parsed(stream, monkeypatch, selection):
    wanted = stream.outgoing("rollouts", MINE.rollout_id, e.EnvReady(sandbox=1, seconds=1))
    unwanted = stream.outgoing("rollouts", OTHER.rollout_id, e.RolloutClosed(slot=1))
    await stream.send([wanted.with_id("wanted", "2026-01-01T12:00:00Z"), unwanted.with_id("x", "2026-01-01T11:00:00Z")])
    opened, really_open = [], stream.open
    monkeypatch.setattr(stream, "open", lambda record: opened.append(record) or really_open(record))

    assert "wanted" in [event.id for event in await selected(stream, EventSelection(**selection))]
    assert [record.key for record in opened if record.topic == "rollouts"] == [MINE.rollout_id]


async def test_a_run_has_the_events_that_name_it_or_its_rollouts_and_no_namesake(stream):
    for run, rollout in ((it.run, it.rollout_id) for it in (MINE, OTHER)):
        cancel = json.dumps({"type": "cancel.requested", "data": {"rollout": rollout}}, indent=1)
        await stream.bus.publish([Message("slots", "", cancel.encode())])
        await stream.post("slots", run, e.RunPaused(run=run, cause="no_host"))
        await stream.reject(Record("rollouts", 0, len(run), rollout, b"junk"), "junk")
    await stream.post("slots", "default", e.RequestsSkipped(queue="default", offset=0, position=0))

    async def types(**selection):
        return sorted(event.data.type for event in await selected(stream, EventSelection(run="default", **selection)))

    assert await types() == ["cancel.requested", "message.rejected", "rollout.requested", "run.paused"]
    assert await types(rollout=MINE.rollout_id) == ["cancel.requested", "message.rejected", "rollout.requested"]


async def test_a_request_that_travels_by_reference_is_known_for_its_run(stream):
    large = request(run="large", task=MINE.task.model_copy(update={"instruction": "y" * 2**18}))
    await stream.post("requests.default", large.rollout_id, large)
    await stream.post("hosts", large.rollout_id, e.Close(sandbox=1))

    assert [event.data for event in await selected(stream, EventSelection(run="large"))] == [large, e.Close(sandbox=1)]


@pytest.mark.parametrize(
    "text",
    ["2026-01-01T12:00:00Z", "2026-01-01t12:00:00.000000001z", "2026-01-01T20:00:00+08:00", "2026-01-01 12:00"],
)
def test_one_moment_has_many_spellings(text):
    assert moment(text) == NOON


@pytest.mark.parametrize(("age", "seconds"), [("0s", 0), ("10m", 600), ("1h30m", 5400), ("1.5d", 129_600)])
def test_an_age_counts_back_from_now(age, seconds):
    assert ago(age, NOON) == NOON - timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "text", ["", "10", "-5m", "10ms", "yesterday", "20260101", "2026-13-01", "0001-01-01T00:00+08:00", "999999999999w"]
)
def test_anything_else_is_no_time(text):
    assert (moment(text), ago(text, NOON)) == (None, None)
