"""Gets one image into a host's store, and keeps it from eviction for as long as anyone holds it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from megaflow.infra.images import base_images
from megaflow.infra.images.build_lock import build_lock
from megaflow.infra.images.lending import Loan
from megaflow.infra.images.names import canonical
from megaflow.infra.images.pull_queue import PullQueue
from megaflow.infra.images.sources.archive import Span
from megaflow.infra.images.sources.buildah import Build
from megaflow.infra.images.store.catalog import Catalog
from megaflow.infra.images.store.converter import Converter
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.lookup import Lookup
from megaflow.infra.images.store.record import Record, file_name
from megaflow.infra.spool import Content

log = structlog.get_logger()

PackContext = Callable[[], Awaitable[Content]]


@dataclass(frozen=True)
class StoreContext:
    """What the fetches of one host share."""

    host: HostStore
    catalog: Catalog
    converter: Converter
    lookup: Lookup
    pulls: PullQueue
    new_build: Callable[[Path], Build]


class LocalFetch:
    def __init__(self, context: StoreContext, loan: Loan, timeout: float) -> None:
        self.build_log = ""
        self._context, self._host, self._lookup = context, context.host, context.lookup
        self._loan, self._timeout, self._turn = loan, timeout, partial(context.pulls.take, loan.ticket)

    async def pull(self, name: str) -> Record:
        record = await self._lookup.known(name, self._timeout, self._turn)
        if record and await self._hold(record, name):
            return record
        return await self._fetch(await self.convert(name), name)

    async def convert(self, name: str, *, refresh: bool = False) -> Record:
        """Into the blob store."""
        return await (self._lookup.refreshed if refresh else self._lookup.converted)(name, self._timeout, self._turn)

    async def build(self, key: str, pack: PackContext) -> Record:
        """The host's own comes first, since its engine may hold another base than those of other hosts."""
        record = await self._if_current(self._host.record(canonical(key)))
        if record and await self._hold(record, key):
            return record
        return await self._fetch(await self.share_build(key, pack), key)

    async def share_build(self, key: str, pack: PackContext, *, refresh: bool = False) -> Record:
        """Build it into the blob store, unless that has it or another host is building it."""
        if not refresh and (record := await self._if_current(await self._lookup.whole(key))):
            return record
        async with build_lock(self._context.catalog.blobs, file_name(key), self._timeout):
            if not refresh and (record := await self._if_current(await self._lookup.whole(key))):
                return record
            return await self._build(key, await pack())

    async def _build(self, key: str, context: Content) -> Record:
        async def layers(*_: object) -> dict[str, Span]:
            return spans

        bases = {}
        for name in await asyncio.to_thread(base_images.named_in, context):
            await self._lookup.check_base(name, self._timeout, self._turn)
            bases[name] = await self.pull(name)
        async with self._turn(), self._host.scratch() as scratch:
            log.info("working on an image", purpose="build the task's Dockerfile")
            build = self._context.new_build(self._host.workspace(scratch))
            record, spans = await build.run(context, bases, self._timeout)
            await self._context.converter.convert(record, layers)
        await self._lookup.publish(key, record)
        self.build_log = build.log
        return record

    async def _if_current(self, record: Record | None) -> Record | None:
        """None if one of the images that it was built on has changed under its name."""
        for name, then in record.bases.items() if record else ():
            await self._lookup.check_base(name, self._timeout, self._turn)
            if (now := await self._lookup.known(name, self._timeout, self._turn)) and now.fingerprint != then:
                return None
        return record

    async def _hold(self, record: Record, key: str) -> bool:
        """Lease it, and say whether the host has all of it."""

        def hold() -> bool:
            is_awaited = not self._loan.ticket.is_needed
            self._loan.leases.append(self._host.lease(record, key, canonical(key), is_awaited=is_awaited))
            return self._host.has(record)

        return await asyncio.to_thread(hold)

    async def _fetch(self, record: Record, key: str) -> Record:
        """Its turn lasts until there is room again, which bounds by how much the budget is passed."""
        if await self._hold(record, key):
            return record
        async with self._turn():
            self._loan.has_brought = True
            async with asyncio.timeout(self._timeout):
                await self._host.fetch(record, self._context.catalog)
            if self._loan.ticket.is_needed:  # While it is held, a prefetch would push out what is more useful.
                await self._hold(record, key)  # It may have begun as a prefetch.
                await self._host.tidy()
        return record
