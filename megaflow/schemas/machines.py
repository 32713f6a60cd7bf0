"""The room that sandboxes take and hosts have, and the instances that a cloud rents out."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from pydantic import Field

from megaflow.schemas.base import Data

Mode = Literal["persistent", "ephemeral"]
"""Whether a rollout shares a warm host, or gets a new instance that is destroyed after it."""

UNLIMITED = 2**50
MOST_SANDBOXES = 1000
"""On a host that only size limits."""
MAX_AMOUNT = 100
"""The most instances in one order."""


class Size(Data):
    millicpus: int = 0
    """Whole numbers, so that adding and taking away leaves no remainder."""
    memory_mb: int = 0
    disk_mb: int = 0
    real_memory_mb: int | None = None
    """Of a room whose memory is overcommitted. No one sandbox gets more, as moving others away could not save it."""

    def __add__(self, other: "Size") -> "Size":
        return Size(
            millicpus=self.millicpus + other.millicpus,
            memory_mb=self.memory_mb + other.memory_mb,
            disk_mb=self.disk_mb + other.disk_mb,
        )

    def __sub__(self, other: "Size") -> "Size":
        return Size(
            millicpus=self.millicpus - other.millicpus,
            memory_mb=self.memory_mb - other.memory_mb,
            disk_mb=self.disk_mb - other.disk_mb,
            real_memory_mb=self.real_memory_mb,
        )

    def __str__(self) -> str:
        return f"{self.millicpus / 1000:g} CPUs, {self.memory_mb} MB of memory and {self.disk_mb} MB of disk"

    @classmethod
    def sum(cls, sizes: Iterable["Size"]) -> "Size":
        return sum(sizes, cls())

    def fits(self, room: "Size") -> bool:
        memory_mb = min(room.memory_mb, room.real_memory_mb or UNLIMITED)
        return self.millicpus <= room.millicpus and self.memory_mb <= memory_mb and self.disk_mb <= room.disk_mb

    def share_of(self, room: Self) -> float:
        """Of the resource that it takes most of."""
        pairs = (self.millicpus, room.millicpus), (self.memory_mb, room.memory_mb), (self.disk_mb, room.disk_mb)
        return max(part / max(whole, 1) for part, whole in pairs)


class Offer(Data):
    """One way to rent an instance. When its stock runs out, the fleet tries the next."""

    instance_type: str
    zone: str
    is_spot: bool = False


class Order(Data):
    """A launch. Repeating it with the same `token` launches nothing more."""

    token: str = Field(pattern=r"^[A-Za-z0-9-]{1,64}$")
    offer: Offer
    amount: int = Field(ge=1)
    mode: Mode = "persistent"
    release_at: float
    """In Unix time: when the cloud itself destroys them, unless that is put off."""


class Instance(NamedTuple):
    id: str
    token: str
    """That of the order that launched it."""
    offer: Offer
    mode: Mode
    state: Literal["pending", "running", "stopped"]
    created: float
    release_at: float | None
