"""Converts images into the blob store, and each layer only once."""

import asyncio
import gzip
import shutil
import tempfile
import zlib
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from megaflow.infra.images.logins import Login, Logins
from megaflow.infra.images.names import check_name
from megaflow.infra.images.retries import Transfer, Turn, with_retries
from megaflow.infra.images.sources.archive import Archive, Span, chosen, record_of
from megaflow.infra.images.sources.engine import Engine
from megaflow.infra.images.sources.registry import Described, Registry
from megaflow.infra.images.store import export
from megaflow.infra.images.store.catalog import Catalog, together
from megaflow.infra.images.store.claims import Claims
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.manifest import BadLayer, short_name
from megaflow.infra.images.store.record import Record
from megaflow.infra.images.store.scan import scan
from megaflow.infra.namespace.client import Descriptor
from megaflow.schemas.errors import BadInput

SCANS_AT_ONCE = 4

Download = Callable[[list[str], Path], Awaitable[dict[str, Span]]]
"""It gets at least those layers into an empty folder."""


class Converter:
    """Its methods raise `BadLayer` and `BadInput` for an image that is refused."""

    def __init__(self, catalog: Catalog, host: HostStore, logins: Logins) -> None:
        self._catalog, self._host, self._logins = catalog, host, logins
        self._claims, self._scans = Claims(), asyncio.Semaphore(SCANS_AT_ONCE)

    async def from_registry(self, name: str, source: str, transfer: Transfer, turn: Turn) -> Record:
        """`source` is `name` after the mirrors."""

        async def describe(logins: list[Login]) -> Described:
            return await Registry(source, logins).describe(name)

        async def download(layers: list[str], folder: Path) -> dict[str, Span]:
            async def attempt(logins: list[Login]) -> dict[str, Span]:
                return await Registry(source, logins).download(image, layers, folder)

            return await with_retries(transfer, self._logins, attempt, turn)

        image = await with_retries(transfer, self._logins, describe, turn)
        await self.convert(image.record, download)
        return image.record

    async def from_engine(self, record: Record, engine: Engine, timeout: float, turn: Turn) -> None:
        def find(saved: Path) -> dict[str, Span]:
            archive = Archive(saved)
            return archive.spans(chosen(archive.images(), None), record)

        async def download(_: list[str], folder: Path) -> dict[str, Span]:
            async with turn(), asyncio.timeout(timeout):
                await engine.save(record, folder / "saved", timeout)
            return await asyncio.to_thread(find, folder / "saved")

        await self.convert(record, download)

    async def from_archive(self, path: Path, name: str | None) -> tuple[str, Record]:
        """With no name, the image keeps the one that it has in the archive."""
        async with self._host.scratch() as folder:
            archive = await asyncio.to_thread(lambda: Archive(_uncompressed(path, folder)))
            image = chosen(await asyncio.to_thread(archive.images), name)
            if not (name := name or next(iter(image.names), None)):
                raise BadInput("the image in it has no name: give one")
            check_name(name)
            record = record_of(image.config, "archive")
            await self.convert(record, lambda *_: asyncio.to_thread(archive.spans, image, record))
        return name, record

    async def convert(self, record: Record, download: Download | None = None) -> None:
        async def add(layers: list[str]) -> None:
            async with self._host.scratch() as folder:
                layers = [layer for layer in layers if not await self._add_from_host(layer, folder)]
                spans = await download(layers, folder) if layers and download else {}
                await together(self._add_layer(layer, spans.get(layer), folder) for layer in layers)

        await self._claims.supply(partial(self._catalog.lacking, record.layers), add)

    async def _add_from_host(self, diff_id: str, scratch: Path) -> bool:
        """The host may hold it for another deployment, and may evict it at any moment."""
        if not self._host.has_layer(diff_id):
            return False
        with tempfile.TemporaryFile(dir=scratch) as frames:
            try:
                held = await self._host.call(export.stage, short_name(diff_id), Descriptor(frames.fileno()))
            except (FileNotFoundError, BadLayer):
                return False
            await self._catalog.add_layer(diff_id, held, frames)
        return True

    async def _add_layer(self, diff_id: str, span: Span | None, scratch: Path) -> None:
        if not span:
            raise BadLayer(f"the layer {diff_id[:19]} is missing")
        async with self._scans:
            with span.file.open("rb") as source, tempfile.TemporaryFile(dir=scratch) as frames:
                arguments = Descriptor(source.fileno()), span.start, span.stop, diff_id, Descriptor(frames.fileno())
                try:
                    scanned = await self._host.namespace.call(scan, *arguments)
                except BadLayer as error:
                    raise BadLayer(f"the layer {diff_id[:19]} is refused: {error}") from None
                await self._catalog.add_layer(diff_id, scanned, frames)


def _uncompressed(path: Path, scratch: Path) -> Path:
    """People often keep `docker save | gzip`."""
    if path.is_dir():
        return path
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path
    try:
        with gzip.open(path) as packed, (scratch / "archive").open("wb") as plain:
            shutil.copyfileobj(packed, plain)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"it is no whole gzip file ({error})") from None
    return scratch / "archive"
