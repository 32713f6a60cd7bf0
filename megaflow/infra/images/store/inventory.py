"""What the blob store and a host's store hold, and what keeping images by content saves."""

import asyncio

from megaflow.infra.images.eviction import weight
from megaflow.infra.images.names import canonical
from megaflow.infra.images.store.catalog import Catalog
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.manifest import short_name
from megaflow.infra.images.store.record import Record
from megaflow.schemas.base import Data


class ListedImage(Data):
    name: str
    id: str
    source: str
    is_shared: bool
    """The blob store has it."""
    bytes: int | None
    """What it would take alone, if the host has it."""


class Inventory(Data):
    images: list[ListedImage]
    packed_bytes: int
    disk_bytes: int
    layer_bytes: int
    """What the host's images would take if only their layers were shared."""


async def take_inventory(host: HostStore, catalog: Catalog) -> Inventory:
    shared, packed_bytes = await catalog.records(), await catalog.packed_bytes()
    return await asyncio.to_thread(_inventory, host, shared, packed_bytes)


def _inventory(host: HostStore, shared: dict[str, Record], packed_bytes: int) -> Inventory:
    entries = host.entries().values()
    sizes = {layer: host.whole_size(layer) for entry in entries for layer in entry.layers}
    names = {canonical(key) for entry in entries for key in entry.keys}
    held = {name: record for name in names if (record := host.record(name))}

    def listed(name: str, record: Record) -> ListedImage:
        size = sum(sizes.get(short_name(layer), 0) for layer in set(record.layers)) if host.has(record) else None
        facts = {"id": record.id, "source": record.source, "is_shared": name in shared, "bytes": size}
        return ListedImage.model_validate({"name": name.removeprefix("library/"), **facts})

    return Inventory(
        images=[listed(name, record) for name, record in sorted((held | shared).items())],
        packed_bytes=packed_bytes,
        disk_bytes=weight(entry.layers for entry in entries),
        layer_bytes=sum(sizes.values()),
    )
