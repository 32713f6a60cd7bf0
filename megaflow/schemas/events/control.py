"""The events on `control`."""

from megaflow.schemas.base import Count, Name
from megaflow.schemas.events.base import Fault, Payload
from megaflow.schemas.weights import Checkpoint, Weights


class WeightsUpdated(Payload, Checkpoint):
    """Asks the gateways to serve a checkpoint. Answered by `weights.live` or `weights.failed`."""

    type = "weights.updated"


class WeightsLoaded(Payload, Weights):
    """One replica has these weights."""

    type = "weights.loaded"
    model: str
    replica: str
    seconds: float


class WeightsLive(Payload, Checkpoint):
    """Every replica that serves has these weights. It also answers lower updates that had no answer."""

    type = "weights.live"
    update: int
    """The offset of the `weights.updated`."""
    replicas: list[str]
    branches: dict[int, int] = {}
    """The version that each later generation went on from. Earlier ones' higher versions are abandoned."""
    runs: dict[int, list[Name]] = {}
    """For each generation, the feeds whose trainers published in it."""
    digest: str | None = None
    """A SHA-256 over the tensors' names, types, shapes and bytes."""
    confirms: int | None = None
    """The offset of a later `weights.updated` that had this version and these same tensors, so nothing was loaded."""


class WeightsRevoked(Payload):
    """A gateway takes over a load that was not finished. A replica whose label names that load may not serve."""

    type = "weights.revoked"
    model: str
    load: str


class WeightsFailed(Fault, Weights):
    """The `weights.updated` at the offset `update` was refused."""

    type = "weights.failed"
    model: str
    update: int


class RateSet(Payload):
    """For the model that is its subject, in place of the limits in the gateways' settings."""

    type = "rate.set"
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
