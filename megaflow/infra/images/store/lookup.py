"""Finds what an image's name stands for, and has the image converted if the blob store lacks it."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import structlog

from megaflow.infra.images.base_images import CHECK_SECONDS
from megaflow.infra.images.build_lock import build_lock
from megaflow.infra.images.names import canonical, check_name, mirrored, registry_of
from megaflow.infra.images.retries import Transfer, Turn
from megaflow.infra.images.sources.engine import Engine
from megaflow.infra.images.store.catalog import Catalog
from megaflow.infra.images.store.converter import Converter
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.record import Record, file_name
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.errors import Outage

log = structlog.get_logger()

ENGINE_SECONDS = 1.0
CATALOG_SECONDS = 10.0
"""For how long an answer of the Docker engine, and a record from the blob store, are taken to hold."""


class Lookup:
    """A Docker engine's image comes first, then the deployment's, then the host's, and then the registry's."""

    def __init__(
        self, catalog: Catalog, host: HostStore, engine: Engine, converter: Converter, mirrors: Mapping[str, str]
    ) -> None:
        self._catalog, self._host, self._engine, self._converter = catalog, host, engine, converter
        self._mirrors = mirrors
        self._in_engine, self._in_catalog = _Answers(), _Answers()
        self._published: set[tuple[str, str]] = set()
        self._base_checks: dict[str, float] = {}

    async def known(self, name: str, timeout: float, turn: Turn) -> Record | None:
        """Without asking a registry. Its layers may be neither on the host nor in the blob store."""
        if not (record := await self.in_engine(name)):
            return await self.stored(name)
        if (name, record.id) not in self._published:
            self._published.add((name, record.id))
            stored = await self.stored(name)
            if stored and stored.source == "engine" and stored.id != record.id:  # Hosts with no engine go by that.
                await self._from_engine(name, record, timeout, turn)
        return record

    async def in_engine(self, name: str) -> Record | None:
        check_name(name)
        return await self._in_engine.get(name, ENGINE_SECONDS, partial(self._engine.find, name, self._source(name)))

    async def stored(self, name: str) -> Record | None:
        """The deployment's record, or else the host's."""
        try:
            record = await self._in_catalog.get(name, CATALOG_SECONDS, partial(self._catalog.record, canonical(name)))
        except Outage:
            if not (record := self._host.record(canonical(name))):
                raise
        return record or self._host.record(canonical(name))

    async def converted(self, name: str, timeout: float, turn: Turn) -> Record:
        """The blob store has its record and all its layers."""
        if record := await self.in_engine(name):
            await self._from_engine(name, record, timeout, turn)
            return record
        if record := await self.whole(name):
            return record
        if (record := self._host.record(canonical(name))) and record.source != "registry":
            await self._converter.convert(record)
            await self.publish(name, record)
            return record
        async with build_lock(self._catalog.blobs, f"image-{file_name(canonical(name))}", timeout):
            return await self.whole(name) or await self._from_registry(name, timeout, turn)

    async def whole(self, name: str) -> Record | None:
        """The deployment's record as it is now, if the blob store has its layers."""
        self._in_catalog.forget(name)
        record = await self._catalog.record(canonical(name))
        return record if record and not await self._catalog.lacking(record.layers) else None

    async def refreshed(self, name: str, timeout: float, turn: Turn) -> Record:
        """As `converted`, with a tag as its engine or registry has it now. An imported image has neither."""
        if record := await self.in_engine(name):
            await self._converter.from_engine(record, self._engine, timeout, turn)
            await self.publish(name, record)
            return record
        if (record := await self.whole(name)) and (record.source == "archive" or "@" in name):
            return record
        return await self._from_registry(name, timeout, turn)

    async def check_base(self, name: str, timeout: float, turn: Turn) -> None:
        """Now and then, ask the registry whether a tag that came from it has moved."""
        if "@" in name or time.monotonic() < self._base_checks.get(name, -math.inf) + CHECK_SECONDS:
            return
        self._base_checks[name] = time.monotonic()
        if (record := await self.known(name, timeout, turn)) and record.source == "registry":
            try:
                await self._from_registry(name, timeout, turn, tries=1)
            except ImageUnavailable as error:
                log.warning("a base image could not be checked for changes", cause=str(error))

    async def import_archive(self, path: Path, name: str | None) -> tuple[str, Record]:
        name, record = await self._converter.from_archive(path, name)
        await self.publish(name, record)
        return name, record

    async def publish(self, name: str, record: Record) -> None:
        await self._catalog.put_record(canonical(name), record)
        self._in_catalog = _Answers()

    async def _from_engine(self, name: str, record: Record, timeout: float, turn: Turn = nullcontext) -> None:
        """One host's engine does not overrule what the deployment has from a registry or an archive."""
        await self._converter.from_engine(record, self._engine, timeout, turn)
        stored = await self._catalog.record(canonical(name))
        if not stored or (stored.source == "engine" and stored != record):
            await self.publish(name, record)

    async def _from_registry(self, name: str, timeout: float, turn: Turn, tries: float = math.inf) -> Record:
        source = self._source(name)
        transfer = Transfer(f"pull {source}", registry_of(source), timeout, tries)
        record = await self._converter.from_registry(name, source, transfer, turn)
        await self.publish(name, record)
        return record

    def _source(self, name: str) -> str:
        return mirrored(name, self._mirrors)


class _Answers:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, Record | None]] = {}

    async def get(self, name: str, seconds: float, ask: Callable[[], Awaitable[Record | None]]) -> Record | None:
        now = time.monotonic()
        if name in self._latest and now < self._latest[name][0] + seconds:
            return self._latest[name][1]
        answer = await ask()
        self._latest = {other: it for other, it in self._latest.items() if now < it[0] + seconds}
        self._latest[name] = now, answer
        return answer

    def forget(self, name: str) -> None:
        self._latest.pop(name, None)
