"""The fleet's state: what is ordered and what is rented, as a pure fold of the `instances` topic."""

import math
from collections.abc import Container, Iterable, Iterator

from pydantic import BaseModel

from megaflow.domain.scheduling.ledger import Entry
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.fleet_settings import FleetSettings
from megaflow.schemas.machines import Instance, Mode, Offer

LIST_LAG = 120.0
"""How far behind the truth the cloud's list may be."""
REFUSAL_PAUSE = LIST_LAG
"""A refused repeat may have launched the first time, and by then the list shows that."""
FIRST_DUD_PAUSE = 60.0
LONGEST_DUD_PAUSE = 3600.0
REMEMBERED_WARNINGS = 10_000


class Rental(BaseModel):
    offer: Offer
    mode: Mode
    created: float
    known: float
    """When the fleet learnt of it."""
    release_at: float | None
    state: str = "pending"
    is_adopted: bool = False
    has_joined: bool = False
    has_failed: bool = False
    deadline: float | None = None
    """When the cloud takes it back, if it has said so."""


class FleetState(BaseModel):
    offset: int = 0
    """The next offset of `instances` to fold."""
    last_token: str = ""
    orders: dict[str, e.LaunchOrdered] = {}
    """Those with no answer yet."""
    rentals: dict[str, Rental] = {}
    ended: dict[str, float] = {}
    """When recent instances were billed, oldest first, since a list may still show them."""
    early_warnings: dict[str, float] = {}
    """For instances that an open order may turn out to have launched."""
    shortages: dict[str, float] = {}
    """When each offer last let us down."""
    refused: float | None = None
    duds: int = 0
    """Launches in a row of which no instance became a host."""
    judged: float = -1
    """Instances up to this time say nothing new: one as new has worked, or a failure since has been counted."""

    @property
    def count(self) -> int:
        return len(self.rentals) + sum(order.amount for order in self.orders.values())

    @property
    def dud_pause(self) -> float:
        return min(FIRST_DUD_PAUSE * 2.0 ** min(self.duds - 1, 30), LONGEST_DUD_PAUSE)

    def short_since(self, offer: Offer) -> float:
        return self.shortages.get(_name(offer), -math.inf)

    def apply(self, event: Event) -> None:
        subject, rental = event.subject, self.rentals.get(event.subject)
        match data := event.data:
            case e.LaunchOrdered() if data.after == self.last_token:
                self.orders[data.token], self.last_token = data, data.token
            case e.LaunchAnswered() if subject in self.orders:
                self._answer(self.orders.pop(subject), data)
            case e.InstanceAdopted() if self.ended.get(subject, -math.inf) < data.at - LIST_LAG:
                self._enter(subject, Rental(**data.model_dump(exclude={"at"}), known=data.at, is_adopted=True))
            case e.LeasesExtended():
                for extended in filter(None, map(self.rentals.get, data.instances)):
                    extended.release_at = data.release_at
            case e.InstanceChanged() if rental and rental.state != "gone":
                rental.state = data.state
            case e.InstanceWarned() if rental:
                rental.deadline = rental.deadline or data.deadline
            case e.InstanceWarned() if self.orders and len(self.early_warnings) < REMEMBERED_WARNINGS:
                self.early_warnings[subject] = data.deadline
            case e.InstanceJoined() if rental:
                self._join(rental)
            case e.InstanceFailed() if rental:
                self._fail(rental, data.at)
            case e.InstanceBilled() if rental:
                self._end(subject, data.ended)

    def _answer(self, order: e.LaunchOrdered, answer: e.LaunchAnswered) -> None:
        terms = order.model_dump(include={"offer", "mode", "release_at"})
        for instance in answer.instances:
            self._enter(instance, Rental(**terms, created=order.at, known=answer.at))
        if len(answer.instances) < order.amount and answer.at < order.release_at:
            self.shortages[_name(order.offer)] = answer.at
        if answer.refusal:
            self.refused = answer.at
        if not self.orders:
            self.early_warnings.clear()

    def _enter(self, instance: str, rental: Rental) -> None:
        rental.deadline = self.early_warnings.pop(instance, None)
        self.rentals.setdefault(instance, rental)

    def _join(self, rental: Rental) -> None:
        rental.has_joined = True
        self.judged, self.duds = max(self.judged, rental.created), 0

    def _fail(self, rental: Rental, at: float) -> None:
        """One bad machine says nothing about the settings, if another of its launch or of a later one works."""
        rental.has_failed = True
        if not (rental.has_joined or rental.is_adopted) and rental.created > self.judged:
            self.judged, self.duds = at, self.duds + 1
            self.shortages[_name(rental.offer)] = at

    def _end(self, instance: str, at: float) -> None:
        del self.rentals[instance]
        self.ended.pop(instance, None)
        self.ended[instance] = at
        while self.ended[oldest := next(iter(self.ended))] < at - LIST_LAG:
            del self.ended[oldest]

    def bills(self, released: Iterable[str], settings: FleetSettings, now: float) -> Iterator[Entry]:
        for instance in released:
            if rental := self.rentals.get(instance):
                ended = max(rental.created, min(now, rental.release_at or now))
                terms = rental.model_dump(include={"offer", "mode", "created"})
                yield instance, e.InstanceBilled(**terms, ended=ended, price=settings.price_of(rental.offer))

    def corrections(self, listed: Iterable[Instance], heard: Container[str | None], asked: float) -> Iterator[Entry]:
        """What this state lacks, by a list that was asked for at that time. A heartbeat outweighs a gap in the list."""
        found = {instance.id: instance for instance in listed}
        for it in found.values():
            if rental := self.rentals.get(it.id):
                if (it.state == "stopped") != (rental.state == "stopped") and rental.state != "gone":
                    yield it.id, e.InstanceChanged(state=it.state)
            elif it.token not in self.orders and self.ended.get(it.id, -math.inf) < asked - LIST_LAG:
                terms = {"offer": it.offer, "mode": it.mode, "created": it.created, "release_at": it.release_at}
                yield it.id, e.InstanceAdopted(at=asked, **terms)
                yield it.id, e.InstanceChanged(state=it.state)
        for instance, rental in self.rentals.items():
            is_missing = instance not in found and instance not in heard and rental.state != "gone"
            if is_missing and rental.known < asked - LIST_LAG:
                yield instance, e.InstanceChanged(state="gone")


def _name(offer: Offer) -> str:
    return f"{offer.instance_type} {offer.zone} {'spot' if offer.is_spot else 'on-demand'}"
