"""One seeded story: workers, requests, faults, and then calm."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from megaflow.bus import Topic
from megaflow.bus.stream import STANDING_TOPICS, Stream
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.envelope import Envelope
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import Deployment
from megaflow.wiring.workers import Workers, assemble
from tests.builders import request, task
from tests.simulation.clock import VirtualLoop
from tests.simulation.network import Link, Log
from tests.simulation.outside import EXPECTED, Model, Runtime

QUEUES = ("default", "other")
CREWS = [["scheduler", "agent"], ["scheduler", "host"], ["agent", "host"], ["host"], ["scheduler"], ["agent"]]
PATIENCE = 600
"""Virtual seconds after the last fault in which everything must end."""


@dataclass
class Process:
    roles: list[str]
    link: Link
    runtime: Runtime
    task: asyncio.Task
    crew: Workers


class World:
    def __init__(self, seed):
        random.seed(seed)  # Back-offs draw on it.
        self.chance = random.Random(seed)
        self.log = Log(self.chance)
        self.limit = self.chance.randint(2, 4)
        self.settings = Settings(concurrency=self.limit, capacity=5, model_patience=6, pause_after=100)
        self.requested = {}
        self.cancelled = set()
        self.processes = []
        self.events = []
        self.faults = []
        self.sandboxes_left = None
        self._ids = count()
        self._chores = []

    def play(self):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(self._play())
        self._read_on()
        return self

    def of_type(self, kind):
        return [event for event in self.events if isinstance(event.data, kind)]

    async def _play(self):
        link = Link(self.log)
        await link.create([*STANDING_TOPICS, *(Topic(topics.requests(queue)) for queue in QUEUES)])
        self._client = Stream(link, link, "/client")
        for roles in self.chance.choice([CREWS[:3], [*CREWS[:1] * 2, CREWS[3]], CREWS[3:]]):
            await self._start(roles)

        await self._submit(6)
        faults = [self._kill, self._freeze] * 2 + [self._kill_in_a_turn, self._stop, self._stall, self._remove_sandbox]
        faults += [self._remove_sandbox, self._refuse_blobs]
        for _ in range(self.chance.randint(2, 6)):
            await asyncio.sleep(self.chance.uniform(0, 4))
            fault = self.chance.choice([*faults, self._cancel, self._pause, self._submit, self._submit_again])
            self.faults.append(fault.__name__)
            await fault()
        await asyncio.gather(*self._chores)
        self.log.is_flaky = False

        for _ in range(PATIENCE):
            await asyncio.sleep(1)
            if self._is_at_rest():
                break
        self.sandboxes_left = sum(len(process.runtime.sandboxes) for process in self.processes)
        for process in self.processes:
            assert not process.task.done(), process.task.result()
            process.link.kill()
            process.task.cancel()

    def _read_on(self):
        fresh, self.log.order = self.log.order, []
        self.events += [Envelope.parse(record.value).open() for record in fresh if record.topic != topics.HEARTBEATS]
        return any(record.topic != topics.HEARTBEATS for record in fresh)

    def _is_at_rest(self):
        if self._read_on() or any(process.runtime.sandboxes for process in self.processes):
            return False
        ended = {event.subject for event in self.of_type(e.TrajectoryStored)}
        return ended >= self.requested.keys() and not self.slots_left()

    def slots_left(self):
        admitted = {event.data.slot for event in self.of_type(e.RolloutAdmitted)}
        return admitted - {event.data.number for event in self.of_type(e.SlotFreed)}

    async def _start(self, roles):
        link, worker = Link(self.log), f"worker-{next(self._ids)}"
        runtime = Runtime(link)
        parts = runtime if "host" in roles else None, Model(link) if "agent" in roles else None
        crew = await assemble(Deployment(Stream(link, link, worker), link, worker), self.settings, roles, *parts)
        self.processes.append(Process(roles, link, runtime, asyncio.create_task(crew.run()), crew))

    def _later(self, seconds, chore):
        async def wait_and_do():
            await asyncio.sleep(seconds)
            await chore()

        self._chores.append(asyncio.create_task(wait_and_do()))

    async def _submit(self, number=3):
        for _ in range(number):
            kind = self.chance.choice([*EXPECTED, *["right"] * 7])
            named = task(f"{kind}-{next(self._ids)}", environment={"variables": {"KIND": kind}})
            wanted = request(run=self.chance.choice("ab"), task=named.model_copy(update={"instruction": kind}))
            self.requested[wanted.rollout_id] = wanted, self.chance.choice([*QUEUES, QUEUES[0], QUEUES[0]])
            await self._send(wanted.rollout_id)

    async def _submit_again(self):
        await self._send(self.chance.choice(list(self.requested)))

    async def _send(self, rollout):
        wanted, queue = self.requested[rollout]
        await self._client.post(topics.requests(queue), rollout, wanted)

    async def _cancel(self):
        target = self.chance.choice([{"run": "a"}, {"rollout": self.chance.choice(list(self.requested))}])
        self.cancelled |= set(target.values())
        await self._client.post(topics.SLOTS, "cancel", e.CancelRequested(**target))

    async def _pause(self):
        """Sent without repeats, as a stale pause that lands after its resumption would rightly hold the run."""

        async def write(data):
            self.log.append(topics.SLOTS, "b", self._client.outgoing(topics.SLOTS, "b", data).event.encode())

        await write(e.RunPaused(run="b", cause="by_hand"))
        self._later(self.chance.uniform(0, 8), lambda: write(e.RunResumed(run="b")))

    def _replace(self, among=None):
        if process := self.chance.choice(among or self.processes or [None]):
            self.processes.remove(process)
            self._later(self.chance.uniform(0, 4), lambda: self._start(process.roles))
        return process

    async def _kill(self, among=None):
        if process := self._replace(among):
            process.link.kill()
            process.task.cancel()

    async def _kill_in_a_turn(self):
        """The leader dies just after it has taken a slot, a moment that chance seldom hits."""
        (entries,) = self.log.records[topics.SLOTS]
        await self._submit(1)
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                while not (entries and e.SlotTaken.type.encode() in entries[-1].value):
                    await self.log.beyond(topics.SLOTS, 0, len(entries))
        await self._kill([it for it in self.processes if it.crew.scheduler and it.crew.scheduler.claims])

    async def _stop(self):
        async def drain():
            await process.crew.drain(self.chance.choice([0, 3]))
            process.task.cancel()

        if process := self._replace():
            process.link.thaw()
            self._later(0, drain)

    async def _freeze(self):
        async def thaw():
            process.link.thaw()

        if process := self.chance.choice(self.processes or [None]):
            process.link.freeze()
            self._later(self.chance.uniform(1, 16), thaw)

    async def _stall(self):
        self.log.stalled_until = asyncio.get_running_loop().time() + self.chance.uniform(1, 12)

    async def _refuse_blobs(self):
        self.log.blobs_away_until = asyncio.get_running_loop().time() + self.chance.uniform(1, 40)

    async def _remove_sandbox(self):
        if sandboxes := [sandbox for process in self.processes for sandbox in process.runtime.sandboxes]:
            self.chance.choice(sandboxes).is_removed = True
