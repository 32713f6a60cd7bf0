"""Lends the images of a Docker engine to sandboxes, and pushes new ones."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import docker
from docker.auth import resolve_repository_name
from docker.errors import DockerException
from docker.utils import parse_repository_tag

from megaflow.infra.docker_api import ENGINE_ERRORS, cause
from megaflow.infra.images.cache_index import short
from megaflow.infra.images.fetch import Fetch, FetchContext
from megaflow.infra.images.lending import Lender, Loan, LocalImage
from megaflow.infra.images.names import mirrored
from megaflow.infra.images.retries import UNREACHABLE_TRIES, Transfer
from megaflow.infra.images.snapshots import snapshot
from megaflow.infra.sandboxes import ImageUnavailable, Pack, SandboxLost
from megaflow.schemas.containers import build_key
from megaflow.schemas.events import PUSH_SECONDS
from megaflow.schemas.files import Files


class Images(Lender[LocalImage]):
    """The engine is the cache, so a pruned image is fetched again."""

    def __init__(self, host: FetchContext, mirrors: Mapping[str, str]) -> None:
        super().__init__(host, host.pulls)
        self._host, self._mirrors = host, mirrors

    @property
    def held(self) -> dict[str, list[str]]:
        return self._host.held

    @property
    def is_full(self) -> bool:
        return self._host.is_full

    def lease(
        self, wanted: str | Files, pack: Pack, timeout: float, *, is_needed: bool
    ) -> AbstractAsyncContextManager[LocalImage]:
        """`wanted` is an image's name or a Dockerfile's context. No process evicts the image meanwhile."""
        key = wanted if isinstance(wanted, str) else build_key(wanted)

        async def get(loan: Loan) -> LocalImage:
            fetch = Fetch(self._host, loan, key, timeout)
            async with _as_sandbox_errors(f"get the image {key}"):
                if isinstance(wanted, str):
                    image = await fetch.pull(mirrored(wanted, self._mirrors))
                else:
                    image = await fetch.build(wanted, pack)
                is_awaited = not loan.ticket.is_needed
                await asyncio.to_thread(self._host.cache.record.expect, short(image.id), is_awaited=is_awaited)
            return image

        return self.lend(key, get, is_needed=is_needed)

    async def push(self, container: str, origin: LocalImage, name: str) -> str:
        """Push a container's files with the settings of `origin`, and return the name with its digest."""
        repository, tag = parse_repository_tag(name)

        def request(client: docker.APIClient, login: dict[str, str] | None) -> Iterator[dict[str, Any]]:
            # This client is never hung up on, so it tidies up after a cancelled push too.
            with (
                self._host.api.client(PUSH_SECONDS) as keeper,
                snapshot(keeper, container, origin.config, f"{repository}:{tag or 'latest'}"),
            ):
                yield from client.push(repository, tag or "latest", stream=True, decode=True, auth_config=login)

        async with _as_sandbox_errors(f"push {name}"):
            registry = resolve_repository_name(repository)[0]
            transfer = Transfer(f"push {name}", registry, PUSH_SECONDS, UNREACHABLE_TRIES)
            progress = await self._host.transfers.run(transfer, request)
        if not progress.digest:
            raise ImageUnavailable(f"cannot push {name}: the engine named no digest")
        return f"{name}@{progress.digest}"


@asynccontextmanager
async def _as_sandbox_errors(purpose: str) -> AsyncIterator[None]:
    try:
        yield
    except DockerException as error:
        raise ImageUnavailable(f"cannot {purpose}: {cause(error)}") from error
    except ENGINE_ERRORS as error:
        raise SandboxLost(f"the Docker engine does not answer: {cause(error)}") from error
