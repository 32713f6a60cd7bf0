"""A task's docker-compose.yaml: its services in the order of their start, with the rest refused by name."""

import graphlib
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator

from megaflow.schemas.containers import Healthcheck
from megaflow.schemas.files import Variables
from megaflow.tasksets import folders
from megaflow.tasksets.harbor_sections import CaselessSection, Size, User, Workdir, folded, refused, unsupported
from megaflow.tasksets.harbor_yaml import Document, from_the_host

MAIN = "main"
MAX_BYTES = 64 * 2**10
MAX_SIDECARS = 32

SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(us|ms|s|m|h)")

# Files written for early releases of Harbor spell out the main service with these, and mount its log folders.
LOGS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts"}
HARBORS_OWN = {
    "CONTEXT_DIR": ".",
    "MAIN_IMAGE_NAME": MAIN,
    "TEST_DIR": "/tests",
    **{f"ENV_{name}_PATH": path for name, path in LOGS.items()},
    **{f"HOST_{name}_PATH": "<logs>" for name in LOGS},
}


def _seconds(value: object) -> float:
    text = str(folded(value))
    if text != "0" and (not text or SPAN.sub("", text)):
        raise ValueError('give a time with its unit, such as "500ms", "10s" or "1m30s"')
    return sum(float(number) * SECONDS[unit] for number, unit in SPAN.findall(text))


def _reaches_the_host(*harmless: object) -> BeforeValidator:
    return refused("refused, because it would reach the host", *harmless)


Duration = Annotated[float, BeforeValidator(_seconds), Field(le=24 * 3600)]
Words = Annotated[list[str], BeforeValidator(lambda it: shlex.split(it) if isinstance(it, str) else it)]
Cpus = Annotated[float, Field(ge=0.01, le=1024)]
Memory = Annotated[Size, Field(ge=16, le=2**24)]
OnTheHost = Annotated[None, _reaches_the_host("false", [])]


class ComposeSection(CaselessSection):
    __pydantic_extra__: dict[str, Annotated[None, refused("this key is unknown or not supported", [], {})]]


class Build(ComposeSection):
    context: str = "."
    dockerfile: str = "Dockerfile"
    network: Annotated[None, _reaches_the_host("default")] = None
    privileged: OnTheHost = None
    secrets: OnTheHost = None
    ssh: OnTheHost = None


class Check(ComposeSection):
    test: Annotated[list[str], BeforeValidator(lambda it: ["CMD-SHELL", it] if isinstance(it, str) else it)] = []
    interval: Duration = 30
    timeout: Duration = 30
    start_period: Duration = 0
    start_interval: Duration = 5
    retries: int = Field(default=3, ge=0)
    disable: bool = False

    @property
    def command(self) -> str:
        kind, *words = self.test or [""]
        return {"CMD": shlex.join(words), "CMD-SHELL": " ".join(words)}.get(kind.upper(), "")

    @property
    def is_off(self) -> bool:
        return self.disable or [folded(word) for word in self.test] == ["none"]

    @model_validator(mode="after")
    def _has_a_command(self) -> Self:
        if not (self.is_off or self.command):
            raise ValueError("test must be a command, or a list that starts with CMD, CMD-SHELL or NONE")
        return self


class Dependency(ComposeSection):
    condition: Annotated[Literal["service_started", "service_healthy"], BeforeValidator(folded)] = "service_started"
    required: Annotated[None, unsupported("optional dependencies", "true")] = None


class Limits(ComposeSection):
    cpus: Cpus | None = None
    memory: Memory | None = None


class Resources(ComposeSection):
    limits: Limits = Limits()


class Deploy(ComposeSection):
    resources: Resources = Resources()


class Service(ComposeSection):
    image: str | None = Field(default=None, min_length=1)
    build: Annotated[Build, BeforeValidator(lambda it: {"context": it} if isinstance(it, str) else it)] | None = None
    entrypoint: Words | None = None
    command: Words | None = None
    environment: Variables = {}
    working_dir: Workdir = ""
    user: User | None = None
    healthcheck: Check | None = None
    depends_on: dict[str, Dependency] = {}
    expose: list[str] = []
    cpus: Cpus | None = None
    mem_limit: Memory | None = None
    deploy: Deploy = Deploy()
    hostname: str | None = None
    container_name: str | None = None
    labels: Any = None
    volumes: Annotated[None, refused("mounts and volumes are refused; put the files in an image", [])] = None
    ports: Annotated[None, refused("refused, because it would open ports on the host; use expose", [])] = None
    network_mode: Annotated[None, refused("refused: every service shares main's network", f"service:{MAIN}")] = None
    networks: Annotated[None, unsupported("networks other than the default", [], ["default"])] = None
    restart: Annotated[None, unsupported("restart policies", "no")] = None
    privileged: OnTheHost = None
    cap_add: OnTheHost = None
    devices: OnTheHost = None
    pid: OnTheHost = None
    ipc: OnTheHost = None
    security_opt: OnTheHost = None
    extra_hosts: OnTheHost = None

    @property
    def limits(self) -> dict[str, Any]:
        stated = self.deploy.resources.limits
        limits = {"cpus": self.cpus or stated.cpus, "memory_mb": self.mem_limit or stated.memory}
        return {name: limit for name, limit in limits.items() if limit}

    @property
    def check(self) -> Healthcheck | None:
        check = self.healthcheck
        if check is None or check.is_off:
            return None
        return Healthcheck(
            command=check.command,
            interval=check.interval or 30,
            timeout=check.timeout or 30,
            start_period=check.start_period,
            start_interval=check.start_interval or 5,
            retries=check.retries or 3,
        )

    @field_validator("environment", mode="before")
    @classmethod
    def _with_every_value(cls, given: object, info: ValidationInfo) -> object:
        if isinstance(given, list) and all(isinstance(item, str) for item in given):
            given = {name: value if equals else None for name, equals, value in (it.partition("=") for it in given)}
        if not isinstance(given, dict):
            return given
        known = info.context or {}
        if unset := [name for name, value in given.items() if value is None and name not in known]:
            raise ValueError(from_the_host(unset[0]))
        return {name: known[name] if value is None else value for name, value in given.items()}

    @field_validator("depends_on", mode="before")
    @classmethod
    def _in_the_long_form(cls, given: object) -> object:
        return {str(name): {} for name in given} if isinstance(given, list) else given

    @field_validator("volumes", mode="before")
    @classmethod
    def _without_harbors_logs(cls, given: object) -> object:
        ours = [f"<logs>:{path}" for path in LOGS.values()] if cls is Main else []
        return [mount for mount in given if mount not in ours] if isinstance(given, list) else given


class Main(Service):
    """The sandbox itself."""

    network_mode: Annotated[None, refused("refused: the sandbox's network is set in task.toml", "bridge")] = None
    pull_policy: Annotated[None, unsupported("pull policies", "build", "missing")] = None


class Services(CaselessSection):
    __pydantic_extra__: dict[str, Service]
    main: Main = Main()


class Compose(ComposeSection):
    version: Any = None
    name: Any = None
    services: Services

    @field_validator("services", mode="before")
    @classmethod
    def _with_the_empty_ones(cls, given: object) -> object:
        return {name: service or {} for name, service in given.items()} if isinstance(given, dict) else given


def read(path: Path, task: Path, variables: Mapping[str, str]) -> tuple[Document, dict[str, Service]]:
    """`variables` are the task's own. The submitter's environment is never looked at."""
    known = HARBORS_OWN | dict(variables)

    def lookup(name: str) -> str | None:
        if name not in known and (path.parent / ".env").exists():
            raise ValueError(f"{name} may come from .env, which is not supported; set it in [environment.env]")
        return known.get(name)

    document = Document(path, folders.text(path, task, MAX_BYTES), lookup)
    if not isinstance(document.data, dict):
        raise document.refusal((), "a compose file is a mapping with the key services")
    try:
        services: dict[str, Service] = dict(Compose.model_validate(document.data, context=known).services)
    except ValidationError as error:
        first = error.errors()[0]
        raise document.refusal(first["loc"], first["msg"].removeprefix("Value error, ")) from error

    if len(services) > MAX_SIDECARS + 1:
        raise document.refusal(["services"], f"over the limit of {MAX_SIDECARS} beside {MAIN}")
    for name in services:
        if problem := _problem(name, services):
            raise document.refusal(["services", name, *problem[:-1]], problem[-1])
    return document, _in_order(services, document)


def _problem(name: str, services: Mapping[str, Service]) -> tuple[str, ...]:
    """The keys that lead to what is wrong with a service, and the cause."""
    service = services[name]
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
        return ("a service's name is up to 63 letters, digits, dots, hyphens and underscores",)
    if name != MAIN and not (service.image or service.build):
        return ("give it an image or a build",)
    for key, alias in (("hostname", service.hostname), ("container_name", service.container_name)):
        if folded(alias) not in (None, name):
            return key, "a second name for a service is not supported"
    if name != MAIN and service.healthcheck and service.healthcheck.is_off:
        return "healthcheck", "turning off an image's health check is not supported"
    for other, dependency in service.depends_on.items():
        if other.lower() not in services:
            return "depends_on", other, "there is no such service"
        if dependency.condition == "service_healthy" and other.lower() == MAIN:
            return "depends_on", other, f"waiting for {MAIN} to be healthy is not supported"
    for other in services:
        if other < name and (ports := sorted(set(service.expose) & set(services[other].expose))):
            return "expose", f"{other} has port {ports[0]} too, and the services share one network address"
    return ()


def _in_order(services: dict[str, Service], document: Document) -> dict[str, Service]:
    needs = {name: [other.lower() for other in service.depends_on] for name, service in services.items()}
    try:
        return {name: services[name] for name in graphlib.TopologicalSorter(needs).static_order()}
    except graphlib.CycleError as error:
        circle = error.args[1]
        raise document.refusal(["services", circle[0], "depends_on"], f"a circle: {', '.join(circle)}") from error
