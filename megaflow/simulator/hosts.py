"""A simulated host and its sandboxes: pulls share its link, actions share its CPUs, and it guards its memory."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from megaflow.consumers.environment.host import CROWDED_SECONDS
from megaflow.domain.scheduling.image_locality import family_of
from megaflow.schemas import events as e
from megaflow.schemas.fleet_settings import HostSettings
from megaflow.schemas.rollouts import Cause
from megaflow.simulator.clock import Callback, SharedResource, VirtualClock
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.workload import Profile

SYSTEM_MB = 512
"""What the system, the engine and the host's own process really use."""


class Hardware(NamedTuple):
    cpus: float
    memory_mb: int
    mbps: float


@dataclass(slots=True)
class RolloutProgress:
    """What a rollout keeps when it loses a sandbox, and the times that are reported of it."""

    id: str
    profile: Profile
    admitted: float = 0
    ready: float | None = None
    ended: float = 0
    sandbox: int = 1
    step: int = 0
    answer_due: float | None = None
    evictions: int = 0
    """Since its last action."""
    is_failed: bool = False


@dataclass(frozen=True)
class RunContext:
    clock: VirtualClock
    inputs: Inputs
    settings: HostSettings
    pulls: int
    """How many images a host pulls at once."""
    on_beat: Callable[[str, e.Heartbeat], None]
    on_images: Callable[[str, dict[str, list[str]]], None]
    on_end: Callable[[RolloutProgress], None]
    on_loss: Callable[[RolloutProgress, Cause], None]


class SimulatedHost:
    def __init__(self, name: str, hardware: Hardware, beat: e.Heartbeat, context: RunContext) -> None:
        inputs = context.inputs
        self.context = context
        self.cpus = SharedResource(context.clock, hardware.cpus, min(inputs.burst_cpus, inputs.declared_cpus))
        self.sandboxes: dict[SimulatedSandbox, None] = {}
        self._name, self._beat = name, beat
        self._link = SharedResource(context.clock, hardware.mbps / 8, hardware.mbps / 8)
        self._images: dict[str, list[str]] = {}
        self._awaited: dict[str, list[Callback]] = {}
        self._unpulled: deque[str] = deque()
        self._available_mb: float = hardware.memory_mb - SYSTEM_MB
        self._calm_from = 0.0
        self._is_draining = self._is_gone = False
        context.on_beat(name, beat)

    def open(self, progress: RolloutProgress) -> None:
        sandbox = SimulatedSandbox(self, progress)
        self.sandboxes[sandbox] = None
        sandbox.go_on()

    def fetch(self, image: str, then: Callback) -> None:
        if image in self._images:
            self.context.clock.after(0, then)
            return
        if image not in self._awaited:
            self._unpulled.append(image)
        self._awaited.setdefault(image, []).append(then)
        self._pull_next()

    def drain(self, seconds: float) -> None:
        self._is_draining = True
        self._tell_state()
        self.context.clock.after(seconds, self._vacate)

    def vanish(self) -> None:
        self._is_gone = True
        self._vacate()

    def change_memory(self, change_mb: float) -> None:
        self._available_mb -= change_mb
        if self.context.settings.memory_overcommit > 1:
            self._guard(has_grown=change_mb > 0)

    def _pull_next(self) -> None:
        if self._unpulled and len(self._awaited) - len(self._unpulled) < self.context.pulls:
            image = self._unpulled.popleft()
            self._link.use(self._download_mb(image), partial(self._hold, image))

    def _download_mb(self, image: str) -> float:
        inputs = self.context.inputs
        if inputs.next_image_mb is not None and family_of(image) in map(family_of, self._images):
            return inputs.next_image_mb
        return inputs.image_mb

    def _hold(self, image: str) -> None:
        if self._is_gone:
            return
        self._images[image] = [image]
        self.context.on_images(self._name, dict(self._images))
        for then in self._awaited.pop(image):
            then()
        self._pull_next()

    def _vacate(self) -> None:
        for sandbox in list(self.sandboxes):
            sandbox.lose(Cause.HOST_STOPPED)

    def _guard(self, has_grown: bool) -> None:
        """The rule of the real host's `_watch_memory`."""
        clock, reserve = self.context.clock, self.context.settings.reserved_memory_mb
        while has_grown and self._available_mb < reserve and len(self.sandboxes) > 1:
            self._calm_from = clock.now + CROWDED_SECONDS
            clock.after(CROWDED_SECONDS, self._tell_state)
            next(reversed(self.sandboxes)).lose(Cause.HOST_CROWDED)
        self._tell_state()

    def _tell_state(self) -> None:
        context = self.context
        is_short = self._available_mb < 2 * context.settings.reserved_memory_mb or context.clock.now < self._calm_from
        state = "draining" if self._is_draining else "crowded" if is_short and self.sandboxes else "up"
        if state != self._beat.state and not self._is_gone:
            self._beat = self._beat.model_copy(update={"state": state})
            context.on_beat(self._name, self._beat)


class SimulatedSandbox:
    def __init__(self, host: SimulatedHost, progress: RolloutProgress) -> None:
        self._host, self._progress = host, progress
        self._memory_mb = 0.0
        self._life = self._live()

    def go_on(self) -> None:
        if self in self._host.sandboxes:
            self._hold(next(self._life))

    def lose(self, cause: Cause) -> None:
        self._close()
        self._host.context.on_loss(self._progress, cause)

    def _live(self) -> Iterator[float]:
        """Each turn starts something that will call `go_on`, and yields the memory that is held meanwhile."""
        host, progress, profile = self._host, self._progress, self._progress.profile
        clock = host.context.clock
        host.fetch(profile.image, self.go_on)
        yield 0
        clock.after(host.context.inputs.open_seconds, self.go_on)
        yield 0

        if progress.ready is None:
            progress.ready = clock.now
        if progress.step:  # A rebuild: the recorded actions run again, and the model is not asked.
            host.cpus.use(sum(step.cpu_seconds for step in profile.steps[: progress.step]), self.go_on)
            yield profile.burst_mb

        for step in profile.steps[progress.step :]:
            if progress.answer_due is None:
                progress.answer_due = clock.now + step.model_seconds
            clock.after(progress.answer_due - clock.now, self.go_on)
            yield profile.resting_mb
            host.cpus.use(step.cpu_seconds, self.go_on)
            yield profile.burst_mb
            progress.step, progress.answer_due, progress.evictions = progress.step + 1, None, 0

        self._close()
        host.context.on_end(progress)
        yield 0

    def _hold(self, memory_mb: float) -> None:
        memory_mb = min(memory_mb, self._host.context.inputs.declared_memory_mb)
        change, self._memory_mb = memory_mb - self._memory_mb, memory_mb
        self._host.change_memory(change)

    def _close(self) -> None:
        del self._host.sandboxes[self]
        self._host.cpus.leave(self.go_on)
        self._hold(0)
