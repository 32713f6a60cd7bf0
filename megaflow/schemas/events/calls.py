"""The events on `calls`."""

from megaflow.schemas.events.base import Payload
from megaflow.schemas.models import Reply


class CallAnswered(Payload):
    """A call to a gateway that belongs to no rollout."""

    type = "call.answered"
    model: str
    reply: Reply
    seconds: float
