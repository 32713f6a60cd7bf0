"""One trial: start the services and the workers, queue the rollouts, let the faults loose, and gather the evidence."""

import asyncio
import json
import pickle
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.brokers import three_brokers
from benchmarks.chaos.chain import requests_for
from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.faults import Targets
from benchmarks.chaos.model import ChainModel
from benchmarks.chaos.plan import Plan
from benchmarks.chaos.sandboxes import Sandboxes
from benchmarks.chaos.storm import Storm
from benchmarks.chaos.tap import Tap
from benchmarks.chaos.workers import Worker
from megaflow.schemas import topics
from megaflow.schemas.settings import KafkaSettings, Settings
from megaflow.wiring.deployment import Deployment, connect
from tests.services.cli import MegaFlow
from tests.services.docker import DockerEngine
from tests.services.kafka import KafkaCluster
from tests.services.local_images import ImageStore
from tests.services.model import ScriptedModel

PARTITIONS = 6
SCHEDULERS = 2
STALL_SECONDS = 120
"""With no result for this long, the rollouts that are left count as lost."""
TIDYING_SECONDS = 90
"""What is still there this long after the last result has leaked."""


def run_trial(plan: Plan, folder: Path) -> Evidence:
    run = f"chaos-{secrets.token_hex(4)}"
    model = ChainModel(plan, run)
    with ExitStack() as stack:
        engine = stack.enter_context(DockerEngine(folder / "docker")) if plan.sandbox == "docker" else None
        kafka = stack.enter_context(three_brokers(plan, folder / "kafka")) if plan.bus == "kafka" else None
        url = stack.enter_context(ScriptedModel(model, keep=False)).url
        bus = kafka.url if kafka else None if plan.bus == "embedded" else plan.bus
        megaflow = stack.enter_context(
            MegaFlow(folder, bus=bus, concurrency=plan.concurrency, kafka__partitions=PARTITIONS)
        )
        if engine:
            megaflow.use_docker(engine)
        elif plan.sandbox == "images":
            megaflow.use_local_images(ImageStore(folder / "images").fill())

        crew = {"scheduler": SCHEDULERS, "agent": plan.workers, "host": plan.workers}
        workers = [Worker(megaflow, role, number, url) for role, count in crew.items() for number in range(count)]
        settings = Settings(home=megaflow.home, bus=bus, blobs=None, kafka=KafkaSettings(partitions=PARTITIONS))
        evidence = asyncio.run(Trial(plan, run, model, workers, kafka, engine).conduct(settings))
    (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    return evidence


@dataclass
class Trial:
    plan: Plan
    run: str
    model: ChainModel
    workers: list[Worker]
    kafka: KafkaCluster | None
    engine: DockerEngine | None

    async def conduct(self, settings: Settings) -> Evidence:
        async with connect(settings) as deployment, asyncio.TaskGroup() as tasks:
            stream = deployment.stream
            requests = requests_for(self.plan, self.run)
            evidence = Evidence(self.plan, {rollout: request.task.name for rollout, request in requests.items()})
            targets = self._targets(deployment, evidence)
            background = [tasks.create_task(job) for job in (targets.tap.run(), *(it.keep_up() for it in self.workers))]

            await asyncio.wait_for(asyncio.gather(*(worker.until_up() for worker in self.workers)), STALL_SECONDS)
            queue = topics.requests(topics.DEFAULT_QUEUE)
            await stream.send([stream.outgoing(queue, rollout, it, key=self.run) for rollout, it in requests.items()])
            storm = tasks.create_task(Storm(targets, evidence).run())
            evidence.seconds = await self._wait_for_results(targets.tap)
            storm.cancel()

            await self._gather(deployment, targets, evidence)
            for task in background:
                task.cancel()
        return evidence

    def _targets(self, deployment: Deployment, evidence: Evidence) -> Targets:
        tap = Tap(deployment.stream, evidence.log)
        sandboxes = Sandboxes(self.engine, self.workers, self.run)
        rollouts = {task: rollout for rollout, task in evidence.tasks.items()}
        return Targets(tap, self.workers, self.model, sandboxes, rollouts, self.kafka, self.engine)

    async def _wait_for_results(self, tap: Tap) -> float:
        began = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.plan.time_limit):
                while (count := len(tap.ended)) < self.plan.rollouts:
                    await _until(lambda: len(tap.ended) > count, STALL_SECONDS)
        return time.monotonic() - began

    async def _gather(self, deployment: Deployment, targets: Targets, evidence: Evidence) -> None:
        """The workers are still up, because their end would take leaked sandboxes with it."""
        tap, sandboxes = targets.tap, targets.sandboxes

        def is_tidy() -> bool:
            return tap.ended <= tap.closed and not sandboxes.processes() and not sandboxes.containers()

        with suppress(TimeoutError):
            await _until(is_tidy, TIDYING_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(tap.catch_up(), TIDYING_SECONDS)

        evidence.calls = list(self.model.calls)
        evidence.containers, evidence.processes = sandboxes.containers(), list(sandboxes.processes().values())
        evidence.crashes = [crash for worker in self.workers for crash in worker.crashes]
        for rollout in evidence.tasks:
            if stored := await deployment.blobs.get(topics.trajectory_key(self.run, rollout)):
                evidence.trajectories[rollout] = json.loads(stored)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.25)
