"""The Python client, as a trainer uses it, with real workers and a scripted engine."""

import asyncio
import ctypes
import gc
import json
import os
import signal
import sys
import threading
from contextlib import aclosing
from pathlib import Path

import pytest

from megaflow import BadInput, Batch, MegaFlowError, Weights, connect, connect_blocking, load_tasks
from megaflow.consumers.roster import SILENT
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import rollout_id
from tests.builders import WRITE_ANSWER, write_task
from tests.consumers.model.service import tool_call, until
from tests.services.cli import Process, wait_until
from tests.services.scripted_engine import ScriptedEngine, write_checkpoint

DOCUMENTED_TRAINER = """
import asyncio, json, sys
import megaflow

bus, tasks, agent, path = sys.argv[1:]

def train_on(rollouts):
    print(json.dumps([[it.reward, sum(sum(s.loss_mask) for s in it.training_samples)] for it in rollouts]))

async def main():
    async with megaflow.connect(bus) as flow:
        run = await flow.submit(tasks, agent=agent, model="policy", samples=16)
        async for group in run.groups():
            train_on(group.rollouts)
        await flow.publish_weights("policy", path, version=7)
    print(json.dumps(sorted({name.partition(".")[0] for name in sys.modules})))

asyncio.run(main())
"""

RESUMING_TRAINER = """
import sys
from pathlib import Path
import megaflow

saved = Path("cursor")
with megaflow.connect_blocking(home="home", sandbox="local", engine="transformers", base_url=sys.argv[1]) as flow:
    cursor = saved.read_text() if saved.exists() else None
    run = flow.submit("tasks", model="scripted", samples=2, name="exp", cursor=cursor)
    for group in run.groups():
        saved.write_text(run.cursor)
        print(group.task, group.rewards, flush=True)
"""


class Policy:
    """Solves each task in one step. While it is holding, that of `slow` waits."""

    def __init__(self):
        self.command = WRITE_ANSWER
        self.holding = False
        self.is_held = threading.Event()

    async def __call__(self, prompt):
        if self.holding and "slow" in prompt:
            self.is_held.set()
            await until(lambda: not self.holding, 200)
        return "Done." if "<tool_response>" in prompt.rpartition("Write 42")[2] else tool_call(self.command)


@pytest.fixture
def engine(megaflow, monkeypatch):
    for name in ("a", "b", "slow"):
        write_task(megaflow.folder / "tasks" / name, instruction=f"Write 42 to /app/answer. This is {name}.")
    monkeypatch.chdir(megaflow.folder)
    with ScriptedEngine(Policy()) as started:
        policy = {"engine": "transformers", "base_url": started.url, "served_as": started.model}
        megaflow.settings["models"] = json.dumps({"policy": policy})
        yield started
        started.script.holding = False


def keywords(megaflow, **more):
    settings = {name: megaflow.settings.get(name) for name in ("bus", "home", "sandbox")}
    return settings | {"models": json.loads(megaflow.settings["models"]), "kafka": {"partitions": 3}} | more


def python(megaflow, program, *arguments, **variables):
    files = megaflow.folder / "output" / f"trainer-{len(megaflow._processes)}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    megaflow._processes.append(Process(command, files, cwd=megaflow.folder, env=os.environ | variables))
    return megaflow._processes[-1]


def embedded_workers_of(parent):
    lists = Path(f"/proc/{parent}/task").glob("*/children")
    children = [int(pid) for listed in lists for pid in listed.read_text().split()]
    return [pid for pid in children if b"client.embedded_workers" in Path(f"/proc/{pid}/cmdline").read_bytes()]


async def everything(run):
    return [group async for group in run.groups()]


async def test_groups_come_whole_with_their_tokens_and_a_later_epoch_samples_the_new_weights(on_each_bus, engine):
    engine.script.holding = True
    async with connect(**keywords(on_each_bus)) as flow:
        run = await flow.submit("tasks", model="policy", samples=2, group="epoch-0", token_in=True, temperature=1.0)
        groups = run.groups()
        quick = [await anext(groups), await anext(groups)]
        engine.script.holding = False
        (last,) = [group async for group in groups]

        live = await flow.publish_weights("policy", write_checkpoint(Path("step-7"), 2.0), version=7)
        await run.add("tasks/a", group="epoch-0")
        await run.add([Path("tasks/a")], group="epoch-1")
        (again,) = await everything(run)

    assert ({group.task for group in quick}, last.task, last.rewards) == ({"a", "b"}, "slow", [1, 1])
    assert (again.task, again.key, live) == ("a", "epoch-1", Weights(version=7))
    assert len(engine.prompts) == 4 * 2 * 2
    for group, version, logprob in [(last, 0, -1), (again, 7, -2)]:
        (sample,) = group.rollouts[0].training_samples
        arrays = Batch.of([group]).padded()
        sampled = arrays["loss_mask"] == 1
        assert (set(arrays["versions"][sampled]), set(arrays["logprobs"][sampled])) == ({version}, {logprob})
        assert sample.input_ids[: sample.loss_mask.index(1)] in engine.prompts


# Sixteen starts of the scaffold take two minutes of CPU, so they go with the slow tests.
@pytest.mark.parametrize("agent", ["bash", pytest.param("mini-swe-agent", marks=pytest.mark.real_model)])
def test_the_documented_lines_run_on_a_deployment_and_import_nothing_heavy(megaflow, engine, kafka_url, agent):
    engine.script.command += "; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    megaflow.settings["bus"] = kafka_url
    megaflow.worker("up", "--concurrency", 4)
    checkpoint = write_checkpoint(megaflow.folder / "step-7", 2.0)

    trainer = python(
        megaflow, DOCUMENTED_TRAINER, kafka_url, "tasks/a", agent, checkpoint, MEGAFLOW_HOME=str(megaflow.home)
    )

    assert trainer.finished(280).returncode == 0, trainer.err
    rollouts, modules = trainer.lines
    assert len(rollouts) == 16
    assert all(reward == 1 and tokens > 10 for reward, tokens in rollouts)
    assert engine.value == 2.0
    heavy = {"torch", "docker", "pyarrow", "numpy", "transformers", "aliyunsdkcore", "botocore", "aiobotocore"}
    assert "aiokafka" in modules
    assert not heavy & set(modules)


async def test_a_cursor_skips_and_repeats_nothing_however_the_tasks_are_given_again(on_each_bus, engine):
    engine.script.holding = True
    a, b, slow = load_tasks("tasks")
    async with connect(**keywords(on_each_bus)) as flow:
        run = await flow.submit([a, slow, b], model="policy", group="0")
        await run.add(slow, group="1")
        groups = run.groups()
        first, cursor, _ = await anext(groups), run.cursor, await anext(groups)

    engine.script.holding = False
    async with connect(**keywords(on_each_bus)) as flow:
        run = await flow.submit([b, a], model="policy", group="0", cursor=cursor)
        rest = await everything(run)
        finished = await flow.submit("tasks", model="policy", group="0", cursor=run.cursor)
        assert await everything(finished) == []
        assert len(await everything(await flow.submit("tasks", model="policy", group="0", name=run.name))) == 3

        for changes, cause in [
            ({"cursor": cursor, "temperature": 0.5}, "sampling.temperature was None and is now 0.5"),
            ({"cursor": cursor, "samples": 2}, "has 1 samples, and cannot have 2"),
            ({"cursor": cursor, "name": "other"}, "the cursor is of the run"),
            ({"name": run.name, "network": True}, "the task 'a' has changed"),
        ]:
            with pytest.raises(BadInput, match=cause):
                await flow.submit(a, model="policy", group="0", **changes)

    seen = sorted((group.task, group.key, *group.rewards) for group in [first, *rest])
    assert seen == [("a", "0", 1), ("b", "0", 1), ("slow", "0", 1), ("slow", "1", 1)]
    asked = [engine.template.vocabulary.decode(prompt) for prompt in engine.prompts]
    assert sum("slow" not in prompt for prompt in asked) == 2 * 2


def test_after_ctrl_c_and_after_a_kill_of_trainer_and_workers_the_run_goes_on(megaflow, engine):
    engine.script.holding = True
    interrupted = python(megaflow, RESUMING_TRAINER, engine.url)
    wait_until(lambda: interrupted.out.count("\n") == 2)
    (workers,) = embedded_workers_of(interrupted.pid)
    assert "KeyboardInterrupt" in interrupted.interrupt().err
    assert not Path(f"/proc/{workers}").exists()

    engine.script.is_held.clear()
    killed = python(megaflow, RESUMING_TRAINER, engine.url)
    wait_until(engine.script.is_held.is_set)
    for pid in [*embedded_workers_of(killed.pid), killed.pid]:
        os.kill(pid, signal.SIGKILL)
    engine.script.holding = False
    last = python(megaflow, RESUMING_TRAINER, engine.url).finished()

    assert last.returncode == 0, last.err
    lines = (interrupted.out + killed.out + last.out).splitlines()
    assert sorted(lines) == [f"{task} [1.0, 1.0]" for task in ("a", "b", "slow")]


def test_own_workers_leave_when_their_trainer_is_killed(megaflow, engine):
    engine.script.holding = True
    trainer = python(megaflow, RESUMING_TRAINER, engine.url)
    wait_until(engine.script.is_held.is_set)
    (lock,) = (megaflow.home / "hosts").iterdir()

    trainer.kill()

    wait_until(lambda: not lock.exists())


async def test_rollouts_go_on_while_the_trainer_holds_the_interpreter(megaflow, engine):
    write_task(megaflow.folder / "long", solution=f"sleep {SILENT + 1}; {WRITE_ANSWER}")
    async with connect(**keywords(megaflow)) as flow:
        run = await flow.submit("long", agent="oracle", name="exp")
        wait_for_the_result = "for i in $(seq 1200); do ls home/runs/exp/results/*.json && exit; sleep .1; done; exit 1"
        assert ctypes.PyDLL(None).system(wait_for_the_result.encode()) == 0  # PyDLL keeps the GIL.

        (group,) = await everything(run)
        events = [event.data async for event in flow._connection.deployment.stream.history(topics.ROLLOUTS)]

    assert group.rewards == [1]
    assert not any(isinstance(event, e.EnvLost) for event in events)


async def test_a_cancelled_run_hands_over_its_groups_and_takes_more(on_each_bus, engine):
    engine.script.holding = True
    async with connect(**keywords(on_each_bus, concurrency=1)) as flow:
        run = await flow.submit("tasks/slow", model="policy", samples=2)
        await run.cancel()
        await run.add("tasks/a")

        statuses = {group.task: [it.status for it in group.rollouts] for group in await everything(run)}

    assert statuses == {"slow": ["cancelled"] * 2, "a": ["graded"] * 2}


async def test_giving_up_on_a_sample_cancels_it_and_asking_again_runs_it_anew(megaflow, engine):
    engine.script.holding = True
    async with connect(**keywords(megaflow)) as flow:
        run = await flow.submit(model="policy")
        waiting = asyncio.create_task(run.sample("tasks/slow", group="key"))
        await until(engine.script.is_held.is_set)
        waiting.cancel()
        (result,) = await run._tracker.watch([rollout_id(run.name, "key", "slow", 0, 0)])
        assert (await result).status == "cancelled"

        engine.script.holding = False
        group = await run.sample("tasks/slow", group="key")

        assert group.rewards == [1]
        assert await run.sample("tasks/slow", group="key") == group
        assert await everything(run) == []


async def test_a_paused_run_raises_until_it_is_opened_again(on_each_bus, engine):
    engine.key = "secret"
    async with connect(**keywords(on_each_bus)) as flow:
        run = await flow.submit("tasks/a", model="policy")
        for wait in (everything(run), everything(run), run.sample("tasks/b")):
            with pytest.raises(MegaFlowError, match=r"is paused \(model_unauthorized"):
                await wait
        assert (await (await flow.submit(agent="oracle")).sample("tasks/a")).rewards == [1]

        engine.key = None
        await until(lambda: engine.prompts)  # The gateway has looked again.
        reopened = await flow.submit("tasks/b", model="policy", cursor=run.cursor)

        assert {group.task: group.rewards for group in await everything(reopened)} == {"a": [1], "b": [1]}


async def test_whoever_waits_hears_that_own_workers_have_died(megaflow, engine):
    engine.script.holding = True
    async with connect(**keywords(megaflow)) as flow:
        run = await flow.submit("tasks/slow", model="policy")
        waits = [everything(run), run.sample("tasks/slow", group="other")]
        waits = [asyncio.create_task(wait) for wait in waits]
        await until(engine.script.is_held.is_set)

        os.kill(*embedded_workers_of(os.getpid()), signal.SIGKILL)

        for wait in [*waits, flow.publish_weights("policy", "step-1", version=1), run.add("tasks/a")]:
            with pytest.raises(MegaFlowError, match="own workers have stopped"):
                await wait


async def test_a_second_client_uses_the_first_ones_workers_and_starts_its_own_when_they_go(megaflow, engine):
    engine.script.holding = True
    with connect_blocking(**keywords(megaflow)) as first:
        second = connect(**keywords(megaflow))
        run = await (await second.__aenter__()).submit("tasks/slow", model="policy")
        assert first.submit(agent="oracle").sample("tasks/a").rewards == [1]
        await until(engine.script.is_held.is_set)
        assert len(embedded_workers_of(os.getpid())) == 1

    engine.script.holding = False
    try:
        assert [group.rewards for group in await everything(run)] == [[1]]
    finally:
        await second.__aexit__(None, None, None)
    with pytest.raises(MegaFlowError, match="closed"):
        first.weights("policy")


def test_a_blocking_connection_outlives_an_interrupt_and_feeds_a_trainer(megaflow, engine):
    def interrupt_when_held():
        engine.script.is_held.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    engine.script.holding = True
    with connect_blocking(**keywords(megaflow)) as flow:
        run = flow.submit("tasks/slow", model="policy")
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt_when_held, daemon=True).start()
            next(run.groups())
        engine.script.holding = False
        assert [group.rewards for group in run.groups()] == [[1]]

        with flow.feed("tasks", model="policy", samples=2, groups=3, epochs=1, ahead=0, drop_flat=False) as feed:
            assert [sorted(group.task for group in groups) for groups in feed] == [["a", "b", "slow"]]
        assert json.loads(feed.cursor)["run"]


async def test_a_run_that_a_command_submitted_is_taken_up_only_with_its_recipe(megaflow, engine):
    assert megaflow("submit", "tasks/a", "--agent", "oracle", "--name", "exp").returncode == 0
    async with connect(**keywords(megaflow)) as flow:
        with pytest.raises(BadInput, match="agent was 'oracle' and is now 'nop'"):
            await flow.submit("tasks/a", agent="nop", name="exp")

        (group,) = await everything(await flow.submit("tasks/a", agent="oracle", name="exp"))

    assert group.rewards == [1]


def test_weights_are_refused_with_the_cause_and_restored_in_a_new_generation(on_each_bus, engine):
    paths = {version: write_checkpoint(Path(f"step-{version}"), float(version)) for version in (0, 5, 7, 8)}
    with connect_blocking(**keywords(on_each_bus)) as flow:
        assert flow.weights("policy") == Weights(version=0)
        assert flow.restore_weights("policy", paths[5], version=5) == Weights(version=5)
        flow.publish_weights("policy", paths[7], version=7)
        with pytest.raises(MegaFlowError, match=r"version 9 was refused \(bad_checkpoint\)"):
            flow.publish_weights("policy", paths[0], version=9)
        with pytest.raises(BadInput, match=r"version 7 of 'policy' is live.*restore_weights"):
            flow.publish_weights("policy", paths[5], version=5)

        for _ in range(2):
            assert flow.restore_weights("policy", paths[5], version=5) == Weights(generation=1, version=5)
            assert engine.value == 5
        flow.publish_weights("policy", paths[8], version=6)
        assert (flow.weights("policy"), engine.value) == (Weights(generation=1, version=6), 8)

        write_checkpoint(paths[8], 9)
        with pytest.raises(BadInput, match="version 6 of 'policy' is taken by other weights"):
            flow.publish_weights("policy", paths[8], version=6)
        assert (flow.restore_weights("policy", paths[8], version=6), engine.value) == (
            Weights(generation=2, version=6),
            9,
        )


async def test_what_other_processes_can_never_serve_is_refused_before_anything_is_sent(on_each_bus, engine):
    megaflow = on_each_bus
    write_task(Path("huge"), toml="[environment]\nmemory_mb = 64000\n")
    write_task(Path("image"), toml='[environment]\ndocker_image = "python:3.12"\n')
    text_only = json.dumps({"text": {"base_url": engine.url}})
    megaflow.worker("up", models=text_only, host__memory_mb=8000)

    async with connect(**keywords(megaflow, models={})) as flow:
        for tasks, options, cause in [
            ("tasks", {"model": "text", "token_in": True}, "engine openai, which gives no token ids"),
            ("tasks", {"model": "policy"}, "no endpoint for the model 'policy'"),
            ("tasks", {"model": "text", "samples": 5000}, "from 1 to 4096"),
            ("huge", {"model": "text"}, "64000 MB of memory .* more than any host"),
            ("image", {"model": "text"}, "cannot run its image"),
            ("tasks", {"model": "text", "mode": "ephemeral"}, "needs a fleet"),
            ("tasks", {"model": "text", "base_url": engine.url}, "base_url is not a setting of a run: give it to"),
            ("tasks", {"model": "text", "temperature": -1}, "sampling.temperature"),
            ("tasks", {"model": "text", "name": "../up"}, "a run's name is"),
            ("tasks", {"agent": "nobody"}, "unknown agent"),
            ("missing", {"model": "text"}, "no such file"),
        ]:
            with pytest.raises(BadInput, match=cause):
                await flow.submit(tasks, **options)
        with pytest.raises(BadInput, match="no token ids"):
            async with flow.feed("tasks", model="text", samples=2, groups=1):
                pass

        stream = flow._connection.deployment.stream
        await stream.post(topics.SLOTS, "default", e.QuotaSet(queue="default", concurrency=0))
        with pytest.raises(BadInput, match="the queue 'default' has a quota of 0"):
            await flow.submit("tasks", model="text")
        assert (await stream.spans(topics.requests("default")))[0].end == 0
        assert not embedded_workers_of(os.getpid())


async def test_own_workers_that_cannot_start_say_why(megaflow, engine):
    with pytest.raises(BadInput, match="gateway_url needs the gateway's token"):
        async with connect(**keywords(megaflow, gateway_url=engine.url)):
            pass


async def test_nothing_is_kept_of_groups_that_were_handed_over(megaflow, engine):
    def kept():
        gc.collect()
        return sum(type(it) in (e.TrajectoryStored, e.RolloutRequested) for it in gc.get_objects())

    before = kept()
    async with connect(**keywords(megaflow, concurrency=1)) as flow:
        run = await flow.submit("tasks", agent="nop", samples=8)
        async with aclosing(run.groups()) as groups:
            assert sum([len(group.rollouts) async for group in groups]) == 24

        assert kept() - before < 12  # Each reader still has its last batch.


async def test_a_restore_sends_again_the_requests_that_the_broker_deleted(megaflow, engine):
    megaflow.worker("worker", "host")
    async with connect(**keywords(megaflow)) as flow:
        cursor = (await flow.submit("tasks/a", agent="oracle")).cursor
        await flow._connection.deployment.stream.bus.truncate(topics.requests("default"), 0, 1)
        with pytest.raises(BadInput, match="deleted a request for 'a'"):
            await flow.submit(agent="oracle", cursor=cursor)

        run = await flow.submit("tasks/a", agent="oracle", cursor=cursor)
        sent = await flow._connection.deployment.stream.spans(topics.requests("default"))

    assert (sent[0], run.cursor) == ((1, 2), cursor)
