"""Layers and archives made by hand, and a look at an image as overlayfs shows it."""

import io
import json
import subprocess
import tarfile
from functools import partial

from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.images.local import LocalImages
from megaflow.infra.namespace.client import opened
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.schemas.image_settings import ImageSettings
from tests.infra.sandboxes.registry import sha256
from tests.infra.sandboxes.rig import pack, tar_of, unique

_MOUNT = """
cd /proc/self/fd/0 && exec unshare -m bash -c '
trees=${0%::*}
[ "$trees" = "$0" ] || for tree in ${trees//:/ }; do mount -t overlay - -o lowerdir=$tree::o,userxattr $tree; done
mount -t overlay - -o lowerdir=empty:$trees,userxattr /mnt && cd /mnt && eval "$1"' "$0" "$1"
"""


def member(name, content=b"", **fields):
    found = tarfile.TarInfo(name)
    found.size = len(content)
    for field, value in fields.items():
        setattr(found, field, value)
    return found, content


def layer(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for each, content in members:
            tar.addfile(each, io.BytesIO(content))
    return buffer.getvalue()


def docker_archive(layers, names=(), diff_ids=None, **config):
    settings = {"config": config, "rootfs": {"type": "layers", "diff_ids": diff_ids or list(map(sha256, layers))}}
    files = {f"{number}/layer.tar": content for number, content in enumerate(layers)}
    manifest = [{"Config": "config.json", "RepoTags": names, "Layers": list(files)}]
    return tar_of(files | {"config.json": json.dumps(settings), "manifest.json": json.dumps(manifest)})


class Deployment:
    def __init__(self, namespace, folder, stack):
        self.namespace, self.folder, self.blobs, self._stack = namespace, folder, folder / "blobs", stack
        self._importer = None

    async def host(self, store=None, gate=None, mirrors=None, may_stub=True, firewall=None, **settings):
        logins = {"registries": {gate.address: gate.login}} if gate else {}
        settings = ImageSettings(store=self.folder / (store or unique()), **logins | settings)
        blobs, firewall = partial(FolderBlobs, self.blobs), firewall or Firewall()
        images = LocalImages(self.namespace, settings, mirrors or {}, blobs, firewall, may_stub=may_stub)
        return await self._stack.enter_async_context(images)

    async def add(self, name, *layers, **config):
        """Import an image of these layers."""
        self._importer = self._importer or await self.host()
        (path := self.folder / unique()).write_bytes(docker_archive(layers, **config))
        await self._importer.import_archive(path, name)
        return name

    async def look(self, host, wanted, script):
        """What the script prints in the image's root folder. It runs this machine's programs."""
        async with lease(host, wanted) as image:
            return await self.look_into(image, script)

    async def look_into(self, image, script):
        command = ["bash", "-c", _MOUNT, image.lowerdir, script]
        with opened(image.folder) as folder:
            done = await self.namespace.call(partial(subprocess.run, stdin=folder, capture_output=True), command)
        assert not (done.returncode or done.stderr), done.stderr
        return done.stdout.decode().strip()

    def packed_bytes(self):
        return sum(path.stat().st_size for path in self.blobs.glob("images/1/packs/*"))


def lease(host, wanted, is_needed=True, timeout=120):
    return host.lease(wanted, pack, timeout, is_needed=is_needed)


async def use(host, wanted, **options):
    async with lease(host, wanted, **options) as image:
        return image


def object_bytes(image):
    return sum(path.stat().st_size for path in image.folder.glob("o/*/*"))
