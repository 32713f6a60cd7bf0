"""Lends images to local sandboxes, as trees that overlayfs can mount."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import which
from typing import Self

import structlog

from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.images.build_lock import OpenBlobs
from megaflow.infra.images.lending import Lender, Loan, LocalImage
from megaflow.infra.images.local_fetch import LocalFetch, StoreContext
from megaflow.infra.images.logins import Logins
from megaflow.infra.images.names import check_name, registry_of
from megaflow.infra.images.pull_queue import PullQueue, PullTicket
from megaflow.infra.images.retries import UNREACHABLE_TRIES, Transfer, with_retries
from megaflow.infra.images.sources.buildah import NO_BUILDAH, Build
from megaflow.infra.images.sources.engine import Engine
from megaflow.infra.images.sources.registry import NO_SKOPEO, Registry
from megaflow.infra.images.store import export
from megaflow.infra.images.store.catalog import Catalog
from megaflow.infra.images.store.converter import Converter
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.image_folder import write_image
from megaflow.infra.images.store.inventory import Inventory, take_inventory
from megaflow.infra.images.store.lookup import Lookup
from megaflow.infra.images.store.manifest import BadLayer, short_name
from megaflow.infra.images.store.record import Record
from megaflow.infra.namespace.client import Descriptor, UserNamespace
from megaflow.infra.sandboxes import ImageUnavailable, Pack, SandboxLost
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.schemas.containers import build_key
from megaflow.schemas.errors import BadInput, Outage, as_bad_input
from megaflow.schemas.events import PUSH_SECONDS
from megaflow.schemas.files import Files
from megaflow.schemas.image_settings import ImageSettings

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class StoredImage(LocalImage):
    folder: Path
    lowerdir: str
    """Relative to `folder`. `stubs.mount_trees` makes it one for overlayfs with `userxattr`."""
    record: Record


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
        self._opened: StoreContext | None = None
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
        return [gap for program, gap in (("skopeo", NO_SKOPEO), ("buildah", NO_BUILDAH)) if not which(program)]

    def lease(
        self, wanted: str | Files, pack: Pack, timeout: float, *, is_needed: bool
    ) -> AbstractAsyncContextManager[StoredImage]:
        """`wanted` is an image's name or a Dockerfile's context. No process evicts the image meanwhile."""
        key = wanted if isinstance(wanted, str) else build_key(wanted)

        async def get(loan: Loan) -> StoredImage:
            with _as_sandbox_errors(f"get the image {key}"):
                opened = await self._open()
                fetch = LocalFetch(opened, loan, timeout)
                if isinstance(wanted, str):
                    record = await fetch.pull(wanted)
                else:
                    record = await fetch.build(key, partial(pack, wanted))
            facts = record.id, record.name, record.config, fetch.build_log
            return StoredImage(
                *facts, folder=opened.host.files, lowerdir=opened.host.lowerdir(record.layers), record=record
            )

        return self._lender.lend(key, get, is_needed=is_needed)

    async def push(self, image: StoredImage, upper: int, left_out: Collection[str], name: str) -> str:
        """Push a leased image with an overlay's upper folder as one more layer, and return the name with its digest."""
        with _as_sandbox_errors(f"push {name}"):
            check_name(name)
            host = (await self._open()).host
            async with asyncio.timeout(PUSH_SECONDS), host.scratch() as folder:
                changes = partial(self._namespace.call, export.write_upper, Descriptor(upper), set(left_out))
                stored = [partial(host.call, export.write_stored, short_name(it)) for it in image.record.layers]
                await write_image(folder, image.config, [*stored, changes])
                transfer = Transfer(f"push {name}", registry_of(name), PUSH_SECONDS, UNREACHABLE_TRIES)
                digest = await with_retries(transfer, self._logins, lambda logins: Registry(name, logins).push(folder))
        return f"{name}@{digest}"

    async def prepare(self, wanted: str | Files, pack: Pack, timeout: float, *, refresh: bool = False) -> Record:
        """Have it in the blob store. The host gets only the images that a Dockerfile builds on."""
        key, loan = wanted if isinstance(wanted, str) else build_key(wanted), Loan(PullTicket(is_needed=True))
        try:
            with _as_sandbox_errors(f"prepare the image {key}"):
                fetch = LocalFetch(await self._open(), loan, timeout)
                if isinstance(wanted, str):
                    return await fetch.convert(wanted, refresh=refresh)
                return await fetch.share_build(key, partial(pack, wanted), refresh=refresh)
        finally:
            loan.release()

    async def import_archive(self, path: Path, name: str | None) -> tuple[str, Record]:
        """Convert it into the blob store. With no name, the image keeps the one that it has in the archive."""
        with as_bad_input(path, BadLayer, BadInput):
            return await (await self._open()).lookup.import_archive(path, name)

    async def is_converted(self, key: str) -> bool:
        """Whether the deployment or this host has an image of that name, or from that Dockerfile."""
        with suppress(BadInput, Outage, OSError):
            return bool(await (await self._open()).lookup.stored(key))
        return False

    async def inventory(self) -> Inventory:
        with as_bad_input(self._settings.store):
            return await take_inventory((await self._open()).host, self.catalog)

    async def tidy(self) -> None:
        try:
            if self._opened or (self._settings.store / self._namespace.ids.key).is_dir():
                await (await self._open()).host.tidy()
        except OSError as error:
            log.warning("the disk budget could not be checked", cause=str(error))

    async def _open(self) -> StoreContext:
        async with self._opening:
            if not self._opened:
                store, budget_mb = self._settings.store, self._settings.disk_budget_mb
                host = await HostStore.open(self._namespace, store, budget_mb, may_stub=self._may_stub)
                converter = Converter(self.catalog, host, self._logins)
                lookup = Lookup(self.catalog, host, self._engine, converter, self._mirrors)
                build = partial(Build, host, self._firewall, self._settings.build_memory_mb)
                self._opened = StoreContext(host, self.catalog, converter, lookup, self._pulls, build)
        return self._opened


@contextmanager
def _as_sandbox_errors(purpose: str) -> Iterator[None]:
    try:
        yield
    except (BadLayer, BadInput, NoCheckpoint) as error:
        raise ImageUnavailable(f"cannot {purpose}: {error}") from error
    except TimeoutError as error:
        raise ImageUnavailable(f"cannot {purpose}: not done in time") from error
    except OSError as error:  # The host is at fault, and another may do better.
        raise SandboxLost(f"cannot {purpose}: {error}") from error
