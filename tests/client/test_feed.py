"""A feed on real workers and sandboxes, with a scripted engine."""

import asyncio
import json
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

import megaflow as client
from megaflow.producers.submitter import requests_of
from megaflow.schemas.topics import client_key
from tests.builders import WRITE_ANSWER, write_task
from tests.consumers.model.service import tool_call, until
from tests.services.cli import Process, wait_until
from tests.services.scripted_engine import ScriptedEngine, write_checkpoint

TRAINER = """
import json, os, sys, time
from pathlib import Path
import megaflow
from tests.services.scripted_engine import write_checkpoint

settings, saves_until, dies_after = json.loads(sys.argv[1])
file = Path("checkpoint.json")
state = json.loads(file.read_text()) if file.exists() else {"step": 0, "cursor": None, "trained": []}
with megaflow.connect_blocking(**settings) as flow:
    weights = lambda: write_checkpoint(Path("weights").absolute(), state["step"] + 1)
    flow.restore_weights("scripted", weights(), version=state["step"])
    options = {"model": "scripted", "samples": 2, "groups": 2, "epochs": 3, "drop_flat": False}
    with flow.feed("tasks", name="exp", cursor=state["cursor"], **options) as feed:
        for groups in feed:
            for group in groups:
                ranks = [weights.rank for rollout in group.rollouts for weights in rollout.weights]
                state["trained"].append([state["step"], group.key, group.task, ranks])
            state |= {"step": state["step"] + 1, "cursor": feed.cursor}
            if state["step"] <= saves_until:
                file.write_text(json.dumps(state))
            if state["step"] == dies_after:
                os.kill(os.getpid(), 9)
            flow.publish_weights("scripted", weights(), version=state["step"])
"""


class Script:
    """Every other rollout of a task solves it, but none of task `flat`. Those of task `slow` sleep while `is_slow`."""

    def __init__(self):
        self.begun = Counter()
        self.is_slow = True

    def __call__(self, prompt):
        if prompt.count("<|im_start|>assistant") > 1:
            return "Done."
        task = re.search(r"This is (\w+)", prompt)[1]
        self.begun[task] += 1
        if task == "slow" and self.is_slow:
            return tool_call("sleep 1000")
        return tool_call(WRITE_ANSWER if self.begun[task] % 2 and task != "flat" else "true")


@pytest.fixture
def engine():
    with ScriptedEngine(Script()) as started:
        yield started


@pytest.fixture
def settings(megaflow, engine):
    place = {"home": str(megaflow.home), "bus": megaflow.settings.get("bus")}
    return place | {"base_url": engine.url, "engine": "transformers", "sandbox": "local", "action_timeout": 1000}


@pytest.fixture
def tasks(tmp_path):
    return lambda *names: [write_task(tmp_path / "tasks" / it, instruction=f"This is {it}.") for it in names]


async def statuses(flow, run):
    """It returns only once every rollout that was sent has ended."""
    sent = {it.rollout_id: it async for it in requests_of(flow._connection.deployment.stream, run)}
    opened = await flow.submit(name=run, model="scripted")
    results = await asyncio.gather(*await opened._tracker.watch(list(sent)))
    return Counter((it.task, it.status) for it in results)


async def test_a_synchronous_feed_gives_fresh_batches_and_drops_what_is_flat_or_fails(
    settings, tasks, engine, tmp_path
):
    given = [*tasks("one", "two", "flat"), write_task(tmp_path / "broken", "true", instruction="This is broken.")]
    options = {"samples": 2, "groups": 2, "ahead": 0, "max_staleness": 0, "epochs": 2, "on_failure": "omit"}
    seen, stats = [], []

    async with client.connect(**settings) as flow, flow.feed(given, model="scripted", **options) as feed:
        async for groups in feed:
            version, arrays = len(stats), client.Batch.of(groups).padded()
            sampled = arrays["loss_mask"] == 1
            assert set(arrays["versions"][sampled]) == {version}
            assert set(arrays["logprobs"][sampled]) == {-1 - version}
            seen += [(group.key, group.task, sorted(group.rewards)) for group in groups]
            stats.append(feed.stats)
            await flow.publish_weights("scripted", write_checkpoint(tmp_path / "w", version + 2), version=version + 1)
        stats.append(feed.stats)

    assert sorted(seen) == [(f"epoch-{epoch}", task, [0, 1]) for epoch in (0, 1) for task in ("one", "two")]
    totals = [sum(getattr(it, name) for it in stats) for name in ("flat", "failed_groups", "failed", "stale")]
    assert totals == [2, 2, 4, 0]
    assert engine.script.begun == dict.fromkeys(["one", "two", "flat", "broken"], 4)


async def test_a_straggler_holds_nobody_up_and_is_sampled_again_once_it_is_stale(settings, tasks, engine, tmp_path):
    options = {"name": "exp", "model": "scripted", "samples": 2, "groups": 1, "epochs": 1}

    async with client.connect(**settings) as flow:
        async with flow.feed(tasks("slow", "one"), **options) as feed:
            (first,) = await anext(feed)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(feed), 0.2)
            await until(lambda: engine.script.begun["slow"] == 2)
            engine.script.is_slow = False
            await flow.publish_weights("scripted", write_checkpoint(tmp_path / "w", 2), version=2)
            (second,) = await anext(feed)

            assert (first.task, second.task, feed.stats.stale) == ("one", "slow", 2)
            assert [it.weights for it in second.rollouts] == [[client.Weights(version=2)]] * 2
        assert await statuses(flow, "exp") == {("one", "graded"): 2, ("slow", "cancelled"): 2, ("slow", "graded"): 2}


async def test_leaving_cancels_what_runs_and_a_restore_reuses_what_had_finished(settings, tasks, engine):
    given, options = tasks("slow", "one"), {"model": "scripted", "samples": 2, "groups": 1, "epochs": 1}

    async with client.connect(**settings) as flow:
        async with flow.feed(given, name="exp", **options) as feed:
            saved = feed.cursor
            first = await anext(feed)
        assert await statuses(flow, "exp") == {("one", "graded"): 2, ("slow", "cancelled"): 2}

        engine.script.is_slow = False
        async with flow.feed(given, cursor=saved, drop_flat=False, on_failure="omit", **options) as feed:
            batches = [groups async for groups in feed]

    assert first in batches and engine.script.begun["one"] == 2
    assert sorted((group.task, len(group.rewards)) for (group,) in batches) == [("one", 2), ("slow", 2)]


async def test_over_sampling_cancels_the_slow_group(settings, tasks):
    options = {"name": "exp", "model": "scripted", "samples": 2, "groups": 1, "ahead": 0, "extra_groups": 1}

    async with client.connect(**settings) as flow, flow.feed(tasks("slow", "one"), epochs=1, **options) as feed:
        (group,) = await anext(feed)

        assert (group.task, feed.stats.cancelled_groups) == ("one", 1)
        assert await statuses(flow, "exp") == {("one", "graded"): 2, ("slow", "cancelled"): 2}
        assert [groups async for groups in feed] == []


async def test_leaving_also_cancels_the_many_rollouts_that_are_still_queued(settings, tasks, engine):
    async with client.connect(**settings, concurrency=1) as flow:
        async with flow.feed(tasks("slow"), name="exp", model="scripted", groups=4) as feed:
            waiting = asyncio.ensure_future(anext(feed))
            await until(lambda: engine.script.begun)

        with pytest.raises(client.MegaFlowError, match="closed"):
            await waiting
        assert await statuses(flow, "exp") == {("slow", "cancelled"): 2 * 4 * 16}


async def test_a_rollout_that_runs_out_of_context_is_trained_on(settings, tasks, engine):
    engine.script, engine.context_tokens = lambda _: tool_call("seq 1500"), 2000
    options = {"model": "scripted", "token_in": True, "samples": 1, "groups": 1, "ahead": 0, "drop_flat": False}

    async with client.connect(**settings) as flow, flow.feed(tasks("one"), **options) as feed:
        (group,) = await anext(feed)

    assert [(it.stop_reason, it.reward) for it in group.rollouts] == [("context_overflow", 0)]
    assert client.Batch.of([group]).padded()["loss_weights"].sum() == pytest.approx(1)


def test_a_trainer_killed_steps_past_its_checkpoint_trains_on_each_group_once(on_each_bus, settings, tasks, tmp_path):
    names = ["one", "two", "three", "four"]
    tasks(*names)

    def train(saves_until, dies_after):
        command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}\n{TRAINER}"]
        command.append(json.dumps([settings, saves_until, dies_after]))
        process = Process(command, tmp_path / f"trainer-{dies_after}", cwd=tmp_path)
        try:
            return process.finished(280)
        finally:
            process.kill()

    on_each_bus.worker("up", base_url=settings["base_url"], engine="transformers")
    killed = train(1, 4)
    assert killed.returncode == -signal.SIGKILL, killed.err
    resumed = train(100, None)
    assert resumed.returncode == 0, resumed.err

    trained = json.loads((tmp_path / "checkpoint.json").read_text())["trained"]
    assert sorted(it[1:3] for it in trained) == sorted([f"epoch-{epoch}", it] for epoch in range(3) for it in names)
    for step, _, _, ranks in trained[2:]:
        newest = max(generation for *_, others in trained for generation, _ in others)
        assert all(step - version <= 1 and (generation == newest or version <= 1) for generation, version in ranks)

    def rollouts(kind):
        return {event["subject"] for event in on_each_bus.events(kind)}

    wait_until(lambda: rollouts("rollout.requested") == rollouts("trajectory.stored"))


async def test_what_can_never_be_served_is_refused_before_anything_is_sent(settings, tasks, engine):
    given = tasks("one", "two")
    async with client.connect(**settings | {"engine": "openai"}) as flow:
        other = {"run": "exp", "tasks": "others", "seed": 0, "end": 0, "owed": []}
        for options, cause in [
            ({}, "gives no token ids"),
            ({"agent": "oracle"}, "no token ids"),
            ({"samples": 5000, "groups": 1}, "a group holds from 1 to"),
            ({"ahead": 3}, "ahead=3 .* max_staleness=1"),
            ({"on_failure": "zero"}, "on_failure: .*'replace' or 'omit'"),
            ({"grups": 2}, "grups is not a setting"),
            ({"cursor": "{"}, "cursor is not a string that feed.cursor gave"),
            ({"cursor": json.dumps(other)}, "the cursor is of other tasks"),
        ]:
            with pytest.raises(client.BadInput, match=cause):
                async with flow.feed(given, name="exp", model="scripted", **options):
                    pass
        assert [it async for it in requests_of(flow._connection.deployment.stream, "exp")] == []


class Enough(Exception):
    pass


def test_the_readmes_loop_trains_on_whole_rollouts_and_each_experiment_starts_from_the_initial_weights(
    settings, tasks, engine, tmp_path, monkeypatch
):
    readme = Path(client.__file__).parent.with_name("README.md").read_text()
    loop = re.search(r"## Train\n.*?```python\n(.*?)```", readme, re.S)[1]
    loop = loop.replace('"kafka://broker:9092"', "**settings").replace("samples=16, groups=64", "samples=2, groups=1")
    settings |= {"models": {"policy": {"engine": "transformers", "base_url": engine.url, "served_as": engine.model}}}
    tasks("one", "two", "three")
    monkeypatch.chdir(tmp_path)

    def experiment(name, first_value):
        """The weights that sampled each batch, by their value. Each step overwrites one folder."""
        seen = []

        def train_on(arrays):
            assert len(arrays["input_ids"]) == 2
            seen.append({-it for it in arrays["logprobs"][arrays["loss_mask"] == 1]})
            if len(seen) == 3:
                raise Enough
            return write_checkpoint(tmp_path / "weights", first_value + len(seen))

        with pytest.raises(Enough):
            exec(loop.replace('"exp"', repr(name)), {"settings": settings, "train_on": train_on})
        return seen

    for name, value in [("first", 10), ("second", 20), ("second", 30)]:
        first, second, third = experiment(name, value)
        assert first == {1} and second <= {1, value + 1} and third <= {value + 1, value + 2}


async def test_a_feed_does_not_guess_whose_the_live_weights_are(settings, tasks, engine, tmp_path):
    options = {"model": "scripted", "samples": 2, "groups": 1, "ahead": 0, "drop_flat": False}

    async def first_version(flow, name, **more):
        async with flow.feed(tasks("one"), name=name, **options, **more) as feed:
            return (await anext(feed))[0].rollouts[0].weights[0].version

    async with client.connect(**settings) as flow, client.connect(**settings) as other:
        async with flow.feed(tasks("one"), name="a", **options):
            await flow.publish_weights("scripted", write_checkpoint(tmp_path / "w", 8), version=7)
            with pytest.raises(client.BadInput, match="the run 'a' is training 'scripted'"):
                await first_version(other, "b")
        with pytest.raises(client.BadInput, match=r"version 7, of the run 'a'.*start_from"):
            await first_version(flow, "c")

        assert await first_version(flow, "c", start_from="live") == 7
        assert (await first_version(flow, "d", start_from="initial"), engine.value) == (0, 1)
        assert not (await flow._connection.weight_history("scripted")).is_abandoned(client.Weights(version=7))

        async with flow.feed(tasks("one"), name="e", **options) as feed, other.feed(tasks("one"), name="f", **options):
            await anext(feed)
            await other.publish_weights("scripted", tmp_path / "w", version=1)
            with pytest.raises(client.MegaFlowError, match="the run 'f' has published"):
                await anext(feed)


async def test_a_broken_task_is_set_aside_and_tasks_can_be_mended_added_and_dropped(settings, tasks, tmp_path):
    given = [*tasks("one", "two"), write_task(tmp_path / "tasks/mute", "true", instruction="This is mute.")]
    options = {"name": "exp", "model": "scripted", "samples": 2, "groups": 1, "drop_flat": False}

    async def trained(feed):
        return sorted([(it.key, it.task, sorted(it.rewards)) async for groups in feed for it in groups])

    async with client.connect(**settings, pause_after=1, concurrency=1) as flow:
        async with flow.feed(given, epochs=1, ahead=0, **options) as feed:
            start = feed.cursor
            assert await trained(feed) == [("epoch-0", "one", [0, 1]), ("epoch-0", "two", [0, 1])]
        assert list(feed.set_aside) == ["mute"] and "reward" in feed.set_aside["mute"]
        assert "run.paused" in [it.data.type async for it in flow._connection.deployment.stream.history("slots")]

        async with flow.feed(tasks("one", "mute", "new"), epochs=2, cursor=feed.cursor, **options) as feed:
            groups = [it[:2] for it in await trained(feed)]
        assert groups == [("epoch-0", "new"), ("epoch-1", "mute"), ("epoch-1", "new"), ("epoch-1", "one")]

        mended = write_task(tmp_path / "tasks/one", "echo 0.5 > /logs/verifier/reward.txt", instruction="This is one.")
        async with flow.feed(mended, epochs=1, cursor=start, **options) as feed:
            assert await trained(feed) == [("epoch-0", "one", [0.5, 0.5])]


async def test_a_name_is_one_feeds_until_it_leaves_and_cancel_ends_that_feed(on_each_bus, settings, tasks, engine):
    options = {"name": "exp", "model": "scripted", "samples": 2, "groups": 1}

    async with client.connect(**settings) as flow, client.connect(**settings) as other:
        async with flow.feed(tasks("slow"), **options) as feed:
            waiting = asyncio.ensure_future(anext(feed))
            await until(lambda: engine.script.begun)
            for connection in (flow, other):
                with pytest.raises(client.BadInput, match="another feed is using the name 'exp'"):
                    async with connection.feed(tasks("slow"), **options):
                        pass

            await asyncio.to_thread(on_each_bus, "cancel", "exp")

            for wait in (waiting, anext(feed)):
                with pytest.raises(client.MegaFlowError, match="the run 'exp' was cancelled"):
                    await wait
            assert set(await statuses(flow, "exp")) == {("slow", "cancelled")}
        async with other.feed(tasks("slow"), **options):
            pass


async def test_a_feed_that_began_without_token_in_mode_resumes_without_it(settings, tasks):
    options = {"name": "exp", "model": "scripted", "samples": 2, "groups": 1, "ahead": 0, "drop_flat": False}

    async with client.connect(**settings) as flow:
        async with flow.feed(tasks("one"), token_in=False, **options) as feed:
            await anext(feed)
        async with flow.feed(tasks("one"), cursor=feed.cursor, **options) as feed:
            await anext(feed)

        assert {it.token_in async for it in requests_of(flow._connection.deployment.stream, "exp")} == {False}


async def test_a_feed_whose_name_was_taken_while_it_was_silent_hands_over_nothing_more(settings, tasks, kafka_url):
    options = {"name": "exp", "model": "scripted", "samples": 2, "groups": 1, "drop_flat": False}

    async with client.connect(**settings | {"bus": kafka_url}) as flow, flow.feed(tasks("one"), **options) as feed:
        await flow._connection.deployment.blobs.put(client_key("exp", "feed"), b"client-other")

        with pytest.raises(client.MegaFlowError, match="another feed took the name 'exp'"):
            await anext(feed)
        assert [it async for it in requests_of(flow._connection.deployment.stream, "exp")] == []
