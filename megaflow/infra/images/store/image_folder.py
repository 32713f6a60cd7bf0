"""Writes an image as a folder that skopeo and buildah read as `dir:`."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from megaflow.infra.images.store.catalog import together
from megaflow.infra.images.store.record import ARCHITECTURE
from megaflow.infra.namespace.client import Descriptor

WriteLayer = Callable[[Descriptor], Awaitable[None]]

_DOCKER = "application/vnd.docker"


async def write_image(folder: Path, config: dict[str, Any], writers: Sequence[WriteLayer]) -> list[str]:
    """Return the digests of the layers that they wrote."""
    turns = asyncio.Semaphore(2)

    async def add(number: int, write: WriteLayer) -> dict[str, Any]:
        async with turns:
            with (draft := folder / str(number)).open("wb") as file:
                await write(Descriptor(file.fileno()))
            return await asyncio.to_thread(_as_blob, draft, "image.rootfs.diff.tar")

    layers = await together(add(number, write) for number, write in enumerate(writers))
    digests = [layer["digest"] for layer in layers]
    settings = {"architecture": ARCHITECTURE, "os": "linux", "config": config}
    history = [{"created": "1970-01-01T00:00:00Z"}] * len(layers)
    rootfs = {"type": "layers", "diff_ids": digests}
    (folder / "config").write_text(json.dumps(settings | {"rootfs": rootfs, "history": history}))
    manifest = {"schemaVersion": 2, "mediaType": f"{_DOCKER}.distribution.manifest.v2+json", "layers": layers}
    manifest["config"] = _as_blob(folder / "config", "container.image.v1+json")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for path in folder.iterdir():  # The namespace's root reads them as any other user.
        path.chmod(0o644)
    return digests


def _as_blob(path: Path, kind: str) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    size = path.rename(path.with_name(digest)).stat().st_size
    return {"mediaType": f"{_DOCKER}.{kind}", "size": size, "digest": f"sha256:{digest}"}
