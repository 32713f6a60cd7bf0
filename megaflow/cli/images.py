"""`images` lists the images of local sandboxes, converts those of tasks ahead of time, and imports archives."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from megaflow import tasksets
from megaflow.cli import options as o
from megaflow.cli.terminal import one_line, print_table, say, say_json, tell
from megaflow.infra.archives import pack
from megaflow.infra.images.local import LocalImages
from megaflow.infra.images.store.inventory import Inventory
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.infra.spool import Content
from megaflow.schemas.containers import Sidecar, build_key
from megaflow.schemas.files import Files
from megaflow.schemas.folders import expand
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Environment
from megaflow.tasksets import Loaded
from megaflow.wiring.sandboxes import open_images


class _Wanted(NamedTuple):
    source: str | Files
    timeout: float
    loaded: Loaded


@o.setting_flags(deployment=["home"])
async def list_(settings: Settings, as_json: o.Json = False) -> int:
    async with open_images(settings) as images:
        inventory = await images.inventory()
    if as_json:
        say_json(inventory.model_dump_json())
    elif inventory.images:
        _print(inventory, settings)
    else:
        say("no images yet: `megaflow images prepare TASKS` converts those that tasks need")
    return 0


@o.setting_flags(*o.SELECTION, deployment=["home"])
async def prepare(
    settings: Settings,
    tasks: o.Tasks,
    refresh: Annotated[
        bool, Option("--refresh", help="Ask registries whether tags have moved, and build Dockerfiles again.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each image.")] = False,
) -> int:
    wanted: dict[str, _Wanted] = {}
    for key, each in _images_of(tasksets.load(tasks, settings.filters, settings.slice)):
        wanted.setdefault(key, each)
    waiting, failures = iter(wanted.items()), []
    done = 0

    async def work(images: LocalImages) -> None:
        nonlocal done
        for key, (source, timeout, loaded) in waiting:
            image = error = None
            try:
                image = (await images.prepare(source, partial(_pack, images, loaded), timeout, refresh=refresh)).name
            except ImageUnavailable as failure:
                failures.append(error := str(failure))
            done += 1
            name = key if isinstance(source, str) else f"the Dockerfile of {loaded.name}"
            if as_json:
                say_json(json.dumps({"name": key, "task": loaded.name, "image": image, "error": error}))
            tell(one_line(f"[{done}/{len(wanted)}] {name}: {error or 'ready'}"))

    async with open_images(settings) as images, asyncio.TaskGroup() as group:
        for _ in range(settings.images.concurrent_pulls):
            group.create_task(work(images))
    (tell if as_json else say)(f"{done - len(failures)} of {done} images are ready")
    return 1 if failures else 0


@o.setting_flags(deployment=["home"])
async def import_(
    settings: Settings,
    archive: Annotated[
        str, Argument(metavar="ARCHIVE", help="What `docker save` wrote, or an OCI archive or layout. Gzip is read.")
    ],
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="What tasks will call it. Default: its name in the archive.")
    ] = None,
) -> int:
    async with open_images(settings) as images:
        name, record = await images.import_archive(expand(Path(archive)), name)
    say(f"{name}: {record.id}")
    return 0


def _images_of(tasks: Iterable[Loaded]) -> Iterator[tuple[str, _Wanted]]:
    for loaded in tasks:
        for environment in filter(None, (loaded.task.environment, loaded.task.grader)):
            parts: list[Environment | Sidecar] = [environment, *environment.sidecars]
            for source in filter(None, (part.image or part.build for part in parts)):
                key = source if isinstance(source, str) else build_key(source)
                yield key, _Wanted(source, environment.build_timeout, loaded)


async def _pack(images: LocalImages, loaded: Loaded, context: Files) -> Content:
    async with images.catalog.blobs() as blobs:
        if context.archive and (make := loaded.archives.get(context.archive.key or "")):
            await blobs.put(context.archive.key, await asyncio.to_thread(make))
        return await pack(context, blobs)


def _print(inventory: Inventory, settings: Settings) -> None:
    rows = [
        (it.name, it.source, "yes" if it.is_shared else "no", "no" if it.bytes is None else _size(it.bytes))
        for it in inventory.images
    ]
    print_table(("image", "from", "in the blob store", "on this host"), rows)
    say(f"\nthe blob store: {_size(inventory.packed_bytes)} of packs")
    if inventory.layer_bytes:
        saved = max(0, 1 - inventory.disk_bytes / inventory.layer_bytes)
        say(f"this host: {_size(inventory.disk_bytes)} in {settings.images.store}")
        say(f"  {saved:.0%} less than the {_size(inventory.layer_bytes)} that they take with only their layers shared")


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GB" if count >= 2**30 else f"{count / 2**20:,.1f} MB"
