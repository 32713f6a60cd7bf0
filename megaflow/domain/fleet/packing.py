"""How many instances of which offers some sandboxes need, beyond the room that there is."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from megaflow.domain.fleet.state import FleetState
from megaflow.schemas import events as e
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings
from megaflow.schemas.machines import MOST_SANDBOXES, UNLIMITED, Mode, Offer, Size
from megaflow.schemas.sandbox_kinds import Kind

SHORTAGE_SECONDS = 300.0
"""How long an offer that ran out is passed over."""
LAST_RESORT_SECONDS = 30.0
"""The same, when all have run out."""


@dataclass(slots=True)
class PlannedVacancy:
    """The fleet's forecast of the scheduler's `Vacancy`: what is free on a host, or will be on an instance.

    It needs no heartbeat, and is in plain numbers, as thousands are made in each turn.
    """

    mode: Mode
    kind: Kind | None
    millicpus: int
    memory_mb: int
    disk_mb: int
    places: int
    real_memory_mb: int
    first: e.EnvRequested | None = None
    """The first sandbox that is counted on it."""

    @classmethod
    def of(cls, mode: Mode, kind: Kind | None, room: Size, places: int = MOST_SANDBOXES) -> Self:
        return cls(mode, kind, room.millicpus, room.memory_mb, room.disk_mb, places, room.real_memory_mb or UNLIMITED)

    def takes(self, wanted: e.EnvRequested) -> bool:
        size, memory_mb = wanted.size, min(self.memory_mb, self.real_memory_mb)
        fits = size.millicpus <= self.millicpus and size.memory_mb <= memory_mb and size.disk_mb <= self.disk_mb
        return fits and self.places > 0 and self.mode == wanted.mode and is_kind(self.kind, wanted)

    def take(self, wanted: e.EnvRequested) -> None:
        self.first = self.first or wanted
        self.places = 0 if self.mode == "ephemeral" else self.places - 1
        self.deduct(wanted.size)

    def deduct(self, size: Size) -> None:
        self.millicpus -= size.millicpus
        self.memory_mb -= size.memory_mb
        self.disk_mb -= size.disk_mb


def is_kind(kind: Kind | None, wanted: e.EnvRequested) -> bool:
    return kind is None or kind.serves(wanted.needs, wanted.kind)


class OfferCatalog:
    """The offers that the settings allow, in the order in which they are tried."""

    def __init__(self, settings: FleetSettings, host: HostSettings) -> None:
        self.rooms = {name: it.room(host) for name, it in settings.types.items()}
        firsts = [(name, it.spot_price is not None) for name, it in settings.types.items()]
        ways = firsts + [(name, False) for name, is_spot in firsts if is_spot]
        offers = [Offer(instance_type=name, zone=zone, is_spot=spot) for name, spot in ways for zone in settings.zones]
        self._offers = {"persistent": offers, "ephemeral": sorted(offers, key=lambda it: settings.price_of(it) or 0)}

    def choose(self, mode: Mode, size: Size, state: FleetState, now: float) -> Offer | None:
        """While instances fail to boot, the offers take turns, since the fault may lie with one of them."""
        able = [offer for offer in self._offers[mode] if size.fits(self.rooms[offer.instance_type])]
        stocked = (offer for offer in able if not state.duds and state.short_since(offer) <= now - SHORTAGE_SECONDS)
        rested = (offer for offer in able if state.short_since(offer) <= now - LAST_RESORT_SECONDS)
        return next(stocked, None) or min(rested, key=state.short_since, default=None)

    def pack(
        self,
        demand: Iterable[e.EnvRequested],
        vacancies: list[PlannedVacancy],
        kind: Kind | None,
        state: FleetState,
        now: float,
    ) -> list[tuple[Offer, PlannedVacancy]]:
        """Put each in the first vacancy that takes it, and return the new instances that this calls for, in order.

        Room only shrinks, so the search for one size goes on from where it last stopped.
        """
        vacancies, new = [vacancy for vacancy in vacancies if vacancy.places > 0], []
        reached: dict[object, int] = {}
        offers: dict[object, Offer | None] = {}
        for wanted in demand:
            size = wanted.size
            need = wanted.kind, wanted.mode, size.millicpus, size.memory_mb, size.disk_mb, *wanted.needs
            index = reached.get(need, 0)
            while index < len(vacancies) and not vacancies[index].takes(wanted):
                index += 1
            reached[need] = index

            if index == len(vacancies):
                if need not in offers:
                    offers[need] = self.choose(wanted.mode, size, state, now) if is_kind(kind, wanted) else None
                if not (offer := offers[need]):
                    continue
                vacancies.append(PlannedVacancy.of(wanted.mode, kind, self.rooms[offer.instance_type]))
                new.append((offer, vacancies[index]))
            vacancies[index].take(wanted)
        return new
