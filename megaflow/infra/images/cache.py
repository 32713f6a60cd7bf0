"""Keeps the record true to the engine, and the images that we fetched within the disk budget."""

import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import structlog
from docker.errors import APIError, NotFound

from megaflow.infra.docker_api import cause
from megaflow.infra.images.cache_index import CachedImage, CacheIndex, budget_for, disk_of, folder_for, short
from megaflow.infra.images.eviction import victims, weight
from megaflow.infra.images.layers import layer_ids, measure
from megaflow.infra.images.names import as_tag, repository_of

log = structlog.get_logger()


class ImageCache:
    """Every method blocks."""

    def __init__(self, engine: dict[str, Any], budget_mb: int | None) -> None:
        self.record = _open_record(folder_for(engine))
        self.held: dict[str, list[str]] = {}
        self.is_full = False
        """Images that are in use or awaited leave no room for another."""
        self._budget_mb, self._disk = budget_mb, disk_of(engine)
        self._layer_ids: dict[str, list[str]] = {}

    def not_ours(self, client: Any) -> set[str]:
        """No fetch makes these ours. One of ours is left out, since it may be evicted and come back meanwhile."""
        ours = {image for image, entry in self.record.entries().items() if entry.is_ours}
        return {short(image) for image in client.images(all=True, quiet=True)} - ours

    def note(self, client: Any, found: dict[str, Any], key: str | None, *, tag: str | None, is_new: bool) -> None:
        """`tag` is a name that we gave the image, and `is_new` says that the engine lacked it until we fetched it."""
        image, copy_id = short(found["Id"]), _copy_id(found)
        with self.record.exclusively("writing"):
            known = self.record.get(image)
            is_known = known and known.copy_id == copy_id
            entry = known if known and is_known else CachedImage(copy_id=copy_id, layers=measure(client, found))
            news = {
                "is_ours": entry.is_ours or is_new,
                "tags": entry.tags | ({as_tag(tag)} if tag else set()),
                "keys": entry.keys | ({key} if key else set()),
            }
            if (updated := entry.model_copy(update=news)) != known:
                self.record.put(image, updated)

    def holder(self, client: Any, name: str) -> Literal["megaflow", "user"] | None:
        """Who gave an image that name, if the engine has one."""
        with suppress(NotFound):
            entry = self.record.get(short(client.inspect_image(name)["Id"]))
            return "megaflow" if entry and as_tag(name) in entry.tags else "user"
        return None

    def tidy(self, client: Any) -> None:
        with self.record.exclusively("tidying"):
            entries = self.record.entries()  # Before the listing, which so has every image that they know.
            listed = {short(image["Id"]): image for image in client.images(all=True)} if entries else {}
            for image in entries.keys() - listed.keys():
                with self.record.seizing(image) as is_seized:
                    if is_seized and not _inspect(client, image):
                        self.record.forget(image)
            entries = {image: entry for image, entry in entries.items() if image in listed}
            for image in self._trim(client, entries, listed):
                del entries[image]
            self.held = self.record.listing(entries)

    def _trim(self, client: Any, entries: dict[str, CachedImage], listed: dict[str, dict[str, Any]]) -> list[str]:
        ours = {image: entry for image, entry in entries.items() if _is_ours(entry, listed[image])}
        taken = weight(entry.layers for entry in ours.values())
        budget = budget_for(self._budget_mb, self._disk, taken)
        if budget is None or taken <= budget:
            self.is_full = False
            return []

        theirs = listed.keys() - ours.keys()
        free = self._layers_in(client, theirs)
        busy = {short(listed[image].get("ParentId") or "") for image in theirs}
        busy |= {short(container["ImageID"]) for container in client.containers(all=True)}
        held = {
            image: self.record.as_held(image, entry, short(listed[image].get("ParentId") or ""), is_busy=image in busy)
            for image, entry in ours.items()
        }

        gone: list[str] = []
        needed: set[str] = set()
        for image in victims(held, free, budget):
            if image not in needed and self._evict(client, image, ours[image]):
                gone.append(image)
            else:
                needed.add(held[image].parent)
        is_over = weight((ours[image].layers for image in ours.keys() - gone), free) > budget
        self.is_full = is_over or any(held[image].is_awaited for image in gone)
        return gone

    def _layers_in(self, client: Any, images: Collection[str]) -> set[str]:
        known = {image: self._layer_ids.get(image) for image in images}
        for image in (image for image, layers in known.items() if layers is None):
            known[image] = layer_ids(found) if (found := _inspect(client, image)) else []
        self._layer_ids = {image: layers or [] for image, layers in known.items()}
        return {layer for layers in self._layer_ids.values() for layer in layers}

    def _evict(self, client: Any, image: str, entry: CachedImage) -> bool:
        with self.record.seizing(image) as is_seized:
            if not is_seized:
                return False
            found = _inspect(client, image)
            if found and not (_is_ours(entry, found) and entry.copy_id == _copy_id(found)):
                self.record.forget(image)
                return False
            try:
                _remove(client, found or {})
            except APIError as error:
                log.warning("an image could not be evicted", image=image, cause=cause(error))
                return False
            self.record.forget(image)
        log.info("evicted an image", image=min(entry.keys, default=image))
        return True


def _open_record(folder: Path) -> CacheIndex:
    try:
        return CacheIndex(folder)
    except OSError as error:
        log.warning("the record of images lasts only for this process: set XDG_CACHE_HOME", cause=str(error))
        return CacheIndex(Path(tempfile.mkdtemp(prefix="megaflow-images-")))


def _inspect(client: Any, image: str) -> dict[str, Any] | None:
    with suppress(NotFound):
        return dict(client.inspect_image(f"sha256:{image}"))
    return None


def _copy_id(found: dict[str, Any]) -> str:
    """The engine unpacks each layer in a folder with a random name."""
    return str(((found.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir", ""))


def _is_ours(entry: CachedImage, image: dict[str, Any]) -> bool:
    tags = {as_tag(tag) for tag in image.get("RepoTags") or [] if tag != "<none>:<none>"}
    sources = {repository_of(name) for name in image.get("RepoDigests") or [] if name != "<none>@<none>"}
    return entry.is_ours and tags <= entry.tags and sources <= set(map(repository_of, entry.tags))


def _remove(client: Any, found: dict[str, Any]) -> None:
    """Name by name and without force, so that the engine keeps it for a container or a tag that has just come."""
    names = [*(found.get("RepoTags") or []), *(found.get("RepoDigests") or [])]
    for name in names or filter(None, [found.get("Id")]):
        with suppress(NotFound):
            client.remove_image(name, noprune=True)
