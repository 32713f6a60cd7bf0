"""Who starts next, as a pure function of the ledger: each queue in its order, within its quota and the total."""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from megaflow.domain.scheduling.ledger import Entry, Ledger
from megaflow.schemas import events as e
from megaflow.schemas.rollouts import Request


class Backlog(NamedTuple):
    queue: str
    limit: int
    """From the settings. A quota takes its place."""
    waiting: Iterable[tuple[int, Request | None]]
    """From the head on, by offset. A record that is no request is None."""


def admit(ledger: Ledger, backlogs: Iterable[Backlog], pause_after: int, total: int | None = None) -> list[Entry]:
    """Each free slot of the total goes to the queue that holds fewest, or else was served longest ago."""
    admission = Admission(ledger, pause_after, ledger.total_limit(total))
    turns = [
        (ledger.usage.held[it.queue], ledger.served.get(it.queue, -1), it.queue, admission.of(it)) for it in backlogs
    ]
    heapq.heapify(turns)
    while turns:
        held, _, queue, slots = heapq.heappop(turns)
        if (number := next(slots, None)) is not None:
            heapq.heappush(turns, (held + 1, number, queue, slots))
    return admission.entries


class Admission:
    def __init__(self, ledger: Ledger, pause_after: int, total: int | None) -> None:
        self.entries: list[Entry] = []
        self._ledger, self._pause_after, self._total = ledger, pause_after, total
        self._taken: set[str] = set()

    def of(self, backlog: Backlog) -> Iterator[int]:
        """Propose one slot at a time, and yield its number. Pause a run that an outage would only burn."""
        ledger, queue = self._ledger, backlog.queue
        limit = ledger.limit(queue, backlog.limit)
        room, skipped = limit - ledger.usage.held[queue], None
        head = {"queue": queue, "position": ledger.position(queue), "resumptions": ledger.resumptions}
        for offset, request in backlog.waiting:
            if not request or not ledger.needs_slot(queue, offset, request.run, request.rollout_id):
                skipped = offset
                continue
            if room <= 0 or self._is_full() or request.rollout_id in self._taken:
                break
            if (streak := ledger.streaks.get(request.run)) and streak.is_burst(self._pause_after):
                detail = f"{streak.length} rollouts in a row failed, the last with {streak.error}"
                self.entries.append((request.run, e.RunPaused(run=request.run, cause=streak.cause, detail=detail)))
                break
            number = ledger.number + len(self._taken)
            whose = {"run": request.run, "identity": request.identity}
            slot = e.SlotTaken(**head, **whose, number=number, offset=offset, limit=limit, total=self._total)
            self.entries.append((request.rollout_id, slot))
            self._taken.add(request.rollout_id)
            room, head["position"], skipped = room - 1, offset + 1, None
            yield number
        if skipped is not None:
            self.entries.append((queue, e.RequestsSkipped(**head, offset=skipped)))

    def _is_full(self) -> bool:
        return self._total is not None and len(self._ledger.slots) + len(self._taken) >= self._total
