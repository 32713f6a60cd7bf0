"""The scheduler: it proposes entries for the ledger, and acts on those that it reads back."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import aclosing
from itertools import islice

import structlog

from megaflow.bus.backoff import persist
from megaflow.bus.consumer import Claim, consume
from megaflow.bus.stream import OutgoingEvent, Stream
from megaflow.consumers.environment.duplicate_requests import DuplicateRequests
from megaflow.consumers.environment.lost_events import LostEvents, failure
from megaflow.consumers.environment.queues import Queue, carry_out
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.consumers.roster import SILENT, Roster
from megaflow.domain.scheduling.admission import Backlog, admit
from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.ledger import Entry, Ledger, Slot, Sweep
from megaflow.domain.scheduling.placement import place, suits
from megaflow.domain.scheduling.prefetch import Prefetcher
from megaflow.domain.scheduling.warming import Warmer
from megaflow.infra.blobs import Blobs
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.rollouts import Cause, Request
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import HOSTS, ROLLOUTS, SLOTS

TICK = 1.0
SNAPSHOT_INTERVAL = 10.0
LOSS_INTERVAL = 5.0
NO_HOST_PATIENCE = 120.0
"""How long a sandbox waits while hosts are up but none can open it. With no host at all it waits for ever."""

log = structlog.get_logger()


class Scheduler:
    """Any number may run. The one that owns the only partition of `slots` leads."""

    def __init__(self, stream: Stream, blobs: Blobs, roster: Roster, settings: Settings) -> None:
        self.stream = stream
        self.blobs = blobs
        self.snapshots = Snapshots(stream, blobs)
        self.roster = roster
        self.settings = settings
        self.locality = ImageLocality()
        self.claims: dict[int, Claim] = {}
        self.ledger = Ledger()
        """Kept up only while it has a claim."""
        roster.on_images = self.locality.update

    async def run(self) -> None:
        await consume(self.stream.bus, topics.SCHEDULERS, SLOTS, self._lead, self.claims)

    async def _lead(self, claim: Claim) -> None:
        log.info("leading")
        await self.snapshots.drop_those_past_the_end()
        self.ledger = await self.snapshots.load()
        leader = SchedulerLeader(self, claim, self.ledger)
        with self.roster.waking(leader.wake):
            await leader.run()


class SchedulerLeader:
    """One scheduler's time in the lead."""

    def __init__(self, scheduler: Scheduler, claim: Claim, ledger: Ledger) -> None:
        self.wake = asyncio.Event()
        self._scheduler, self._stream, self._roster = scheduler, scheduler.stream, scheduler.roster
        self._claim = claim
        self._ledger = ledger
        self._queues: dict[str, Queue] = {}
        self._repeats = DuplicateRequests(self._stream, scheduler.blobs, ledger, self._queues)
        self._losses = LostEvents(self._stream, scheduler.blobs, ledger, self._queues, self._announce_again)
        self._news: dict[str, None] = {}
        self._sweeping: set[int] = set()
        self._unplaceable: dict[tuple[str, int], float] = {}
        self._prefetcher = Prefetcher()
        self._warmer = Warmer(scheduler.settings.warm_sandboxes)
        self._has_read = asyncio.Event()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._tasks:
            await self._losses.pass_deleted_slots()
            self._tasks.create_task(self._read_ledger())
            await self._read_back(self._claim.end - 1)
            await self._note_earlier_use()
            self._announce_again()  # The last leader may not have lived to tell their workers.
            self._tasks.create_task(self._look_around())
            self._tasks.create_task(self._save_snapshots())
            self._tasks.create_task(self._watch_for_losses())
            while True:
                await self.wake.wait()
                self.wake.clear()
                await self._take_turn()

    async def _note_earlier_use(self) -> None:
        """A release that kept no such notes may have used these topics. Its requests and its prunings stand."""
        blobs, key = self._scheduler.blobs, topics.strict_key(self._stream.bus.identity)
        if await persist(blobs.get, key) is None:
            queues = map(topics.requests, await self._stream.queues() if self._ledger.number else ())
            ends = {topic: (await self._stream.spans(topic))[0].end for topic in queues}
            await self._losses.check(may_be_pruned=self._ledger.number > 0)
            await persist(blobs.put, key, json.dumps(ends).encode())

    def _announce_again(self) -> None:
        self._news = dict.fromkeys(self._ledger.slots)
        self.wake.set()

    async def _watch_for_losses(self) -> None:
        while True:
            await self._losses.check()
            await asyncio.sleep(LOSS_INTERVAL)

    async def _read_ledger(self) -> None:
        async with aclosing(self._stream.follow(SLOTS, 0, self._ledger.offset)) as batches:
            async for batch in batches:
                if batch[0].record.offset > self._ledger.offset:
                    await self._losses.pass_deleted_slots()
                for record, event, problem in batch:
                    if problem:
                        await self._stream.reject(record, problem)
                    if event:
                        self._news.update(dict.fromkeys(self._ledger.apply(event, record.offset)))
                    self._ledger.offset = self._claim.position = record.offset + 1
                self._has_read.set()
                self.wake.set()

    async def _read_back(self, offset: int) -> None:
        while self._ledger.offset <= offset:
            self._has_read.clear()
            await self._has_read.wait()

    async def _take_turn(self) -> None:
        """Only one set of proposals is out at a time, so each is made from the true ledger."""
        entries = await self._acceptances()
        outgoing = await self._announcements()
        for name, queue in self._queues.items():
            queue.forget_before(self._ledger.position(name))
        self._start_sweeps()

        entries += self._admissions()
        entries += place(self._ledger, self._roster.present(), self._scheduler.locality, self._warmer.hosts)
        offsets = await self._stream.send(outgoing + [self._stream.outgoing(SLOTS, *entry) for entry in entries])
        if entries:
            await self._read_back(offsets[-1])

    async def _announcements(self) -> list[OutgoingEvent]:
        outgoing = []
        while self._news:
            news, self._news = self._news, {}
            for rollout in news:
                if slot := self._ledger.slots.get(rollout):
                    outgoing += await self._announce(rollout, slot)
        return outgoing

    async def _announce(self, rollout: str, slot: Slot) -> list[OutgoingEvent]:
        outgoing = []
        if slot.wanted is None:
            request = await self._queue(slot.queue).request_at(slot.offset)
            if request is None or request.rollout_id != rollout:
                log.error("a slot's request is no longer in its queue", rollout=rollout, queue=slot.queue)
                return failure(self._stream, rollout, slot, None, topics.requests(slot.queue))
            admitted = self._stream.outgoing(ROLLOUTS, rollout, e.RolloutAdmitted(slot=slot.number, request=request))
            outgoing.append(admitted.with_id(f"{rollout}-admitted-{slot.number}", slot.taken))
        elif slot.host:
            where = e.EnvPlaced(sandbox=slot.wanted.sandbox, host=slot.host, instance=slot.instance, price=slot.price)
            placed = self._stream.outgoing(ROLLOUTS, rollout, where)
            outgoing.append(placed.with_id(f"{rollout}-placed-{slot.number}-{slot.wanted.sandbox}"))
        if slot.cancelled:
            outgoing.append(self._stream.outgoing(ROLLOUTS, rollout, e.RolloutCancelled()))
        return outgoing

    def _admissions(self) -> list[Entry]:
        if any(sweep.until is None for sweep in self._ledger.sweeps.values()):
            return []
        settings = self._scheduler.settings
        backlogs = [
            Backlog(name, settings.limit_of(name), queue.waiting.items()) for name, queue in self._queues.items()
        ]
        return admit(self._ledger, backlogs, settings.pause_after, settings.total_concurrency)

    async def _acceptances(self) -> list[Entry]:
        """A cancellation covers what is in the queues now, so it waits for requests that are being queued again."""
        sweeps = self._ledger.sweeps
        new = [key for key, sweep in sweeps.items() if sweep.until is None]
        if not new or any(sweep.purpose == "requeue" for sweep in sweeps.values()):
            return []
        queues = await self._stream.queues()
        until = {queue: (await self._stream.spans(topics.requests(queue)))[0].end for queue in queues}
        return [("sweeps", e.CancelAccepted(sweep=key, until=until)) for key in new]

    def _start_sweeps(self) -> None:
        """Those that are alike share a pass, or cancelling each of n waiting rollouts would read n² requests."""
        self._sweeping &= self._ledger.sweeps.keys()
        passes: dict[str, dict[int, Sweep]] = {}
        for key, sweep in self._ledger.sweeps.items():
            if sweep.until is not None and not sweep.finished and key not in self._sweeping:
                self._sweeping.add(key)
                passes.setdefault(sweep.model_dump_json(exclude={"rollout"}), {})[key] = sweep
        for sweeps in passes.values():
            self._tasks.create_task(self._sweep(sweeps))

    async def _sweep(self, sweeps: dict[int, Sweep]) -> None:
        await carry_out(list(sweeps.values()), self._stream)
        await self._stream.send([self._stream.outgoing(SLOTS, "sweeps", e.SweepFinished(sweep=key)) for key in sweeps])

    def _queue(self, name: str) -> Queue:
        if name not in self._queues:
            self._queues[name] = Queue(self._stream, name, self._ledger.position(name), self._repeats.refusals)
            self._tasks.create_task(self._queues[name].fill(self.wake.set))
        return self._queues[name]

    async def _look_around(self) -> None:
        while True:
            for name in await self._stream.queues():
                self._queue(name)
            self.wake.set()
            await self._refuse_unplaceable()
            await self._stream.send(self._prefetches() + self._warmings())
            await asyncio.sleep(TICK)

    def _coming(self, queue: str) -> Iterator[Request]:
        """The requests that will be admitted next, in their order."""
        if self._ledger.limit(queue, self._scheduler.settings.limit_of(queue)):
            head = self._ledger.position(queue)
            for offset, it in self._queues[queue].waiting.items():
                if it and offset >= head and self._ledger.needs_slot(queue, offset, it.run, it.rollout_id):
                    yield it

    def _prefetches(self) -> list[OutgoingEvent]:
        hosts, locality = self._roster.present(), self._scheduler.locality
        return [
            self._stream.outgoing(HOSTS, host, command)
            for queue in self._queues
            for host, command in self._prefetcher.choose(self._ledger, hosts, locality, self._coming(queue))
        ]

    def _warmings(self) -> list[OutgoingEvent]:
        roster, ahead = self._roster, self._scheduler.settings.warm_sandboxes
        coming = (request for queue in self._queues for request in islice(self._coming(queue), ahead))
        chosen = self._warmer.choose(self._ledger, roster.present(), self._scheduler.locality, coming, roster.now)
        return [self._stream.outgoing(HOSTS, rollout, warm, key=host) for rollout, host, warm in chosen]

    async def _refuse_unplaceable(self) -> None:
        hosts = [beat for beat in self._roster.present(SILENT).values() if beat.kind or beat.shapes]
        shapes = [shape for beat in hosts for shape in beat.shapes]
        kinds = {kind for beat in hosts if (kind := beat.fleet_sandbox_kind)}  # One that stands by may not know.
        wanted = [
            (rollout, slot.wanted) for rollout, slot in self._ledger.usage.unplaced.items() if hosts and slot.wanted
        ]
        unplaceable, outgoing = {}, []
        for rollout, sandbox in wanted:
            has_kind = not kinds or any(kind.serves(sandbox.needs, sandbox.kind) for kind in kinds)
            is_launchable = has_kind and any(map(sandbox.size.fits, shapes))
            if is_launchable or any(suits(host, sandbox) for host in hosts):
                continue
            since = self._unplaceable.get((rollout, sandbox.sandbox), self._roster.now)
            if self._roster.now - since < NO_HOST_PATIENCE:
                unplaceable[rollout, sandbox.sandbox] = since
            else:
                nobody = "no fleet can give" if sandbox.mode == "ephemeral" else "no host that is up can open"
                detail = f"{nobody} a {sandbox.kind or 'working'} sandbox with {sandbox.size}"
                detail += f", of a kind that supports {' and '.join(sandbox.needs)}" if sandbox.needs else ""
                loss = e.EnvLost(sandbox=sandbox.sandbox, cause=Cause.NO_HOST, detail=detail)
                outgoing.append(self._stream.outgoing(ROLLOUTS, rollout, loss))
        self._unplaceable = unplaceable
        await self._stream.send(outgoing)

    async def _save_snapshots(self) -> None:
        while True:
            await asyncio.sleep(SNAPSHOT_INTERVAL)
            if self._ledger.offset > self._claim.place.offset:
                self._claim.place = await self._scheduler.snapshots.save(self._ledger)
