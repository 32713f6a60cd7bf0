"""A task as it travels: everything a worker needs, and no path of the submitter's machine."""

import shlex
from typing import Literal, Self

from pydantic import Field, model_validator

from megaflow.schemas.base import Data, Seconds
from megaflow.schemas.containers import Healthcheck, Sidecar, build_key
from megaflow.schemas.files import AbsolutePath, Files, User, Variables
from megaflow.schemas.machines import Size
from megaflow.schemas.repositories import Repository, Suite

USUAL_STORAGE_MB = 1024
DEFAULT_STORAGE_LIMIT_MB = 10 * 1024
_ALWAYS_STORED = {"image", "build", "files", "workdir", "processes", "user", "setup", "healthcheck", "sidecars"}


class Environment(Data):
    """What a task's sandbox holds and may use."""

    image: str | None = Field(default=None, min_length=1)
    build: Files | None = None
    """A build context with a Dockerfile at its root. `image` wins over it."""
    build_timeout: Seconds = 600
    files: Files | None = None
    """Copied into the working folder before the agent starts."""
    workdir: AbsolutePath | None = None
    """Defaults to the image's own working folder, and to /app for a task that names no image."""
    variables: Variables = {}
    cpus: float = Field(default=1, ge=0.01, le=1024)
    memory_mb: int = Field(default=2048, ge=16, le=2**24)
    storage_mb: int = Field(default=USUAL_STORAGE_MB, ge=1, le=2**30)
    """The disk that is set aside for it on its host, and the most that it may write. Left out, it allows 10 GiB."""
    is_1024_stated: bool = False
    """Tells a `storage_mb` of 1024 that the task states from the default. It is set by itself."""
    processes: int = Field(default=1024, ge=16, le=2**22)
    network: bool = False
    user: User | None = None
    """Whom the agent's commands run as. Defaults to the image's user."""
    setup: str | None = None
    """A bash script that runs once the files are in place, within `build_timeout`."""
    healthcheck: Healthcheck | None = None
    sidecars: list[Sidecar] = Field(default=[], max_length=32)
    """Started in this order, each when the one before is healthy."""

    @model_validator(mode="after")
    def _notes_a_stated_1024(self) -> Self:
        """A stored task holds its defaults too, so one that is older than `is_1024_stated` keeps its 10 GiB."""
        given = self.model_fields_set
        if self.storage_mb == USUAL_STORAGE_MB and "storage_mb" in given and "is_1024_stated" not in given:
            vars(self)["is_1024_stated"] = not given >= _ALWAYS_STORED
            given.add("is_1024_stated")
        return self

    def __eq__(self, other: object) -> bool:
        """A run that was stored without `is_1024_stated` must still be found to have the same tasks."""
        ignored = {"is_1024_stated": False}
        return isinstance(other, Environment) and vars(self) | ignored == vars(other) | ignored

    @property
    def storage_limit_mb(self) -> int:
        is_default = self.storage_mb == USUAL_STORAGE_MB and not self.is_1024_stated
        return DEFAULT_STORAGE_LIMIT_MB if is_default else self.storage_mb

    @property
    def needs_image(self) -> bool:
        return self.image is not None or self.build is not None or bool(self.sidecars)

    @property
    def image_keys(self) -> list[str]:
        """What hosts know its images by. The default image is not among them."""
        parts: list[Environment | Sidecar] = [self, *self.sidecars]
        keys = (part.image or (build_key(part.build) if part.build else None) for part in parts)
        return list(dict.fromkeys(filter(None, keys)))

    @property
    def size(self) -> Size:
        parts: list[Environment | Sidecar] = [self, *self.sidecars]
        return Size(
            millicpus=round(1000 * sum(part.cpus for part in parts)),
            memory_mb=sum(part.memory_mb for part in parts),
            disk_mb=self.storage_mb,
        )


class Verifier(Data):
    """`test.sh` and its files, which go to /tests. It writes reward.json or reward.txt in /logs/verifier."""

    files: Files | None = None
    """None if `environment` has its own /tests/test.sh."""
    timeout: Seconds = 600
    variables: Variables = {}
    user: User | None = None
    """Defaults to the image's user."""
    environment: Environment | None = None
    """A sandbox of its own, which is given the task's artifacts and nothing else of the agent's."""
    suite: Suite | None = None
    min_rewards: dict[str, float] = {}
    """Later stages are left out if any of these numbers is not reached."""

    @model_validator(mode="after")
    def _has_a_script(self) -> Self:
        if self.files is None and self.environment is None:
            raise ValueError("files are needed, unless the verifier has an environment of its own")
        if self.files and self.files.text and "test.sh" not in self.files.text:
            raise ValueError("files must include test.sh")
        return self


class Solution(Data):
    """`solve.sh` and its files, which go to /solution for the oracle alone."""

    files: Files
    variables: Variables = {}

    @property
    def command(self) -> str:
        variables = "".join(f"{name}={shlex.quote(value)} " for name, value in self.variables.items())
        return f"{variables}bash /solution/solve.sh"


class Stage(Data):
    """A further piece of work in the same sandbox, for which the agent starts a new conversation."""

    name: str = Field(min_length=1, max_length=300)
    instruction: str = Field(min_length=1)
    verifier: Verifier
    solution: Solution | None = None
    agent_timeout: Seconds | None = None
    files: Files | None = None
    """Added to the working folder."""
    setup: str | None = None
    healthcheck: Healthcheck | None = None


class Task(Data):
    name: str = Field(min_length=1, max_length=300)
    instruction: str = Field(min_length=1)
    environment: Environment = Environment()
    verifier: Verifier
    solution: Solution | None = None
    agent_timeout: Seconds | None = None
    """The most time that the agent's model calls and actions may take together."""
    repository: Repository | None = None
    artifacts: list[AbsolutePath] = Field(default=[], max_length=1000)
    """Files and folders to hand back, as the agent left them."""
    pushes_image: bool = False
    """Hand back the whole sandbox too, as an image in the hosts' `image_repository`."""
    stages: list[Stage] = Field(default=[], max_length=1000)
    """Those after the first, which is the task itself."""
    reward_of: Literal["mean", "final"] = "mean"
    """How the stages' rewards make one."""

    @model_validator(mode="after")
    def _grades_its_stages_in_place(self) -> Self:
        if self.stages and (self.grader or any(stage.verifier.environment for stage in self.stages)):
            raise ValueError("a task with several stages must be graded in the agent's sandbox")
        return self

    @property
    def grader(self) -> Environment | None:
        """The fresh sandbox that the agent's work is graded in, if it is not graded in place."""
        return self.verifier.environment or (self.environment if self.repository else None)

    @property
    def lacks_lists(self) -> bool:
        suite = self.verifier.suite
        return bool(suite and None in (suite.fail_to_pass, suite.pass_to_pass))

    @property
    def hands_back(self) -> bool:
        return bool(self.grader or self.artifacts or self.pushes_image)

    def at_stage(self, number: int) -> Self:
        if not number:
            return self
        parts = ("instruction", "verifier", "solution", "agent_timeout")
        return self.model_copy(update={name: getattr(self.stages[number - 1], name) for name in parts})
