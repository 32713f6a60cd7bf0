"""Which weights a feed starts from, so that one experiment never samples from another's. It has no I/O."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.weights import INITIAL

StartFrom = Literal["initial", "live"]

CHOICES = "call restore_weights first, or give start_from='initial' (the engine's own) or start_from='live'"


@dataclass(eq=False)
class OpenFeed:
    run: str
    model: str
    has_rollouts: bool
    is_open: bool = True


class Publication(NamedTuple):
    """A connection's latest for one model."""

    rank: tuple[int, int]
    feed: OpenFeed | None
    """The one that was open then."""


def reset_for(
    feed: OpenFeed,
    history: WeightHistory,
    own: Publication | None,
    start_from: StartFrom | None,
    is_resuming: bool,
) -> e.WeightsUpdated | None:
    """The update back to the engine's initial weights, if one is needed. Raise `BadInput` if there is no telling."""
    newest = history.newest
    if start_from == "live":
        return None
    if start_from == "initial" and not is_resuming:
        return _reset(feed, history)

    own = own if own and newest and own.rank == newest.rank else None
    if newest is None or (own and (own.feed is None or own.feed.is_open)):
        return None
    whose = f"of the run {newest.run!r}" if newest.run else "that no feed's trainer published"
    problem = f"{feed.model!r} serves version {newest.version}, {whose}"
    if is_resuming:
        if newest.run not in (None, feed.run):
            raise BadInput(f"{problem}: call restore_weights with the checkpoint that holds the cursor")
        return None
    if newest.run is None and newest.version == 0:
        return None
    if newest.run is None or (own and newest.path != INITIAL):  # It may be a new experiment, or the last one's sequel.
        raise BadInput(f"{problem}, which may be another experiment's: {CHOICES}")
    return _reset(feed, history)


def of_feed(update: e.WeightsUpdated, feed: OpenFeed, history: WeightHistory) -> e.WeightsUpdated:
    """A run that has sampled nothing cannot be going back, so its new generation abandons no other run's weights."""
    newest, restored = history.newest, update.restored
    if newest and update.generation > newest.generation and not feed.has_rollouts:
        restored = max([newest.version, *history.restored.values()])
    return update.model_copy(update={"run": feed.run, "restored": restored})


def _reset(feed: OpenFeed, history: WeightHistory) -> e.WeightsUpdated:
    return e.WeightsUpdated(model=feed.model, path=INITIAL, generation=history.generation + 1, version=0)
