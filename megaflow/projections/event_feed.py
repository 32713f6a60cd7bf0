"""The selected events of all topics as one feed."""

import asyncio
import heapq
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from datetime import UTC, datetime

from megaflow.bus import Record, Span
from megaflow.bus.stream import STANDING_TOPICS, Stream
from megaflow.projections.selection import EventSelection
from megaflow.projections.times import moment
from megaflow.schemas import topics
from megaflow.schemas.envelope import Event

DISCOVERY_INTERVAL = 1.0
AT_ONCE = datetime.min.replace(tzinfo=UTC)

Spans = dict[tuple[str, int], Span]


async def spans(stream: Stream, selection: EventSelection) -> Spans:
    """Of the partitions that can hold what is selected."""
    found: Spans = {}
    for name in filter(selection.reads, dict.fromkeys([*await _queues(stream), *(it.name for it in STANDING_TOPICS)])):
        partitions = await stream.spans(name)
        if selection.rollout and name in (topics.ROLLOUTS, topics.RESULTS):
            own = await stream.bus.partition(name, selection.rollout)
            partitions = {own: partitions[own]}
        found |= {(name, partition): span for partition, span in partitions.items()}
    return found


async def merged(
    stream: Stream, within: Spans, selection: EventSelection
) -> AsyncGenerator[tuple[Record, Event], None]:
    """In each partition's own order, and between partitions by the events' times."""
    await selection.learn_members(stream)
    async with AsyncExitStack() as stack:
        readers = [
            await stack.enter_async_context(aclosing(stream.read(*place, span, selection.may_hold)))
            for place, span in within.items()
        ]
        heads: list[tuple[datetime, int, Record, Event]] = []

        async def pull(index: int) -> None:
            async for record, event, _ in readers[index]:
                if event and selection.holds(event):
                    heapq.heappush(heads, (moment(event.time) or AT_ONCE, index, record, event))
                    return

        await asyncio.gather(*map(pull, range(len(readers))))
        while heads:
            _, index, record, event = heapq.heappop(heads)
            yield record, event
            await pull(index)


async def tail(
    stream: Stream, after: Spans, selection: EventSelection, receive: Callable[[Record, Event], None]
) -> None:
    """Hand on each later event as it arrives, from queues that are yet to be made too."""

    async def follow(topic: str, partition: int) -> None:
        offset = after[topic, partition].end if (topic, partition) in after else 0
        async with aclosing(stream.bus.follow(topic, partition, offset)) as batches:
            async for batch in batches:
                arrival = datetime.now(UTC)
                await selection.learn_members(stream)
                for record in filter(selection.may_hold, batch):
                    event = (await stream.open(record)).event
                    if event and selection.holds(event, arrival):
                        receive(record, event)

    followed: set[tuple[str, int]] = set()
    async with asyncio.TaskGroup() as tasks:
        while True:
            places = after.keys() | {(name, 0) for name in await _queues(stream) if selection.reads(name)}
            for place in places - followed:
                tasks.create_task(follow(*place))
            followed |= places
            await asyncio.sleep(DISCOVERY_INTERVAL)


async def _queues(stream: Stream) -> list[str]:
    return [topics.requests(queue) for queue in await stream.queues()]
