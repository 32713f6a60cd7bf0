"""The events on `heartbeats`."""

from typing import Literal

from megaflow.schemas.base import Price, SandboxKind
from megaflow.schemas.events.base import Payload
from megaflow.schemas.machines import Mode, Size
from megaflow.schemas.sandbox_kinds import Kind, announced

Role = Literal["scheduler", "agent", "host", "gateway", "fleet"]


class Heartbeat(Payload):
    """The worker that is its subject is alive, or has just stopped."""

    type = "worker.heartbeat"
    roles: list[str] = []
    state: str = "up"
    """Or `draining`, `stopped`, `sick` for a host whose engine does not answer, or `crowded` if short of memory."""
    kind: SandboxKind | None = None
    """A host's kind of sandbox."""
    capabilities: list[str] | None = None
    """What that kind can do. Left out, `docker` has `images` and `push`, and any other kind has none."""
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
    fleet_capabilities: list[str] | None = None
    """As `capabilities`, for `fleet_kind`."""
    engines: dict[str, str] | None = None
    """A gateway's engine for each model. That of `*` serves any other."""

    @property
    def sandbox_kind(self) -> Kind | None:
        return announced(self.kind, self.capabilities)

    @property
    def fleet_sandbox_kind(self) -> Kind | None:
        return announced(self.fleet_kind, self.fleet_capabilities)


class HostStocked(Payload):
    """What the host that is its subject can start without a download."""

    type = "host.stocked"
    images: dict[str, list[str]]
    """The layers of each image that the host holds."""
