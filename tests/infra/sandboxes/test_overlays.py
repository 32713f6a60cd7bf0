"""What only local sandboxes on images do: their folders, what they refuse, and the choice between them and Docker."""

import asyncio
import os
import signal
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from megaflow.infra.sandboxes import ImageUnavailable, overlays
from megaflow.infra.sandboxes.cgroups import Cgroups
from megaflow.infra.sandboxes.local_sandbox import OverlaySandbox
from megaflow.schemas.files import Files
from megaflow.schemas.sandbox_kinds import IMAGES
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Environment
from megaflow.wiring.sandboxes import choose_runtime
from tests.infra.sandboxes.rig import pack, say, unique, use

SUDO = "RUN useradd -m agent && touch /bin/sudo && chmod 4755 /bin/sudo && echo '%sudo ALL=(ALL) ALL' >/etc/sudoers"


@pytest.fixture
def folder():
    """Within the reach of the namespace's root."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


def built(store, *lines):
    return Files(text={"Dockerfile": "\n".join([f"FROM {store.image}", *lines])})


async def test_what_a_sandbox_wrote_is_closed_to_others_and_goes_with_it(image_store, folder):
    async with image_store.runtime(folder=folder) as runtime:
        sandbox = await runtime.open(Environment(), pack)
        await say(sandbox, "mkdir -p /closed/$(printf 'deep/%.0s' {1..400}); chown -R 5:5 /closed; chmod 0 /closed")
        [own] = folder.iterdir()
        assert (own.stat().st_mode & 0o777, (own / "0/upper/closed").exists()) == (0o700, True)
        await sandbox.close()
        assert not (own / "0").exists()
    assert not any(folder.iterdir())


KILLED = """
import asyncio, os, pathlib, sys
from megaflow.schemas.tasks import Environment
from tests.services.local_images import ImageStore

async def main(store, folder):
    async with ImageStore(store).runtime(folder=pathlib.Path(folder)) as runtime:
        await runtime.open(Environment(), None)
        os.kill(os.getpid(), 9)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_sweep_removes_what_a_killed_host_left_and_nothing_of_a_live_one(image_store, folder, monkeypatch):
    monkeypatch.setattr(overlays, "_STALE_SECONDS", -1)
    killed = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED, image_store.folder, folder)
    assert await killed.wait() == -signal.SIGKILL
    async with image_store.runtime(folder=folder) as live, image_store.runtime(folder=folder) as sweeper:
        sandbox = await live.open(Environment(), pack)
        assert (await sweeper.sweep(lambda _: True), len(list(folder.iterdir()))) == (1, 2)
        await say(sandbox, "touch /new")


async def test_with_no_folder_for_overlays_it_says_why_and_runs_tasks_with_no_image(image_store):
    async with image_store.runtime(folder=Path("/proc/none")) as runtime:
        assert IMAGES not in runtime.kind.capabilities
        assert any("runs no images" in gap and "/proc/none" in gap for gap in await runtime.gaps())
        await use(runtime)
        with pytest.raises(ImageUnavailable, match="sandboxes_dir"):
            await use(runtime, image=image_store.image)


async def test_an_images_variables_do_not_reach_a_program_of_the_machine(image_store):
    async with image_store.runtime() as runtime:
        sandbox = await runtime.open(Environment(build=built(image_store, "ENV LD_BIND_NOW=1")), pack)
        assert await say(sandbox, "echo $LD_BIND_NOW") == "1\n"
        assert b"LD_BIND_NOW" not in Path(f"/proc/{sandbox._namespaces.pid}/environ").read_bytes()


async def test_nothing_is_mounted_through_a_link_of_the_image(image_store, folder):
    async with image_store.runtime() as runtime:
        build = built(image_store, f"RUN rmdir /opt && ln -s {folder} /opt")
        with pytest.raises(ImageUnavailable, match="/opt is a link"):
            await runtime.open(Environment(build=build), pack, {"/opt/kit": Path("/usr/share")})
    assert not any(folder.iterdir())


async def test_a_user_who_is_meant_to_use_sudo_is_refused_and_another_is_not(image_store):
    async with image_store.runtime() as runtime:
        await use(runtime, build=built(image_store, SUDO), user="agent")
        with pytest.raises(ImageUnavailable, match=r"agent may use sudo.*--sandbox docker"):
            await use(runtime, build=built(image_store, SUDO, "RUN usermod -aG sudo agent"), user="agent")


@pytest.fixture
async def chosen(image_store, docker_engine, monkeypatch):
    if len(Cgroups.find().parents) < 2 or os.geteuid():
        pytest.skip("NOT TESTED: local sandboxes cannot hold every limit here")
    monkeypatch.setenv("DOCKER_HOST", docker_engine.host)
    places = {"blobs": str(image_store.blobs), "images": {"store": image_store.store}}
    settings = Settings(default_image=image_store.image, **places)
    async with AsyncExitStack() as stack:
        yield lambda: choose_runtime(stack, settings, unique(), "host")


async def test_with_no_kind_named_each_task_gets_the_faster_one_that_can_hold_it(chosen, image_store, docker_engine):
    only_in_engine = f"{unique()}:1"
    docker_engine.client.api.tag(docker_engine.image, only_in_engine)
    sudoer = built(image_store, SUDO, "RUN usermod -aG sudo agent", "USER agent")
    runtime = await chosen()
    wanted = [{}, {"image": image_store.image}, {"image": only_in_engine}, {"build": sudoer}]
    assert [isinstance(await use(runtime, **it), OverlaySandbox) for it in wanted] == [True, True, False, False]
    assert runtime.kind.serves([IMAGES], "docker") and runtime.kind.serves([IMAGES], "local")
    docker_engine.client.api.remove_image(only_in_engine)


async def test_where_local_sandboxes_cannot_hold_a_limit_docker_is_chosen(chosen, monkeypatch):
    monkeypatch.setattr(Cgroups, "find", Cgroups)
    assert (await chosen()).kind.name == "docker"
