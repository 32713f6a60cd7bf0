"""Every setting. Flags win over MEGAFLOW_* variables, which win over megaflow.toml."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from megaflow.schemas.base import Count, Name, Price, SandboxKind, Seconds, Section
from megaflow.schemas.boot_settings import BootSettings, KmsSecret
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Variables
from megaflow.schemas.fleet_settings import FleetSettings, HostSettings
from megaflow.schemas.folders import expand, machine_cache
from megaflow.schemas.image_settings import ImageSettings
from megaflow.schemas.machines import Mode
from megaflow.schemas.models import Sampling
from megaflow.schemas.repositories import Grading
from megaflow.schemas.topics import DEFAULT_QUEUE

USUAL_IMAGE = "python:3.12-slim"


def _check_base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no user, password or query: a key goes in api_key")
    return url.rstrip("/").removesuffix("/chat/completions")


def _check_base_urls(urls: str) -> str:
    return ",".join(dict.fromkeys(_check_base_url(url.strip()) for url in urls.split(",")))


def _join(urls: object) -> object:
    return ",".join(map(str, urls)) if isinstance(urls, list) else urls


def _check_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII")
    return SecretStr(text)


def host_and_port(address: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]:|([A-Za-z0-9.-]+):)?([0-9]{1,5})", address)
    if not parts or int(parts[3]) > 65535:
        raise ValueError("must be a port, or an address and a port, such as 9700 or 0.0.0.0:9700")
    return parts[1] or parts[2] or "127.0.0.1", int(parts[3])


def _check_listener(address: object) -> str:
    host_and_port(str(address))
    return str(address)


BaseUrls = Annotated[str, BeforeValidator(_join), AfterValidator(_check_base_urls)]
"""One address, or those of several replicas with commas between."""
EngineKind = Literal["openai", "responses", "anthropic", "vllm", "sglang", "transformers"]
TOKEN_ENGINES = ("vllm", "sglang", "transformers")
ToolFormat = Literal["hermes", "qwen3-coder", "glm"]
ApiKey = Annotated[SecretStr, AfterValidator(_check_key)]


class KafkaSettings(Section):
    tls: bool = False
    """Encrypt connections. Implied by `ca_file` and `cert_file`."""
    ca_file: Path | None = None
    """The authority that signed the brokers' certificates, if the system does not trust it."""
    cert_file: Path | None = None
    """A client certificate, for mutual TLS."""
    key_file: Path | None = None
    """The client certificate's key."""
    username: str | None = None
    """Turns SASL on."""
    password: SecretStr | None = None
    """The SASL password."""
    password_secret: KmsSecret | None = None
    """Where a worker that has no `password` reads it."""
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    """The SASL mechanism."""
    partitions: int = Field(default=8, ge=1)
    """Partitions of each keyed topic, fixed when the topic is created."""
    replication: int | None = Field(default=None, ge=1)
    """Copies of each partition. Defaults to three, or to the number of brokers that are up if that is less. Set it in
    production."""


class S3Settings(Section):
    endpoint: str | None = None
    """The address of OSS or of another S3 server, in place of AWS. Credentials come from the usual AWS_* variables and
    files."""
    region: str | None = None
    """The bucket's region."""
    addressing: Literal["auto", "path", "virtual"] = "auto"
    """OSS needs `virtual`."""


class Prices(Section):
    """Dollars for a million tokens."""

    input: Price
    """For the prompt."""
    output: Price
    """For the reply."""
    cache_read: Price | None = None
    """Defaults to `input`."""
    cache_write: Price | None = None
    """Defaults to `input`."""


class Endpoint(Section):
    engine: EngineKind = "openai"
    """Which API it speaks."""
    base_url: BaseUrls
    """Its address, up to and with its /v1. For several replicas, a list, or addresses with commas between."""
    api_key: ApiKey | None = None
    """Sent to this address and nowhere else."""
    served_as: str | None = None
    """The endpoint's own name for the model, if it differs."""

    tokenizer: str | None = None
    """A folder or a Hugging Face name, for token-in mode. Defaults to what the engine was started with."""
    chat_template: Annotated[Path, AfterValidator(expand)] | None = None
    """A Jinja file in place of the tokenizer's own template, for token-in mode."""
    tool_format: ToolFormat | None = None
    """How the model writes tool calls, for token-in mode. Defaults to what its template writes."""

    kv_tokens: int | None = Field(default=None, ge=1)
    """Tokens that one replica's KV cache holds. Defaults to what the engine reports."""
    requests_per_minute: int | None = Field(default=None, ge=1)
    """A limit over all gateways together."""
    tokens_per_minute: int | None = Field(default=None, ge=1)
    """A limit over all gateways together."""
    prices: Prices | None = None
    """Dollars for a million tokens."""

    @property
    def urls(self) -> list[str]:
        return self.base_url.split(",")

    def objection(self, model: str, token_in: bool, needs_cost: bool) -> str | None:
        if token_in and self.engine not in TOKEN_ENGINES:
            return (
                f"token-in mode needs an engine that takes token ids ({', '.join(TOKEN_ENGINES)}), "
                f"and that of {model!r} is {self.engine}: name it with --engine"
            )
        if needs_cost and not self.prices:
            return f"a cap on cost needs the prices of {model!r}: set them under [models.NAME.prices]"
        return None


class AgentSettings(Section):
    config: Annotated[Path, AfterValidator(expand)] | None = None
    """The scaffold's own config file."""
    arguments: list[str] = []
    """More words for its command line."""
    variables: Variables = {}
    """They travel in events, so they must hold no secret."""
    command: str | None = Field(default=None, min_length=1)
    """Makes this an agent of your own."""
    folder: Annotated[Path, AfterValidator(expand)] | None = None
    """Put in /agent for that command."""


class SamplingSettings(Sampling):
    model_config = ConfigDict(extra="forbid")

    @field_validator("extra_body")
    @classmethod
    def _holds_no_key(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if "api_key" in fields:
            raise ValueError("must hold no api_key, since events would show it: use the setting api_key")
        return fields


class DeploymentSettings(BaseModel):
    """Where events and blobs are kept."""

    home: Annotated[Path, AfterValidator(expand)] = Path("~/.megaflow")
    """The folder for the embedded log, and for blobs unless `blobs` says otherwise. It must be on a local disk."""
    bus: str | None = None
    """`kafka://host:port[,host:port][/prefix]`. Without it, the embedded log."""
    blobs: str | None = None
    """A folder or `s3://bucket/prefix`. All workers of a deployment must share it."""
    kafka: KafkaSettings = KafkaSettings()
    s3: S3Settings = S3Settings()
    log_format: Literal["text", "json"] = "text"
    """How workers write their logs, on standard error. A line names the rollout that it is about."""


class RunSettings(BaseModel):
    """Which tasks a run has, and how they are attempted."""

    filters: list[str] = []
    """Each is `PATTERN` for a task's name, or `COLUMN=PATTERN`, with a regular expression."""
    slice: str | None = None
    """`START:STOP[:STEP]`, counted after the filters."""
    agent: str | None = None
    """Defaults to `bash` when a model is named."""
    agents: dict[Name, AgentSettings] = {}
    """Settings for the scaffolds, and agents of your own."""
    agent_config: Annotated[Path, AfterValidator(expand)] | None = None
    """The scaffold's own config file, in place of that in `agents`."""
    network: bool = False
    """Give the agent the network, in tasks that have none."""
    grading: Grading = "hardened"
    """`official` is a leaderboard's exact procedure, which cheats can fool."""
    model: str | None = None
    """The model's name."""
    samples: Count = 1
    """Rollouts of each task."""
    max_steps: int = Field(default=100, ge=1, le=100_000)
    """The most model replies in a rollout."""
    action_timeout: Seconds = 120
    """Seconds that one command may take. The oracle gets the task's agent time-out instead, if it has one."""
    sampling: SamplingSettings = SamplingSettings()
    """Sent to the model under these names. For any that is not set, the endpoint's own default applies. An API that
    wants `max_completion_tokens` takes it in `extra_body`."""
    token_in: bool = False
    """Append new messages to the ids that were sampled, as training runs should."""
    max_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Dollars that one rollout may spend on its model."""
    queue: Name = DEFAULT_QUEUE
    """The queue that requests go to."""
    mode: Mode = "persistent"
    """`ephemeral` gives each rollout a new instance of the fleet."""


class WorkerSettings(BaseModel):
    """How many rollouts run at once, and how workers stop and report."""

    concurrency: Count = 8
    """The most rollouts at once in each queue. Given to a `run` that uses workers which are already up, it is how many
    rollouts that run keeps submitted, and `status` and `prune` know only of those."""
    queues: dict[Name, Count] = {}
    """Limits for single queues, in place of `concurrency`. The scheduler creates these queues."""
    total_concurrency: Count | None = None
    """The most rollouts at once in all queues together."""
    pause_after: Count = 10
    """A run is paused when this many of its rollouts in a row fail with one cause."""
    drain_timeout: float = Field(default=20, ge=0)
    """Seconds that a host, an agent worker or a gateway may go on after SIGTERM."""
    metrics: Annotated[str, BeforeValidator(_check_listener)] | None = None
    """`[ADDRESS:]PORT`, where `up` and `worker` serve metrics and health checks. The address defaults to loopback."""


class SandboxSettings(BaseModel):
    """What a host runs, and the fleet that rents hosts."""

    sandbox: SandboxKind | None = None
    """The kind of sandbox: `docker`, `local` or a plug-in's. By default a host gives each task the faster one that can
    hold its limits. Given to `submit`, it asks for a host of that kind."""
    sandboxes_dir: Annotated[Path, AfterValidator(expand)] | None = None
    """A folder on a local disk for what `local` sandboxes write on their images. Defaults to /var/tmp or TMPDIR."""
    default_image: str = USUAL_IMAGE
    """The image for tasks that name none. Unless it is set, `--sandbox local` gives them the machine's programs."""
    capacity: Count | None = None
    """The most sandboxes on this host. In `run` and `up`, it defaults to `concurrency` plus the limits in `queues`. A
    host with a capacity goes by that count alone, unless `host` gives it sizes. Any other is filled by size."""
    warm_sandboxes: int = Field(default=2, ge=0, le=64)
    """How many of each queue's next requests get a sandbox ahead of need, and the most such sandboxes on a host. 0
    turns it off."""
    checkpoints: bool = True
    """Store what each step changed, so that rebuilds, forks, retries and regrades need not run its actions again."""
    checkpoint_limit_mb: Count = 1024
    """The most that a sandbox's changed files may add up to. A step past that gets no checkpoint, and is replayed."""
    host: HostSettings = HostSettings()
    images: ImageSettings = ImageSettings()
    fleet: FleetSettings | None = None
    bridge_token: ApiKey | None = None
    """What a fleet worker that listens asks of the cloud's events."""
    boot: BootSettings = BootSettings()
    scaffolds_dir: Annotated[Path, AfterValidator(expand)] = Field(default_factory=lambda: machine_cache("scaffolds"))
    """Where a host installs scaffolds. Its Docker engine must see the folder at the same path. Defaults to
    megaflow/scaffolds in ~/.cache, or for root in /var/cache."""
    image_mirrors: dict[str, str] = {}
    """Starts of image names, and what a host pulls in their place."""
    image_repository: str | None = None
    """Where hosts push sandboxes as images, such as registry.example.com/team/tasks."""


class ModelSettings(BaseModel):
    """Where models are served, and the gateways in front of them."""

    base_url: BaseUrls | None = None
    """The endpoint for every model that `models` does not list."""
    engine: EngineKind = "openai"
    """Which API `base_url` speaks."""
    api_key: ApiKey | None = None
    """The key for `base_url`, and sent nowhere else. At OpenAI's or Anthropic's own address, it defaults to
    OPENAI_API_KEY or ANTHROPIC_API_KEY."""
    models: dict[str, Endpoint] = {}
    """Endpoints by model name."""
    model_timeout: Seconds = 1800
    """Seconds that one call may take before it is tried again."""
    model_patience: Seconds = 300
    """Seconds for which a failing call is tried again before its rollout fails. It gets at least three tries."""

    gateway_url: BaseUrls | None = None
    """The gateways that agent workers call, with commas between. Without it, each has one in its own process."""
    gateway_token: ApiKey | None = None
    """What a gateway that listens asks of its clients. Set it for both."""
    weights_dir: Annotated[Path, AfterValidator(expand)] | None = None
    """Where checkpoints are copied for the engines, which must see it at the same path. Defaults to `weights` in
    `home`."""


class Settings(ModelSettings, SandboxSettings, WorkerSettings, RunSettings, DeploymentSettings, BaseSettings):
    """Users give the keys of all groups side by side."""

    model_config = SettingsConfigDict(
        env_prefix="MEGAFLOW_", env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    def limit_of(self, queue: str) -> int:
        return self.queues.get(queue, self.concurrency)

    def refuse_model(self, model: str, token_in: bool = False, needs_cost: bool = False) -> None:
        """Raise if a gateway with these settings could not serve it."""
        endpoint = self.endpoint_of(model)
        if endpoint is None:
            raise BadInput(f"say where the model {model!r} is served, with --base-url")
        if objection := endpoint.objection(model, token_in, needs_cost):
            raise BadInput(objection)

    def endpoint_of(self, model: str) -> Endpoint | None:
        if model in self.models or not self.base_url:
            return self.models.get(model)
        return Endpoint(engine=self.engine, base_url=self.base_url, api_key=self.api_key)
