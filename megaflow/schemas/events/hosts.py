"""The events on `hosts`."""

from pydantic import Field

from megaflow.schemas.base import Data
from megaflow.schemas.containers import Healthcheck
from megaflow.schemas.events.base import Payload
from megaflow.schemas.files import Files
from megaflow.schemas.models import Reply
from megaflow.schemas.programs import Conversation, Program
from megaflow.schemas.repositories import Grading, Repository
from megaflow.schemas.rollouts import RestorePoint, Work
from megaflow.schemas.tasks import Environment, Solution, Stage, Verifier

PUSH_SECONDS = 3600
"""How long pushing a sandbox as an image may take."""
MAX_STRETCH = 20
"""How many times its time-out a command may take, when other work on the machine keeps it from its CPUs."""
SOLUTION_SECONDS = 3600
"""How long a reference solution may run when it serves to check a verifier."""
RESTORE_SECONDS = 900
"""How long restoring a checkpoint may take, with its health checks."""


class Command(Payload):
    sandbox: int
    stage: int = 0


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


class Resumption(Data):
    """Brings a program back to the call at which a checkpoint was taken."""

    launch: Launch
    conversation: Conversation


class Open(Command):
    """Answered by `env.ready`, or as every command may be, by `env.lost`."""

    type = "sandbox.open"
    environment: Environment
    repository: Repository | None = None
    """To be made ready for an agent."""
    kind: str | None = None
    """Of sandbox, for a host that has several: the one that the request names, or that took the checkpoint."""
    grading: Grading = "official"
    agent: str | None = None
    """The program that will run in it."""
    program: Program | None = None
    checkpoint_folder: str | None = Field(default=None, pattern=r"^runs/")
    """Where in the blob store its checkpoints go. With none, it gets none."""
    restore: RestorePoint | None = None
    """Takes the place of the task's files and set-up."""
    stage_healthcheck: Healthcheck | None = None
    """That of the stage in which that checkpoint was taken."""
    resume: Resumption | None = None


class Execute(Command):
    """Answered by `action.executed`."""

    type = "sandbox.execute"
    step: int
    action: int
    command: str
    timeout: float
    solution: Files | None = None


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
    grading: Grading = "official"
    references: list[Solution] = []
    """As in `sandbox.grade`, for that verifier."""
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
    references: list[Solution] = []
    """For hardened grading in the agent's own sandbox: the solutions of the stages so far, if this stage has one."""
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
