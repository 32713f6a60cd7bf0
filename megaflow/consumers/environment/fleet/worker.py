"""The fleet worker: it writes down what is due, and calls the cloud for what it has read back."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

import structlog
import tenacity

from megaflow.bus import Commit
from megaflow.bus.backoff import persist
from megaflow.bus.consumer import Claim, consume
from megaflow.bus.stream import Stream
from megaflow.consumers.environment.snapshots import Snapshots
from megaflow.consumers.roster import SILENT, Roster
from megaflow.domain.fleet.planning import FleetPlan, Planner
from megaflow.domain.fleet.state import REFUSAL_PAUSE, FleetState
from megaflow.domain.scheduling.ledger import Entry, Ledger
from megaflow.infra.blobs import Blobs
from megaflow.infra.clouds import Cloud, OutOfStock, Throttled
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.machines import MAX_AMOUNT, Order
from megaflow.schemas.sandbox_kinds import DOCKER
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import FLEETS, HOSTS, INSTANCES, SLOTS, fleet_state_key

TICK = 1.0
GATHERING = 0.25
"""The least time between plans, so that a burst of requests makes a few large orders."""
SNAPSHOT_INTERVAL = 10.0
PLACE_INTERVAL = 10.0
REPORT_INTERVAL = 60.0
LONGEST_BACKOFF = 30.0

T = TypeVar("T")

log = structlog.get_logger()


class Overtaken(Exception):
    """`slots` was pruned past our place in it. Pruning waits only for the scheduler."""


class Fleet:
    """Any number may run. The one that owns the only partition of `instances` leads."""

    def __init__(
        self,
        stream: Stream,
        blobs: Blobs,
        roster: Roster,
        cloud: Cloud,
        settings: Settings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if settings.fleet is None:
            raise BadInput("a fleet worker needs the settings under [fleet]")
        self.stream, self.blobs, self.roster, self.cloud, self.clock = stream, blobs, roster, cloud, clock
        self.settings, self._host = settings.fleet, settings.host
        self.fleet_state_key = fleet_state_key(stream.bus.identity)
        self._kind = DOCKER if self.settings.cloud == "ecs" or settings.sandbox == DOCKER.name else None
        self._planner = self._new_planner()
        self.claims: dict[int, Claim] = {}
        self.state = FleetState()
        """Kept up only while it has a claim."""

    def describe(self, beat: e.Heartbeat) -> e.Heartbeat:
        """Add what we can launch, so that the scheduler knows which sandboxes wait in vain."""
        shapes = list(self._planner.market.rooms.values())
        if kind := self._planner.kind:
            beat = beat.model_copy(update={"fleet_kind": kind.name, "fleet_capabilities": sorted(kind.capabilities)})
        return beat.model_copy(update={"shapes": shapes})

    async def run(self) -> None:
        await consume(self.stream.bus, FLEETS, INSTANCES, self._lead, self.claims)

    def _new_planner(self) -> Planner:
        return Planner(self.settings, self._host, self.stream.bus.identity, self._kind)

    async def _lead(self, claim: Claim) -> None:
        log.info("leading the fleet")
        stored = await persist(self.blobs.get, self.fleet_state_key)
        self.state = FleetState.model_validate_json(stored) if stored else FleetState()
        while True:
            try:
                await self._serve(claim, self.state)
            except* Overtaken:
                log.warning("loading the ledger again, as slots was pruned before we had read it")
            await asyncio.sleep(TICK)

    async def _serve(self, claim: Claim, state: FleetState) -> None:
        self._planner = self._new_planner()
        ledger = await Snapshots(self.stream, self.blobs).load()
        leader = FleetLeader(self, claim, self._planner, state, ledger)
        with self.roster.waking(leader.wake):
            await leader.run()


class FleetLeader:
    """One fleet worker's time in the lead. Each kind of call has its own task, so a slow one holds up no other."""

    def __init__(self, fleet: Fleet, claim: Claim, planner: Planner, state: FleetState, ledger: Ledger) -> None:
        self.wake = asyncio.Event()
        self._fleet, self._stream, self._cloud, self._clock = fleet, fleet.stream, fleet.cloud, fleet.clock
        self._claim, self._planner, self._state, self._ledger = claim, planner, state, ledger
        self._folds: dict[str, FleetState | Ledger] = {INSTANCES: state, SLOTS: ledger}
        self._plan = FleetPlan()
        self._has_read = asyncio.Condition()
        self._has_planned = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_every(PLACE_INTERVAL, self._check_place))
            for topic in self._folds:
                tasks.create_task(self._follow(topic))
                start, end = (await self._stream.spans(topic))[0]
                await self._read_back(topic, end - 1 if start < end else -1)
            await self._reconcile_at_first()
            for job in (self._launch, self._release, self._extend):
                tasks.create_task(self._after_each_plan(job))
            tasks.create_task(_every(self._fleet.settings.reconcile_seconds, self._reconcile))
            tasks.create_task(_every(REPORT_INTERVAL, self._report))
            tasks.create_task(_every(SNAPSHOT_INTERVAL, self._save))
            while True:
                await self._take_turn()
                await asyncio.sleep(GATHERING)
                with suppress(TimeoutError):
                    async with asyncio.timeout(TICK):
                        await self.wake.wait()

    async def _follow(self, topic: str) -> None:
        fold = self._folds[topic]
        async with aclosing(self._stream.follow(topic, 0, fold.offset)) as batches:
            async for batch in batches:
                for record, event, problem in batch:
                    if topic == SLOTS and record.offset > fold.offset:
                        await self._check_place()
                    if problem and topic == INSTANCES:
                        await self._stream.reject(record, problem)
                    if event and isinstance(fold, Ledger):
                        fold.apply(event, record.offset)
                    elif event:
                        self._state.apply(event)
                    fold.offset = record.offset + 1
                self._claim.position = self._state.offset
                self.wake.set()
                async with self._has_read:
                    self._has_read.notify_all()

    async def _check_place(self) -> None:
        """At a gap, and on a timer too: a log that was cut to its end yields no record that would show the gap."""
        if (await self._stream.spans(SLOTS))[0].start > self._ledger.offset:
            raise Overtaken

    async def _read_back(self, topic: str, offset: int) -> None:
        async with self._has_read:
            await self._has_read.wait_for(lambda: self._folds[topic].offset > offset)

    async def _write(self, topic: str, entries: Iterable[Entry]) -> None:
        if offsets := await self._stream.send([self._stream.outgoing(topic, *entry) for entry in entries]):
            await self._read_back(topic, offsets[-1])

    async def _take_turn(self) -> None:
        self.wake.clear()
        roster = self._fleet.roster
        plan = self._planner.decide(self._ledger, roster.present(SILENT), self._state, self._clock(), roster.now)
        for instance, data in plan.instances:
            if isinstance(data, e.InstanceFailed):
                log.warning("giving up on an instance", instance=instance, cause=data.detail)
        await self._write(INSTANCES, plan.instances)
        await self._write(SLOTS, plan.slots)
        await self._stream.send([self._stream.outgoing(HOSTS, *entry) for entry in plan.hosts])
        self._plan = plan
        self._has_planned.set()
        self._has_planned.clear()

    async def _after_each_plan(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._has_planned.wait()
            if not await _is_accepted(partial(_patiently, job)):
                await asyncio.sleep(LONGEST_BACKOFF)

    async def _launch(self) -> None:
        while ordered := next(iter(self._state.orders.values()), None):
            answer = await _patiently(partial(self._ask_for, Order(**dict(ordered))))
            await self._write(INSTANCES, [(ordered.token, answer)])

    async def _ask_for(self, order: Order) -> e.LaunchAnswered:
        """An order that has outlived its release time is dropped, as whatever it launched has been destroyed."""
        try:
            instances = await self._cloud.launch(order) if self._clock() < order.release_at else []
        except OutOfStock as error:
            log.warning("out of stock", cause=str(error), **dict(order.offer))
            return e.LaunchAnswered(at=self._clock())
        except BadInput as error:
            log.error("the cloud refused a launch", cause=str(error), retry_seconds=REFUSAL_PAUSE)
            return e.LaunchAnswered(at=self._clock(), refusal=str(error))
        log.info("launched", count=len(instances), of=order.amount, **dict(order.offer))
        return e.LaunchAnswered(at=self._clock(), instances=instances)

    async def _release(self) -> None:
        await self._in_batches(self._destroy, self._plan.releases)

    async def _extend(self) -> None:
        await self._in_batches(self._put_off, self._plan.extensions)

    async def _in_batches(self, call: Callable[[list[str]], Awaitable[None]], instances: list[str]) -> None:
        """One that fails, as it may for an instance that is still starting, does not hold up the rest."""
        rented = [instance for instance in instances if instance in self._state.rentals]
        errors = []
        for start in range(0, len(rented), MAX_AMOUNT):
            try:
                await call(rented[start : start + MAX_AMOUNT])
            except (Outage, BadInput) as error:
                errors.append(error)
        if errors:
            raise errors[0]

    async def _destroy(self, instances: list[str]) -> None:
        await self._cloud.release(instances)
        log.info("released", count=len(instances))
        await self._write(INSTANCES, self._state.bills(instances, self._fleet.settings, self._clock()))

    async def _put_off(self, instances: list[str]) -> None:
        release_at = self._clock() + self._fleet.settings.lease_seconds
        await self._cloud.extend(instances, release_at)
        await self._write(INSTANCES, [("leases", e.LeasesExtended(instances=instances, release_at=release_at))])

    async def _reconcile_at_first(self) -> None:
        """What the state lacks counts towards the maximum, but a cloud that is away must not hold up drains."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_BACKOFF):
                await _is_accepted(self._reconcile)

    async def _reconcile(self) -> None:
        asked = self._clock()
        listed = await _patiently(self._cloud.instances)
        heard = {beat.instance for beat in self._fleet.roster.present(SILENT).values()}
        await self._write(INSTANCES, self._state.corrections(listed, heard, asked))

    async def _report(self) -> None:
        rentals, settings = self._state.rentals, self._fleet.settings
        figures = {
            "instances": len(rentals),
            "booting_instances": sum(not rental.has_joined for rental in rentals.values()),
            "busy_instances": sum(instance in self._ledger.usage.occupied for instance in rentals),
            "spot_instances": sum(rental.offer.is_spot for rental in rentals.values()),
            "sandboxes": self._ledger.usage.load.total(),
            "waiting_sandboxes": len(self._ledger.usage.unplaced),
            "dollars_per_hour": sum(settings.price_of(rental.offer) or 0 for rental in rentals.values()),
        }
        with suppress(Throttled, Outage):
            await self._cloud.report(figures)

    async def _save(self) -> None:
        """A saved state carries its offset, so that of any leader is a true start for the next."""
        if (offset := self._state.offset) > self._claim.place.offset:
            await persist(self._fleet.blobs.put, self._fleet.fleet_state_key, self._state.model_dump_json().encode())
            self._claim.place = Commit(offset)


async def _every(seconds: float, job: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        await _is_accepted(job)


async def _is_accepted(job: Callable[[], Awaitable[None]]) -> bool:
    """A wrong key or policy can be mended while we run, and stopping would leave the instances untended."""
    try:
        await job()
    except BadInput as error:
        log.error("the cloud refused a call, which will be tried again", cause=str(error))
        return False
    return True


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type((Throttled, Outage)),
        wait=tenacity.wait_exponential(multiplier=0.5, max=LONGEST_BACKOFF) + tenacity.wait_random(max=0.5),
        before_sleep=_report_wait,
    )
    return await retrying(call)


def _report_wait(state: tenacity.RetryCallState) -> None:
    if state.outcome:
        log.warning("waiting for the cloud", cause=str(state.outcome.exception()), tries=state.attempt_number)
