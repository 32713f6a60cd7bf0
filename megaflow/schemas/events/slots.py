"""The events on `slots`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from megaflow.schemas.base import Data, Name, Price, SandboxKind
from megaflow.schemas.events.base import Fault, Payload
from megaflow.schemas.machines import Mode, Size
from megaflow.schemas.rollouts import Identity


class HeadMoved(Payload):
    """A queue's head passed `offset`. It counts only if its writer was right about the other fields."""

    queue: str
    offset: int
    position: int
    """Where the head was."""
    resumptions: int = 0
    """How many pauses had ended. A request that was skipped for a pause that has since ended would be lost."""


class SlotTaken(HeadMoved):
    """The scheduler lets the request at `offset` of a queue start. The first of each `number` counts."""

    type = "slot.taken"
    number: int
    limit: int
    total: int | None = None
    """The limit of all queues together."""
    run: str
    identity: Identity | None = None


class SlotFreed(Payload):
    """The rollout has ended, and no longer counts towards its queue's limit."""

    type = "slot.freed"
    number: int
    task: str = ""
    cause: str | None = Field(default=None, max_length=100)
    """Why the rollout failed, if it did."""
    error: str | None = None
    cost: Price = 0
    """Dollars for its tokens and its sandboxes, which count towards its queue's quota."""


class RequestsSkipped(HeadMoved):
    """The queue's head passed requests that need no slot: junk, repeats, and cancelled or paused ones."""

    type = "requests.skipped"


class RequestsLost(Payload):
    """The broker deleted requests of this queue that had not started. They get no result unless they are sent again."""

    type = "requests.lost"
    queue: str


class EnvRequested(Payload):
    """The rollout waits for a host with room for this sandbox."""

    type = "env.requested"
    sandbox: int
    kind: SandboxKind | None = None
    """Given if only this kind of sandbox will do."""
    needs: list[str] = []
    """The capabilities that its kind must have, such as `images` and `push`."""
    size: Size = Size()
    images: list[str] = []
    mode: Mode = "persistent"
    is_crowded_out: bool = False
    """It replaces a sandbox that was given up because its host ran short of memory."""


class EnvPlaced(Payload):
    """The scheduler chose the sandbox's host. It is written to `slots`, and once read back, to `rollouts`."""

    type = "env.placed"
    sandbox: int
    host: str
    instance: str | None = None
    """Given when the fleet rents the host."""
    price: Price | None = None
    """Dollars an hour for the sandbox's share of the host."""


class InstanceRetired(Payload):
    """Nothing more is placed on the instance that is its subject. It counts only if that is empty, or if forced."""

    type = "instance.retired"
    is_forced: bool = False


class InstanceForgotten(Payload):
    """The instance that is its subject no longer exists, and its host is no longer heard."""

    type = "instance.forgotten"


class Quota(Data):
    concurrency: int | None = Field(default=None, ge=0, le=10**7)
    """In place of the limit in the scheduler's settings."""
    spend: Price | None = None
    """Dollars, counted from the queue's start or from the last `resets_spent`."""


class QuotaSet(Payload, Quota):
    """It replaces the queue's quota. With no queue, its concurrency is that of all queues together."""

    type = "quota.set"
    queue: Name | None = None
    resets_spent: bool = False
    keeps: list[Literal["concurrency", "spend"]] = []
    """The limits of the queue that stay as they are, whatever this event gives for them."""


class CancelRequested(Payload):
    """Cancels what runs and what is queued, of either a run or a rollout. Later requests are not affected."""

    type = "cancel.requested"
    run: Name | None = None
    rollout: Name | None = None

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if (self.run is None) == (self.rollout is None):
            raise ValueError("give either run or rollout")
        return self


class CancelAccepted(Payload):
    """The scheduler fixes which requests a cancellation reaches."""

    type = "cancel.accepted"
    sweep: int
    """The offset of the `cancel.requested`."""
    until: dict[str, int]
    """Each queue's end. Later requests are not cancelled."""


class SweepFinished(Payload):
    """Every waiting request that a cancellation or a resumption concerns has been seen to."""

    type = "sweep.finished"
    sweep: int


class RunPaused(Fault):
    """The run starts no more rollouts, and other runs pass it."""

    type = "run.paused"
    run: Name


class RunResumed(Payload):
    """Ends a pause. The run's waiting requests go to the back of their queue."""

    type = "run.resumed"
    run: Name
