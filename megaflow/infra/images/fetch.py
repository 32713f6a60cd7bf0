"""Gets one image into the engine, and keeps it from eviction for as long as anyone holds it."""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import structlog
from docker.auth import resolve_repository_name
from docker.errors import NotFound

from megaflow.infra.docker_api import ENGINE_ERRORS, DockerApi, cause
from megaflow.infra.images import base_images
from megaflow.infra.images.build_lock import OpenBlobs, build_lock
from megaflow.infra.images.cache import ImageCache
from megaflow.infra.images.cache_index import Lease, short
from megaflow.infra.images.lending import Loan
from megaflow.infra.images.lending import LocalImage as LocalImage
from megaflow.infra.images.names import pinned
from megaflow.infra.images.pull_queue import PullQueue
from megaflow.infra.images.retries import Transfer
from megaflow.infra.images.transfers import Transfers
from megaflow.infra.sandboxes import ImageUnavailable, Pack
from megaflow.infra.spool import Content, reader
from megaflow.schemas.files import Files

log = structlog.get_logger()

SHARING_TRIES = 3
"""A host can do without the build repository, so it does not wait long for it."""

_STEP = re.compile(r" ---> ([0-9a-f]{12})\n")
_BASE = re.compile(r"Status: Downloaded newer image for (\S+)")


@dataclass(frozen=True)
class FetchContext:
    """What the fetches of one host share."""

    api: DockerApi
    cache: ImageCache
    transfers: Transfers
    pulls: PullQueue
    has_bridge: bool
    architecture: str
    build_repository: str | None
    open_blobs: OpenBlobs | None
    base_checks: dict[str, float] = field(default_factory=dict)
    """When each base image was last checked."""

    @property
    def held(self) -> dict[str, list[str]]:
        return self.cache.held

    @property
    def is_full(self) -> bool:
        return self.cache.is_full

    async def tidy(self) -> None:
        try:
            await self.api.call(self.cache.tidy)
        except ENGINE_ERRORS as error:
            log.warning("the disk budget could not be checked", cause=cause(error))


class Fetch:
    def __init__(self, host: FetchContext, loan: Loan, key: str, timeout: float) -> None:
        self._host, self._loan, self._key, self._timeout = host, loan, key, timeout
        self._made: dict[str, str | None] = {}
        """What the latest try has brought, by names or ids, each with the tag that it got."""

    async def pull(self, source: str) -> LocalImage:
        if image := await self._find(self._key, source):
            return image
        await self._pull(source)
        return await self._require(source)

    async def build(self, context: Files, pack: Pack) -> LocalImage:
        host = self._host
        name = f"{self._key.partition(':')[2]}-{host.architecture}"
        shared = host.build_repository and f"{host.build_repository}:{name}"
        image = await self._if_current(await self._find(self._key, shared or self._key))
        if shared:
            image = image or await self._pull_shared(shared)
        async with AsyncExitStack() as stack:
            if shared and host.open_blobs and not image:
                await stack.enter_async_context(build_lock(host.open_blobs, name, self._timeout))
                image = await self._if_current(await self._find(self._key, shared)) or await self._pull_shared(shared)
            if not image:
                image = await self._build(await pack(context))
                if shared:
                    await self._share(image, shared)
        return replace(image, name=image.id)

    async def _pull(self, source: str, tries: float = math.inf) -> None:
        def request(client: Any, login: object) -> Iterator[dict[str, Any]]:
            for entry in client.pull(source, stream=True, decode=True, auth_config=login):
                yield entry
                if "error" in entry:
                    return
            self._made[source] = source

        transfer = Transfer(f"pull {source}", resolve_repository_name(source)[0], self._timeout, tries)
        await self._host.transfers.run(transfer, request, self._turn)

    async def _build(self, tar: Content) -> LocalImage:
        bases = await asyncio.to_thread(base_images.named_in, tar)
        for base in bases:
            await self._get_base(base)
            with suppress(NotFound):
                await self._host.api.call(partial(self._hold, name=base))
        label = json.dumps(await self._host.api.call(partial(base_images.contents, names=bases)))
        network = None if self._host.has_bridge else "none"
        options = {"tag": self._key, "rm": True, "forcerm": True, "network_mode": network, "custom_context": True}

        def request(client: Any, login: object) -> Iterator[dict[str, Any]]:
            steps: list[Lease] = []
            try:
                for entry in client.build(
                    fileobj=reader(tar), labels={base_images.LABEL: label}, decode=True, **options
                ):
                    if step := _STEP.fullmatch(entry.get("stream", "")):
                        steps.append(self._host.cache.record.lease(step[1]))
                        self._made[f"sha256:{step[1]}"] = None
                    elif base := _BASE.fullmatch(entry.get("status", "")):
                        self._made[base[1]] = base[1]
                    elif entry.get("stream") == f"Successfully tagged {self._key}\n":
                        self._made[self._key] = self._key
                    yield entry
            finally:
                for lease in steps:
                    lease.close()

        transfer = Transfer("build the task's Dockerfile", None, self._timeout)
        progress = await self._host.transfers.run(transfer, request, self._turn)
        return replace(await self._require(self._key), build_log=progress.log)

    async def _pull_shared(self, shared: str) -> LocalImage | None:
        try:
            await self._pull(shared, SHARING_TRIES)
        except ImageUnavailable as error:
            log.debug("the build repository does not give the image", cause=str(error))
        return await self._if_current(await self._find(shared))

    async def _if_current(self, image: LocalImage | None) -> LocalImage | None:
        """None if one of the images that it was built on has changed under its name."""
        if not image or (then := base_images.recorded(image.config)) is None:
            return None
        for base in then:
            await self._refresh_base(base)
        now = await self._host.api.call(partial(base_images.contents, names=list(then)))
        return image if now.items() <= then.items() else None

    async def _get_base(self, name: str) -> None:
        await self._refresh_base(name)
        if not await self._host.api.call(partial(self._host.cache.holder, name=name)):
            await self._pull(name)

    async def _refresh_base(self, name: str) -> None:
        """Now and then, pull it again. A tag that the user has set is left as it is."""
        host, now = self._host, time.monotonic()
        if host.base_checks.get(name, -math.inf) + base_images.CHECK_SECONDS < now and "@" not in name:
            host.base_checks[name] = now
            found = await host.api.call(partial(host.cache.holder, name=name))
            if found == "megaflow" or (not found and host.build_repository):
                try:
                    await self._pull(name, tries=1)
                except ImageUnavailable as error:
                    log.warning("a base image could not be checked for changes", cause=str(error))

    async def _share(self, image: LocalImage, shared: str) -> None:
        repository, tag = shared.rsplit(":", 1)

        def request(client: Any, login: object) -> Iterator[dict[str, Any]]:
            self._host.cache.note(client, client.inspect_image(image.id), None, tag=shared, is_new=False)
            client.tag(image.id, repository, tag)
            yield from client.push(repository, tag, stream=True, decode=True, auth_config=login)

        registry = resolve_repository_name(repository)[0]
        try:
            await self._host.transfers.run(Transfer(f"push {shared}", registry, self._timeout, SHARING_TRIES), request)
        except ImageUnavailable as error:
            log.warning("other hosts must build this image too", cause=str(error))

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """It lasts until there is room again, which bounds by how much the budget is passed."""
        host = self._host
        async with host.pulls.take(self._loan.ticket):
            before = await host.api.call(host.cache.not_ours)
            try:
                yield
            finally:
                with suppress(*ENGINE_ERRORS):
                    await host.api.call(lambda client: self._enter(client, before))
            if self._loan.ticket.is_needed:  # While it is held, a prefetch would push out what is more useful.
                await host.tidy()

    def _enter(self, client: Any, before: set[str]) -> None:
        """Put on the record what the try has brought, the steps and bases of a failed build too."""
        made, self._made = self._made, {}
        self._loan.has_brought |= bool(made)
        for name, tag in reversed(list(made.items())):
            with suppress(NotFound):
                found = self._hold(client, name)
                self._host.cache.note(client, found, None, tag=tag, is_new=short(found["Id"]) not in before)

    def _hold(self, client: Any, name: str) -> dict[str, Any]:
        image = client.inspect_image(name)["Id"]
        self._loan.leases.append(self._host.cache.record.lease(short(image)))
        return dict(client.inspect_image(image))  # It may have been evicted just before the lease.

    async def _find(self, *names: str) -> LocalImage | None:
        def find(client: Any, held_as: str) -> LocalImage:
            found = self._hold(client, held_as)
            self._host.cache.note(client, found, self._key, tag=None, is_new=False)
            with_digest = pinned(self._key, found.get("RepoDigests") or [], held_as)
            return LocalImage(found["Id"], with_digest or found["Id"], found.get("Config") or {})

        for name in dict.fromkeys(names):
            with suppress(NotFound):
                image = await self._host.api.call(partial(find, held_as=name))
                while len(self._loan.leases) > 1:  # The engine keeps an image's steps and base for it.
                    self._loan.leases.pop(0).close()
                return image
        return None

    async def _require(self, name: str) -> LocalImage:
        if image := await self._find(name):
            return image
        raise ImageUnavailable(f"the image {name} was removed as soon as it came")
