"""Lends images to sandboxes, with one pull or build however many want it, and pushes new ones."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import docker
from docker.auth import resolve_repository_name
from docker.errors import DockerException
from docker.utils import parse_repository_tag

from megaflow.infra.docker_api import ENGINE_ERRORS, cause
from megaflow.infra.images.cache_index import short
from megaflow.infra.images.fetch import Fetch, FetchContext, LocalImage
from megaflow.infra.images.names import mirrored
from megaflow.infra.images.snapshots import snapshot
from megaflow.infra.images.transfers import UNREACHABLE_TRIES, Transfer
from megaflow.infra.sandboxes import ImageUnavailable, Pack, SandboxLost
from megaflow.schemas.containers import build_key
from megaflow.schemas.events import PUSH_SECONDS
from megaflow.schemas.files import Files

TIDY_SECONDS = 60


@dataclass(eq=False)
class _SharedFetch:
    fetch: Fetch
    task: asyncio.Task[LocalImage]
    users: int = 0


class Images:
    """Remembers only what is under way. The engine is the cache, so a failure or a pruned image is fetched again."""

    def __init__(self, host: FetchContext, mirrors: Mapping[str, str]) -> None:
        self._host, self._mirrors = host, mirrors
        self._under_way: dict[str, _SharedFetch] = {}
        self._is_untidy = asyncio.Event()
        self._has_grown = False
        self._tidying = asyncio.create_task(self._keep_tidy())

    @property
    def held(self) -> dict[str, list[str]]:
        return self._host.cache.held

    @property
    def is_full(self) -> bool:
        return self._host.cache.is_full

    @asynccontextmanager
    async def lease(
        self, wanted: str | Files, pack: Pack, timeout: float, *, is_needed: bool
    ) -> AsyncIterator[LocalImage]:
        """`wanted` is an image's name or a Dockerfile's context. No process evicts the image meanwhile."""
        if isinstance(wanted, str):
            shared = self._join(wanted, timeout, lambda fetch: fetch.pull(mirrored(wanted, self._mirrors)))
        else:
            shared = self._join(build_key(wanted), timeout, lambda fetch: fetch.build(wanted, pack))
        shared.users += 1
        if is_needed:
            self._host.pulls.promote(shared.fetch.ticket)
        try:
            yield await asyncio.shield(shared.task)
        finally:
            shared.users -= 1
            self._end_if_unwanted(shared)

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
            transfer = Transfer(f"push {name}", request, registry, PUSH_SECONDS, UNREACHABLE_TRIES)
            progress = await self._host.transfers.run(transfer)
        if not progress.digest:
            raise ImageUnavailable(f"cannot push {name}: the engine named no digest")
        return f"{name}@{progress.digest}"

    async def close(self) -> None:
        tasks = [self._tidying, *(shared.task for shared in self._under_way.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def settle(self) -> None:
        """Evict what the last sandboxes have kept over the budget."""
        if self.is_full or self._has_grown:
            await self._host.tidy()

    def _join(self, key: str, timeout: float, get: Callable[[Fetch], Awaitable[LocalImage]]) -> _SharedFetch:
        def forget(task: asyncio.Task[LocalImage]) -> None:
            if self._under_way.get(key) is shared:
                del self._under_way[key]
            if not task.cancelled():
                task.exception()  # Every waiter may have left.
            self._end_if_unwanted(shared)

        if key in self._under_way and not self._under_way[key].task.done():
            return self._under_way[key]
        fetch = Fetch(self._host, key, timeout)
        shared = self._under_way[key] = _SharedFetch(fetch, asyncio.create_task(self._get(key, fetch, get)))
        shared.task.add_done_callback(forget)
        return shared

    async def _get(self, key: str, fetch: Fetch, get: Callable[[Fetch], Awaitable[LocalImage]]) -> LocalImage:
        async with _as_sandbox_errors(f"get the image {key}"):
            image = await get(fetch)
            is_awaited = not fetch.ticket.is_needed
            await asyncio.to_thread(self._host.cache.expect, short(image.id), is_awaited=is_awaited)
        if key not in self.held and not is_awaited:
            self._is_untidy.set()
        return image

    def _end_if_unwanted(self, shared: _SharedFetch) -> None:
        if shared.task.done() and not shared.users:
            shared.fetch.release()
            self._has_grown |= shared.fetch.has_brought and not shared.fetch.ticket.is_needed
            if self.is_full or not shared.fetch.ticket.is_needed:
                self._is_untidy.set()

    async def _keep_tidy(self) -> None:
        """The timer is for what other processes and the user do to the engine."""
        while True:
            self._is_untidy.clear()
            await self._host.tidy()
            with suppress(TimeoutError):
                async with asyncio.timeout(TIDY_SECONDS):
                    await self._is_untidy.wait()


@asynccontextmanager
async def _as_sandbox_errors(purpose: str) -> AsyncIterator[None]:
    try:
        yield
    except DockerException as error:
        raise ImageUnavailable(f"cannot {purpose}: {cause(error)}") from error
    except ENGINE_ERRORS as error:
        raise SandboxLost(f"the Docker engine does not answer: {cause(error)}") from error
