"""What has been read of a rollout. It is kept while people look at it, so that a refresh reads only what is new."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from megaflow.bus.stream import Delivery
from megaflow.dashboard.rollout.conversation import ShownText, conversation
from megaflow.dashboard.rollout.history import History, version
from megaflow.domain.rollout.fold import start
from megaflow.domain.rollout.state import NO_SLOT, RolloutState
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.infra.blobs import Blobs
from megaflow.projections.index import RolloutEntry
from megaflow.projections.monitor import Monitor
from megaflow.projections.timeline import Segment, segments
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.files import Stored
from megaflow.schemas.programs import Exit
from megaflow.schemas.weights import Weights

T = TypeVar("T")

KEPT = 16
KEPT_BYTES = 64 * 2**20
STRIDE = 20_000
"""Offsets read at once. A page that runs out of time on a busy partition goes on from there when it is asked again."""


class ShownVerdict(NamedTuple):
    name: str
    title: str
    finished: e.VerifierFinished

    @property
    def output(self) -> ShownText:
        return ShownText(self.name, self.finished.outcome.output)


class RolloutView:
    """A rollout's state, in the parts that its page shows."""

    def __init__(self, rollout: RolloutState, control: e.VerifierFinished | None) -> None:
        self.rollout = rollout
        try:
            self.trajectory = trajectory_of(rollout)
        except Exception:  # Its worker stored it in this way too.
            self.trajectory = trajectory_of(rollout, told_by="nop")
        self.messages = conversation(rollout, self.trajectory)
        self.exit = last if isinstance(last := rollout.last_message, Exit) else None
        self.verdicts = list(_verdicts(rollout, control))
        self.weights = [version(Weights(**it)) for it in self.trajectory.extra["weights"]]

        builds = [rollout.opened, *(it.data for it in rollout.recovery.incidents)]
        logs = [it.build_log for it in builds if isinstance(it, e.EnvReady | e.EnvLost) and it.build_log]
        wholes = {
            "error": rollout.ending.detail if isinstance(rollout.ending, e.RolloutFailed) else None,
            "build-log": logs[-1] if logs else None,
            "program": self.exit and self.exit.outcome.output,
            "submission": self.exit and self.exit.submission,
        }
        self.texts = {name: ShownText(name, whole) for name, whole in wholes.items() if whole}
        self.texts |= {it.name: it.output for it in self.verdicts}
        self.texts |= {it.name: it for message in self.messages for it in message.texts() if it}

        self.blobs = {f"{it.name}-log": it.finished.log for it in self.verdicts if it.finished.log}
        if rollout.work and rollout.work.patch:
            self.blobs["patch"] = rollout.work.patch


def _verdicts(rollout: RolloutState, control: e.VerifierFinished | None) -> Iterator[ShownVerdict]:
    for number, stage in enumerate(rollout.stages, 1):
        title = f"Verifier of stage {number}" if rollout.request.task.stages else "Verifier"
        if stage.verifier:
            yield ShownVerdict(f"verifier-{number}", title, stage.verifier)
    if control:
        where = "with the reference solution" if rollout.stage.request.task.solution else "on an untouched sandbox"
        yield ShownVerdict("control", f"Verifier {where}", control)


class RolloutReader:
    def __init__(self) -> None:
        self.deliveries: list[Delivery] = []
        """Its request, and then its records in `rollouts`."""
        self.history: History | None = None
        """None until it is admitted, and once its first events are pruned."""
        self.ignored: set[int] = set()
        """The places in `deliveries` of the events that did not count."""
        self.size = 0
        self._after: int | None = None
        self._digests: dict[str, Any] = {}
        self._lock = asyncio.Lock()

    async def catch_up(self, monitor: Monitor, entry: RolloutEntry) -> None:
        async with self._lock:
            if self._after is None:
                self._add(await monitor.events(replace(entry, partition=None)))
                self._after = -1
            while entry.first_offset is not None and self._after < (entry.last_offset or 0):
                until = min(max(self._after, entry.first_offset) + STRIDE, entry.last_offset or 0)
                self._add(await monitor.events(replace(entry, last_offset=until), self._after))
                self._after = until

    @cached_property
    def account(self) -> RolloutView | None:
        """One that waits is shown as it will start."""
        if self.history:
            return RolloutView(self.history.rollout, self.history.control)
        request = self.deliveries[0].data if self.deliveries else None
        if not isinstance(request, e.RolloutRequested):
            return None
        rollout = start(Event.new("", request.rollout_id, e.RolloutAdmitted(slot=NO_SLOT, request=request)))
        return RolloutView(rollout, None) if rollout else None

    @cached_property
    def segments(self) -> list[Segment]:
        return segments(it.event for it in self.deliveries if it.event)

    async def digest(self, blobs: Blobs, stored: Stored, shorten: Callable[[bytes], T]) -> T | str:
        """The little of a blob that a page shows, or why there is none."""
        if stored.key not in self._digests:
            if isinstance(found := await fetch(blobs, stored), str):
                return found
            self._digests[stored.key] = shorten(found)
        return self._digests[stored.key]  # type: ignore[no-any-return]

    def _add(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            try:
                if delivery.event:
                    self._fold(delivery.event)
            except Exception as error:  # Its worker met the same, and this page is where people look for why.
                delivery = delivery._replace(problem=f"it could not be applied: {error!r}")
            self.deliveries.append(delivery)
            self.size += len(delivery.record.value)
            for derived in ("account", "segments"):
                vars(self).pop(derived, None)

    def _fold(self, event: Event) -> None:
        if not self.history and (rollout := start(event)):
            self.history = History(rollout)
        if self.history and not self.history.apply(event):
            self.ignored.add(len(self.deliveries))


_readings = WeakKeyDictionary[Monitor, OrderedDict[object, RolloutReader]]()


async def read(monitor: Monitor, entry: RolloutEntry) -> RolloutReader:
    kept, key = _readings.setdefault(monitor, OrderedDict()), (entry.id, entry.requested)
    reading = kept.setdefault(key, RolloutReader())
    kept.move_to_end(key)
    while len(kept) > KEPT or (len(kept) > 2 and sum(it.size for it in kept.values()) > KEPT_BYTES):
        kept.popitem(last=False)
    await reading.catch_up(monitor, entry)
    return reading


async def fetch(blobs: Blobs, stored: Stored) -> bytes | str:
    """The blob, or a sentence on why it cannot be had."""
    try:
        data = await blobs.get(stored.key)
    except MegaFlowError as error:
        return f"It cannot be read from the blob store: {error}."
    return f"It is not in this blob store, at {blobs.locate(stored.key)}." if data is None else data
