"""A sandbox in a container."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from docker.errors import APIError

from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.docker_api import ENGINE_ERRORS, cause
from megaflow.infra.images.fetch import LocalImage
from megaflow.infra.images.provider import Images
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost
from megaflow.infra.sandboxes.container import Container, SandboxContainer
from megaflow.infra.sandboxes.firewall import Firewall, addresses_in
from megaflow.infra.sandboxes.helper import Helper
from megaflow.infra.sandboxes.image_sandbox import ImageSandbox
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.sandboxes.storage import Disk
from megaflow.infra.sandboxes.supervisor import Streams
from megaflow.infra.spool import Content, Spool
from megaflow.schemas.tasks import Environment

T = TypeVar("T")

RESOLV_CONF = "/etc/resolv.conf"


@dataclass(frozen=True)
class DockerContext:
    """What all sandboxes on one Docker engine share."""

    images: Images
    helper: Helper
    architecture: str
    cores: int
    disk: Disk
    sandboxes: set[ShellSandbox]


class DockerSandbox(ImageSandbox):
    def __init__(
        self, container: SandboxContainer, engine: DockerContext, image: LocalImage, environment: Environment
    ) -> None:
        cpus = min(environment.cpus, engine.cores)
        super().__init__(container, engine.sandboxes, environment, cpus, image.config, engine.disk)
        self.image, self.build_log = image.name, image.build_log
        self._container, self._engine, self._origin = container, engine, image
        self._record: dict[str, Any] = {}
        # Each host may have built the Dockerfile for itself.
        is_built = environment.build and not environment.image
        self.checkpoint_base = f"docker {environment.image_keys[0] if is_built else image.id}"
        if image.config.get("Volumes"):
            self._no_checkpoints = "its image has volumes, which Docker keeps apart from a container's files"

    async def raise_firewall(self, firewall: Firewall) -> None:
        """Before any of the task's commands and sidecars starts."""
        helper, record = self._engine.helper, await self._container.describe()
        links = record["NetworkSettings"]["Networks"].values()
        neighbours = [f"{link['IPAddress']}/{link['IPPrefixLen']}" for link in links if link["IPAddress"]]
        neighbours += addresses_in(await helper.call("addresses"))
        await helper.call(
            "load_rules", record["State"]["Pid"], firewall.rules(await self._read(RESOLV_CONF), neighbours)
        )

    async def push(self, name: str) -> str:
        await self._confirm_alive()
        try:
            return await self._engine.images.push(self._container.name, self._origin, name)
        except ImageUnavailable:
            await self._confirm_alive()
            raise

    def _machine(self) -> str:
        return self._engine.architecture

    async def _first_pid(self) -> int:
        return int((await self._container.describe())["State"]["Pid"])

    async def _enter(self, request: str) -> Streams:
        return await self._engine.helper.enter(request)

    async def _from_outside(
        self, operation: Callable[..., T], arguments: Sequence[Any], given: Content
    ) -> tuple[T, Spool]:
        record = self._record = self._record or await self._container.describe()
        return await self._engine.helper.operate(record["State"]["Pid"], record["Id"], operation, arguments, given)

    async def _disk_usage(self) -> int:
        containers = [self._container, *self._container.sidecars]
        return sum([await _disk_usage(container, self._engine.helper) for container in containers])

    async def _unpack_from_outside(self, tar: Content, folder: str) -> None:
        try:
            await self._container.put(tar, folder)
        except APIError as error:
            raise await self._blame(f"files cannot be put in {folder} ({cause(error)})") from error
        except ENGINE_ERRORS as error:
            raise SandboxLost(f"the Docker engine does not answer: {cause(error)}") from error


async def _disk_usage(container: Container, helper: Helper) -> int:
    """The engine's own figure leaves out volumes and deleted files that are open, and counts a file's holes."""
    record = await container.describe()
    if record["State"]["Running"]:
        volumes = [mount["Source"] for mount in record["Mounts"] if mount["Type"] == "volume"]
        with suppress(NoCheckpoint, SandboxLost):
            return int(await helper.call("container_usage", record["State"]["Pid"], record["Id"], volumes))
    return await container.layer_bytes()
