"""The tests' Debian image in a blob store and a host's store of their own, for local sandboxes. It needs no Docker."""

import asyncio
import hashlib
import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.images.local import LocalImages
from megaflow.infra.namespace.client import NamespaceUnavailable, UserNamespace
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.infra.sandboxes.local import LocalImageOptions, LocalRuntime
from megaflow.schemas.image_settings import ImageSettings
from tests.services import needed, unavailable
from tests.services.docker import IMAGE, root_files


class ImageStore:
    image = IMAGE

    def __init__(self, folder):
        needed("images")
        self.folder = Path(folder)
        self.blobs, self.store = self.folder / "blobs", self.folder / "store"

    def fill(self, *layers):
        """`layers` are tar files that go on top of Debian."""
        archive = write_archive(self.folder / "image.tar", [root_files(), *layers])
        asyncio.run(self._import(archive))
        archive.unlink()
        return self

    def open_images(self, namespace, **settings):
        blobs = partial(FolderBlobs, self.blobs)
        return LocalImages(namespace, ImageSettings(store=self.store, **settings), {}, blobs, Firewall())

    def runtime(self, deployment="tests", host="one", folder=None, **settings):
        options = LocalImageOptions(partial(self.open_images, **settings), self.image, True, folder)
        return LocalRuntime(deployment, host, images=options)

    async def _import(self, archive):
        try:
            async with UserNamespace() as namespace, self.open_images(namespace) as images:
                await images.import_archive(archive, self.image)
                async with images.lease(self.image, None, 600, is_needed=True):
                    pass
        except NamespaceUnavailable as error:
            unavailable(str(error))


def write_archive(path, layers):
    """As `docker save` would, of an image with these layers."""
    diff_ids = []
    for layer in layers:
        with layer.open("rb") as file:
            diff_ids.append(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")
    config = {"os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": diff_ids}}
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": diff_ids}]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for layer, name in zip(layers, diff_ids, strict=True):
            tar.add(layer, name)
        for name, content in {"config.json": config, "manifest.json": manifest}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data := json.dumps(content).encode())
            tar.addfile(member, io.BytesIO(data))
    return path


@pytest.fixture(scope="session")
def image_store(tmp_path_factory):
    with ThreadPoolExecutor() as thread:  # A test's own event loop may be running.
        return thread.submit(ImageStore(tmp_path_factory.mktemp("images")).fill).result()
