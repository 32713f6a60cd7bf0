"""The events on `rollouts`."""

from pydantic import Field

from megaflow.schemas.actions import Outcome
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.events.base import Fault, Payload
from megaflow.schemas.files import Stored
from megaflow.schemas.models import Reply
from megaflow.schemas.programs import Exit, Query
from megaflow.schemas.repositories import TestStatus
from megaflow.schemas.rollouts import Request, Work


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
    is_restored: bool = False
    """It holds the checkpoint that it was asked to restore."""
    is_recorded: bool = False
    """Each unit of work that it does will be covered by a `checkpoint.stored` or a `checkpoint.skipped`."""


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


class CheckpointReport(Payload):
    sandbox: int
    first: int = Field(ge=1)
    """The first unit of work that it covers. A rollout's actions, a program's runs between two calls, and changes of
    stage are its units, and are numbered together from 1."""
    last: int
    """The last one that it covers."""


class CheckpointStored(CheckpointReport):
    """What the sandbox held after each of these units is in the blob store. Only the first can have changed it."""

    type = "checkpoint.stored"
    checkpoint: Checkpoint | None = None
    """None if they changed nothing, so the sandbox's last checkpoint still holds."""


class CheckpointSkipped(CheckpointReport):
    """These units have no checkpoint. A rebuild replays them, unless a later one has."""

    type = "checkpoint.skipped"
    reason: str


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
    """Why a patch earned nothing, and what hardened grading left out or undid."""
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
