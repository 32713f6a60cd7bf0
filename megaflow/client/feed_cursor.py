"""The order in which a feed takes up its groups, and a trainer's place in that order."""

from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from megaflow.schemas.base import Data, Name
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.rollouts import digest

KEY_PREFIX = "epoch-"

Number = Annotated[int, Field(ge=0, le=10**15, strict=True)]


class GroupPlace(NamedTuple):
    """Which group, within its run."""

    task: str
    key: str


class GroupOrder:
    """Each epoch has every task once. Hashes shuffle it, since Python does not promise to keep its own shuffle."""

    def __init__(self, tasks: Collection[str], seed: int) -> None:
        self.tasks = sorted(tasks)
        self.seed = seed
        self.digest = digest(self.tasks)
        self._shuffled = lru_cache(4)(lambda epoch: sorted(tasks, key=lambda task: digest([seed, epoch, task])))

    def epoch(self, epoch: int) -> list[str]:
        return self._shuffled(epoch)

    def __getitem__(self, number: int) -> GroupPlace:
        epoch, index = divmod(number, len(self.tasks))
        return GroupPlace(self._shuffled(epoch)[index], f"{KEY_PREFIX}{epoch}")


class FeedCursor(Data):
    """It covers the groups that are numbered below `end`, but for those that are `owed`."""

    run: Name
    tasks: str
    """A hash of their names."""
    seed: int
    end: Number
    owed: list[Number]

    @classmethod
    def first(cls, run: str, order: GroupOrder) -> Self:
        return cls(run=run, tasks=order.digest, seed=order.seed, end=0, owed=[])

    @classmethod
    def parse(cls, text: str) -> Self:
        with as_bad_input("cursor is not a string that feed.cursor gave"):
            return cls.model_validate_json(text)

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.owed != sorted(set(self.owed)) or any(number >= self.end for number in self.owed):
            raise ValueError("owed must rise, and stay below end")
        return self

    def refuse_other(self, run: str, order: GroupOrder) -> None:
        if self.run != run:
            raise BadInput(f"the cursor is of the run {self.run!r}, and name is {run!r}")
        if self.seed != order.seed:
            raise BadInput(f"the cursor is of seed {self.seed}, and seed is {order.seed}")

    def moved(self, before: GroupOrder, now: GroupOrder) -> Self:
        """The same place among other tasks. Those that are new join in the epoch that is under way."""
        if not self.end:
            return self.first(self.run, now)
        epoch, last = divmod(self.end - 1, len(before.tasks))
        owed: dict[int, set[str]] = {epoch: set(now.tasks) - set(before.tasks)}
        for number in self.owed:
            owed.setdefault(number // len(before.tasks), set()).add(before[number].task)

        reached, size = set(before.epoch(epoch)[: last + 1]), len(now.tasks)
        end = epoch * size + max(
            (index + 1 for index, task in enumerate(now.epoch(epoch)) if task in reached), default=0
        )
        numbers = (
            it * size + index for it in sorted(owed) for index, task in enumerate(now.epoch(it)) if task in owed[it]
        )
        return self.model_copy(update={"tasks": now.digest, "end": end, "owed": [it for it in numbers if it < end]})

    def covers(self, number: int) -> bool:
        return number < self.end and number not in self.owed

    def past(self, numbers: Collection[int]) -> Self:
        end = max(self.end, max(numbers, default=-1) + 1)
        owed = sorted({*self.owed, *range(self.end, end)}.difference(numbers))
        return self.model_copy(update={"end": end, "owed": owed})
