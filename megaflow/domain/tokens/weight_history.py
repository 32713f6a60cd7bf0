"""What `control` says of a model's weights, as a pure fold."""

from collections import defaultdict
from dataclasses import dataclass, field

from megaflow.schemas import events as e
from megaflow.schemas.weights import Weights


@dataclass
class WeightHistory:
    live: e.WeightsLive | None = None
    """No replica may serve anything older. It holds all that must outlast the topic's compaction."""
    pending: dict[int, e.WeightsUpdated] = field(default_factory=dict)
    """Updates that have no answer yet, by offset."""
    restored: dict[int, int] = field(default_factory=dict)
    """For each generation, the version that it went on from."""
    runs: defaultdict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each generation, the feeds whose trainers published in it."""
    revoked: set[str] = field(default_factory=set)
    """Loads that were taken over. A gateway that had frozen in one may yet write its label."""
    is_overwritten: bool = False
    """Such a gateway wrote an older `weights.live` last, and that is the one that compaction would keep."""
    _seen: set[tuple[str, tuple[int, int]]] = field(default_factory=set)

    @property
    def newest(self) -> e.WeightsLive | e.WeightsUpdated | None:
        """What serves, or will once every update has its answer."""
        known: list[e.WeightsLive | e.WeightsUpdated | None] = [self.live, *self.pending.values()]
        return max(filter(None, known), key=lambda it: it.rank, default=None)

    @property
    def generation(self) -> int:
        return self.newest.generation if self.newest else 0

    def apply(self, data: e.Payload, offset: int, event_id: str = "") -> None:
        match data:
            case e.WeightsUpdated() if not (event_id and (event_id, data.rank) in self._seen):
                self._seen.add((event_id, data.rank))
                self.pending[offset] = data
                if data.generation > (self.live.generation if self.live else 0):
                    start = data.version if data.restored is None else data.restored
                    self.restored[data.generation] = min(start, self.restored.get(data.generation, start))
            case e.WeightsFailed():
                self.pending.pop(data.update, None)
            case e.WeightsRevoked():
                self.revoked.add(data.load)
            case e.WeightsLive():
                live = self.live
                self.is_overwritten = bool(live and data.rank <= live.rank and data.update != live.update)
                if not self.is_overwritten:
                    self.live = data
                    self.restored |= data.branches
                    for generation, runs in [*data.runs.items(), (data.generation, [data.run] if data.run else [])]:
                        self.runs[generation].update(runs)
                    answered = data.update, data.confirms
                    self.pending = {
                        at: it for at, it in self.pending.items() if it.rank >= data.rank and at not in answered
                    }

    def is_abandoned(self, weights: Weights, run: str | None = None) -> bool:
        """Whether a trainer has since gone back to a checkpoint from before these.

        Given the run that they sampled for, a trainer that is known to be another experiment's does not count.
        """
        branches = self.live.branches if self.live else {}
        back = [later for later, start in branches.items() if later > weights.generation and start < weights.version]
        if run and (owners := self.runs.get(weights.generation)):
            return any(not self.runs.get(later) or self.runs[later] & {run, *owners} for later in back)
        return bool(back)
