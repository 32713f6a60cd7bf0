"""The consumer loop: one task for each partition that a group member owns, and commits that never pass live work."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from megaflow.bus import Bus, Commit, Membership
from megaflow.bus.backoff import persist
from megaflow.schemas.errors import Outage

COMMIT_INTERVAL = 1.0


class Window:
    """The unfinished work of a partition. Work ends in any order, and a commit may pass only what has ended."""

    def __init__(self, position: int) -> None:
        self.position = position
        """The next offset to read."""
        self._starts: OrderedDict[str, int] = OrderedDict()

    def open(self, key: str, offset: int) -> None:
        self._starts.setdefault(key, offset)

    def close(self, key: str) -> None:
        del self._starts[key]

    @property
    def lowest_unfinished(self) -> int:
        return next(iter(self._starts.values()), self.position)


@dataclass
class Claim:
    partition: int
    place: Commit
    """Where the next owner should start. It begins as the group's commit, and the owner moves it on."""
    end: int
    """The partition's end when it was claimed. The owner reads that far before it acts."""
    position: int = 0
    """The next offset that the owner will read, which it keeps up for whoever watches its lag."""


Owner = Callable[[Claim], Awaitable[None]]


async def consume(bus: Bus, group: str, topic: str, own: Owner, held: dict[int, Claim] | None = None) -> None:
    """Run `own` for each partition while it is ours. One that a rebalance hands straight back is not disturbed.

    `held` is kept filled with the claims that are ours.
    """
    claims = {} if held is None else held
    owners: dict[int, asyncio.Task[None]] = {}

    async def claim(partition: int) -> None:
        committed = (await persist(bus.committed, group, topic)).get(partition, Commit(0))
        start, end = (await persist(bus.spans, topic))[partition]
        # A commit past the end is from before the partition lost its tail, and would pass over what comes next.
        place = committed._replace(offset=max(committed.offset, start)) if committed.offset <= end else Commit(start)
        claims[partition] = Claim(partition, place, end, place.offset)
        await own(claims[partition])

    async with bus.join(group, topic) as membership, asyncio.TaskGroup() as tasks:
        tasks.create_task(_keep_committing(membership, claims))
        async with aclosing(membership.assignments()) as assignments:
            async for partitions in assignments:
                for lost in owners.keys() - partitions:
                    owners.pop(lost).cancel()
                    claims.pop(lost, None)
                for gained in sorted(partitions - owners.keys()):
                    owners[gained] = tasks.create_task(claim(gained))


async def _keep_committing(membership: Membership, claims: dict[int, Claim]) -> None:
    """A commit only shortens the next owner's read, so one that fails is left to the next."""

    async def commit() -> None:
        with suppress(Outage):
            if claims:
                await membership.commit({partition: claim.place for partition, claim in claims.items()})

    try:
        while True:
            await asyncio.sleep(COMMIT_INTERVAL)
            await commit()
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(commit(), COMMIT_INTERVAL)
