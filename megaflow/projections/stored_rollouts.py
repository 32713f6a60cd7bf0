"""Reading rollouts back from their events, with the fold that their workers use and without joining any group."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing

from megaflow.bus import Span
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Stream
from megaflow.domain.rollout.fold import apply, begin_from, start
from megaflow.domain.rollout.state import RolloutState
from megaflow.schemas.envelope import Event
from megaflow.schemas.events import TrajectoryStored
from megaflow.schemas.topics import RESULTS, ROLLOUTS

Offsets = Mapping[tuple[str, int], int]
"""By topic and partition, where to start reading. One that is left out is read from its start."""
WHOLE: Offsets = {}


def onwards(began: Offsets, topic: str, partition: int, span: Span) -> Span:
    """An offset past the end is from before the topic was made again, and so tells nothing."""
    offset = began.get((topic, partition), 0)
    return Span(offset, span.end) if span.start <= offset <= span.end else span


async def events_of(
    stream: Stream, ids: Collection[str], topic: str = ROLLOUTS, began: Offsets = WHOLE
) -> AsyncGenerator[Event, None]:
    """Each rollout's events in their order, from a topic that is keyed by rollout."""
    spans = await stream.spans(topic)
    for partition in sorted({await persist(stream.bus.partition, topic, rollout) for rollout in ids}):
        span = onwards(began, topic, partition, spans[partition])
        async with aclosing(stream.read(topic, partition, span, lambda it: it.key in ids)) as deliveries:
            async for delivery in deliveries:
                if delivery.event:
                    yield delivery.event


async def results_of(stream: Stream, ids: Iterable[str], began: Offsets = WHOLE) -> dict[str, TrajectoryStored]:
    """Each partition is read only as far as the last of them, if all have ended."""
    by_partition: defaultdict[int, set[str]] = defaultdict(set)
    for rollout in ids:
        by_partition[await persist(stream.bus.partition, RESULTS, rollout)].add(rollout)

    results: dict[str, TrajectoryStored] = {}
    for _, awaited in sorted(by_partition.items()):
        async with aclosing(events_of(stream, awaited, RESULTS, began)) as events:
            async for event in events:
                if isinstance(event.data, TrajectoryStored) and event.subject in awaited:
                    results[event.subject] = event.data
                    awaited.remove(event.subject)
                if not awaited:
                    break
    return results


async def fold_each(events: AsyncIterable[Event]) -> AsyncGenerator[RolloutState, None]:
    """Yield each rollout as it ends, and then those that have not, so that only the unfinished are held."""
    unfinished: dict[str, RolloutState] = {}
    ended: set[str] = set()
    async for event in events:
        rollout = None if event.subject in ended else unfinished.get(event.subject) or start(event)
        if rollout and rollout.id == event.subject:
            unfinished[rollout.id] = rollout
            if apply(rollout, event) and rollout.ending:
                ended.add(rollout.id)
                yield unfinished.pop(rollout.id)
    for rollout in unfinished.values():
        yield rollout


async def state_of(stream: Stream, rollout_id: str, began: Offsets = WHOLE) -> RolloutState | None:
    """None if it has not started. Nothing past its ending is read."""
    async with aclosing(events_of(stream, {rollout_id}, began=began)) as events, aclosing(fold_each(events)) as found:
        return await anext(found, None)


def fold_to_step(events: Sequence[Event], step: int) -> RolloutState | None:
    """One rollout as it stood when that step of its last attempt was over. None if it never stood there."""
    states = enumerate(_states(events), 1)
    counts = [count for count, it in states if it and len(it.steps) == step and not (it.verifier or it.ending)]
    if counts:
        return list(_states(events[: counts[-1]]))[-1]

    first = next(filter(None, _states(events)), None)
    inherited = first.request.origin.steps if first and first.request.origin else []
    if first and 0 <= step < len(inherited):
        begin_from(first, inherited[:step])
        return first
    return None


def _states(events: Iterable[Event]) -> Iterable[RolloutState | None]:
    """The one object, after each event."""
    rollout = None
    for event in events:
        if rollout := rollout or start(event):
            apply(rollout, event)
        yield rollout
