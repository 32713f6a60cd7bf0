"""The images on a host's disk, within its budget. Many processes may share them, and any may be killed."""

import asyncio
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import structlog
from pydantic import ValidationError

from megaflow.infra.images.cache_index import CachedImage, CacheIndex, Lease, budget_for
from megaflow.infra.images.eviction import victims, weight
from megaflow.infra.images.store import layout, objects, trees
from megaflow.infra.images.store.catalog import Catalog, together
from megaflow.infra.images.store.claims import Claims
from megaflow.infra.images.store.manifest import BadLayer, short_name
from megaflow.infra.images.store.record import Record, file_name
from megaflow.infra.images.store.stubs import follows_stubs
from megaflow.infra.images.store.sweep import remove_work, sweep
from megaflow.infra.namespace.client import Descriptor, UserNamespace, opened
from megaflow.schemas.rollouts import digest

log = structlog.get_logger()

T = TypeVar("T")

LAYERS_AT_ONCE = 4
POLL_SECONDS = 0.05

_SWEEPING = "sweeping"
"""The lock that is shared while a layer claims its objects, and held alone while unclaimed ones are removed."""


class HostStore:
    """`files` belongs to the namespace, whose workers alone write there. The rest is this user's own."""

    def __init__(self, namespace: UserNamespace, folder: Path, budget_mb: int | None, *, has_stubs: bool) -> None:
        self.namespace, self.has_stubs = namespace, has_stubs
        self.files = namespace.own(folder / "files")
        self.index = CacheIndex(folder / "images")
        self.held: dict[str, list[str]] = {}
        self.is_full = False
        self._folder, self._budget_mb = folder, budget_mb
        self._locks = CacheIndex(folder / "locks")
        self._claims, self._turns = Claims(), asyncio.Semaphore(LAYERS_AT_ONCE)
        self._tidying = asyncio.Lock()
        for name in ("names", "scratch"):
            (folder / name).mkdir(0o700, exist_ok=True)

    @classmethod
    async def open(cls, namespace: UserNamespace, root: Path, budget_mb: int | None, *, may_stub: bool) -> Self:
        """Trees with stubs and trees without are kept apart, since machines of both kinds may share `root`."""
        root /= namespace.ids.key
        answer = root / f"kernel-{digest([os.uname().release, os.uname().version])}"
        if may_stub and not answer.is_symlink():
            with opened(namespace.own(root / "trials")) as trials:
                is_followed = await namespace.call(follows_stubs, trials)
            with suppress(FileExistsError):
                answer.symlink_to("yes" if is_followed else "no")  # A link is made whole at once.
        kind = "stubs" if may_stub and answer.readlink().name == "yes" else "copies"
        return cls(namespace, root / kind, budget_mb, has_stubs=kind == "stubs")

    def lowerdir(self, layers: Sequence[str]) -> str:
        """Of a layer that an image has twice, only the upper one counts, and overlayfs refuses both."""
        trees = dict.fromkeys(f"{layout.TREES}/{short_name(layer)}" for layer in reversed(layers))
        return ":".join(trees or [layout.EMPTY]) + f"::{layout.OBJECTS}" * self.has_stubs

    def record(self, key: str) -> Record | None:
        """What the name stood for when it was last used here, if the host still has that."""
        with suppress(FileNotFoundError, ValidationError):
            record = Record.model_validate_json((self._folder / "names" / file_name(key)).read_bytes())
            return record if self.has(record) else None
        return None

    def has(self, record: Record) -> bool:
        return all(map(self.has_layer, record.layers))

    def has_layer(self, diff_id: str) -> bool:
        return os.access(f"{self.files}/{layout.TREES}/{short_name(diff_id)}", os.F_OK)

    def lease(self, record: Record, key: str, name: str, *, is_awaited: bool) -> Lease:
        """From now on no sweep takes its layers. `key` is what the task calls it, and `name` is that made canonical."""
        image = record.id.removeprefix("sha256:")
        lease = self.index.lease(image)
        try:
            entry = self.index.get(image)
            if not entry or key not in entry.keys or self.record(name) != record:
                self._enter(record, key, name)
            if is_awaited or (entry and entry.prefetched):
                self.index.expect(image, is_awaited=is_awaited)
        except BaseException:
            lease.close()
            raise
        return lease

    def _enter(self, record: Record, key: str, name: str) -> None:
        image, path = record.id.removeprefix("sha256:"), self._folder / "names" / file_name(name)
        with self._locks.shared(_SWEEPING), self.index.exclusively("writing"):
            layers = dict.fromkeys(map(short_name, record.layers), 0)
            entry = self.index.get(image) or CachedImage(copy_id="", layers=layers, is_ours=True)
            self.index.put(image, entry.model_copy(update={"keys": entry.keys | {key}}))
            path.with_name("draft").write_text(record.model_dump_json())
            path.with_name("draft").replace(path)

    async def fetch(self, record: Record, catalog: Catalog) -> None:
        """The caller holds its lease."""
        await together(self._fetch_layer(layer, catalog) for layer in set(record.layers))

    async def _fetch_layer(self, diff_id: str, catalog: Catalog) -> None:
        layer = short_name(diff_id)
        tree = self.files / layout.TREES / layer

        while not tree.exists():
            async with self._turns:
                with self._locks.seizing(f"layer-{layer}") as is_seized:
                    if is_seized and not tree.exists():
                        if not (manifest := await catalog.manifest(diff_id)):
                            raise BadLayer(f"the blob store has lost the manifest of {diff_id}")
                        await self._fetch_objects(layer, manifest, catalog)
                        await self.call(trees.add, layer, self.has_stubs, self.namespace.ids.has_range)
                        return
            await asyncio.sleep(POLL_SECONDS)

    async def _fetch_objects(self, layer: str, manifest: bytes, catalog: Catalog) -> None:
        lacking = objects.Lacking({}, {})

        async def look() -> set[str]:
            nonlocal lacking
            async with _entered(self._locks.shared(_SWEEPING)):
                lacking = await self.call(objects.begin, layer, manifest)
            return {*lacking.places, *lacking.drafts}

        async def bring(_: set[str]) -> None:
            with tempfile.TemporaryFile(dir=self._folder / "scratch") as fetched:
                places = await catalog.download(lacking.places, fetched)
                await self.call(objects.add, layer, Descriptor(fetched.fileno()), lacking._replace(places=places))

        await self._claims.supply(look, bring)

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """In a worker of the namespace, with a descriptor of `files` as its first argument."""
        with opened(self.files) as files:
            return await self.namespace.call(function, files, *arguments)

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        """A folder for a download or a build. The workers' drafts that are named for it go with it."""
        folder = self._folder / "scratch" / f"work-{secrets.token_hex(8)}"
        with self._locks.exclusively(folder.name):
            folder.mkdir()
            try:
                yield folder
            finally:
                await self._remove_scratch(folder)

    def workspace(self, scratch: Path) -> Path:
        """A folder that the namespace may write, and that goes with that scratch folder."""
        return self.namespace.own(self.namespace.own(self.files / layout.DRAFTS) / f"{scratch.name}.build")

    async def _remove_scratch(self, folder: Path) -> None:
        await self.call(remove_work, folder.name)
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        self._locks.forget(folder.name)

    def entries(self) -> dict[str, CachedImage]:
        """With the bytes that each layer takes. A file that layers share counts for one of them."""
        entries = self.index.entries()
        sizes = {
            layer: self._sum(layout.WEIGHTS, layer)
            for layer in {it for entry in entries.values() for it in entry.layers}
        }
        for entry in entries.values():
            entry.layers = {layer: sizes[layer] for layer in entry.layers}
        return entries

    def is_whole(self, entry: CachedImage) -> bool:
        return all((self.files / layout.TREES / layer).exists() for layer in entry.layers)

    def whole_size(self, layer: str) -> int:
        return self._sum(layout.SIZES, layer)

    def _sum(self, folder: str, layer: str) -> int:
        with suppress(FileNotFoundError, ValueError):
            return sum(map(int, (self.files / folder / layer).read_text().split()))
        return 0

    async def tidy(self) -> None:
        async with self._tidying:
            for folder in (self._folder / "scratch").glob("work-*"):
                with self._locks.seizing(folder.name) as is_abandoned:
                    if is_abandoned:
                        await self._remove_scratch(folder)
            is_crowded = False
            while True:  # Files that an evicted image shared stay, so there may still be too little room.
                has_evicted, has_lost_prefetch = await asyncio.to_thread(self._evict)
                is_crowded |= has_lost_prefetch
                if has_evicted or await asyncio.to_thread(self._has_stray_layers):
                    async with _entered(self._locks.exclusively(_SWEEPING)):
                        await self.call(sweep, await asyncio.to_thread(self._wanted_layers))
                if not has_evicted:
                    break
            self.is_full |= is_crowded

    def _evict(self) -> tuple[bool, bool]:
        """Forget half-fetched images and those over the budget. Say whether any went, and whether a prefetch did."""
        entries = self.entries()
        whole = {image: entry for image, entry in entries.items() if self.is_whole(entry)}
        taken = weight(entry.layers for entry in entries.values())
        budget = budget_for(self._budget_mb, self._folder, taken) or 0
        gone = [image for image in entries.keys() - whole.keys() if self._forget(image, if_whole=False)]
        held = {}
        if taken > budget and not gone:
            held = {image: self.index.as_held(image, entry) for image, entry in entries.items()}
            gone = [image for image in victims(held, (), budget) if self._forget(image, if_whole=True)]
            for image in gone:
                log.info("evicted an image", image=min(entries[image].keys, default=image))
        self.held = self.index.listing({image: entry for image, entry in whole.items() if image not in gone})
        self.is_full = taken > budget
        return bool(gone), any(held[image].is_awaited for image in gone if image in held)

    def _forget(self, image: str, *, if_whole: bool) -> bool:
        with self.index.seizing(image) as is_seized:
            if not is_seized or (not if_whole and (entry := self.index.get(image)) and self.is_whole(entry)):
                return False
            self.index.forget(image)
            return True

    def _wanted_layers(self) -> set[str]:
        return {layer for entry in self.index.entries().values() for layer in entry.layers}

    def _has_stray_layers(self) -> bool:
        """A process was killed before its sweep had ended."""
        return bool({path.name for path in (self.files / layout.USES).glob("*")} - self._wanted_layers())


@asynccontextmanager
async def _entered(lock: AbstractContextManager[Any]) -> AsyncIterator[None]:
    """Wait for it in a thread. If this is cancelled, the lock goes when the thread has it."""
    stack = ExitStack()
    entering = asyncio.ensure_future(asyncio.to_thread(stack.enter_context, lock))
    try:
        await asyncio.shield(entering)
        yield
    finally:
        entering.add_done_callback(lambda _: stack.close())
