"""The events on `dead-letters`."""

from megaflow.schemas.events.base import Payload


class DeadLetter(Payload):
    """A message that a worker could not read or handle: its place, the reason and its start."""

    type = "message.rejected"
    topic: str
    partition: int
    offset: int
    key: str
    reason: str
    excerpt: str
    blob: str
    """The key of the whole message in the blob store."""


class MessageResent(Payload):
    """The dead letter whose id is its subject was sent to its topic again."""

    type = "message.resent"
