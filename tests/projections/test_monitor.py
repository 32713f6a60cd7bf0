import asyncio
import shutil
from collections import Counter

import hypothesis
import pytest
from hypothesis import strategies as st

from megaflow.bus import Message
from megaflow.projections import monitor as reading
from megaflow.projections.index import near, nearest
from megaflow.projections.status import workers
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.rollouts import Spent
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect, delete_log, shared_log
from megaflow.wiring.monitor import caught_up, index_folder, open_monitor
from tests.builders import request, task
from tests.projections.test_timeline import ACTED, ACTING, ADMITTED, GRADED, PLACED, READY, at

QUEUE = topics.requests("default")


@pytest.fixture(params=["embedded", "kafka"])
def settings(request, tmp_path):
    return Settings(home=tmp_path, bus=request.getfixturevalue("kafka_url") if request.param == "kafka" else None)


@pytest.fixture
def embedded(tmp_path):
    return Settings(home=tmp_path)


def asked(it, second=0):
    return QUEUE, at(second, it, it.rollout_id)


def taken(it):
    slot = e.SlotTaken(queue="default", offset=0, position=0, number=1, limit=8, run=it.run)
    return topics.SLOTS, at(1, slot, it.rollout_id)


def ended(it, reward=None, second=60, **fields):
    outcome = {"status": "failed", "cause": "no_host"} if reward is None else {"status": "graded", "cause": None}
    facts = {"stop_reason": None, "steps": 2, "error": None, "trajectory": "", "trajectory_sha256": "", **outcome}
    facts |= it.model_dump(include={"run", "group", "sample", "retry"}) | {"task": it.task.name, "reward": reward}
    facts |= {"spent": Spent(token_cost=0.25, sandbox_seconds=1, sandbox_cost=0.25), **fields}
    return topics.RESULTS, at(second, e.TrajectoryStored(rollout_id=it.rollout_id, **facts), it.rollout_id)


async def send(settings, *addressed):
    async with connect(settings) as deployment:
        await deployment.stream.bus.publish([Message(topic, it.subject, it.encode()) for topic, it in addressed])


async def everything(settings):
    async with caught_up(settings, timed=True) as monitor:
        index = monitor.index
        throughput = [minute for run in index.names() for minute in index.throughput(run)]
        return index.runs(), [list(index.rollouts(run)) for run in index.names()], throughput


async def test_a_run_stands_as_its_latest_tries_do_and_costs_what_all_of_them_did(settings):
    good, failed, retried, running, waiting = (request(sample=sample) for sample in range(5))
    retry = request(sample=2, retry=1)
    await send(settings, *map(asked, (good, failed, retried, running, waiting, retry, good)), taken(running))
    await send(settings, ended(good, 1), ended(failed), ended(retried), ended(retry, 0.5, 130), ended(good, 1, 999))

    [run], [entries], throughput = await everything(settings)
    assert (run.requested, run.waiting, run.running, run.graded, run.failed) == (5, 1, 1, 2, 1)
    assert (run.score, run.graded_score, run.failures) == (0.3, 0.75, {"no_host": 1})
    assert (run.cost, run.steps, run.began, run.ended) == (2, 8, 0, 130)
    assert [it.id for it in entries] == [it.rollout_id for it in (good, failed, retry, running, waiting)]
    assert throughput == [(1, 3, 2), (2, 1, 0)]


async def test_a_rollouts_phases_and_events_are_found_among_those_of_others(settings):
    ours, theirs = request(), request(sample=1)
    steps = [(5, ADMITTED), (7, PLACED), (10, READY), (10, ACTING), (14, ACTED), (20, GRADED)]
    events = [(topics.ROLLOUTS, at(*step, it.rollout_id)) for step in steps for it in (ours, theirs)]
    await send(settings, asked(ours), asked(theirs), taken(ours), *events[:8])
    async with caught_up(settings, timed=True) as monitor:
        before = monitor.index.rollout(ours.rollout_id)
        assert (before.status, before.phase, before.steps, before.since) == ("running", "action", 1, 10)

        await send(settings, *events[8:])
        await monitor.catch_up(timed=True)
        entry = monitor.index.rollout(ours.rollout_id)
        assert entry.seconds == {"queue": 7, "start-up": 3, "model": 0, "action": 4, "grading": 6}
        assert monitor.index.run("run").seconds["action"] == 8
        found = await monitor.events(entry)
        assert [it.data.type for it in found] == [ours.type, *(data.type for _, data in steps)]
        assert {it.event.subject for it in found} == {ours.rollout_id}
        assert [it.data for it in await monitor.events(entry, before.last_offset)] == [ACTED, GRADED]


async def test_readers_that_share_an_index_count_each_event_once(embedded, monkeypatch):
    monkeypatch.setattr(reading, "BATCH", 7)
    requests = [request(sample=sample) for sample in range(100)]
    placed = [(topics.ROLLOUTS, at(3, PLACED, it.rollout_id)) for it in requests]
    await send(embedded, *map(asked, requests), *placed, *(ended(it, 1) for it in requests))
    for [run], _, throughput in await asyncio.gather(*(everything(embedded) for _ in range(4))):
        assert (run.graded, run.seconds["queue"], throughput) == (100, 300, [(1, 100, 0)])


STORIES = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2), st.integers(0, 2), st.sampled_from("rtfg!")))


@hypothesis.settings(max_examples=20)
@hypothesis.given(STORIES)
def test_an_index_kept_up_all_along_equals_one_built_afresh_and_a_plain_count(tmp_path_factory, story):
    async def check(settings):
        states = {}
        for run, sample, retry, what in story[:25]:
            it = request(run=run, sample=sample, retry=retry)
            later = {"t": [taken(it)], "f": [ended(it)], "g": [ended(it, 1)]}.get(what, [])
            await send(settings, asked(it), *later)
            if states.setdefault(place := (run, sample, retry), "waiting") in ("waiting", "running"):
                states[place] = {"t": "running", "f": "failed", "g": "graded"}.get(what, states[place])
            if what == "!":
                await everything(settings)
        kept = await everything(settings)
        shutil.rmtree(index_folder(settings))
        assert await everything(settings) == kept

        latest = {(run, sample): states[run, sample, retry] for run, sample, retry in sorted(states)}
        counts = {(it.run, state): getattr(it, state) for it in kept[0] for state in set(states.values())}
        assert +Counter(counts) == Counter((run, state) for (run, _), state in latest.items())

    asyncio.run(check(Settings(home=tmp_path_factory.mktemp("home"))))


async def test_a_pruned_run_leaves_the_index(settings):
    old, new = request(run="old"), request(run="new")
    await send(settings, asked(old), asked(new), ended(old, 1), ended(new, 1, 600))
    async with caught_up(settings) as monitor:
        await monitor.stream.bus.truncate(QUEUE, 0, 1)
        await monitor.catch_up()
        assert monitor.index.names() == ["new"]
        assert list(monitor.index.select("SELECT run, minute, ended, failed FROM minutes")) == [("new", 10, 1, 0)]
        assert monitor.index.result(old.rollout_id) is None


@pytest.mark.parametrize("others", [0, 1, 3])
async def test_a_log_that_is_put_back_from_a_copy_is_indexed_again(embedded, tmp_path, others):
    await send(embedded)
    shutil.copy(shared_log(embedded), tmp_path / "copy")
    await send(embedded, asked(request(run="lost")))
    await everything(embedded)
    delete_log(shared_log(embedded))
    shutil.copy(tmp_path / "copy", shared_log(embedded))

    await send(embedded, *(asked(request(run="other", sample=sample)) for sample in range(others)))
    assert [(run.run, run.requested) for run in (await everything(embedded))[0]] == [("other", others)][:others]


async def test_a_damaged_index_is_built_again(embedded):
    await send(embedded, *(asked(request(sample=sample)) for sample in range(300)))
    whole = await everything(embedded)
    [path] = index_folder(embedded).glob("*.sqlite")
    path.write_bytes(b"not a database" * 1000)
    assert await everything(embedded) == whole

    kept = path.read_bytes()
    path.write_bytes(kept[:-20_000] + b"\xff" * 20_000)
    with pytest.raises(MegaFlowError, match="was damaged and has been deleted"):
        await everything(embedded)
    assert await everything(embedded) == whole


async def test_an_index_that_is_deleted_under_a_reader_harms_neither_it_nor_the_next(embedded):
    await send(embedded, asked(request()))
    async with caught_up(embedded) as monitor:
        shutil.rmtree(index_folder(embedded))
        await send(embedded, asked(request(sample=1)))
        assert (await everything(embedded))[0][0].requested == 2
        await monitor.catch_up()
        assert monitor.index.run("run").requested == 2
    assert (await everything(embedded))[0][0].requested == 2


async def test_junk_on_a_topic_stops_nothing(embedded):
    first, second = request(), request(sample=1)
    async with open_monitor(embedded) as monitor:
        names = (QUEUE, topics.SLOTS, topics.RESULTS, topics.ROLLOUTS)
        junk = [b"\xff", b"[]", b'{"type": "env.ready", "data": 3, "time": "0001-01-01T00:00:00+23:59"}']
        await monitor.stream.bus.publish([Message(it, first.rollout_id, value) for it in names for value in junk])
    await send(embedded, asked(first), asked(second), ended(first, 1, steps=10**30), ended(second, 1))
    [run], _, _ = await everything(embedded)
    assert (run.requested, run.graded) == (2, 1)


async def test_rollouts_come_in_pages_and_in_order(embedded, monkeypatch):
    monkeypatch.setattr("megaflow.projections.index.PAGE", 3)
    requests = [request(task=task(f"t{number % 2}"), sample=number) for number in range(12)]
    await send(embedded, *map(asked, requests), *map(ended, requests[4:]))
    async with caught_up(embedded) as monitor:
        assert [entry.sample for entry in monitor.index.rollouts("run")] == list(range(12))
        assert monitor.index.first_failure("run", "no_host").sample == 4


async def test_a_mistyped_id_is_near_the_right_one(embedded):
    requests = [request(sample=sample) for sample in range(200)]
    await send(embedded, *map(asked, requests))
    right = requests[7].rollout_id
    async with caught_up(embedded) as monitor:
        for typed in ("x" + right[1:], right[:-1] + "x", right[:9] + right[10:], right[:7] + "x", right.upper()):
            assert nearest(typed, near(typed, monitor.index.all_ids())) == [right], typed
    assert nearest("nightly", ["nightly-1", "weekly", "nightly-2"]) == ["nightly-1", "nightly-2"]


async def test_workers_are_found_however_many_heartbeats_came_since_theirs(embedded, monkeypatch):
    monkeypatch.setattr("megaflow.projections.status.SILENT", 3600)
    async with connect(embedded) as deployment:
        stream, beat = deployment.stream, e.Heartbeat(roles=["host"])
        await send(embedded, *[(topics.HEARTBEATS, at(0, beat, "long-gone"))] * 3000)
        outgoing = [stream.outgoing(topics.HEARTBEATS, f"host-{number}", beat) for number in range(1000)]
        await stream.send([*outgoing, stream.outgoing(topics.HEARTBEATS, "host-0", e.Heartbeat(state="stopped"))])
        assert (await workers(stream)).keys() == {f"host-{number}" for number in range(1, 1000)}
