"""A large store, made by copying the events and trajectories of 16 real rollouts under new names."""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from megaflow.bus import Message
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.schemas import topics
from megaflow.schemas.rollouts import rollout_id
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import Deployment, connect
from tests.builders import WRITE_ANSWER, write_task
from tests.consumers.model.service import tool_call
from tests.services.cli import MegaFlow
from tests.services.scripted_engine import DROPS_REASONING, ScriptedEngine

SAMPLES = 16
STEPS = 4
TASKS_AT_ONCE = 64
RUN, TASK = "the-original", "task-000000"
COPIED = (topics.requests(topics.DEFAULT_QUEUE), topics.SLOTS, topics.ROLLOUTS, topics.RESULTS)


def run_the_original(megaflow: MegaFlow) -> None:
    turns = count()

    def script(prompt: str) -> str:
        step = prompt.count("<|im_start|>assistant")
        command = WRITE_ANSWER if step == 1 and next(turns) % 3 else "seq 40"
        return tool_call(command) if step < STEPS else "Done."

    with ScriptedEngine(script, chat_template=DROPS_REASONING) as engine:
        policy = {"engine": "transformers", "base_url": engine.url, "chat_template": str(DROPS_REASONING)}
        settings = {"model": engine.model, "models": json.dumps({engine.model: policy})}
        task = write_task(megaflow.folder / TASK)
        workers = megaflow.worker("up", **settings)
        megaflow("submit", task, "-n", SAMPLES, "--name", RUN, "--token-in", **settings)
        while megaflow("status", RUN, "--json").lines[0]["graded"] < SAMPLES:
            assert workers.poll() is None, workers.err
        workers.interrupt()


class Copier:
    def __init__(self, home: Path, messages: list[Message]) -> None:
        self.home = home
        self.ids = [rollout_id(RUN, "", TASK, sample, 0) for sample in range(SAMPLES)]
        self.messages = [message for message in messages if any(it.encode() in message.value for it in self.ids)]
        self.trajectories = [(home / topics.trajectory_key(RUN, it)).read_bytes() for it in self.ids]
        self.names = re.compile("|".join([RUN, TASK, *self.ids]).encode())

    def copy(self, run: str, number: int) -> Iterator[Message]:
        task = f"task-{number:06}"
        new = {RUN: run, TASK: task} | {it: rollout_id(run, "", task, n, 0) for n, it in enumerate(self.ids)}
        encoded = {old.encode(): name.encode() for old, name in new.items()}

        def renamed(value: bytes) -> bytes:
            return self.names.sub(lambda found: encoded[found[0]], value)

        for old, trajectory in zip(self.ids, self.trajectories, strict=True):
            path = self.home / topics.trajectory_key(run, new[old])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(renamed(trajectory))
        return (Message(topic, new.get(key, key), renamed(value)) for topic, key, value in self.messages)


async def fill(settings: Settings, sizes: dict[str, int]) -> int:
    """Return how many events that made. About 1,000 rollouts' events are mixed, as if they had run at once."""
    async with connect(settings) as deployment:
        stream, published = deployment.stream, 0
        messages = [
            Message(topic, delivery.record.key, delivery.record.value)
            for topic in COPIED
            for partition, span in (await stream.spans(topic)).items()
            async for delivery in stream.read(topic, partition, span)
        ]
        copier = Copier(settings.home, messages)
        for run, size in sizes.items():
            numbers = iter(range(size // SAMPLES))
            while tasks := list(islice(numbers, TASKS_AT_ONCE)):
                mixed = [it for turn in zip(*(copier.copy(run, task) for task in tasks), strict=True) for it in turn]
                for start in range(0, len(mixed), 2000):
                    published += len(await stream.bus.publish(mixed[start : start + 2000]))
        await _save_ledger(deployment)
    return published


async def _save_ledger(deployment: Deployment) -> None:
    """As the scheduler that ran them all would have."""
    stream = deployment.stream
    ledger = Ledger(offset=(await stream.spans(topics.SLOTS))[0].end)
    async with stream.bus.join(topics.SCHEDULERS, topics.SLOTS) as membership:
        async for partitions in membership.assignments():
            if partitions:
                await membership.commit({0: await Snapshots(stream, deployment.blobs).save(ledger)})
                break
