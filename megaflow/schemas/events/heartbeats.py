"""The events on `heartbeats`."""

from typing import Literal

from megaflow.schemas.base import Price, SandboxKind
from megaflow.schemas.events.base import Payload
from megaflow.schemas.machines import Mode, Size

Role = Literal["scheduler", "agent", "host", "gateway", "fleet"]


class Heartbeat(Payload):
    """The worker that is its subject is alive, or has just stopped."""

    type = "worker.heartbeat"
    roles: list[str] = []
    state: str = "up"
    """Or `draining`, `stopped`, `sick` for a host whose engine does not answer, or `crowded` if short of memory."""
    kind: SandboxKind | None = None
    """A host's kind of sandbox."""
    capacity: int = 0
    """How many sandboxes a host holds at once."""
    free: int = 0
    room: Size | None = None
    """What a host's sandboxes may take together. Without it, only `capacity` limits them."""
    instance: str | None = None
    mode: Mode = "persistent"
    price: Price | None = None
    """Dollars an hour for the whole host."""
    shapes: list[Size] = []
    """The room of each type of instance that a fleet worker can launch."""
    fleet_kind: SandboxKind | None = None
    """The kind of sandbox on those instances, if it knows."""
    engines: dict[str, str] | None = None
    """A gateway's engine for each model. That of `*` serves any other."""


class HostStocked(Payload):
    """What the host that is its subject can start without a download."""

    type = "host.stocked"
    images: dict[str, list[str]]
    """The layers of each image that the host holds."""
