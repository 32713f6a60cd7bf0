"""What only the Docker runtime does: its builds, limits, blame and sweeping."""

import asyncio
import os
import signal
import socket

import pytest

from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.docker import DockerRuntime
from megaflow.schemas.errors import BadInput
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import (
    confirm_isolation,
    eventually,
    new_runtime,
    pack,
    processes_named,
    say,
    start_sleeping,
    unique,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def kind():
    return "docker"


@pytest.fixture
def own_engine(docker_engine):
    if not docker_engine.is_own:
        pytest.skip("NOT TESTED: this would disturb an engine that the tests did not start")
    return docker_engine


def container_of(sandbox, engine):
    return engine.client.containers.get(sandbox._container.name)


async def test_a_failed_build_shows_its_log(open_sandbox, dockerfile):
    with pytest.raises(ImageUnavailable, match=r"code: 3.*the answer is 42") as raised:
        await open_sandbox(build=dockerfile("RUN seq 100000; echo the answer is $((6 * 7)); exit 3"))
    assert "99000\n99001\n" in raised.value.build_log
    assert len(raised.value.build_log) == 16_000
    assert "\n" not in str(raised.value)


async def test_a_here_document_in_a_dockerfile_is_refused_by_name(open_sandbox, dockerfile):
    with pytest.raises(ImageUnavailable, match="here-documents need BuildKit"):
        await open_sandbox(build=dockerfile("RUN cat > /greeting <<END\nhello\nEND"))


async def test_the_engine_is_given_the_limits_and_labels(docker_engine, image):
    deployment = unique()
    async with new_runtime("docker", image, deployment, host="mine") as runtime:
        for cpus, expected in [(0.5, 0.5), (1024, docker_engine.client.info()["NCPU"])]:
            sandbox = await runtime.open(Environment(cpus=cpus, memory_mb=64), pack)
            container = container_of(sandbox, docker_engine)
            limits = container.attrs["HostConfig"]
            assert (limits["NanoCpus"], limits["Memory"], limits["MemorySwap"]) == (expected * 1e9, 2**26, 2**26)
            assert (limits["NetworkMode"], limits["LogConfig"]["Type"]) == ("none", "none")
            assert container.labels == {"megaflow.deployment": deployment, "megaflow.host": "mine"}
    assert not docker_engine.containers(deployment)


async def test_anonymous_volumes_go_with_the_sandbox(docker_engine, open_sandbox, dockerfile):
    sandbox = await open_sandbox(build=dockerfile("VOLUME /data"))
    [mount] = container_of(sandbox, docker_engine).attrs["Mounts"]
    await sandbox.close()
    assert mount["Name"] not in [volume.name for volume in docker_engine.client.volumes.list()]


@pytest.mark.parametrize("blow", [lambda it: it.kill(), lambda it: it.stop(), lambda it: it.remove(force=True)])
async def test_a_blow_from_outside_is_a_loss_even_after_running_out_of_memory(docker_engine, open_sandbox, blow):
    sandbox = await open_sandbox(memory_mb=32)
    assert (await sandbox.run("python3 -c 'b\"x\" * 100 * 2**20'", 60)).exit_code == 137
    call, _ = await start_sleeping(sandbox)
    await asyncio.to_thread(blow, container_of(sandbox, docker_engine))
    with pytest.raises(SandboxLost):
        await call


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_a_restarted_engine_loses_its_sandboxes_and_serves_new_ones(own_engine, open_sandbox, ending):
    busy, idle = await open_sandbox(), await open_sandbox()
    call, _ = await start_sleeping(busy)
    os.kill(own_engine.pid, ending)
    await asyncio.to_thread(own_engine.stop)
    try:
        for lost in (call, idle.run("echo", 60), open_sandbox()):
            with pytest.raises(SandboxLost):
                await lost
        await busy.close()
    finally:
        await asyncio.to_thread(own_engine.start)
    assert await say(await open_sandbox(), "echo back") == "back\n"


async def test_a_frozen_engine_is_a_loss(own_engine, open_sandbox, monkeypatch):
    sandbox = await open_sandbox()
    monkeypatch.setattr("megaflow.infra.sandboxes.supervisor.PATIENCE", 0.5)
    monkeypatch.setattr("megaflow.infra.docker_api._PROBE_SECONDS", 1)
    engine = own_engine.pid
    os.kill(engine, signal.SIGSTOP)
    try:
        with pytest.raises(SandboxLost, match="does not answer"):
            await sandbox.run_apart("echo", 60, {})
    finally:
        os.kill(engine, signal.SIGCONT)


@pytest.mark.parametrize("moment", ["create", "start"])
async def test_a_cancelled_open_leaves_nothing(docker_engine, image, moment):
    deployment = unique()
    events = docker_engine.client.events(
        since=1, filters={"label": f"megaflow.deployment={deployment}", "event": moment}
    )
    async with new_runtime("docker", image, deployment) as runtime:
        slow = Environment(variables={"BASH_ENV": "$(sleep 1000)"})
        opening = asyncio.create_task(runtime.open(slow, pack))
        await asyncio.to_thread(next, events)
        events.close()
        opening.cancel()
        with pytest.raises(asyncio.CancelledError):
            await opening
        assert not docker_engine.containers(deployment)


async def test_a_sweep_removes_only_this_deployments_orphans(docker_engine, image):
    ours, theirs = unique(), unique()
    labels = [
        {"megaflow.deployment": ours, "megaflow.host": "gone"},
        {"megaflow.deployment": ours, "megaflow.host": "alive"},
        {"megaflow.deployment": theirs, "megaflow.host": "gone"},
        {"megaflow.helper": theirs, "megaflow.host": "gone"},
        {},
    ]
    helper = docker_engine.client.containers.create(
        image, "true", labels={"megaflow.helper": ours, "megaflow.host": "gone"}
    )
    orphan, *others = [docker_engine.client.containers.create(image, "true", labels=each) for each in labels]
    async with new_runtime("docker", image, ours) as runtime:
        assert await runtime.sweep(lambda host: host == "gone") == 1

    left = docker_engine.client.containers.list(all=True, ignore_removed=True)
    assert orphan not in left and helper not in left
    for other in others:
        assert other in left
        other.remove()


@pytest.mark.parametrize("is_listening", [False, True])
async def test_an_absent_or_mute_engine_says_what_to_do(monkeypatch, is_listening):
    monkeypatch.setattr("megaflow.infra.docker_api._PROBE_SECONDS", 1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(BadInput, match=r"^no Docker engine answers \(.*\): start one"):
            await DockerRuntime("d", "h", "image").__aenter__()


async def test_a_slow_build_is_stopped(open_sandbox, dockerfile):
    name = unique()
    build = dockerfile(f"RUN bash -c '(exec -a {name} sleep 1000) & while :; do echo busy; sleep 0.1; done'")
    opening = asyncio.create_task(open_sandbox(build=build, build_timeout=4))
    await eventually(lambda: processes_named(name))
    with pytest.raises(ImageUnavailable, match="not done in 4 s"):
        await opening
    await eventually(lambda: not processes_named(name))


async def test_memory_that_no_kill_can_free_is_a_wreck(open_sandbox):
    sandbox = await open_sandbox(memory_mb=16)
    await confirm_isolation(sandbox)
    with pytest.raises(SandboxWrecked):
        for _ in range(20):
            await sandbox.run("head -c 60M /dev/zero >>/dev/shm/big", 60)
