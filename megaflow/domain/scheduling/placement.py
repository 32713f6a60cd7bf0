"""Which host gets each sandbox, as a pure function of the ledger and of what hosts say."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.ledger import Entry, Ledger, Slot
from megaflow.schemas import events as e
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.machines import Mode, Size

Need = tuple[SandboxKind | None, tuple[str, ...], Mode, Size]


@dataclass(eq=False, slots=True)
class Vacancy:
    """What is free on a host: `places` for a number of sandboxes, and `room` for their sizes."""

    host: str
    beat: e.Heartbeat
    places: int
    room: Size | None
    is_held: bool = False
    """It is being left to empty, for a large sandbox."""

    @property
    def is_idle_instance(self) -> bool:
        """The fleet is waiting to give it back."""
        return self.beat.instance is not None and self.places == self.beat.capacity

    def takes(self, wanted: e.EnvRequested) -> bool:
        has_room = self.places > 0 and (self.room is None or wanted.size.fits(self.room))
        return has_room and not self.is_held and suits(self.beat, wanted)

    def preference(self) -> tuple[bool, float]:
        """Own machines first and evenly. Then the fullest instance, so that others empty and can be given back."""
        is_rented = self.beat.instance is not None
        return is_rented, self.room.memory_mb if is_rented and self.room else -self.places


def suits(host: e.Heartbeat, wanted: e.EnvRequested) -> bool:
    """Whether the host could open it when empty."""
    kind = host.sandbox_kind
    is_able = host.state != "sick" and kind is not None and kind.serves(wanted.needs, wanted.kind)
    return is_able and host.mode == wanted.mode and (host.room is None or wanted.size.fits(host.room))


def waiting(ledger: Ledger) -> list[tuple[str, Slot, e.EnvRequested]]:
    """By admission. That puts rebuilds and graders first, except those of rollouts that overtook a large one."""
    found = [(rollout, slot, slot.wanted) for rollout, slot in ledger.usage.unplaced.items() if slot.wanted]
    return sorted(found, key=lambda it: it[1].number)


def vacancies(ledger: Ledger, hosts: Mapping[str, e.Heartbeat]) -> dict[str, Vacancy]:
    return {
        host: Vacancy(
            host, beat, beat.capacity - ledger.usage.load[host], beat.room and beat.room - ledger.used_on(host)
        )
        for host, beat in hosts.items()
        if beat.kind and beat.state == "up" and beat.instance not in ledger.retired
    }


def place(
    ledger: Ledger,
    hosts: Mapping[str, e.Heartbeat],
    locality: ImageLocality | None = None,
    warm: Mapping[str, str] | None = None,
) -> list[Entry]:
    """`warm` names the host that was asked to open a rollout's first sandbox ahead."""
    if not (ledger.usage.unplaced and hosts):
        return []
    table = HostTable(ledger, hosts, locality or ImageLocality(), warm or {})
    entries: list[Entry] = []
    for rollout, slot, wanted in waiting(ledger):
        if vacancy := table.choose(rollout, slot, wanted):
            beat = vacancy.beat
            price = None if beat.price is None else beat.price * _share(wanted, beat)
            placed = e.EnvPlaced(sandbox=wanted.sandbox, host=vacancy.host, instance=beat.instance, price=price)
            entries.append((rollout, placed))
            table.take(vacancy, wanted)
    return entries


def _share(wanted: e.EnvRequested, host: e.Heartbeat) -> float:
    if wanted.mode == "ephemeral":
        return 1
    return max(wanted.size.share_of(host.room) if host.room else 0, 1 / host.capacity)


class HostTable:
    """The hosts' room during one round of placing, in which it only shrinks."""

    def __init__(
        self, ledger: Ledger, hosts: Mapping[str, e.Heartbeat], locality: ImageLocality, warm: Mapping[str, str]
    ) -> None:
        self._ledger, self._locality, self._warm = ledger, locality, warm
        self._all = vacancies(ledger, hosts)
        shared = (it for it in self._all.values() if it.beat.instance not in ledger.tenants)
        self._shared = sorted(shared, key=Vacancy.preference)
        self._fitting: dict[Need, dict[str, Vacancy]] = {}
        self._holding: set[Need] = set()
        self._arriving: defaultdict[str, set[str]] = defaultdict(set)

    def choose(self, rollout: str, slot: Slot, wanted: e.EnvRequested) -> Vacancy | None:
        last = self._all.get(slot.last_host or "")
        if last and self._ledger.tenants.get(last.beat.instance or "") == rollout and last.takes(wanted):
            return last

        need = wanted.kind, tuple(wanted.needs), wanted.mode, wanted.size
        if need not in self._fitting:
            self._fitting[need] = {it.host: it for it in self._shared if it.takes(wanted)}
        if fitting := self._fitting[need]:
            if wanted.is_crowded_out:
                return _emptiest(fitting.values(), slot.last_host)
            warm = fitting.get(self._warm.get(rollout, ""))
            if warm and wanted.sandbox == 1 and not warm.is_idle_instance:
                return warm
            candidates = self._nearest(fitting, wanted.images) or _up_to_first_rented(fitting.values())
            return min(candidates, key=Vacancy.preference)
        if need not in self._holding:
            self._holding.add(need)
            self._hold_one(wanted)
        return None

    def take(self, vacancy: Vacancy, wanted: e.EnvRequested) -> None:
        vacancy.places = 0 if wanted.mode == "ephemeral" else vacancy.places - 1
        vacancy.room = vacancy.room and vacancy.room - wanted.size
        for image in wanted.images:
            self._arriving[image].add(vacancy.host)
        self._review(vacancy)

    def _review(self, vacancy: Vacancy) -> None:
        for (*_, size), fitting in self._fitting.items():
            if vacancy.is_held or vacancy.places <= 0 or (vacancy.room and not size.fits(vacancy.room)):
                fitting.pop(vacancy.host, None)

    def _nearest(self, fitting: Mapping[str, Vacancy], images: list[str]) -> list[Vacancy]:
        """Those that hold the sandbox's own image or are getting it, or else those that hold the most of its layers."""
        if not images:
            return []
        image = images[0]
        holders = {*self._locality.holders(image), *self._ledger.hosts_using(image), *self._arriving[image]}
        found = [fitting[host] for host in sorted(holders) if host in fitting]
        return found or [fitting[host] for host in self._locality.nearest(image, fitting)]

    def _hold_one(self, wanted: e.EnvRequested) -> None:
        """Later, smaller sandboxes would take each bit of room as it came free, so they leave one host alone."""
        able = [(it, it.room) for it in self._shared if it.room and not it.is_held and suits(it.beat, wanted)]
        if wanted.mode == "persistent" and able:
            vacancy, _ = min(able, key=lambda it: (wanted.size.share_of(it[1]), it[0].host))
            vacancy.is_held = True
            self._review(vacancy)


def _emptiest(candidates: Iterable[Vacancy], left: str | None) -> Vacancy:
    """A full host would give it up again. The one that it left comes last: its heartbeat may not say so yet."""
    return max(candidates, key=lambda it: (it.host != left, it.room.memory_mb if it.room else 0, it.places))


def _up_to_first_rented(candidates: Iterable[Vacancy]) -> Iterator[Vacancy]:
    """They are in order of preference, and an instance only moves up in it as it fills."""
    for vacancy in candidates:
        yield vacancy
        if vacancy.beat.instance:
            return
