"""The agent worker: it folds its partitions of `rollouts`, and does what each rollout's state calls for."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache, partial

import structlog

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.bus.consumer import Claim, Window, consume
from megaflow.bus.stream import Delivery, OutgoingEvent, Stream
from megaflow.consumers.agent.bookmark import Bookmark
from megaflow.consumers.agent.model_calls import Caller
from megaflow.consumers.cancelling import cancel_and_forget
from megaflow.consumers.roster import Roster
from megaflow.domain.rollout import agents
from megaflow.domain.rollout.fold import Send, apply, decide, start
from megaflow.domain.rollout.prompts import next_prompt
from megaflow.domain.rollout.spending import charge
from megaflow.domain.rollout.state import NO_SLOT, RolloutState
from megaflow.domain.rollout.trajectory import result_of, trajectory_of
from megaflow.infra import scaffolds
from megaflow.infra.blobs import Blobs
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.topics import AGENTS, RESULTS, ROLLOUTS, SLOTS, result_key, trajectory_key

TICK = 0.5
BOOKMARK_INTERVAL = 2.0
FREEZE = 5.0
"""A process that stood still for this long may have lost its place in the group."""
HEARING_OF_A_REBALANCE = 2.0
MANY_LIVE, READ_INTERVAL = 200, 0.03
"""Busy partitions are all read at the same moments: a request to the bus costs far more than one more event in it."""
STARTS_AT_ONCE = 32
"""Thousands of jobs that began in one turn of the loop, as after a takeover, would keep the heartbeats from theirs."""

Job = Callable[[], Awaitable[None]]

log = structlog.get_logger()


@dataclass(eq=False, slots=True)
class LiveRollout:
    """A rollout, and what this worker is doing about it. All of it can be had again from the partition."""

    rollout: RolloutState
    record: Record
    """Its last event that counted."""
    since: float
    deadline: float = float("inf")
    sent: set[Hashable] = field(default_factory=set)
    is_checked: bool = False
    """Whether the blob store has been asked for an earlier result."""
    result: e.TrajectoryStored | None = None
    trouble: e.RolloutFailed | None = None
    """The ending to write, when this worker cannot go on with it."""
    job: asyncio.Task[None] | None = None
    job_key: Hashable = None


class AgentWorker:
    def __init__(self, stream: Stream, blobs: Blobs, roster: Roster, caller: Caller) -> None:
        self.stream = stream
        self.blobs = blobs
        self.roster = roster
        self.caller = caller
        self.is_draining = False
        self.jobs: dict[asyncio.Task[None], LiveRollout] = {}
        self.starts = asyncio.Semaphore(STARTS_AT_ONCE)
        self.claims: dict[int, Claim] = {}
        self.on_event: Callable[[str | None, e.Payload], None] | None = None
        """Told a rollout's model with each event that counts and is not history, and with its result when stored."""

    async def settle(self, timeout: float) -> None:
        """Wait for the rollouts whose result is stored to be closed."""
        if finishing := [job for job, live in self.jobs.items() if live.result]:
            await asyncio.wait(finishing, timeout=timeout)

    async def drain(self, timeout: float) -> None:
        """Start no more model calls, and let those under way be recorded, so that the next owner repeats none."""
        self.is_draining = True
        if self.jobs:
            await asyncio.wait(self.jobs, timeout=timeout)

    async def run(self) -> None:
        await consume(self.stream.bus, AGENTS, ROLLOUTS, lambda claim: OwnedPartition(self, claim).run(), self.claims)


class OwnedPartition:
    """The rollouts of one partition, for as long as it is ours."""

    def __init__(self, worker: AgentWorker, claim: Claim) -> None:
        self._stream, self._blobs, self._roster = worker.stream, worker.blobs, worker.roster
        self._worker = worker
        self._claim = claim
        self._window = Window(claim.place.offset)
        self._live: dict[str, LiveRollout] = {}
        self._due: dict[str, LiveRollout] = {}
        self._last_pulse = asyncio.get_running_loop().time()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        bookmark = Bookmark.read(self._claim.place.note)
        if bookmark.position > self._claim.end:  # The log has lost its tail, and new events take those offsets.
            bookmark = Bookmark()
        batches = self._stream.follow(ROLLOUTS, self._claim.partition, self._window.position, bookmark.may_matter)
        async with self._tasks, aclosing(batches):
            self._tasks.create_task(self._watch_deadlines())
            self._tasks.create_task(self._watch_for_freezes())
            self._tasks.create_task(self._move_bookmark())
            async for batch in batches:
                if batch[0].record.offset > self._window.position:
                    await self._fail_if_deleted()
                for delivery in batch:
                    await self._hear(delivery)
                self._window.position = self._claim.position = batch[-1].record.offset + 1
                self._claim.place = self._claim.place._replace(offset=self._window.lowest_unfinished)
                await self._act()
                if len(self._live) >= MANY_LIVE and self._is_caught_up(self._window.position):
                    await asyncio.sleep(-asyncio.get_running_loop().time() % READ_INTERVAL)

    async def _fail_if_deleted(self) -> None:
        """Offsets also have harmless gaps. If the broker deleted unread events, any live rollout may have a hole."""
        if (await self._stream.spans(ROLLOUTS))[self._claim.partition].start > self._window.position:
            for key, live in self._live.items():
                live.trouble = e.RolloutFailed(cause=Cause.EVENTS_LOST, detail="the broker deleted some of its events")
                self._due[key] = live

    async def _hear(self, delivery: Delivery) -> None:
        record, event, problem = delivery
        try:
            if event:
                self._fold(record, event)
        except Exception as error:
            log.exception("could not apply an event", rollout=record.key)
            problem = f"could not be applied: {error!r}"
        if problem:
            await self._reject(record, problem)

    def _fold(self, record: Record, event: Event) -> None:
        live = self._live.get(event.subject)
        if live is None:
            rollout = start(event, keeps_history=False)
            if rollout is None:
                return
            if not rollout.id == event.subject == record.key:
                raise ValueError(f"its key and subject must be the rollout's id, {rollout.id}")
            live = self._live[rollout.id] = LiveRollout(rollout, record, self._roster.now)
            self._window.open(rollout.id, record.offset)

        if not apply(live.rollout, event):
            return
        if self._worker.on_event and self._is_caught_up(record.offset):
            self._worker.on_event(live.rollout.request.model, event.data)
        if live.rollout.closed:
            self._set_job(live, None)
            self._window.close(event.subject)
            self._due.pop(event.subject, None)
            del self._live[event.subject]
        else:
            live.record, live.since = record, self._roster.now
            self._due[event.subject] = live

    async def _reject(self, record: Record, problem: str) -> None:
        """The rollout cannot be trusted with a hole in its events, so it fails."""
        await self._stream.reject(record, problem)
        if live := self._live.get(record.key):
            live.trouble = e.RolloutFailed(cause=Cause.DEAD_LETTER, detail=problem[:2000])
            self._due[record.key] = live

    async def _watch_deadlines(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            now, absence = self._roster.now, cache(self._roster.absence)
            for key, live in self._live.items():
                if now - live.since >= live.deadline:
                    live.sent.clear()
                    self._due[key] = live
                elif (host := live.rollout.sandbox.host) and absence(host):
                    self._due[key] = live
            await self._act()

    async def _move_bookmark(self) -> None:
        """In mid-batch `_live` is ahead of the position, but lacks only rollouts that the log shows as closed."""
        while True:
            await asyncio.sleep(BOOKMARK_INTERVAL)
            if self._is_caught_up(position := self._window.position):
                self._claim.place = self._claim.place._replace(note=Bookmark.at(position, self._live).note)

    async def _watch_for_freezes(self) -> None:
        """Another worker may have taken this partition meanwhile, and both would ask the model for each step."""
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(TICK)
            if clock() - self._last_pulse > FREEZE:
                await asyncio.sleep(HEARING_OF_A_REBALANCE)
                self._claim.end = (await self._stream.spans(ROLLOUTS))[self._claim.partition].end
            self._last_pulse = clock()

    def _host_absence(self, live: LiveRollout) -> Cause | None:
        host = live.rollout.sandbox.host
        return self._roster.absence(host) if host else None

    def _is_caught_up(self, offset: int) -> bool:
        """Whether this is past all that another owner may have seen to."""
        is_just_awake = asyncio.get_running_loop().time() - self._last_pulse > FREEZE
        return not is_just_awake and offset >= self._claim.end

    async def _act(self) -> None:
        if not self._is_caught_up(self._window.position):
            return
        due, self._due = self._due, {}
        outgoing: list[OutgoingEvent] = []
        for live in due.values():
            try:
                outgoing += self._advance(live)
            except Exception as error:
                self._tasks.create_task(self._give_up(live, error))
        await self._stream.send(outgoing)

    def _advance(self, live: LiveRollout) -> list[OutgoingEvent]:
        rollout = live.rollout
        # Its last owner found no result. If only stale events make it look so, the host will answer with a loss.
        is_under_way = rollout.sandbox.ready and not rollout.ending
        if not (live.is_checked or is_under_way):
            self._set_job(live, "check", partial(self._check, live))
            return []
        if live.result:
            self._set_job(live, ("finish", rollout.slot), partial(self._finish, live, []))
            return []
        scaffold_memory_mb = self._look_up_scaffold(live)
        if live.trouble and not (rollout.verdict or rollout.ending):
            self._set_job(live, None)
            return self._unsent(live, [Send(ROLLOUTS, live.trouble)])

        plan = decide(rollout, self._roster.now - live.since, self._host_absence(live), scaffold_memory_mb)
        live.deadline = plan.deadline
        if plan.finish:
            self._set_job(live, ("finish", rollout.slot), partial(self._finish, live, plan.sends))
            return []
        if plan.ask and (not self._worker.is_draining or live.job_key == _identity(plan.ask)):
            self._set_job(live, _identity(plan.ask), partial(self._ask, live, plan.ask))
        else:
            self._set_job(live, None)
        return self._unsent(live, plan.sends)

    def _look_up_scaffold(self, live: LiveRollout) -> int:
        """Return the memory that it adds to a new sandbox. If it is not installed, an event fails the rollout."""
        rollout, request = live.rollout, live.rollout.request
        if not rollout.is_program or rollout.sandbox.host or rollout.verdict or rollout.ending:
            return 0
        if found := scaffolds.scaffold(request.agent, request.program):
            return found.memory_mb
        live.trouble = e.RolloutFailed(cause=Cause.BAD_REQUEST, detail=agents.unknown(request.agent, scaffolds.NAMES))
        return 0

    def _unsent(self, live: LiveRollout, sends: list[Send]) -> list[OutgoingEvent]:
        wanted = {_identity(send.data): send for send in sends}
        fresh = [send for identity, send in wanted.items() if identity not in live.sent]
        live.sent = set(wanted)
        return self._outgoing(live, fresh)

    def _outgoing(self, live: LiveRollout, sends: list[Send]) -> list[OutgoingEvent]:
        return [self._stream.outgoing(topic, live.rollout.id, data, key=host) for topic, data, host in sends]

    def _set_job(self, live: LiveRollout, key: Hashable, job: Job | None = None) -> None:
        """A rollout has one job at a time. One that is wanted again goes on undisturbed."""
        if key == live.job_key:
            return
        if live.job:
            cancel_and_forget(live.job)
        live.job_key = key
        live.job = self._tasks.create_task(self._do(live, job)) if job else None
        if live.job:
            self._worker.jobs[live.job] = live
            live.job.add_done_callback(self._worker.jobs.pop)

    async def _do(self, live: LiveRollout, job: Job) -> None:
        structlog.contextvars.bind_contextvars(rollout=live.rollout.id, run=live.rollout.request.run)
        async with self._worker.starts:
            await asyncio.sleep(0)
        try:
            await job()
        except Exception as error:
            await self._give_up(live, error)

    async def _give_up(self, live: LiveRollout, error: Exception) -> None:
        log.error("could not go on with a rollout", rollout=live.rollout.id, exc_info=error)
        if live.trouble is None:
            await self._reject(live.record, f"could not be handled: {error!r}")

    async def _check(self, live: LiveRollout) -> None:
        """A rollout that is asked for again is announced again, and not run."""
        rollout = live.rollout
        stored = await persist(self._blobs.get, result_key(rollout.request.run, rollout.id))
        live.is_checked = True
        live.result = e.TrajectoryStored.model_validate_json(stored) if stored else None
        if rollout.id in self._live:
            self._due[rollout.id] = live
            self._tasks.create_task(self._act())

    async def _ask(self, live: LiveRollout, ask: e.ModelRequested) -> None:
        request, steps = live.rollout.request, live.rollout.steps
        answer = await self._worker.caller.call(request, next_prompt(live.rollout), steps, ask)
        await self._stream.post(ROLLOUTS, request.rollout_id, answer)

    async def _finish(self, live: LiveRollout, closes: list[Send]) -> None:
        """Each part is safe to repeat, and the rollout stays in the window until the last one has been read back."""
        rollout, slot, cost = live.rollout, live.rollout.slot, charge(live.rollout)
        await self._stream.send(self._outgoing(live, closes))
        result = live.result = live.result or await self._store(rollout)

        await self._stream.send([self._stream.outgoing(RESULTS, rollout.id, result).with_id(rollout.id)])
        if slot != NO_SLOT:
            error = result.error and result.error[:500]
            freed = e.SlotFreed(number=slot, task=result.task, cause=result.cause, error=error, cost=cost)
            await self._stream.post(SLOTS, rollout.id, freed)
        log.info("rollout ended", status=result.status, reward=result.reward, error=result.error)
        await self._stream.post(ROLLOUTS, rollout.id, e.RolloutClosed(slot=slot))

    async def _store(self, rollout: RolloutState) -> e.TrajectoryStored:
        key = trajectory_key(rollout.request.run, rollout.id)
        try:
            trajectory = trajectory_of(rollout).encode()
        except Exception:  # A fault in an agent's code must not keep the rollout from ending.
            log.exception("the agent could not describe its steps")
            trajectory = trajectory_of(rollout, told_by="nop").encode()
        await persist(self._blobs.put, key, trajectory)
        result = result_of(rollout, self._blobs.locate(key), trajectory)
        await persist(self._blobs.put, result_key(result.run, rollout.id), result.model_dump_json().encode())
        if self._worker.on_event:
            self._worker.on_event(rollout.request.model, result)
        return result


def _identity(data: e.Payload) -> Hashable:
    fields = vars(data)
    return data.type, *map(fields.get, ("attempt", "sandbox", "stage", "step", "action"))
