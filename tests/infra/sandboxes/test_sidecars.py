"""Containers beside a sandbox: their network, their order, their limits, and that none is left behind."""

import asyncio
import os
import re
import subprocess
from functools import partial

import pytest
import pytest_asyncio

from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.containers import Healthcheck, Sidecar
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import eventually, new_runtime, pack, processes_named, say, sleeper, unique

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module", params=["images", "docker"])
def kind(request):
    return request.param


@pytest.fixture
def deployment():
    return unique()


@pytest_asyncio.fixture(loop_scope="module")
async def open_beside(kind, image, deployment):
    async with new_runtime(kind, image, deployment) as runtime:
        yield lambda *sidecars, **more: runtime.open(Environment(sidecars=sidecars, **more), pack)


@pytest.fixture
def leftovers(kind, request, deployment):
    """Containers, or the processes of local sandboxes."""
    if kind == "docker":
        return partial(request.getfixturevalue("docker_engine").containers, deployment)
    return lambda: [
        line
        for line in subprocess.getoutput(f"ps -o args= --ppid {os.getpid()}").splitlines()
        if re.match(r"\S*(bwrap|cat)\b", line)
    ]


@pytest.fixture
def sidecar(image):
    def sidecar(script, check=None, name="beside", retries=10_000, **more):
        health = check and Healthcheck(command=check, interval=0.2, retries=retries)
        return Sidecar(name=name, command=["bash", "-c", script], healthcheck=health, **{"image": image, **more})

    return sidecar


def fetch(url):
    return f"python3 -c 'import urllib.request as r; print(r.urlopen(\"{url}\").read().decode().strip())'"


def listens(port):
    return f"bash -c ': </dev/tcp/localhost/{port}'"


async def test_sidecars_start_in_order_and_answer_to_their_names(open_beside, sidecar, dockerfile):
    serve = ">index.html && exec python3 -m http.server"
    first = sidecar(
        f"sleep 1; echo $WORD $PWD $(whoami) $(</built) {serve} 8001",
        listens(8001),
        name="first",
        image=None,
        build=dockerfile("RUN echo built >/built"),
        variables={"WORD": "a'$b"},
        workdir="/tmp",
        user="nobody",
    )
    second = sidecar(f"{fetch('http://first:8001')} {serve} 8002", listens(8002), name="second.one")
    sandbox = await open_beside(first, second, sidecar("true", name="once"))
    assert await say(sandbox, fetch("http://second.one:8002")) == "a'$b /tmp nobody built\n"
    assert await say(sandbox, "pwd; grep -c eth /proc/net/dev; [ ! -e /built ]") == "/app\n0\n"


@pytest.mark.parametrize("kind", ["docker"], indirect=True)
async def test_a_container_beside_a_sandbox_has_limits(docker_engine, open_beside, sidecar, deployment):
    await open_beside(sidecar("sleep 1000", cpus=0.5, memory_mb=32), processes=50)
    [found] = [each for each in docker_engine.containers(deployment) if "megaflow.sidecar" in each["Labels"]]
    limits = docker_engine.client.api.inspect_container(found["Id"])["HostConfig"]
    assert [limits[name] for name in ("NanoCpus", "Memory", "MemorySwap", "PidsLimit")] == [5e8, 2**25, 2**25, 50]


async def test_a_sidecar_has_its_own_files_and_memory_and_ends_with_its_sandbox(open_beside, sidecar, leftovers):
    name = unique()
    hog = "python3 -c 'b\"x\" * 99 * 2**20'"
    sandbox = await open_beside(sidecar(f"{hog} || touch /held; {sleeper(name)}", "[ -e /held ]", memory_mb=32))
    await say(sandbox, f"{hog}; [[ ! -e /held ]] && ! grep -qs '{name[:-1]}[{name[-1]}]' /proc/[0-9]*/cmdline")
    assert leftovers()
    with pytest.raises(NoCheckpoint, match="sidecars"):
        await sandbox.checkpoint({}, 2**20)
    await sandbox.close()
    assert not leftovers()
    await eventually(lambda: not processes_named(name))


@pytest.mark.parametrize(
    ("script", "settings", "cause"),
    [
        ("echo no disk; exit 3", {"check": "false"}, "exited with 3; its log ends: no disk"),
        ("sleep 1000", {"check": "echo not yet; false", "retries": 2}, "failed its health check: not yet"),
        ("sleep 1000", {"check": "false"}, "was not healthy in 3 s"),
        ("true", {"entrypoint": ["missing"]}, "did not start: .*missing"),
        ("true", {"user": "missing"}, "did not start: .*missing"),
        ("true", {"entrypoint": ["missing"], "user": "nobody"}, "did not start: .*missing"),
        ("true", {"image": None}, "needs an image"),
    ],
)
async def test_a_sidecar_that_does_not_get_ready_says_why_and_leaves_nothing(
    open_beside, sidecar, leftovers, script, settings, cause
):
    timeout = 3 if "3 s" in cause else 120
    with pytest.raises(ImageUnavailable, match=f"the sidecar beside {cause}"):
        await open_beside(sidecar("sleep 1000", name="sound"), sidecar(script, **settings), build_timeout=timeout)
    assert not leftovers()


async def test_a_cancelled_open_leaves_no_sidecar(open_beside, sidecar, leftovers):
    name = unique()
    opening = asyncio.create_task(open_beside(sidecar(sleeper(name), "false")))
    await eventually(lambda: processes_named(name))
    opening.cancel()
    await asyncio.wait([opening])
    assert not leftovers()


@pytest.mark.parametrize("kind", ["docker"], indirect=True)
async def test_a_sweep_takes_sidecars_too(docker_engine, image, open_beside, sidecar, deployment):
    await open_beside(sidecar("sleep 1000"))
    async with new_runtime("docker", image, deployment, host="another") as runtime:
        assert await runtime.sweep(lambda host: host == "one") == 1
    assert not docker_engine.containers(deployment)
