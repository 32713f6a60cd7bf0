"""Sandboxes that are Docker containers, made from a task's image or Dockerfile."""

import asyncio
import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from operator import methodcaller
from typing import Any, Self

import structlog

from megaflow.infra.docker_api import ENGINE_ERRORS, DockerApi, cause
from megaflow.infra.images.build_lock import OpenBlobs
from megaflow.infra.images.cache import ImageCache
from megaflow.infra.images.cache_index import disk_of
from megaflow.infra.images.fetch import FetchContext, LocalImage
from megaflow.infra.images.logins import Logins
from megaflow.infra.images.provider import Images
from megaflow.infra.images.pull_queue import PullQueue
from megaflow.infra.images.transfers import Transfers
from megaflow.infra.sandboxes import Mounts, Pack, Sandbox, SandboxLost, helper_image
from megaflow.infra.sandboxes.container import SandboxContainer, remove_container
from megaflow.infra.sandboxes.docker_sandbox import RESOLV_CONF, DockerContext, DockerSandbox
from megaflow.infra.sandboxes.firewall import CLOSED, Firewall, find_program
from megaflow.infra.sandboxes.helper import Helper
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.sandboxes.sidecars import sidecar_config, until_healthy
from megaflow.infra.sandboxes.storage import Disk
from megaflow.infra.sandboxes.supervisor import COMMAND
from megaflow.infra.sandboxes.task_images import TaskImages, host_names, workdir_of
from megaflow.schemas.containers import Sidecar
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files
from megaflow.schemas.image_settings import ImageSettings
from megaflow.schemas.sandbox_kinds import DOCKER
from megaflow.schemas.tasks import Environment

log = structlog.get_logger()

DEPLOYMENT_LABEL = "megaflow.deployment"
HOST_LABEL = "megaflow.host"
SIDECAR_LABEL = "megaflow.sidecar"
HELPER_LABEL = "megaflow.helper"
"""In place of the deployment's label, on a container that is no sandbox."""
STARTS_AT_ONCE = 16
"""Or in a burst every container would be made before the first one started, and removals would wait behind them all."""

_NO_RESOLVER = "nameserver 192.0.2.53\n"
"""For a sandbox with loopback alone: looking a name up then counts as a try of the network."""


class DockerRuntime:
    kind = DOCKER

    def __init__(
        self,
        deployment: str,
        host: str,
        default_image: str,
        mirrors: Mapping[str, str] | None = None,
        images: ImageSettings | None = None,
        open_blobs: OpenBlobs | None = None,
        firewall: Firewall | None = None,
    ) -> None:
        """Hosts agree through the blob store on which of them builds an image."""
        self._labels = {DEPLOYMENT_LABEL: deployment, HOST_LABEL: host}
        self._default_image = default_image
        self._mirrors = mirrors or {}
        self._settings = images or ImageSettings()
        self._logins = Logins(self._settings.registries)
        self._open_blobs = open_blobs
        self._firewall = firewall or Firewall()
        self._no_network: str | None = None
        self._has_warned = False
        self._starts = asyncio.Semaphore(STARTS_AT_ONCE)
        self._sandboxes: set[ShellSandbox] = set()
        self._cpus = 1
        self._api: DockerApi
        self._images: Images
        self._task_images: TaskImages[LocalImage]
        self._engine: DockerContext
        self._disk_reader: asyncio.Task[None]

    async def __aenter__(self) -> Self:
        self._api = await DockerApi.from_environment()
        try:
            info, networks = await self._api.probe(lambda client: (client.info(), client.networks(names=["bridge"])))
        except ENGINE_ERRORS as error:
            raise BadInput(f"the Docker engine fails ({cause(error)}): restart it, or use --sandbox local") from error
        if missing := [limit for limit in ("MemoryLimit", "CpuCfsQuota", "PidsLimit") if not info.get(limit)]:
            log.warning("this Docker engine cannot enforce some limits", missing=missing)
        self._cpus = info["NCPU"] if info.get("CpuCfsQuota") else 0
        context = FetchContext(
            self._api,
            await asyncio.to_thread(ImageCache, info, self._settings.disk_budget_mb),
            Transfers(self._api, self._logins),
            PullQueue(self._settings.concurrent_pulls),
            has_bridge=any(network["Name"] == "bridge" for network in networks),
            architecture=info["Architecture"],
            build_repository=self._settings.build_repository,
            open_blobs=self._open_blobs,
        )
        self._images = Images(context, self._mirrors)
        self._task_images = TaskImages(self._images, self._default_image)
        labels = {HELPER_LABEL: self._labels[DEPLOYMENT_LABEL], HOST_LABEL: self._labels[HOST_LABEL]}
        helper = Helper(self._api, self._helper_image, labels)
        disk = Disk(disk_of(info), shows_growth=info["Driver"] == "overlay2")
        self._disk_reader = asyncio.create_task(disk.keep_reading())
        self._engine = DockerContext(self._images, helper, info["Architecture"], info["NCPU"], disk, self._sandboxes)
        self._no_network = self._why_no_network(has_bridge=context.has_bridge)
        # With no bridge the default network is loopback alone, and a container starts on it in half the time.
        self._is_default_safe = not (self._no_network and context.has_bridge)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._disk_reader.cancel()
        try:
            await self._images.close()
            await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes))
            await self._engine.helper.close()
            await self._images.settle()
        finally:
            self._api.close()

    async def gaps(self) -> list[str]:
        return [self._no_network] if self._no_network else []

    async def open(self, environment: Environment, pack: Pack, mounts: Mounts | None = None) -> Sandbox:
        async with AsyncExitStack() as leases:
            images = await self._task_images.lease(leases, environment, pack)
            sandbox = await self._start(environment, images, pack, mounts)
            sandbox.leases = leases.pop_all()
        return sandbox

    async def _start(
        self, environment: Environment, images: list[LocalImage], pack: Pack, mounts: Mounts | None
    ) -> DockerSandbox:
        image, *beside = images
        workdir = workdir_of(environment, image.config.get("WorkingDir"))
        tar = await pack(environment.files) if environment.files else None

        async with self._starts:
            container = SandboxContainer(self._api, self._config(image, environment, mounts or {}))
            sandbox = DockerSandbox(container, self._engine, image, environment)
            async with sandbox.opening():
                await container.until_running()
        async with sandbox.opening():
            if environment.network:
                await self._limit_network(sandbox)
            await sandbox.meet_image(environment.user)
            for sidecar, its_image in zip(environment.sidecars, beside, strict=True):
                config = sidecar_config(sidecar, self._limits(sidecar, environment))
                config |= {"Image": its_image.id, "Labels": {**self._labels, SIDECAR_LABEL: sidecar.name}}
                await until_healthy(container.add_sidecar(config), sidecar.name, environment.build_timeout)
            await sandbox.prepare(workdir, environment.variables, tar)
        return sandbox

    async def _limit_network(self, sandbox: DockerSandbox) -> None:
        sandbox.network_limit = self._no_network or CLOSED
        if self._no_network:
            if await sandbox.has_route():
                self._is_default_safe = False
                raise SandboxLost("the engine's default network is not its bridge, so it is no longer used")
            sandbox.write_files({RESOLV_CONF: _NO_RESOLVER})
            if not self._has_warned:
                log.warning("tasks that ask for the network get none", cause=self._no_network)
            self._has_warned = True
        elif not self._firewall.is_off:
            await sandbox.raise_firewall(self._firewall)

    def _why_no_network(self, *, has_bridge: bool) -> str | None:
        if not has_bridge:
            return "sandboxes get no network here: the Docker engine has no default bridge"
        if not (self._firewall.is_off or (self._is_like_engine and find_program("nft") and find_program("nsenter"))):
            need = "nft and nsenter (apt install nftables)" if self._is_like_engine else "the engine's kind of Linux"
            return f"sandboxes get no network here: their firewall needs {need} on the machine that MegaFlow runs on"
        return None

    @property
    def _is_like_engine(self) -> bool:
        """Whether this machine's programs can run in its containers."""
        return sys.platform == "linux" and platform.machine() == self._engine.architecture

    async def _helper_image(self) -> str:
        if self._is_like_engine:
            return await self._api.call(helper_image.provide)
        async with AsyncExitStack() as leases:
            return (await self._task_images.lease(leases, Environment(), _no_files))[0].id

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        await self._task_images.prefetch(environment, pack)

    async def has_images(self, environment: Environment) -> bool:
        try:
            for key in self._task_images.keys(environment):
                await self._api.call(methodcaller("inspect_image", key))
        except ENGINE_ERRORS:
            return False
        return True

    def held_images(self) -> dict[str, list[str]]:
        return self._images.held

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        def is_orphan(labels: dict[str, str]) -> bool:
            deployment = labels.get(DEPLOYMENT_LABEL) or labels.get(HELPER_LABEL)
            return deployment == self._labels[DEPLOYMENT_LABEL] and is_gone(labels[HOST_LABEL])

        try:
            containers = await self._api.call(lambda client: client.containers(all=True, filters={"label": HOST_LABEL}))
            orphans = [container for container in containers if is_orphan(container["Labels"])]
            await asyncio.gather(*(self._api.call(partial(remove_container, name=each["Id"])) for each in orphans))
        except ENGINE_ERRORS as error:
            raise SandboxLost(f"the Docker engine cannot be swept: {cause(error)}") from error
        return sum(not {SIDECAR_LABEL, HELPER_LABEL} & orphan["Labels"].keys() for orphan in orphans)

    def _limits(self, wanted: Environment | Sidecar, environment: Environment) -> dict[str, Any]:
        has_firewall = environment.network and not (self._no_network or self._firewall.is_off)
        return {
            "NanoCpus": int(min(wanted.cpus, self._cpus) * 1e9),
            "Memory": wanted.memory_mb * 2**20,
            "MemorySwap": wanted.memory_mb * 2**20,
            "PidsLimit": environment.processes,
            "CapDrop": ["NET_RAW"] if has_firewall else [],  # A packet socket would go round the firewall.
            "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],
        }

    def _config(self, image: LocalImage, environment: Environment, mounts: Mounts) -> dict[str, Any]:
        """Spelled out in the engine's terms, since the SDK's builder adds this machine's proxy variables."""
        return {
            "Image": image.id,
            "Entrypoint": COMMAND,
            "User": "0:0",
            "WorkingDir": "/",
            "Hostname": "sandbox",
            "Labels": self._labels,
            "Healthcheck": {"Test": ["NONE"]},
            "StopSignal": "SIGKILL",
            # When this process dies, PID 1 reads the end of its input and exits, and the engine removes the container.
            "OpenStdin": True,
            "StdinOnce": True,
            "HostConfig": {
                "AutoRemove": True,
                "Init": False,
                "LogConfig": {"Type": "none"},
                **self._limits(environment, environment),
                "NetworkMode": "default" if environment.network and self._is_default_safe else "none",
                "Mounts": [
                    {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": True}
                    for target, source in mounts.items()
                ],
                "ExtraHosts": [f"{name}:127.0.0.1" for name in host_names(environment)],
            },
        }


async def _no_files(files: Files) -> bytes:
    return b""
