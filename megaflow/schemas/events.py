"""Every event, by topic. The envelope that carries them is in `envelope`."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from megaflow.schemas.actions import Outcome
from megaflow.schemas.base import Count, Data, Name, Price, SandboxKind
from megaflow.schemas.files import Files, Stored
from megaflow.schemas.machines import Mode, Offer, Order, Size
from megaflow.schemas.models import Reply
from megaflow.schemas.programs import Exit, Program, Query
from megaflow.schemas.repositories import Grading, Repository, TestStatus
from megaflow.schemas.rollouts import Identity, Request, Result, Work
from megaflow.schemas.tasks import Environment, Solution, Stage, Verifier
from megaflow.schemas.weights import Checkpoint, Weights

Role = Literal["scheduler", "agent", "host", "gateway", "fleet"]

SOLUTION_SECONDS = 3600
"""How long a reference solution may run when it serves to check a verifier."""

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


# requests.<queue>


class RolloutRequested(Payload, Request):
    """Starts a rollout. Its id follows from `run`, `group`, the task's name, `sample` and `retry`."""

    type = "rollout.requested"

    def abridged(self) -> Self:
        return self.stand_in()


# slots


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


# rollouts


class RolloutAdmitted(Payload):
    """The scheduler gave the request a slot, so the rollout starts."""

    type = "rollout.admitted"
    slot: int
    request: Request


class EnvReady(Payload):
    """The host has opened the sandbox, which took it `seconds`."""

    type = "env.ready"
    sandbox: int
    """Its number within the rollout. Each rebuild and each grader gets a new one."""
    seconds: float
    image: str | None = None
    """With its digest, or its id if no registry has it."""
    build_log: str = ""
    """The end of it, if the image was built for this sandbox."""
    agent_version: str | None = None
    is_warm: bool = False
    """It was opened ahead of need, and `seconds` counts only what was left to do."""


class EnvLost(Fault):
    """The sandbox is gone, or never opened. Whatever its host says of it later is ignored."""

    type = "env.lost"
    sandbox: int
    build_log: str = ""


class ModelRequested(Payload):
    """The agent worker, or the host of a program, wants the model's reply for a step."""

    type = "model.requested"
    attempt: int
    step: int
    sandbox: int | None = None
    stage: int = 0
    query: Query | None = None
    """Given by a host, for a program in that sandbox."""


class ModelResponded(Payload):
    """The model's reply. Of several for one attempt and step, the first counts."""

    type = "model.responded"
    attempt: int
    step: int
    reply: Reply
    seconds: float
    """How long the call that succeeded took, with no back-off or stall in it. It is on the agent's clock."""
    stalled: float = 0
    """The seconds by which the model's server took longer than that."""


class ModelFailed(Fault):
    """The model gave no reply, and will not be asked for this one again."""

    type = "model.failed"
    attempt: int
    step: int


class ActionRequested(Payload):
    """The agent wants a command run in its sandbox."""

    type = "action.requested"
    attempt: int
    step: int
    action: int
    """Which of the step's tool calls this is, from 0."""
    command: str
    timeout: float
    with_solution: bool = False


class ActionExecuted(Payload):
    """The host ran the command. A rebuilt sandbox reports it again, under its own number."""

    type = "action.executed"
    sandbox: int
    step: int
    action: int
    outcome: Outcome


class ProgramExited(Payload):
    """The agent that ran as a program in the sandbox has ended."""

    type = "program.exited"
    sandbox: int
    stage: int = 0
    step: int
    """The one that its next call would have been."""
    exit: Exit


class StageStarted(Payload):
    """The host has made the sandbox ready for a further stage of the task."""

    type = "stage.started"
    sandbox: int
    stage: int


class WorkCollected(Payload):
    """The host has taken the agent's patch, artifacts or image from the sandbox."""

    type = "work.collected"
    sandbox: int
    work: Work


class VerifierFinished(Payload):
    """The host ran the task's tests. The rollout's own reward is in `rollout.graded`."""

    type = "verifier.finished"
    sandbox: int
    stage: int = 0
    reward: float | None
    rewards: dict[str, float] = {}
    """Every number in reward.json."""
    problem: str | None = None
    """Why there is no reward."""
    withheld: float | None = None
    """A low reward from tests that tried a network that they lack. It counts if a control run gives a reward."""
    cause: str | None = Field(default=None, max_length=100)
    """Given if that cannot be the agent's doing. The rollout then fails with this `Cause`."""
    wants_network: bool = False
    """The tests are to run again, in a sandbox that has it."""
    outcome: Outcome
    tests: dict[str, TestStatus] = {}
    """Those of a suite that did not pass, or all in the log if the suite lists none."""
    notes: list[str] = []
    """Why a patch earned nothing, and what hardened grading left out of it."""
    log: Stored | None = None
    """A suite's whole log."""


class RolloutGraded(Payload):
    """An ending with a reward. Of a rollout's endings, the first counts."""

    type = "rollout.graded"
    reward: float
    stop_reason: str


class RolloutFailed(Fault):
    """An ending by a fault that is not the agent's, so with no reward."""

    type = "rollout.failed"


class RolloutCancelled(Payload):
    """An ending that a `cancel.requested` asked for."""

    type = "rollout.cancelled"
    request: Request | None = None
    """Given when it was still waiting, so that this one event starts and ends it."""


class RolloutClosed(Payload):
    """Its result is out and its slot is free, so workers may forget it."""

    type = "rollout.closed"
    slot: int


# hosts


class Command(Payload):
    sandbox: int
    stage: int = 0


class Open(Command):
    """Answered by `env.ready`, or as every command may be, by `env.lost`."""

    type = "sandbox.open"
    environment: Environment
    repository: Repository | None = None
    """To be made ready for an agent."""
    grading: Grading = "official"
    agent: str | None = None
    """The program that will run in it."""
    program: Program | None = None


class Execute(Command):
    """Answered by `action.executed`."""

    type = "sandbox.execute"
    step: int
    action: int
    command: str
    timeout: float
    solution: Files | None = None


class Launch(Command):
    """Answered, as `sandbox.respond` is, by the program's next call or by its exit."""

    type = "sandbox.launch"
    attempt: int
    step: int
    """The one that its first call is."""
    instruction: str
    model: str
    timeout: float
    is_last_stage: bool = False


class Respond(Command):
    """Hands a program the model's reply."""

    type = "sandbox.respond"
    step: int
    reply: Reply
    timeout: float


class Advance(Command):
    """Answered by `stage.started`."""

    type = "sandbox.advance"
    previous: Verifier
    """Run first if it has not been, so that a rebuilt sandbox has its effects too."""
    next: Stage
    timeout: float


class Collect(Command):
    """Answered by `work.collected`."""

    type = "sandbox.collect"
    folder: str = Field(pattern=r"^runs/")
    """Where in the blob store the work goes."""
    artifacts: list[str] = []
    submission: str | None = None
    """Stands in for the patch that the repository holds."""
    push_as: str | None = None
    """The tag for an image of the sandbox."""


class Grade(Command):
    """Answered by `verifier.finished`."""

    type = "sandbox.grade"
    verifier: Verifier
    folder: str = Field(default="runs/-", pattern=r"^runs/")
    repository: Repository | None = None
    grading: Grading = "official"
    work: Work | None = None
    """To be put into this fresh sandbox first."""
    solution: Solution | None = None
    """It shows whether the tests work at all, and which of their results are not the agent's doing."""
    is_control: bool = False
    """The agent has not touched this sandbox, and what is asked is whether the verifier can give a reward."""
    workplace: Environment | None = None
    """For the control of a separate verifier: where the solution runs, and leaves `artifacts`."""
    artifacts: list[str] = []
    may_want_network: bool = False
    """This sandbox has none, and the task set's own harness gives its tests one."""


class Close(Command):
    """Removes the sandbox. It has no answer."""

    type = "sandbox.close"


class Prefetch(Payload):
    """Get the images of a task that is soon to start."""

    type = "host.prefetch"
    environment: Environment


class Warm(Payload):
    """Open a sandbox for the rollout that is its subject, which is soon to start. A host may ignore it."""

    type = "host.warm"
    environment: Environment
    agent: str
    program: Program | None = None
    seconds: float = Field(ge=0)
    """How long to keep it from now on. With 0 it is closed."""


class Drain(Payload):
    """Take no more sandboxes, and give up those that are still open after `seconds`."""

    type = "host.drain"
    seconds: float = Field(ge=0)


# results


class TrajectoryStored(Payload, Result):
    """A rollout's result, whatever its status. Keep the first of each subject: any later one says the same."""

    type = "trajectory.stored"


# control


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


# instances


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


# rates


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


# calls


class CallAnswered(Payload):
    """A call to a gateway that belongs to no rollout."""

    type = "call.answered"
    model: str
    reply: Reply
    seconds: float


# heartbeats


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


# dead-letters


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
