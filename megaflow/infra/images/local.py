"""Lends images to local sandboxes, as trees that overlayfs can mount."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import which
from typing import NamedTuple, Self

import structlog

from megaflow.infra.images.build_lock import OpenBlobs
from megaflow.infra.images.lending import Lender, Loan, LocalImage
from megaflow.infra.images.logins import Logins
from megaflow.infra.images.names import canonical
from megaflow.infra.images.pull_queue import PullQueue
from megaflow.infra.images.sources.engine import Engine
from megaflow.infra.images.sources.registry import NO_SKOPEO
from megaflow.infra.images.store.catalog import Catalog
from megaflow.infra.images.store.converter import Converter
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.lookup import Lookup
from megaflow.infra.images.store.manifest import BadLayer
from megaflow.infra.images.store.record import Record
from megaflow.infra.namespace.client import UserNamespace
from megaflow.infra.sandboxes import ImageUnavailable, Pack, SandboxLost
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.schemas.containers import build_key
from megaflow.schemas.errors import BadInput, Outage, as_bad_input
from megaflow.schemas.files import Files
from megaflow.schemas.image_settings import ImageSettings

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class StoredImage(LocalImage):
    folder: Path
    lowerdir: str
    """Relative to `folder`. `stubs.mount_trees` makes it one for overlayfs with `userxattr`."""
    record: Record


class _Opened(NamedTuple):
    host: HostStore
    lookup: Lookup


class LocalImages:
    """The host's store is opened when it is first needed, so a run with no image leaves none."""

    def __init__(
        self,
        namespace: UserNamespace,
        settings: ImageSettings,
        mirrors: Mapping[str, str],
        open_blobs: OpenBlobs,
        firewall: Firewall,
        *,
        may_stub: bool = True,
    ) -> None:
        """Without `may_stub`, trees hold whole files, as fuse-overlayfs needs them."""
        self.catalog = Catalog(open_blobs)
        self._namespace, self._settings, self._mirrors, self._firewall = namespace, settings, mirrors, firewall
        self._may_stub = may_stub
        self._logins = Logins(settings.registries)
        self._pulls, self._engine = PullQueue(settings.concurrent_pulls), Engine()
        self._opened: _Opened | None = None
        self._opening = asyncio.Lock()
        self._lender: Lender[StoredImage]

    async def __aenter__(self) -> Self:
        self._lender = Lender(self, self._pulls)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._lender.close()
            await self._lender.settle()
        finally:
            self._engine.close()
            await self.catalog.close()

    @property
    def held(self) -> dict[str, list[str]]:
        return self._opened.host.held if self._opened else {}

    @property
    def is_full(self) -> bool:
        return bool(self._opened and self._opened.host.is_full)

    def gaps(self) -> list[str]:
        return [] if which("skopeo") else [NO_SKOPEO]

    def lease(
        self, wanted: str | Files, pack: Pack, timeout: float, *, is_needed: bool
    ) -> AbstractAsyncContextManager[StoredImage]:
        """`wanted` is an image's name or a Dockerfile's context. No process evicts the image meanwhile."""
        key = wanted if isinstance(wanted, str) else build_key(wanted)

        async def get(loan: Loan) -> StoredImage:
            with _as_sandbox_errors(f"get the image {key}"):
                if not isinstance(wanted, str):
                    raise ImageUnavailable("local sandboxes do not build Dockerfiles")
                return await self._get(key, loan, timeout)

        return self._lender.lend(key, get, is_needed=is_needed)

    async def import_archive(self, path: Path, name: str | None) -> tuple[str, Record]:
        """Convert it into the blob store. With no name, the image keeps the one that it has in the archive."""
        with as_bad_input(path, BadLayer, BadInput):
            return await (await self._open()).lookup.import_archive(path, name)

    async def is_converted(self, key: str) -> bool:
        """Whether the deployment or this host has an image of that name, or from that Dockerfile."""
        with suppress(BadInput, Outage, OSError):
            return bool(await (await self._open()).lookup.stored(key))
        return False

    async def push(self, image: StoredImage, upper: int, left_out: list[str], name: str) -> str:
        raise ImageUnavailable("local sandboxes are not pushed")

    async def tidy(self) -> None:
        try:
            if self._opened or (self._settings.store / self._namespace.ids.key).is_dir():
                await (await self._open()).host.tidy()
        except OSError as error:
            log.warning("the disk budget could not be checked", cause=str(error))

    async def _get(self, name: str, loan: Loan, timeout: float) -> StoredImage:
        lookup, turn = (await self._open()).lookup, partial(self._pulls.take, loan.ticket)
        record = await lookup.known(name, timeout, turn)
        if not record or not await self._hold(record, name, loan):
            record = await lookup.converted(name, timeout, turn)
            await self._fetch(record, name, loan, timeout)
        return await self._as_image(record)

    async def _hold(self, record: Record, key: str, loan: Loan) -> bool:
        """Lease it, and say whether the host has all of it."""
        host = (await self._open()).host

        def hold() -> bool:
            loan.leases.append(host.lease(record, key, canonical(key), is_awaited=not loan.ticket.is_needed))
            return host.has(record)

        return await asyncio.to_thread(hold)

    async def _fetch(self, record: Record, key: str, loan: Loan, timeout: float) -> None:
        """Its turn lasts until there is room again, which bounds by how much the budget is passed."""
        host = (await self._open()).host
        if await self._hold(record, key, loan):
            return
        async with self._pulls.take(loan.ticket):
            loan.has_brought = True
            async with asyncio.timeout(timeout):
                await host.fetch(record, self.catalog)
            if loan.ticket.is_needed:  # While it is held, a prefetch would push out what is more useful.
                await self._hold(record, key, loan)
                await self.tidy()

    async def _as_image(self, record: Record, build_log: str = "") -> StoredImage:
        host = (await self._open()).host
        facts = record.id, record.name, record.config, build_log
        return StoredImage(*facts, folder=host.files, lowerdir=host.lowerdir(record), record=record)

    async def _open(self) -> _Opened:
        async with self._opening:
            if not self._opened:
                store, budget_mb = self._settings.store, self._settings.disk_budget_mb
                host = await HostStore.open(self._namespace, store, budget_mb, may_stub=self._may_stub)
                converter = Converter(self.catalog, host, self._logins)
                self._opened = _Opened(host, Lookup(self.catalog, host, self._engine, converter, self._mirrors))
        return self._opened


@contextmanager
def _as_sandbox_errors(purpose: str) -> Iterator[None]:
    try:
        yield
    except (BadLayer, BadInput) as error:
        raise ImageUnavailable(f"cannot {purpose}: {error}") from error
    except TimeoutError as error:
        raise ImageUnavailable(f"cannot {purpose}: not done in time") from error
    except OSError as error:  # The host is at fault, and another may do better.
        raise SandboxLost(f"cannot {purpose}: {error}") from error
