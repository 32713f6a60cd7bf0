"""One simulated run: the real ledger, admission, placement and prefetching, over modelled hosts."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

from megaflow.domain.rollout.fold import OTHER_TRIES
from megaflow.domain.scheduling.admission import Backlog, admit
from megaflow.domain.scheduling.image_locality import ImageLocality
from megaflow.domain.scheduling.ledger import Entry, Ledger
from megaflow.domain.scheduling.placement import place
from megaflow.domain.scheduling.prefetch import Prefetcher
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from megaflow.schemas.files import Files
from megaflow.schemas.rollouts import Cause, Request
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Task, Verifier
from megaflow.schemas.topics import DEFAULT_QUEUE
from megaflow.simulator.clock import VirtualClock
from megaflow.simulator.hosts import Hardware, RolloutProgress, RunContext, SimulatedHost
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.workload import Profile


class SimulatedRun:
    def __init__(
        self, inputs: Inputs, settings: Settings, profiles: Sequence[Profile], knows_images: bool = True
    ) -> None:
        self.clock, self.ledger = VirtualClock(), Ledger()
        self.beats: dict[str, e.Heartbeat] = {}
        self.hosts: dict[str, SimulatedHost] = {}
        self.ended: list[RolloutProgress] = []
        self.losses: Counter[Cause] = Counter()
        self.changes = 0
        """It rises with everything that the scheduler or the fleet could act on."""

        requests = _requests(inputs, settings, profiles)
        self.waiting = deque(enumerate(requests))
        self._rollouts = {
            it.rollout_id: RolloutProgress(it.rollout_id, profile)
            for it, profile in zip(requests, profiles, strict=True)
        }
        self._wanted = e.EnvRequested(sandbox=1, kind="docker", size=inputs.environment.size, mode=settings.mode)
        self._settings, self._knows_images = settings, knows_images
        self._locality, self._prefetcher = ImageLocality(), Prefetcher()
        self._scheduled = -1
        self._context = RunContext(
            self.clock,
            inputs,
            settings.host,
            settings.images.concurrent_pulls,
            on_beat=self._hear,
            on_images=self._locality.update,
            on_end=self._end,
            on_loss=self._lose,
        )

    @property
    def is_done(self) -> bool:
        return len(self.ended) == len(self._rollouts)

    def add_host(self, name: str, hardware: Hardware, beat: e.Heartbeat) -> None:
        self.hosts[name] = SimulatedHost(name, hardware, beat, self._context)

    def remove_host(self, name: str) -> None:
        if host := self.hosts.pop(name, None):
            host.vanish()
            del self.beats[name]
            self._locality.update(name, {})

    def record(self, entries: Iterable[Entry]) -> list[str]:
        """Fold them into the ledger, and return the rollouts that it has news for."""
        news = []
        for subject, data in entries:
            news += self.ledger.apply(Event("", "", subject, "", data), self.ledger.offset)
            self.ledger.offset += 1
            self.changes += 1
        return news

    def schedule(self) -> None:
        """A turn of the scheduler."""
        if self._scheduled == self.changes:
            return
        self._scheduled = self.changes
        self._admit()
        for rollout in self.record(place(self.ledger, self.beats, self._locality)):
            self.hosts[self.ledger.slots[rollout].host or ""].open(self._rollouts[rollout])
        if self._knows_images:
            coming = (request for _, request in self.waiting)
            for host, command in self._prefetcher.choose(self.ledger, self.beats, self._locality, coming):
                self.hosts[host].fetch(command.environment.image_keys[0], lambda: None)

    def _admit(self) -> None:
        backlog = Backlog(DEFAULT_QUEUE, self._settings.concurrency, self.waiting)
        for rollout in self.record(admit(self.ledger, [backlog], self._settings.pause_after)):
            self.waiting.popleft()
            self._rollouts[rollout].admitted = self.clock.now
            self._ask(self._rollouts[rollout])

    def _ask(self, progress: RolloutProgress) -> None:
        images = [progress.profile.image] if self._knows_images else []
        own = {"sandbox": progress.sandbox, "images": images, "is_crowded_out": progress.evictions > 0}
        self.record([(progress.id, self._wanted.model_copy(update=own))])

    def _hear(self, host: str, beat: e.Heartbeat) -> None:
        self.beats[host] = beat
        self.changes += 1

    def _end(self, progress: RolloutProgress) -> None:
        progress.ended = self.clock.now
        self.ended.append(progress)
        self.record([(progress.id, e.SlotFreed(number=self.ledger.slots[progress.id].number))])

    def _lose(self, progress: RolloutProgress, cause: Cause) -> None:
        self.losses[cause] += 1
        progress.sandbox += 1
        progress.evictions += cause == Cause.HOST_CROWDED
        progress.is_failed = progress.evictions >= OTHER_TRIES
        if progress.is_failed:
            self._end(progress)
        else:
            self._ask(progress)


def _requests(inputs: Inputs, settings: Settings, profiles: Sequence[Profile]) -> list[Request]:
    verifier = Verifier(files=Files(text={"test.sh": ""}))

    def task(image: str) -> Task:
        environment = inputs.environment.model_copy(update={"image": image})
        return Task(name=image, instruction="-", environment=environment, verifier=verifier)

    tasks = {image: task(image) for image in {profile.image for profile in profiles}}
    return [
        Request(run="simulated", task=tasks[profile.image], sample=number, agent="bash", mode=settings.mode)
        for number, profile in enumerate(profiles)
    ]
