"""Which images hosts should get now, for the requests that will be admitted next."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from itertools import islice

from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.domain.scheduling.needs import sandbox_request
from megaflow.domain.scheduling.placement import suits
from megaflow.schemas import events as e
from megaflow.schemas.rollouts import Request

AHEAD = 4
"""How many images of each queue are fetched ahead of need."""
REMEMBERED = 1000


class Prefetcher:
    """It is only a hint, so a new scheduler starts afresh."""

    def __init__(self) -> None:
        self._asked: OrderedDict[str, str] = OrderedDict()

    def choose(
        self, ledger: Ledger, hosts: Mapping[str, e.Heartbeat], locality: ImageLocality, waiting: Iterable[Request]
    ) -> list[tuple[str, e.Prefetch]]:
        """One host for each of the next images that no host has."""
        chosen = []
        for image, request in _next_images(waiting):
            if self._asked.get(image) in hosts or locality.holders(image) or ledger.hosts_using(image):
                continue
            environment = request.task.environment
            wanted = sandbox_request(request, environment)
            able = [
                host
                for host, beat in hosts.items()
                if beat.state == "up" and suits(beat, wanted) and beat.instance not in ledger.retired
            ]
            if able:
                recent = Counter(islice(reversed(self._asked.values()), len(able)))
                host = min(locality.nearest(image, able) or able, key=lambda it: (recent[it], ledger.usage.load[it]))
                chosen.append((host, e.Prefetch(environment=environment)))
                self._asked[image] = host
                if len(self._asked) > REMEMBERED:
                    self._asked.popitem(last=False)
        return chosen


def _next_images(waiting: Iterable[Request]) -> Iterable[tuple[str, Request]]:
    found: dict[str, Request] = {}
    task = None
    for request in waiting:
        if request.mode == "persistent" and request.task.name != task:
            task = request.task.name
            found |= dict.fromkeys(request.task.environment.image_keys[:1], request)
        if len(found) == AHEAD:
            break
    return found.items()
