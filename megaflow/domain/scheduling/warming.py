"""Which hosts should open a sandbox now, for the requests that will be admitted next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.needs import sandbox_request
from megaflow.domain.scheduling.placement import Vacancy, suits, vacancies
from megaflow.schemas import events as e
from megaflow.schemas.machines import Size
from megaflow.schemas.rollouts import Request

KEPT_SECONDS = 30.0
"""How long a host keeps a warm sandbox after the scheduler last asked for it."""
RENEW_SECONDS = 10.0

Warming = tuple[str, str, e.Warm]
"""A rollout, its host, and what that is told."""


@dataclass
class Hint:
    host: str
    request: Request
    told: float = float("-inf")

    def warming(self, seconds: float) -> Warming:
        request = self.request
        warm = e.Warm(
            environment=request.task.environment, agent=request.agent, program=request.program, seconds=seconds
        )
        return request.rollout_id, self.host, warm


class Warmer:
    """It is only a hint, so a new scheduler starts afresh."""

    def __init__(self, most: int) -> None:
        self.hosts: dict[str, str] = {}
        """By rollout."""
        self._most = most
        self._hints: dict[str, Hint] = {}

    def choose(
        self,
        ledger: Ledger,
        hosts: Mapping[str, e.Heartbeat],
        locality: ImageLocality,
        coming: Iterable[Request],
        now: float,
    ) -> list[Warming]:
        """`coming` is the few at the head of each queue."""
        requests = {request.rollout_id: request for request in coming if _may_be_warmed(request)}
        warmings = self._withdraw(ledger, hosts, requests)
        if new := [request for rollout, request in requests.items() if rollout not in self._hints]:
            self._assign(new, list(vacancies(ledger, hosts).values()), ledger, locality)
        self.hosts = {rollout: hint.host for rollout, hint in self._hints.items()}
        for hint in self._hints.values():
            if now - hint.told >= RENEW_SECONDS:
                hint.told = now
                warmings.append(hint.warming(KEPT_SECONDS))
        return warmings

    def _withdraw(
        self, ledger: Ledger, hosts: Mapping[str, e.Heartbeat], coming: Mapping[str, Request]
    ) -> list[Warming]:
        warmings = []
        for rollout, hint in list(self._hints.items()):
            slot, beat = ledger.slots.get(rollout), hosts.get(hint.host)
            is_awaited = not (slot.host or slot.last_host) if slot else rollout in coming
            if not (is_awaited and beat and beat.state == "up"):
                del self._hints[rollout]
                warmings += [] if slot and slot.host == hint.host else [hint.warming(0)]
        return warmings

    def _assign(self, requests: list[Request], able: list[Vacancy], ledger: Ledger, locality: ImageLocality) -> None:
        for request in requests:
            wanted = sandbox_request(request, request.task.environment)
            suited = [it for it in able if suits(it.beat, wanted)]
            found = [
                it
                for it in suited
                if self._has_room(it, wanted.size, is_only=len(suited) == 1)
                and not it.is_idle_instance
                and all(it.host in locality.holders(key) or it.host in ledger.hosts_using(key) for key in wanted.images)
            ]
            if found:
                self._hints[request.rollout_id] = Hint(min(found, key=Vacancy.preference).host, request)

    def _has_room(self, vacancy: Vacancy, size: Size, is_only: bool) -> bool:
        """Nobody knows which of several full hosts will have the next free place."""
        sizes = [hint.request.task.environment.size for hint in self._hints.values() if hint.host == vacancy.host]
        has_place = len(sizes) < self._most and (is_only or len(sizes) < vacancy.places)
        return has_place and (vacancy.room is None or Size.sum([size, *sizes]).fits(vacancy.room))


def _may_be_warmed(request: Request) -> bool:
    """A sidecar is the task's own program, with a clock of its own. A request with an origin may go to its grader."""
    is_plain = not (request.origin or request.is_stand_in or request.task.environment.sidecars)
    return is_plain and request.mode == "persistent"
