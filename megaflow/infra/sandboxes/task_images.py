"""The images of a task's sandbox and of its sidecars, for any runtime that has images."""

import asyncio
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Generic, Protocol, TypeVar

import structlog

from megaflow.infra.sandboxes import ImageUnavailable, Pack
from megaflow.infra.sandboxes.shell import DEFAULT_WORKDIR
from megaflow.schemas.containers import Sidecar
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment

log = structlog.get_logger()

PREFETCHES = 8

Image = TypeVar("Image", covariant=True)


class ImageSource(Protocol[Image]):
    @property
    def is_full(self) -> bool: ...

    def lease(
        self, wanted: str | Files, pack: Pack, timeout: float, *, is_needed: bool
    ) -> AbstractAsyncContextManager[Image]: ...


class TaskImages(Generic[Image]):
    def __init__(self, source: ImageSource[Image], default_image: str) -> None:
        self._source, self._default_image = source, default_image
        self._prefetches = 0

    async def lease(
        self, leases: AsyncExitStack, environment: Environment, pack: Pack, *, is_needed: bool = True
    ) -> list[Image]:
        """The sandbox's own, and then its sidecars'."""
        parts: list[Environment | Sidecar] = [environment, *environment.sidecars]
        wanted = [
            self._source.lease(self._name_of(part), pack, environment.build_timeout, is_needed=is_needed)
            for part in parts
        ]
        tasks = [asyncio.create_task(leases.enter_async_context(each)) for each in wanted]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:  # Or one would add to `leases` after another's failure had closed it.
                task.cancel()

    def keys(self, environment: Environment) -> list[str]:
        return environment.image_keys + ([] if environment.image or environment.build else [self._default_image])

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        if self._prefetches >= PREFETCHES or self._source.is_full:
            return
        self._prefetches += 1
        try:
            async with AsyncExitStack() as leases:
                await self.lease(leases, environment, pack, is_needed=False)
        except Exception as error:
            log.info("a prefetch failed", cause=str(error))
        finally:
            self._prefetches -= 1

    def _name_of(self, wanted: Environment | Sidecar) -> str | Files:
        if wanted.build and not wanted.image:
            return wanted.build
        if isinstance(wanted, Sidecar) and not wanted.image:
            raise ImageUnavailable(f"the sidecar {wanted.name} needs an image or a Dockerfile")
        return wanted.image or self._default_image


def workdir_of(environment: Environment, images_own: str | None) -> str:
    return environment.workdir or ((images_own or "/") if environment.image or environment.build else DEFAULT_WORKDIR)


def host_names(environment: Environment) -> list[str]:
    """Those that stand for loopback in a sandbox and its sidecars."""
    beside = ["main", *(sidecar.name for sidecar in environment.sidecars)] if environment.sidecars else []
    return list(dict.fromkeys(["sandbox", *beside]))
