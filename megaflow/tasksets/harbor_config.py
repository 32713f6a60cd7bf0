"""Harbor's task.toml, in its old and new spellings, with what MegaFlow cannot honour refused by name."""

import re
import tomllib
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from megaflow.schemas.base import Seconds
from megaflow.schemas.containers import Healthcheck
from megaflow.schemas.files import Variables
from megaflow.schemas.toml import parse_toml
from megaflow.tasksets.harbor_sections import CaselessSection, Size, User, Workdir, folded, refused, unsupported

MAX_STEPS = 100
MAX_ARTIFACTS = 500

HOST_VARIABLE = re.compile(r"\$\{[^}:]+(:-.*)?\}")


def _network_mode(value: object) -> object:
    if folded(value) == "allowlist":
        raise ValueError("network allowlists are not supported")
    return folded(value)


def _no_host_values(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if HOST_VARIABLE.fullmatch(value):
            raise ValueError(f"{name} is a ${{VAR}} from the host's environment, which never enters a sandbox")
    return variables


def _first_version(value: object) -> str:
    if str(value).partition(".")[0] != "1":
        raise ValueError("only versions 1.x are supported")
    return str(value)


NetworkMode = Annotated[Literal["public", "no-network"], BeforeValidator(_network_mode)]
AllowedHosts = Annotated[None, unsupported("network allowlists", [])]
Literals = Annotated[Variables, AfterValidator(_no_host_values)]
Version = Annotated[str, BeforeValidator(_first_version)]


class Table(CaselessSection):
    __pydantic_extra__: dict[str, Annotated[None, refused("unknown key; correct it, or move it to [metadata]")]]


class TaskSection(CaselessSection):
    """Its other keys only describe the task."""

    name: str | None = Field(default=None, min_length=1, max_length=300)


class HealthcheckSection(Table):
    command: str = Field(pattern=r"\S")
    interval_sec: float = Field(default=5, ge=0)
    timeout_sec: Seconds = 30
    start_period_sec: float = Field(default=0, ge=0)
    start_interval_sec: float = Field(default=5, ge=0)
    retries: int = Field(default=3, ge=0)

    @property
    def check(self) -> Healthcheck:
        fields = {name.removesuffix("_sec"): value for name, value in self}
        return Healthcheck(**fields | {"retries": max(self.retries, 1)})


class EnvironmentSection(Table):
    docker_image: str = ""
    build_timeout_sec: Seconds = 600
    workdir: Workdir = ""
    env: Literals = {}
    cpus: float | None = Field(default=None, ge=0.01, le=1024)
    memory_mb: int | None = Field(default=None, ge=16, le=2**24)
    memory: Size | None = Field(default=None, ge=16, le=2**24)
    storage_mb: int | None = Field(default=None, ge=0, le=2**30)
    storage: Size | None = Field(default=None, ge=0, le=2**30)
    network_mode: NetworkMode | None = None
    allow_internet: bool = True
    healthcheck: HealthcheckSection | None = None
    allowed_hosts: AllowedHosts = None
    os: Annotated[None, unsupported("systems other than Linux, such as Windows,", "linux")] = None
    gpus: Annotated[None, unsupported("GPUs", 0, "0")] = None
    gpu_types: Annotated[None, unsupported("GPUs", [])] = None
    tpu: Annotated[None, unsupported("TPUs")] = None
    mcp_servers: Annotated[None, unsupported("MCP servers", [])] = None
    skills_dir: Annotated[None, unsupported("skills", "")] = None

    @property
    def network(self) -> NetworkMode:
        return self.network_mode or ("public" if self.allow_internet else "no-network")

    @property
    def limits(self) -> dict[str, Any]:
        """Those that the task states."""
        limits = {
            "cpus": self.cpus,
            "memory_mb": self.memory_mb or self.memory,
            "storage_mb": self.storage_mb or self.storage,
        }
        return {name: limit for name, limit in limits.items() if limit}

    @model_validator(mode="after")
    def _spellings_agree(self) -> Self:
        if None not in (self.memory, self.memory_mb) and self.memory != self.memory_mb:
            raise ValueError("memory and memory_mb disagree; keep one")
        return self


class PhaseSection(Table):
    timeout_sec: Seconds | None = None
    user: User | None = None
    network_mode: NetworkMode | None = None
    allowed_hosts: AllowedHosts = None


class VerifierSection(PhaseSection):
    env: Literals = {}
    environment_mode: Annotated[Literal["shared", "separate"], BeforeValidator(folded)] | None = None
    environment: EnvironmentSection | None = None
    collect: Annotated[None, unsupported("collect hooks", [])] = None

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('environment_mode = "shared" leaves no use for [verifier.environment]; keep one')
        return self


class SolutionSection(Table):
    env: Literals = {}


class Artifact(Table):
    source: str
    destination: str | None = None
    """A name in Harbor's own output folder. It changes nothing in a sandbox."""
    exclude: Annotated[None, unsupported("exclusions from artifacts", [])] = None
    service: Annotated[None, unsupported("artifacts from other containers", "main")] = None

    @field_validator("source")
    @classmethod
    def _is_plain(cls, source: str) -> str:
        path = PurePosixPath(source)
        if not path.is_absolute() or ".." in path.parts or "\0" in source or not path.name:
            raise ValueError("must be an absolute path below /, with no '..'")
        return "/" + str(path).lstrip("/")


Artifacts = list[Annotated[Artifact, BeforeValidator(lambda it: {"source": it} if isinstance(it, str) else it)]]


class StepSection(Table):
    name: str
    agent: PhaseSection = PhaseSection()
    verifier: VerifierSection = VerifierSection()
    min_reward: Annotated[
        dict[str, float], BeforeValidator(lambda it: it if isinstance(it, dict) else {"reward": it})
    ] = {}
    healthcheck: HealthcheckSection | None = None
    artifacts: Artifacts = []

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 255:
            raise ValueError("must be the name of a folder in steps/")
        return name


class TaskConfig(Table):
    schema_version: Version | None = None
    version: Version | None = None
    source: str | None = None
    metadata: dict[str, Any] = {}
    task: TaskSection = TaskSection()
    agent: PhaseSection = PhaseSection()
    verifier: VerifierSection = VerifierSection()
    solution: SolutionSection = SolutionSection()
    environment: EnvironmentSection = EnvironmentSection()
    artifacts: Artifacts = []
    steps: list[StepSection] = Field(default=[], max_length=MAX_STEPS)
    multi_step_reward_strategy: Annotated[Literal["mean", "final"], BeforeValidator(folded)] = "mean"

    @property
    def plan(self) -> list[StepSection]:
        """The steps, each with what it inherits from the task. A task that lists none is one step."""
        return [
            step.model_copy(
                update={"agent": _over(self.agent, step.agent), "verifier": _over(self.verifier, step.verifier)}
            )
            for step in self.steps or [StepSection(name="only")]
        ]

    @property
    def artifact_paths(self) -> list[str]:
        declared = [*self.artifacts, *(artifact for step in self.steps for artifact in step.artifacts)]
        return list(dict.fromkeys(artifact.source for artifact in declared))

    @model_validator(mode="after")
    def _fits_one_sandbox(self) -> Self:
        plan = self.plan
        if len({step.name.casefold() for step in plan}) < len(plan):
            raise ValueError("steps: two steps have the same name")
        if len(plan) > 1 and any(step.verifier.is_separate for step in plan):
            raise ValueError("steps: a separate verifier in a task with several steps is not supported")
        if len({step.agent.user for step in plan}) > 1:
            raise ValueError("steps: an agent.user that changes between steps is not supported")
        if len(self.artifact_paths) > MAX_ARTIFACTS:
            raise ValueError(f"artifacts: over the limit of {MAX_ARTIFACTS} paths")

        phases = [step.agent for step in plan] + [step.verifier for step in plan if not step.verifier.is_separate]
        if len({phase.network_mode or self.environment.network for phase in phases}) > 1:
            raise ValueError("network_mode: a network that changes between phases in one sandbox is not supported")
        if plan[0].verifier.is_separate and any(PurePosixPath(it).parts[1] == "tests" for it in self.artifact_paths):
            raise ValueError("artifacts: a path in /tests would let the agent replace the separate verifier's tests")
        return self


def _over(task: PhaseSection, step: PhaseSection) -> PhaseSection:
    stated = {name: getattr(step, name) for name in step.model_fields_set}
    if isinstance(task, VerifierSection) and isinstance(step, VerifierSection):
        stated["env"] = task.env | step.env
        if step.environment_mode == "shared":
            stated["environment"] = None
    return task.model_copy(update=stated)


def parse(text: str) -> TaskConfig:
    """Raises `ValueError`, or pydantic's kind of it."""
    if not text.strip():
        # Taking the defaults would give the network to a task whose settings were lost.
        raise ValueError('the file is empty; for the defaults, write schema_version = "1.4"')
    try:
        return TaskConfig.model_validate(parse_toml(text))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"broken TOML: {error}") from error
