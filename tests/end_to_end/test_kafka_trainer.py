"""The example that trains over plain Kafka, as a process beside real workers and an engine with scripted replies."""

import ast
import asyncio
import json
import runpy
import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pyarrow.parquet as pq
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from megaflow.schemas.errors import BadInput
from tests.builders import WRITE_ANSWER
from tests.consumers.model.service import tool_call, until
from tests.services.cli import Process, wait_until
from tests.services.scripted_engine import ScriptedEngine, write_checkpoint

TRAINER = Path(__file__).parents[2] / "examples" / "kafka-trainer" / "trainer.py"
ANSWER, FOLDER = json.loads(TRAINER.with_name("tasks.json").read_text())
COLUMNS = ("rollout_id", "run", "group", "task", "sample", "reward", "input_ids", "loss_mask", "logprobs", "versions")

REFUSAL = None
UNREPEATABLE = "(exit $(($(date +%s) % 250)))"
LONG_REPLY = "word " * 20_000


class Deployment:
    """Workers on the shared broker."""

    def __init__(self, megaflow, engine, cluster, prefix):
        self.megaflow, self.engine, self.brokers, self.prefix = megaflow, engine, cluster.bootstrap, prefix
        self._numbers = count()

    def train(self, *flags, tasks=None, weights=2):
        folder = self.megaflow.folder / f"trainer-{next(self._numbers)}"
        checkpoint = write_checkpoint(folder, weights)
        if tasks:
            (folder / "tasks.json").write_text(json.dumps(tasks))
            flags += ("--tasks", folder / "tasks.json")
        command = [sys.executable, TRAINER, self.brokers, "scripted", checkpoint, "--prefix", self.prefix, *flags]
        self.megaflow._processes.append(trainer := Process(list(map(str, command)), folder / "output"))
        return trainer

    def read(self, topic, kind):
        async def records():
            name, found = f"{self.prefix}.{topic}", []
            async with AIOKafkaConsumer(name, bootstrap_servers=self.brokers, auto_offset_reset="earliest") as reader:
                for partition, end in (await reader.end_offsets(list(reader.assignment()))).items():
                    while await reader.position(partition) < end:
                        found.append(await reader.getone(partition))
            return found

        return [(it, json.loads(it.value)) for it in asyncio.run(records()) if f'"type":"{kind}"'.encode() in it.value]

    def write_after(self, record, *events):
        async def send():
            async with AIOKafkaProducer(bootstrap_servers=self.brokers) as producer:
                for event in events:
                    await producer.send_and_wait(record.topic, json.dumps(event).encode(), record.key, record.partition)

        asyncio.run(send())


@pytest.fixture
def deployment(megaflow, kafka_cluster, kafka_url):
    with ScriptedEngine(context_tokens=64_000) as engine:
        megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 3, "pause_after": 3}
        megaflow.settings["checkpoints"] = "false"  # Only a replay can go otherwise, and so start a new attempt.
        megaflow.worker("up", "--engine", "transformers", "--base-url", engine.url)
        yield Deployment(megaflow, engine, kafka_cluster, kafka_url.rpartition("/")[2])


class Policy:
    """Each rollout of a task takes its next opening. Second calls wait at a gate, which is shut again at each step."""

    def __init__(self, openings):
        self._openings = {instruction: iter(replies) for instruction, replies in openings.items()}
        self.waiting, self.gates = Counter(), [threading.Event(), threading.Event()]
        self.version = lambda: 0

    async def __call__(self, prompt):
        if prompt.count("<|im_start|>assistant") == 1:
            opening = next(next(replies for text, replies in self._openings.items() if text in prompt))
            if opening is REFUSAL:
                raise BadInput("the engine refuses this call")
            return opening
        self.waiting[version := self.version()] += 1
        await until(self.gates[version].is_set, 240)
        return "Done."


def repeat_everything(deployment):
    """Each reply and result comes again, and each reply gets a rival, as from a worker that stalled."""
    for record, event in deployment.read("rollouts", "model.responded"):
        rival = json.loads(record.value) | {"id": "rival"}
        if "data" in rival:
            rival["data"]["reply"]["tokens"] |= {"output_ids": [7], "logprobs": [-7]}
        deployment.write_after(record, event, rival)
    for record, event in deployment.read("results", "trajectory.stored"):
        deployment.write_after(record, event, "junk")


def lose_the_sandbox_that_cannot_be_rebuilt(deployment):
    ((record, event),) = [it for it in deployment.read("rollouts", "action.requested") if b"date" in it[0].value]
    second = int(time.time())
    wait_until(lambda: int(time.time()) != second)
    loss = {"type": "env.lost", "subject": event["subject"], "data": {"sandbox": 1, "cause": "sandbox_lost"}}
    deployment.write_after(record, loss)
    return event["subject"]


def test_its_samples_are_the_exported_ones_through_a_failure_repeats_a_new_attempt_and_an_update(deployment):
    megaflow, engine = deployment.megaflow, deployment.engine
    right, wrong, mkdir = tool_call(WRITE_ANSWER), tool_call("true"), tool_call("mkdir /app/reports")
    engine.script = policy = Policy(
        {
            ANSWER["instruction"]: [REFUSAL, right, wrong, LONG_REPLY + right, wrong, wrong],
            FOLDER["instruction"]: [tool_call(UNREPEATABLE), *[mkdir] * 6],
        }
    )
    policy.version = lambda: len(engine.loads)
    large = FOLDER | {"solution": {"files": {"text": {"solve.sh": "#" * 2**18}}}}

    trainer = deployment.train("-n", 3, "--blobs", megaflow.home, tasks=[ANSWER, large])
    wait_until(lambda: policy.waiting[0] >= 5 or trainer.poll() is not None)
    wait_until(lambda: deployment.read("results", "trajectory.stored"))
    repeat_everything(deployment)
    restarted = lose_the_sandbox_that_cannot_be_rebuilt(deployment)
    policy.gates[0].set()
    wait_until(lambda: policy.waiting[1] >= 6 or trainer.poll() is not None)
    repeat_everything(deployment)
    policy.gates[1].set()

    assert trainer.finished().returncode == 0, trainer.err
    samples = trainer.lines
    megaflow("export", samples[0]["run"], "--format", "tokens", "-o", "samples.parquet")
    exported = pq.read_table(megaflow.folder / "samples.parquet", columns=list(COLUMNS)).to_pylist()
    assert len(samples) == len(exported) == 11
    assert {it["rollout_id"]: {name: it[name] for name in COLUMNS} for it in samples} == {
        it["rollout_id"]: it for it in exported
    }

    for group, sampled in {"step-1": (0, -1), "step-2": (1, -2)}.items():
        pairs = {
            pair for it in samples if it["group"] == group for pair in zip(it["versions"], it["logprobs"], strict=True)
        }
        assert pairs == {(-1, 0), sampled}
    # Were the failure a 0, the first group's advantages would be the third's.
    assert sorted((it["group"], it["task"], it["reward"], round(it["advantage"], 3)) for it in samples) == [
        *[("step-1", "answer", 0, -0.707), ("step-1", "answer", 1, 0.707)],
        *[("step-1", "folder", 1, 0)] * 3,
        *[("step-2", "answer", 0, -0.577)] * 2,
        ("step-2", "answer", 1, 1.155),
        *[("step-2", "folder", 1, 0)] * 3,
    ]
    assert "step-1: 5 of 6 graded, mean reward 0.80, version 1 is live" in trainer.err

    replies = [event for _, event in deployment.read("rollouts", "model.responded")]
    assert {it["data"]["attempt"] for it in replies if it["subject"] == restarted} == {1, 2}
    assert any("dataref" in it for it in replies)
    assert any("dataref" in it for _, it in deployment.read("rollouts", "rollout.admitted"))


def test_it_stops_on_refused_weights_and_a_later_run_goes_on_from_the_live_version(deployment):
    def step(**options):
        return deployment.train("-n", 2, "--steps", 1, **options).finished()

    first, broken, mended = step(), step(weights=0), step(weights=3)

    assert (first.returncode, broken.returncode, mended.returncode) == (0, 1, 0)
    assert broken.err.startswith("error: version 2 was refused (bad_checkpoint)")
    assert "version 2 is live" in mended.err
    assert {max(it["versions"]) for it in mended.lines} == {1}
    assert deployment.engine.value == 3


def test_it_stops_with_the_cause_where_it_could_only_wait_for_ever_or_lose_tokens(deployment):
    def error(*flags, tasks):
        trainer = deployment.train("-n", 2, *flags, tasks=tasks).finished()
        assert (trainer.returncode, trainer.out, trainer.err.count("\n")) == (1, "", 1), trainer.err
        return trainer.err

    def refuse(_):
        raise BadInput("the engine refuses this call")

    assert "start `megaflow up` first" in error("--prefix", "unused", tasks=[ANSWER])
    assert "a name of its own" in error(tasks=[ANSWER, ANSWER])
    assert "task.instruction" in error(tasks=[{"name": "bare"}])

    deployment.engine.script = lambda _: LONG_REPLY
    assert "--blobs" in error(tasks=[ANSWER])

    deployment.engine.script = refuse
    assert "nothing to train on: model_rejected" in error(tasks=[ANSWER])
    assert "was paused (model_rejected)" in error("-n", 100, tasks=[ANSWER])


async def test_a_result_that_is_read_before_its_replies_waits_for_them():
    ours, example = {"run": "run", "group": "group"}, runpy.run_path(TRAINER)
    events = [
        ("trajectory.stored", ours | {"rollout_id": "id", "status": "graded"}),
        ("rollout.admitted", {"request": ours}),
        ("model.responded", {"attempt": 1, "step": 1, "reply": "last"}),
        ("rollout.graded", {}),
    ]
    values = [json.dumps({"type": kind, "subject": "id", "data": data}) for kind, data in events]
    reader = AsyncMock(**{"getmany.side_effect": [{0: [SimpleNamespace(value=it)]} for it in values]})
    topics = example["Topics"](AsyncMock(), "", "", None)
    topics.reader = lambda *_, start: nullcontext(reader)

    _, replies = await example["roll_out"](topics, "run", "group", [ours])

    assert replies == {"id": {(1, 1): "last"}}


def test_rewritten_history_starts_another_sequence_and_a_late_reply_joins_none():
    def reply(parent, shared, prompt, output):
        tokens = {"parent": parent, "shared": shared, "prompt_ids": prompt, "output_ids": output, "logprobs": [-1]}
        return {"tokens": tokens, "weights": None}

    steps = [reply(None, 0, [1, 2], [3]), reply(1, 2, [4], [5]), reply(2, 4, [6], [7]), reply(3, 6, [8], [9])]

    sequences = runpy.run_path(TRAINER)["sequences_of"]({(1, at): it for at, it in enumerate(steps, 1)}, 3)

    assert [(it["input_ids"], it["loss_mask"]) for it in sequences] == [
        ([1, 2, 3], [0, 0, 1]),
        ([1, 2, 4, 5, 6, 7], [0, 0, 0, 1, 0, 1]),
    ]


def test_it_imports_only_a_kafka_client_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(TRAINER.read_text())))
    modules = [it.name for node in nodes if isinstance(node, ast.Import) for it in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]

    assert {it.partition(".")[0] for it in modules} - sys.stdlib_module_names == {"aiokafka"}
