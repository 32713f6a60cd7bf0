"""What the events of all topics have in common."""

from typing import ClassVar, Self

from pydantic import Field

from megaflow.schemas.base import Data

PAYLOADS: dict[str, type["Payload"]] = {}


class Payload(Data):
    """The `data` of an event. Naming a `type` registers it."""

    type: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "type" in vars(cls):
            PAYLOADS[cls.type] = cls

    def abridged(self) -> Self | None:
        """What a reader gets if it cannot fetch a large event's data. Without it, a rollout could be left unended."""
        request = getattr(self, "request", None)
        return self.model_copy(update={"request": request.stand_in()}) if request else None


class Fault(Payload):
    cause: str = Field(max_length=100)
    """A `Cause`. It is read as text so that a newer worker may add one."""
    detail: str = ""
