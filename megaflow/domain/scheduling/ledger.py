"""The scheduler's ledger: who holds a slot and where each queue's head is, as a pure fold of the `slots` topic.

Each entry names the state that its writer saw, and counts only if that was the true state. So two schedulers that both
believe they lead can neither pass the limit nor the order.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field

from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.machines import Size
from megaflow.schemas.rollouts import OF_ONE_TASK, Identity

FEW_TASKS = 3
REMEMBERED_STREAKS = 1000
RECENT_ROLLOUTS = 50
NOTHING = Size()

Entry = tuple[str, e.Payload]
"""A subject and an event about it, still to be written."""


class Slot(BaseModel):
    number: int
    queue: str
    offset: int
    run: str
    taken: str
    identity: Identity | None = None
    cancelled: bool = False
    excused: bool = False
    """Its run was resumed while it held the slot, so its failure may date from before the mending."""
    wanted: e.EnvRequested | None = None
    """The sandbox that it last asked for. None until its worker has heard of it."""
    host: str | None = None
    instance: str | None = None
    price: float | None = None
    last_host: str | None = None


class Sweep(BaseModel):
    """A pass over requests that the head has not reached, or has skipped, to cancel them or to queue them again."""

    purpose: Literal["cancel", "requeue"]
    run: str | None = None
    rollout: str | None = None
    since: dict[str, int] = {}
    until: dict[str, int] | None = None
    """None until a cancellation has been accepted."""
    finished: bool = False

    def covers(self, queue: str, offset: int, run: str, rollout: str) -> bool:
        return (run == self.run or rollout == self.rollout) and offset < (self.until or {}).get(queue, 0)


class Streak(BaseModel):
    """A run's latest failures, while they share one cause and nothing else has ended between them."""

    cause: str
    error: str = ""
    length: int = 0
    tasks: list[str] = []
    """The first few that it hit."""

    def is_burst(self, length: int) -> bool:
        """One bad task fails all of its samples in a row, so that takes a longer streak."""
        may_be_one_task = self.cause in OF_ONE_TASK and len(self.tasks) < FEW_TASKS
        return self.length >= length * (FEW_TASKS if may_be_one_task else 1)


class Spending(BaseModel):
    dollars: float = 0
    rollouts: int = 0
    mean: float = 0
    """Of about the last `RECENT_ROLLOUTS` that cost anything."""

    def add(self, cost: float) -> None:
        self.dollars, self.rollouts = self.dollars + cost, self.rollouts + 1
        self.mean += (cost - self.mean) / min(self.rollouts, RECENT_ROLLOUTS)


@dataclass
class SlotUsage:
    """Counts that follow from the ledger's slots, so a snapshot leaves them out."""

    held: Counter[str] = field(default_factory=Counter)
    """Slots by queue."""
    load: Counter[str] = field(default_factory=Counter)
    """Sandboxes by host."""
    occupied: Counter[str] = field(default_factory=Counter)
    """Sandboxes by instance."""
    used: dict[str, Size] = field(default_factory=dict)
    """The sum of its sandboxes' sizes, by host."""
    users: dict[str, Counter[str]] = field(default_factory=dict)
    """For each image, its sandboxes by host."""
    unplaced: dict[str, Slot] = field(default_factory=dict)
    """The slots that want a sandbox and have no host for it, by rollout."""

    def tally(self, slot: Slot, change: int) -> None:
        """Count the slot's sandbox in, with +1, or out, with -1."""
        host, wanted = slot.host, slot.wanted
        if not (host and wanted):
            return
        used = self.used.get(host, NOTHING)
        self.used[host] = used + wanted.size if change > 0 else used - wanted.size
        if not _add(self.load, host, change):
            del self.used[host]
        if slot.instance:
            _add(self.occupied, slot.instance, change)
        for image in wanted.images:
            _add(self.users.setdefault(image, Counter()), host, change)
            if not self.users[image]:
                del self.users[image]


class Ledger(BaseModel):
    offset: int = 0
    """The next offset of `slots` to fold."""
    number: int = 0
    """The number of the next slot."""
    positions: dict[str, int] = {}
    slots: dict[str, Slot] = {}
    sweeps: dict[int, Sweep] = {}
    paused: dict[str, dict[str, int]] = {}
    """For each paused run, where the queues' heads were. The head skips its requests from there on."""
    resumptions: int = 0
    streaks: dict[str, Streak] = {}
    served: dict[str, int] = {}
    """The number of each queue's latest slot."""
    quotas: dict[str, e.Quota] = {}
    total: int | None = None
    spent: dict[str, Spending] = {}
    retired: set[str] = set()
    """Instances that take nothing more."""
    tenants: dict[str, str] = {}
    """The one rollout of each ephemeral instance that has had one."""

    usage: SlotUsage = Field(default_factory=SlotUsage, exclude=True)

    def model_post_init(self, context: Any) -> None:
        self.usage.held = Counter(slot.queue for slot in self.slots.values())
        for slot in self.slots.values():
            self.usage.tally(slot, +1)
        self.usage.unplaced = {rollout: slot for rollout, slot in self.slots.items() if slot.wanted and not slot.host}

    def position(self, queue: str) -> int:
        return self.positions.get(queue, 0)

    def used_on(self, host: str) -> Size:
        return self.usage.used.get(host, NOTHING)

    def hosts_using(self, image: str) -> Collection[str]:
        return self.usage.users.get(image, ())

    def limit(self, queue: str, setting: int) -> int:
        """With a quota on spending, no more run at once than what is left would pay for, going by recent rollouts."""
        quota, spent = self.quotas.get(queue), self.spent.get(queue) or Spending()
        if quota is None:
            return setting
        limit = setting if quota.concurrency is None else quota.concurrency
        if quota.spend is None:
            return limit
        left = quota.spend - spent.dollars
        return 0 if left <= 0 else math.ceil(min(limit, left / spent.mean)) if spent.mean else limit

    def total_limit(self, setting: int | None) -> int | None:
        return setting if self.total is None else self.total

    def needs_slot(self, queue: str, offset: int, run: str, rollout: str) -> bool:
        cancels = (sweep for sweep in self.sweeps.values() if sweep.purpose == "cancel")
        is_cancelled = any(cancel.covers(queue, offset, run, rollout) for cancel in cancels)
        return not (is_cancelled or run in self.paused or rollout in self.slots)

    def is_vacant(self, instance: str) -> bool:
        """An ephemeral one waits for its rollout's next sandbox, unless that has gone elsewhere."""
        tenant = self.slots.get(self.tenants.get(instance, ""))
        return not self.usage.occupied[instance] and not (tenant and tenant.host is None)

    def apply(self, event: Event, offset: int) -> list[str]:
        """Fold one event in, and return the rollouts whose workers must now be told something."""
        rollout, slot = event.subject, self.slots.get(event.subject)
        match data := event.data:
            case e.SlotTaken() if self._may_take(rollout, data):
                self._take(rollout, data, event.time)
                return [rollout]
            case e.RequestsSkipped() if self._may_move(data):
                self._move_head(data.queue, data.offset + 1)
            case e.SlotFreed() if slot and slot.number == data.number:
                self._free(rollout, slot)
                self._count(slot, data)
                if data.cost:
                    self.spent.setdefault(slot.queue, Spending()).add(data.cost)
            case e.EnvRequested() if slot:
                return self._want(rollout, slot, data)
            case e.EnvPlaced() if slot and self._may_place(rollout, slot, data):
                self._place(rollout, slot, data)
                return [rollout]
            case e.InstanceRetired() if data.is_forced or self.is_vacant(event.subject):
                self.retired.add(event.subject)
            case e.InstanceForgotten():
                self.retired.discard(event.subject)
                self.tenants.pop(event.subject, None)
            case e.QuotaSet():
                self._set_quota(data)
            case e.CancelRequested():
                self.sweeps[offset] = Sweep(purpose="cancel", run=data.run, rollout=data.rollout)
            case e.CancelAccepted() if (sweep := self.sweeps.get(data.sweep)) and sweep.until is None:
                return self._accept(sweep, data.until)
            case e.SweepFinished() if (sweep := self.sweeps.get(data.sweep)) and sweep.until is not None:
                sweep.finished = True
                self._drop_spent_sweeps()
            case e.RunPaused():
                self.paused.setdefault(data.run, dict(self.positions))
            case e.RunResumed():
                self._resume(data.run, offset)
        return []

    def _may_move(self, move: e.HeadMoved) -> bool:
        return move.resumptions == self.resumptions and move.position == self.position(move.queue) <= move.offset

    def _may_take(self, rollout: str, taken: e.SlotTaken) -> bool:
        total = self.total_limit(taken.total)
        return (
            taken.number == self.number
            and self._may_move(taken)
            and self.usage.held[taken.queue] < min(taken.limit, self.limit(taken.queue, taken.limit))
            and (total is None or len(self.slots) < total)
            and self.needs_slot(taken.queue, taken.offset, taken.run, rollout)
        )

    def _take(self, rollout: str, taken: e.SlotTaken, time: str) -> None:
        self.slots[rollout] = Slot(
            number=taken.number,
            queue=taken.queue,
            offset=taken.offset,
            run=taken.run,
            taken=time,
            identity=taken.identity,
        )
        self.served[taken.queue] = taken.number
        self.number += 1
        self.usage.held[taken.queue] += 1
        self._move_head(taken.queue, taken.offset + 1)

    def _free(self, rollout: str, slot: Slot) -> None:
        self._unplace(slot)
        self.usage.unplaced.pop(rollout, None)
        self.usage.held[slot.queue] -= 1
        del self.slots[rollout]

    def _count(self, slot: Slot, freed: e.SlotFreed) -> None:
        if slot.excused:
            return
        streak = self.streaks.pop(slot.run, None)
        if freed.cause is None:
            return
        streak = self.streaks[slot.run] = (
            streak if streak and streak.cause == freed.cause else Streak(cause=freed.cause)
        )
        streak.length, streak.error = streak.length + 1, freed.error or ""
        streak.tasks = list(dict.fromkeys([*streak.tasks, freed.task]))[:FEW_TASKS]
        if len(self.streaks) > REMEMBERED_STREAKS:
            del self.streaks[next(iter(self.streaks))]

    def _resume(self, run: str, offset: int) -> None:
        self.streaks.pop(run, None)
        for slot in self.slots.values():
            slot.excused |= slot.run == run
        if run in self.paused:
            self.resumptions += 1
            self.sweeps[offset] = Sweep(
                purpose="requeue", run=run, since=self.paused.pop(run), until=dict(self.positions)
            )

    def _want(self, rollout: str, slot: Slot, wanted: e.EnvRequested) -> list[str]:
        if slot.wanted and wanted.sandbox <= slot.wanted.sandbox:
            return [rollout] if slot.host else []
        self._unplace(slot)
        slot.wanted = wanted
        self.usage.unplaced[rollout] = slot
        return []

    def _may_place(self, rollout: str, slot: Slot, placed: e.EnvPlaced) -> bool:
        is_wanted = slot.wanted is not None and slot.wanted.sandbox == placed.sandbox and not slot.host
        is_open = placed.instance not in self.retired and self.tenants.get(placed.instance or "", rollout) == rollout
        return is_wanted and is_open

    def _place(self, rollout: str, slot: Slot, placed: e.EnvPlaced) -> None:
        slot.host, slot.instance, slot.price = placed.host, placed.instance, placed.price
        self.usage.tally(slot, +1)
        del self.usage.unplaced[rollout]
        if placed.instance and slot.wanted and slot.wanted.mode == "ephemeral":
            self.tenants[placed.instance] = rollout

    def _unplace(self, slot: Slot) -> None:
        self.usage.tally(slot, -1)
        slot.last_host, slot.host, slot.instance = slot.host or slot.last_host, None, None

    def _set_quota(self, quota: e.QuotaSet) -> None:
        if quota.queue is None:
            self.total = quota.concurrency
            return
        before = self.quotas.get(quota.queue, e.Quota())
        self.quotas[quota.queue] = e.Quota(
            concurrency=(before if "concurrency" in quota.keeps else quota).concurrency,
            spend=(before if "spend" in quota.keeps else quota).spend,
        )
        if quota.resets_spent and quota.queue in self.spent:
            self.spent[quota.queue].dollars = 0

    def _accept(self, sweep: Sweep, until: dict[str, int]) -> list[str]:
        """The requests of a paused run wait behind the head, so the sweep starts early enough to meet them."""
        heads = [self.positions, *(since for run, since in self.paused.items() if sweep.run in (run, None))]
        sweep.since = {queue: min(head.get(queue, 0) for head in heads) for queue in until}
        sweep.until = until
        if sweep.run in self.paused:
            self.resumptions += 1
            del self.paused[sweep.run]

        hit = [
            rollout for rollout, slot in self.slots.items() if sweep.covers(slot.queue, slot.offset, slot.run, rollout)
        ]
        for rollout in hit:
            self.slots[rollout].cancelled = True
        return hit

    def _move_head(self, queue: str, position: int) -> None:
        self.positions[queue] = position
        self._drop_spent_sweeps()

    def _drop_spent_sweeps(self) -> None:
        for key, sweep in list(self.sweeps.items()):
            if sweep.finished and all(self.position(queue) >= end for queue, end in (sweep.until or {}).items()):
                del self.sweeps[key]


def _add(counts: Counter[str], key: str, change: int) -> int:
    """Keep no zeros, so that what has gone takes no memory."""
    counts[key] += change
    return counts[key] or counts.pop(key)
