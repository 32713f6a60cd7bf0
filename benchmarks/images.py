"""What thirty SWE-bench-like images cost on disk, and what the next one costs to fetch, beside Docker.

Run it as root from the repository root with `python -m benchmarks.images`. It starts its own engine and registry, and
needs micromamba, PyPI and 8 GB of disk.
"""

import argparse
import asyncio
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import structlog

from benchmarks import image_set
from megaflow.infra.namespace.client import UserNamespace
from tests.infra.images.rig import Deployment, use
from tests.infra.sandboxes.registry import ACCOUNT, MB, Registry, running_registry
from tests.services.docker import DockerEngine

LOGIN = dict(zip(("username", "password"), ACCOUNT, strict=True))


class Fetch(NamedTuple):
    bytes: int
    seconds: float


class Side(NamedTuple):
    fetches: dict[str, Fetch]
    disk_bytes: int
    inodes: int


def disk_of(folder: Path) -> tuple[int, int]:
    """The bytes of its blocks, and its inodes."""
    blocks, inodes = (subprocess.check_output(["du", "-s", it, folder]).split()[0] for it in ("-B1", "--inodes"))
    return int(blocks), int(inodes)


def fill(registry: Registry, folder: Path) -> None:
    with DockerEngine(folder / "builder") as engine, tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, image in image_set.build(engine, Path(scratch)):
            image.tag(f"{registry.address}/{name}")
            assert '"error"' not in engine.client.images.push(f"{registry.address}/{name}", auth_config=LOGIN)
            engine.client.images.remove(f"{registry.address}/{name}", noprune=True)
            print(f"made {name}", flush=True)


def with_docker(registry: Registry, folder: Path) -> Side:
    fetches, held = {}, set()
    with DockerEngine(folder / "docker", has_image=False) as engine:
        for _, name in image_set.names():
            manifest = registry.manifest(*name.split(":"))
            blobs = {(it["digest"], it["size"]) for it in (manifest["config"], *manifest["layers"])}
            started = time.perf_counter()
            engine.client.images.pull(f"{registry.address}/{name}", auth_config=LOGIN)
            fetches[name] = Fetch(sum(size for _, size in blobs - held), time.perf_counter() - started)
            held |= blobs
        return Side(fetches, *disk_of(engine.folder / "data"))


async def with_megaflow(registry: Registry, folder: Path) -> tuple[dict[str, Side], float, int]:
    """Return each kind of host's figures, the seconds that converting took, and the blob store's bytes."""
    sides = {}
    async with UserNamespace() as namespace, AsyncExitStack() as stack:
        deployment = Deployment(namespace, folder, stack)
        converter = await deployment.host(registries={registry.address: LOGIN})
        started = time.perf_counter()
        for _, name in image_set.names():
            await converter.prepare(f"{registry.address}/{name}", None, 600)
        seconds = time.perf_counter() - started

        for may_stub in (True, False):
            host, fetches = await deployment.host(str(may_stub), may_stub=may_stub), {}
            for _, name in image_set.names():
                before, started = host.catalog.bytes_read, time.perf_counter()
                image = await use(host, f"{registry.address}/{name}", timeout=600)
                fetches[name] = Fetch(host.catalog.bytes_read - before, time.perf_counter() - started)
            check = "cd testbed; git() { command git -c safe.directory='*' $@; }; git fsck && git describe --tags"
            assert await deployment.look_into(image, check) == name.partition(":")[2]
            sides[f"local, with {image.folder.parent.name}"] = Side(fetches, *disk_of(folder / str(may_stub)))
    return sides, seconds, disk_of(deployment.blobs)[0]


def report(docker: Side, ours: dict[str, Side]) -> Iterator[str]:
    yield "disk for the 30 images (target: 1/5 of Docker's)"
    for label, side in {"Docker": docker, **ours}.items():
        share = docker.disk_bytes / side.disk_bytes
        yield f"  {label:20} {side.disk_bytes / MB:7,.0f} MB  1/{share:.1f}  {side.inodes:9,} inodes"

    yield "the mean next image, whose environment the host has (targets: 1/10 of the bytes, 1/5 of the time)"
    later = [(it.project, name) for it, name in image_set.names() if not name.endswith(f":{it.releases.split()[0]}")]
    groups = {project: [name for it, name in later if it == project] for project, _ in later}
    groups |= {"all": [name for _, name in later], "the first": [image_set.names()[0][1]]}
    for project, names in groups.items():
        for label, side in {"docker pull": docker, **ours}.items():
            own, theirs = (_mean([it.fetches[name] for name in names]) for it in (side, docker))
            size = f"{own.bytes / MB:6.2f} MB  1/{theirs.bytes / own.bytes:.1f}"
            yield f"  {project:9} {label:20} {size:18} {own.seconds:5.2f} s  1/{theirs.seconds / own.seconds:.1f}"


def _mean(fetches: list[Fetch]) -> Fetch:
    return Fetch(sum(it.bytes for it in fetches) // len(fetches), sum(it.seconds for it in fetches) / len(fetches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", type=Path, help="a folder that keeps the images for the next run")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["DOCKER_HOST"] = f"unix://{folder}/no-engine"
        (kept := options.registry or folder / "registry").mkdir(exist_ok=True)
        with running_registry(kept) as registry:
            if not (kept / "filled").exists():
                fill(registry, folder)
                (kept / "filled").touch()
            docker = with_docker(registry, folder)
            ours, seconds, blob_bytes = asyncio.run(with_megaflow(registry, folder))
        print(*report(docker, ours), sep="\n")
        print(f"converting all 30, one at a time: {seconds:.0f} s")
        print(
            f"the blob store: {blob_bytes / MB:,.0f} MB, and the registry: {disk_of(kept / 'docker')[0] / MB:,.0f} MB"
        )


if __name__ == "__main__":
    main()
