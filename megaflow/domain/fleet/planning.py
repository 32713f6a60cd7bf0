"""What the fleet should do now, worked out from the ledger, the heartbeats and its state, with no I/O and no clock."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from megaflow.domain.fleet.packing import OfferCatalog, PlannedVacancy
from megaflow.domain.fleet.state import REFUSAL_PAUSE, FleetState, Rental
from megaflow.domain.scheduling.ledger import NOTHING, Entry, Ledger
from megaflow.domain.scheduling.placement import suits, waiting
from megaflow.schemas import events as e
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings
from megaflow.schemas.machines import MAX_AMOUNT, UNLIMITED, Mode, Offer, Size
from megaflow.schemas.sandbox_kinds import Kind

SETTLING = 3.0
"""How long a new process listens before it believes that it has heard every host."""
GRACE = 15.0
"""How long a quiet host's room is still counted on, and how long an unused ephemeral instance is kept."""
STOPPED_PATIENCE = 30.0
"""A new instance may pass through `stopped` on its way up."""
DRAIN_MARGIN = 0.1
"""The share of a spot notice that is kept for giving sandboxes up."""
BOUNDLESS = Size(millicpus=UNLIMITED, memory_mb=UNLIMITED, disk_mb=UNLIMITED)


@dataclass
class FleetPlan:
    instances: list[Entry] = field(default_factory=list)
    """For that topic: orders, joinings and failures. They must be read back before the next plan, as must `slots`."""
    slots: list[Entry] = field(default_factory=list)
    """Retirements, and instances to forget."""
    hosts: list[Entry] = field(default_factory=list)
    """Drains."""
    releases: list[str] = field(default_factory=list)
    """They are named in every plan until `FleetState.bills` for them have been read back."""
    extensions: list[str] = field(default_factory=list)
    """The same, until `leases.extended` is."""


@dataclass(slots=True)
class InstanceTimers:
    """One instance's timers. A new leader starts them afresh, which only makes it more patient."""

    heard: float
    needed: float
    unstopped: float
    drained: str | None = None


class Planner:
    """The orders to carry out are those in `state.orders`, and so only ones that were read back."""

    def __init__(self, settings: FleetSettings, host: HostSettings, label: str = "", kind: Kind | None = None) -> None:
        self.settings, self.label = settings, label
        self.market = OfferCatalog(settings, host)
        self.timers: dict[str, InstanceTimers] = {}
        self.started = math.inf
        self.kind = kind
        """That of the sandboxes on our instances. Where they choose it, it is known once one has been heard."""

    def decide(
        self, ledger: Ledger, hosts: Mapping[str, e.Heartbeat], state: FleetState, now: float, uptime: float
    ) -> FleetPlan:
        """`now` is Unix time. `uptime` is how long heartbeats have been listened to, outages apart."""
        if uptime < SETTLING:
            return FleetPlan()
        self.started = min(self.started, now)
        self.timers = {it: self.timers.get(it) or InstanceTimers(uptime, uptime, uptime) for it in state.rentals}
        return PlanningRound(self, ledger, hosts, state, now, uptime).plan()


class PlanningRound:
    def __init__(
        self,
        planner: Planner,
        ledger: Ledger,
        hosts: Mapping[str, e.Heartbeat],
        state: FleetState,
        now: float,
        uptime: float,
    ) -> None:
        self._planner, self._settings, self._timers = planner, planner.settings, planner.timers
        self._ledger, self._hosts, self._state, self._now, self._uptime = ledger, hosts, state, now, uptime
        self._host_of = {beat.instance: host for host, beat in hosts.items() if beat.instance}
        self._plan = FleetPlan()
        self._staying: dict[str, Rental] = {}
        self._vacancies: dict[str, PlannedVacancy] = {}
        self._leaving = 0
        self._has_new_dud = False

    def plan(self) -> FleetPlan:
        for instance, rental in self._state.rentals.items():
            self._review(instance, rental)
        new = self._planner.market.pack(self._demand(), self._supply(), self._planner.kind, self._state, self._now)
        free = self._settings.max_instances - self._state.count
        self._shrink(len(new) - free - self._leaving)
        self._retire_excess(-free - self._leaving)
        if new and not (free or self._leaving) and (first := new[0][1].first):
            self._free_one_for(first)
        self._order([(offer, vacancy.mode) for offer, vacancy in new], free)
        self._extend()
        self._forget()
        return self._plan

    def _beat(self, instance: str) -> e.Heartbeat | None:
        return self._hosts.get(self._host_of.get(instance, ""))

    def _review(self, instance: str, rental: Rental) -> None:
        is_dead = rental.has_failed or not self._is_alive(instance, rental)
        if instance in self._ledger.retired:
            self._leaving += 1
            if is_dead or not self._ledger.usage.occupied[instance] or self._now >= (rental.deadline or math.inf):
                self._plan.releases.append(instance)
        elif is_dead or rental.deadline or (instance in self._ledger.tenants and self._is_spent(instance)):
            self._retire(instance, is_forced=True)
        else:
            self._staying[instance] = rental
        if rental.deadline and not is_dead:
            self._drain(instance, rental.deadline)

    def _is_alive(self, instance: str, rental: Rental) -> bool:
        timers, beat = self._timers[instance], self._beat(instance)
        if beat and beat.kind and beat.state != "sick":
            timers.heard, self._planner.kind = self._uptime, beat.sandbox_kind
            if not rental.has_joined:
                self._plan.instances.append((instance, e.InstanceJoined()))
        if beat or rental.state != "stopped":
            timers.unstopped = self._uptime

        if rental.state == "gone":
            fault = "it is gone"
        elif self._uptime - timers.unstopped > (0 if rental.has_joined else STOPPED_PATIENCE):
            fault = "it has stopped"
        elif self._uptime - timers.heard > self._settings.boot_timeout:
            fault = f"no working host was heard on it for {self._settings.boot_timeout:g} s"
        else:
            return True
        if not (rental.deadline or instance in self._ledger.retired):
            self._plan.instances.append((instance, e.InstanceFailed(at=self._now, detail=fault)))
            self._has_new_dud |= not rental.has_joined
        return False

    def _is_spent(self, instance: str) -> bool:
        """Its one rollout has ended or moved, or waits for a sandbox that this instance cannot give."""
        slot, beat = self._ledger.usage.unplaced.get(self._ledger.tenants[instance]), self._beat(instance)
        if not (slot and slot.wanted):
            return self._ledger.is_vacant(instance)
        if beat is None:
            return self._uptime - self._timers[instance].heard > GRACE
        return slot.last_host != self._host_of[instance] or not suits(beat, slot.wanted)

    def _retire(self, instance: str, is_forced: bool = False) -> None:
        self._plan.slots.append((instance, e.InstanceRetired(is_forced=is_forced)))
        self._staying.pop(instance, None)
        self._leaving += 1

    def _drain(self, instance: str, deadline: float) -> None:
        timers, host = self._timers[instance], self._host_of.get(instance)
        if host and timers.drained != host:
            timers.drained = host
            self._plan.hosts.append((host, e.Drain(seconds=max(0, deadline - self._now) * (1 - DRAIN_MARGIN))))

    def _demand(self) -> Iterator[e.EnvRequested]:
        """A rollout that has an ephemeral instance will get its next sandbox there."""
        ledger = self._ledger
        if warned := {instance for instance, rental in self._state.rentals.items() if rental.deadline}:
            yield from (slot.wanted for slot in ledger.slots.values() if slot.wanted and slot.instance in warned)
        served = {rollout for instance, rollout in ledger.tenants.items() if instance in self._staying}
        yield from (wanted for rollout, _, wanted in waiting(ledger) if rollout not in served)

    def _supply(self) -> list[PlannedVacancy]:
        """In about the order in which the scheduler fills them."""
        ledger, kind, rooms = self._ledger, self._planner.kind, self._planner.market.rooms
        fixed = [self._free_on(host) for host, beat in self._hosts.items() if beat.kind and not beat.instance]
        for instance, rental in self._staying.items():
            if instance in ledger.tenants:
                continue
            if (beat := self._beat(instance)) and (rental.has_joined or beat.state == "up"):
                self._vacancies[instance] = self._free_on(self._host_of[instance])
            elif self._is_expected(instance, rental) and (room := rooms.get(rental.offer.instance_type)):
                self._vacancies[instance] = PlannedVacancy.of(rental.mode, kind, room)
        rented = sorted(self._vacancies, key=lambda it: (it not in self._host_of, self._vacancies[it].memory_mb))
        ordered = [
            PlannedVacancy.of(order.mode, kind, rooms.get(order.offer.instance_type, NOTHING))
            for order in self._state.orders.values()
            for _ in range(order.amount)
        ]
        return [*fixed, *(self._vacancies[instance] for instance in rented), *ordered]

    def _is_expected(self, instance: str, rental: Rental) -> bool:
        is_just_quiet = self._uptime - self._timers[instance].heard <= GRACE
        return not rental.has_joined or (is_just_quiet and not self._ledger.usage.occupied[instance])

    def _free_on(self, host: str) -> PlannedVacancy:
        beat = self._hosts[host]
        places = beat.capacity - self._ledger.usage.load[host] if beat.state == "up" else 0
        vacancy = PlannedVacancy.of(beat.mode, beat.sandbox_kind, beat.room or BOUNDLESS, places)
        vacancy.deduct(self._ledger.used_on(host))
        return vacancy

    def _shrink(self, excess: int) -> None:
        """Retire those that have been idle for long enough, and `excess` idle ones in any case."""
        idle = []
        for instance in self._staying:
            vacancy = self._vacancies.get(instance)
            if self._ledger.usage.occupied[instance] or instance in self._ledger.tenants or (vacancy and vacancy.first):
                self._timers[instance].needed = self._uptime
            else:
                idle.append(instance)

        spare = self._persistent() - self._settings.warm_instances
        patience = {"persistent": self._settings.idle_seconds, "ephemeral": min(self._settings.idle_seconds, GRACE)}
        idle.sort(key=lambda it: (self._staying[it].mode == "persistent", it in self._host_of, self._timers[it].needed))
        for instance in idle:
            mode = self._staying[instance].mode
            is_due = self._uptime - self._timers[instance].needed >= patience[mode]
            if excess > 0 or (is_due and (mode == "ephemeral" or spare > 0)):
                self._retire(instance)
                excess, spare = excess - 1, spare - (mode == "persistent")

    def _retire_excess(self, excess: int) -> None:
        """Above a maximum that was lowered, the least busy are left to empty. Ephemeral ones end by themselves."""
        if excess > 0:
            shared = sorted(
                self._staying.keys() - self._ledger.tenants, key=lambda it: (self._ledger.usage.occupied[it], it)
            )
            for instance in shared[: max(0, excess - (len(self._staying) - len(shared)))]:
                self._retire(instance, is_forced=True)

    def _persistent(self) -> int:
        return sum(rental.mode == "persistent" for rental in self._staying.values())

    def _free_one_for(self, wanted: e.EnvRequested) -> None:
        """Busy instances are refilled for ever, so one is left to empty for a sandbox that none of them could hold."""
        rooms = self._planner.market.rooms
        ours: list[Rental | e.LaunchOrdered] = [*self._staying.values(), *self._state.orders.values()]
        for it in ours:
            is_able = it.mode == wanted.mode and wanted.size.fits(rooms.get(it.offer.instance_type, NOTHING))
            if is_able or it.mode == "ephemeral":
                return
        if busy := [instance for instance in self._staying if self._ledger.usage.occupied[instance]]:
            self._retire(min(busy, key=self._ledger.usage.occupied.__getitem__), is_forced=True)

    def _order(self, new: list[tuple[Offer, Mode]], free: int) -> None:
        state, now = self._state, self._now
        free = min(free, self._allowance())
        coming = sum(order.amount for order in state.orders.values() if order.mode == "persistent")
        cold = self._settings.warm_instances - self._persistent() - coming - sum(it[1] == "persistent" for it in new)
        if cold > 0 and (offer := self._planner.market.choose("persistent", NOTHING, state, now)):
            new += [(offer, "persistent")] * min(cold, free)

        after = state.last_token
        for (offer, mode), amount in Counter(new[: max(free, 0)]).items():
            for done in range(0, amount, MAX_AMOUNT):
                order = self._next_order(after, offer, mode, min(MAX_AMOUNT, amount - done))
                self._plan.instances.append((after := order.token, order))

    def _allowance(self) -> int:
        """After duds, one instance at a time is tried. A new leader skips the pause: its settings may be mended."""
        state = self._state
        if self._has_new_dud or (state.refused is not None and self._now < state.refused + REFUSAL_PAUSE):
            return 0
        if not state.duds:
            return self._settings.max_instances
        is_trying = state.orders or not all(rental.has_joined for rental in self._staying.values())
        is_pausing = self._planner.started <= state.judged and self._now < state.judged + state.dud_pause
        return 0 if is_trying or is_pausing else 1

    def _next_order(self, after: str, offer: Offer, mode: Mode, amount: int) -> e.LaunchOrdered:
        """Its token follows from all that it says, so one token never stands for two different orders."""
        now, release_at = self._now, self._now + self._settings.lease_seconds
        token = hashlib.sha256(repr((self._planner.label, after, offer, mode, amount, release_at)).encode()).hexdigest()
        return e.LaunchOrdered(
            token=token[:32], offer=offer, amount=amount, mode=mode, release_at=release_at, at=now, after=after
        )

    def _extend(self) -> None:
        """When one is half-way through its lease, those that soon will be go with it."""
        lease, released = self._settings.lease_seconds, set(self._plan.releases)
        left = {
            instance: (rental.release_at or 0) - self._now
            for instance, rental in self._state.rentals.items()
            if instance not in released
        }
        if min(left.values(), default=lease) < lease / 2:
            self._plan.extensions = sorted((it for it in left if left[it] < 0.6 * lease), key=left.__getitem__)

    def _forget(self) -> None:
        state = self._state
        for instance in sorted({*self._ledger.retired, *self._ledger.tenants} - state.rentals.keys()):
            if instance not in self._host_of and (instance in state.ended or not state.orders):
                self._plan.slots.append((instance, e.InstanceForgotten()))
