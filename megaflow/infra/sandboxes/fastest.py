"""Both built-in kinds on one host, which opens each sandbox with the faster one that can hold it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

import structlog

from megaflow.infra.sandboxes import ImageUnavailable, Mounts, Pack, Runtime, Sandbox
from megaflow.infra.sandboxes.docker import DockerRuntime
from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.schemas.sandbox_kinds import DOCKER, LOCAL, Kind, also
from megaflow.schemas.tasks import Environment

log = structlog.get_logger()

REMEMBERED = 10_000


class FastestRuntime:
    """A local sandbox starts much sooner, but an image has to be converted for it first.

    So a task goes to Docker if only the engine has its image, if only Docker can give it the network, or once `local`
    has refused it.
    """

    kind = Kind(LOCAL.name, DOCKER.capabilities | {also(DOCKER.name)})

    def __init__(self, local: LocalRuntime, docker: DockerRuntime) -> None:
        self._local, self._docker = local, docker
        self.by_name: Mapping[str, Runtime] = {LOCAL.name: local, DOCKER.name: docker}
        """For a request that names its kind."""
        self._chosen: dict[object, Runtime] = {}

    async def open(self, environment: Environment, pack: Pack, mounts: Mounts | None = None) -> Sandbox:
        runtime = await self._choose(environment)
        try:
            return await runtime.open(environment, pack, mounts)
        except ImageUnavailable as refusal:
            if runtime is self._docker:
                raise
            log.info("using Docker for a task", reason=str(refusal))
            self._chosen[_key(environment)] = self._docker
        return await self._docker.open(environment, pack, mounts)

    async def gaps(self) -> list[str]:
        theirs = await self._docker.gaps()
        return theirs if await self._local.why_no_network() else []

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        await (await self._choose(environment)).prefetch(environment, pack)

    def held_images(self) -> Mapping[str, Sequence[str]]:
        return self._docker.held_images() | self._local.held_images()

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        return sum(await asyncio.gather(self._local.sweep(is_gone), self._docker.sweep(is_gone)))

    async def _choose(self, environment: Environment) -> Runtime:
        if len(self._chosen) > REMEMBERED:
            self._chosen.clear()
        if (key := _key(environment)) not in self._chosen:
            needs_docker = environment.network and await self._local.why_no_network() and not await self._docker.gaps()
            is_ready = not await self._local.has_images(environment) and await self._docker.has_images(environment)
            self._chosen[key] = self._docker if needs_docker or is_ready else self._local
        return self._chosen[key]


def _key(environment: Environment) -> object:
    return environment.image, environment.user, environment.network, *environment.image_keys
