"""`megaflow images`, as a user drives it."""

import asyncio
import json

import pytest

from tests.builders import write_task
from tests.infra.images.rig import docker_archive, use
from tests.infra.sandboxes.registry import ACCOUNT, basic, shell_files
from tests.infra.sandboxes.rig import tar_of


@pytest.fixture
def megaflow(megaflow, deployment):
    megaflow.settings |= {"blobs": deployment.blobs, "images__store": deployment.folder / "store"}
    return megaflow


def task_on(folder, image):
    return write_task(folder, toml=f'[environment]\ndocker_image = "{image}"\n')


async def test_an_archive_is_imported_built_on_and_listed(megaflow, deployment, tmp_path):
    (tmp_path / "base.tar").write_bytes(docker_archive([tar_of(shell_files(), shell_files())], Env=["PATH=/bin"]))
    files = {
        "environment__Dockerfile": "FROM mine:1\nCOPY big /\nRUN cat /bin/bash > /copy",
        "environment__big": "x" * 999_999,
    }
    task = write_task(tmp_path / "built", **files)
    assert "no images yet" in megaflow("images").out

    nameless = megaflow("images", "import", "base.tar")
    assert (nameless.returncode, "base.tar: the image in it has no name" in nameless.err) == (2, True)
    assert megaflow("images", "import", "base.tar", "mine:1").out.startswith("mine:1: sha256:")
    prepared = megaflow("images", "prepare", task)
    assert (prepared.err, prepared.out) == ("[1/1] the Dockerfile of built: ready\n", "1 of 1 images are ready\n")

    [listed] = megaflow("images", "--json").lines
    assert [(it["source"], bool(it["bytes"])) for it in listed["images"]] == [("build", False), ("archive", True)]
    await use(await deployment.host("store"), listed["images"][0]["name"])
    [listed] = megaflow("images", "--json").lines
    assert listed["packed_bytes"] == deployment.packed_bytes()
    assert listed["layer_bytes"] - listed["disk_bytes"] > len(shell_files()["bin/bash"])
    assert "% less than" in megaflow("images").out


async def test_prepare_converts_what_it_can_and_follows_a_tag_only_when_asked(megaflow, gate, tmp_path):
    def prepare(*options):
        done = megaflow("images", "prepare", tmp_path / "tasks", "--json", *options)
        return done.returncode, {line["task"]: line["image"] or line["error"] for line in done.lines}

    login = {"auths": {gate.address: {"auth": basic(*ACCOUNT).removeprefix("Basic ")}}}
    (tmp_path / "config.json").write_text(json.dumps(login))
    task_on(tmp_path / "tasks/good", gate.image("one"))
    task_on(tmp_path / "tasks/missing", f"{gate.address}/{gate.repository}:missing")

    status, first = await asyncio.to_thread(prepare)
    assert status == 1 and "@sha256:" in first["good"] and "manifest unknown" in first["missing"]

    gate.image("one", mb=1)
    assert await asyncio.to_thread(prepare, "--filter", "good") == (0, {"good": first["good"]})
    status, moved = await asyncio.to_thread(prepare, "--filter", "good", "--refresh")
    assert status == 0 and moved["good"] != first["good"]
