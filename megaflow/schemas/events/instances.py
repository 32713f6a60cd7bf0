"""The events on `instances`."""

from megaflow.schemas.base import Price
from megaflow.schemas.events.base import Payload
from megaflow.schemas.machines import Mode, Offer, Order


class LaunchOrdered(Payload, Order):
    """The fleet is about to ask the cloud for instances."""

    type = "launch.ordered"
    at: float = 0
    """In Unix time, as every `at` on this topic is."""
    after: str = ""
    """The token of the order before it. It counts only if its writer was right about that."""


class LaunchAnswered(Payload):
    """The outcome of the order whose token is its subject. Fewer instances than were ordered means no more stock."""

    type = "launch.answered"
    at: float
    instances: list[str] = []
    refusal: str | None = None
    """Why the cloud will not take such an order, whatever its stock."""


class LeasesExtended(Payload):
    """The cloud will not destroy these instances by itself before `release_at`."""

    type = "leases.extended"
    instances: list[str]
    release_at: float


class InstanceAdopted(Payload):
    """The instance that is its subject has the deployment's label, though no answered order names it."""

    type = "instance.adopted"
    at: float
    offer: Offer
    mode: Mode
    created: float
    release_at: float | None


class InstanceJoined(Payload):
    """The host of the instance that is its subject has been heard, and works."""

    type = "instance.joined"


class InstanceFailed(Payload):
    """The instance that is its subject has no working host, and will be destroyed."""

    type = "instance.failed"
    at: float
    detail: str


class InstanceChanged(Payload):
    """The cloud's word on the instance that is its subject, which may be late, repeated or another deployment's."""

    type = "instance.changed"
    state: str
    """`pending`, `running`, `stopped` or `gone`."""


class InstanceWarned(Payload):
    """The cloud will take back the spot instance that is its subject."""

    type = "instance.warned"
    deadline: float
    """In Unix time."""


class InstanceBilled(Payload):
    """The instance that is its subject is gone. Of several for one instance, the first counts."""

    type = "instance.billed"
    offer: Offer
    mode: Mode
    created: float
    ended: float
    price: Price | None
    """Dollars an hour."""
