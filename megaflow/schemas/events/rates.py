"""The events on `rates`."""

from megaflow.schemas.events.base import Payload


class RateBooked(Payload):
    """A gateway takes a call's share of its model's rate limits."""

    type = "rate.booked"
    earliest: float
    """In Unix time. No sooner than its writer knew the model to be free, so a reader needs few earlier records."""
    request_seconds: float
    token_seconds: float


class RateSettled(Payload):
    """Corrects a booking by the tokens that its call really used."""

    type = "rate.settled"
    at: float
    token_seconds: float
