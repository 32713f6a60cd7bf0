"""What only the Docker runtime does: images, users, limits, blame and sweeping."""

import asyncio
import os
import signal
import socket
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.docker import DockerRuntime
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import (
    confirm_isolation,
    eventually,
    new_runtime,
    pack,
    processes_named,
    reward_of,
    say,
    sleeper,
    start_sleeping,
    tar_of,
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


async def test_an_images_variables_and_folder_hold_and_its_entry_point_does_not(open_sandbox, dockerfile):
    build = dockerfile("ENV FROM_IMAGE=1 BOTH=image", "WORKDIR /srv/work", 'ENTRYPOINT ["false"]')
    sandbox = await open_sandbox(build=build, variables={"BOTH": "task"})
    assert await say(sandbox, "echo $PWD $FROM_IMAGE $BOTH") == "/srv/work 1 task\n"


async def test_an_image_with_no_folder_of_its_own_starts_at_the_root_as_in_harbor(open_sandbox, image):
    sandbox = await open_sandbox(image=image, files=Files(text={"given": "here"}))
    assert await say(sandbox, "pwd; cat /given") == "/\nhere"


@pytest.mark.parametrize("variables", [{}, {"BASH_ENV": "/root/.bashrc"}])
@pytest.mark.parametrize("guard", ['[ -z "$PS1" ] && return', "case $- in *i*) ;; *) return;; esac"])
async def test_the_agents_shell_has_what_a_bashrc_sets_up_for_a_terminal(open_sandbox, guard, variables):
    text = f"{guard}\necho welcome\nexport PATH=/env/bin:$PATH PAGER=less\ncd /tmp\nactivate() {{ echo active; }}"
    sandbox = await open_sandbox(workdir="/root", files=Files(text={".bashrc": text}), variables=variables)
    assert await say(sandbox, "echo ${PATH%%:*} $PAGER $PWD; activate") == "/env/bin cat /root\nactive\n"
    assert sandbox.bashrc_variables["PATH"].startswith("/env/bin:")
    assert "/env/bin" not in (await sandbox.run_apart("echo $PATH", 60, {})).output


@pytest.mark.parametrize(
    "writing",
    [
        "for n in {1..30}; do head -c 1M /dev/zero >/tmp/$n; done",
        "head -c 30M /dev/zero >/data/big",
        "exec 5>/tmp/big; rm /tmp/big; head -c 30M /dev/zero >&5",
    ],
)
async def test_writing_more_than_storage_mb_is_a_wreck(open_sandbox, dockerfile, writing):
    sandbox = await open_sandbox(build=dockerfile("VOLUME /data"), storage_mb=20)
    await say(sandbox, "head -c 10M /dev/zero >/tmp/fits; truncate -s 1G /tmp/only-a-hole")
    with pytest.raises(SandboxWrecked, match=r"wrote [2-4]\d MB, and its storage_mb is 20"):
        await sandbox.run(f"{writing}; sleep 0.1", 60)


@pytest.mark.parametrize("meeting", ["action", "capture", "tests"])
async def test_a_disk_that_was_full_is_not_the_agents_fault(open_sandbox, monkeypatch, meeting):
    sandbox = await open_sandbox()
    await say(sandbox, "sleep 1000 &")
    if not sandbox._engine.disk._folder:
        pytest.skip("the engine's disk is on another machine")
    with pytest.raises(SandboxLost, match="disk was full"):
        async with sandbox.for_verifier(tar_of({"test.sh": ""}), None) if meeting == "tests" else nullcontext():
            with monkeypatch.context() as patch:
                patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=2**40, used=2**40, free=0))
                sandbox._engine.disk.read()
            if meeting != "tests":
                await (sandbox.run("true", 60) if meeting == "action" else sandbox.capture("true", 60, 100))
    await say(await open_sandbox(), "true")


async def test_tests_beside_a_server_keep_their_files_on_disk_and_leave_none(open_sandbox, docker_engine):
    sandbox = await open_sandbox(memory_mb=64)
    await say(sandbox, "sleep 1000 &")
    script = "head -c 100M /dev/zero >/tests/scratch && echo 1 >/logs/verifier/reward.txt"
    assert await reward_of(sandbox, script) == 1
    changes = partial(docker_engine.client.api.diff, sandbox._container.name)
    await eventually(lambda: not any("megaflow-" in change["Path"] for change in changes()))


async def test_a_sandbox_that_writes_between_commands_is_stopped(open_sandbox):
    sandbox, name = await open_sandbox(storage_mb=20), unique()
    await say(sandbox, f"{sleeper(name)} &")
    await eventually(lambda: processes_named(name))
    with suppress(SandboxWrecked):  # On a slow machine it may have written by the command's end.
        await say(sandbox, "(sleep 0.5; head -c 30M /dev/zero >/big) &")
    await eventually(lambda: not processes_named(name))
    with pytest.raises(SandboxWrecked, match="storage_mb"):
        await sandbox.run("true", 60)


async def test_a_user_who_is_not_root_can_work_and_be_graded(open_sandbox, dockerfile):
    build = dockerfile("RUN useradd -m agent && mkdir /tests && touch /tests/stale", "USER agent")
    sandbox = await open_sandbox(build=build, workdir="/new/work", files=Files(text={"src/a": "1"}))
    await sandbox.upload(tar_of({"solve.sh": "echo -n 2 >>src/a; touch b src/c; whoami >/dev/stderr"}), "/solution")
    assert await say(sandbox, "bash /solution/solve.sh") == "agent\n"

    await sandbox.upload(tar_of({"test.sh": "cp src/a /logs/verifier/reward.txt; ls /tests"}), "/tests")
    grade = "bash /tests/test.sh; cat /logs/verifier/reward.txt"
    assert (await sandbox.run_apart(grade, 60, {})).output == "test.sh\n12"


async def test_an_image_without_tar_takes_uploads(open_sandbox, dockerfile):
    sandbox = await open_sandbox(build=dockerfile("RUN rm /bin/tar"))
    await sandbox.upload(tar_of({"a": "here"}), "/tests")
    assert await say(sandbox, "cat /tests/a") == "here"


@pytest.mark.parametrize(("line", "cause"), [("RUN rm /bin/bash", "needs bash"), ("USER missing", "no such user")])
async def test_an_image_that_cannot_hold_a_shell_is_refused(docker_engine, image, dockerfile, line, cause):
    deployment = unique()
    async with new_runtime("docker", image, deployment) as runtime:
        with pytest.raises(ImageUnavailable, match=cause) as raised:
            await runtime.open(Environment(build=dockerfile(line)), pack)
        assert line in raised.value.build_log
        assert not docker_engine.containers(deployment)


async def test_one_build_serves_all_and_outlives_a_cancelled_waiter(runtime, dockerfile):
    environment = Environment(build=dockerfile(f"RUN echo {unique()} >/built"))
    packed, asked, go = [], asyncio.Event(), asyncio.Event()

    async def slow_pack(files):
        packed.append(files)
        asked.set()
        await go.wait()
        return await pack(files)

    first, *others = [asyncio.create_task(runtime.open(environment, slow_pack)) for _ in range(3)]
    await asked.wait()
    first.cancel()
    go.set()
    sharers = await asyncio.gather(*others)
    assert all("RUN echo" in sandbox.build_log for sandbox in sharers)
    for sandbox in [*sharers, await runtime.open(environment, slow_pack)]:
        await say(sandbox, "cat /built")
        await sandbox.close()
    assert len(packed) == 1


async def test_a_failed_build_shows_its_log(open_sandbox, dockerfile):
    with pytest.raises(ImageUnavailable, match=r"code: 3.*the answer is 42") as raised:
        await open_sandbox(build=dockerfile("RUN seq 100000; echo the answer is $((6 * 7)); exit 3"))
    assert "99000\n99001\n" in raised.value.build_log
    assert len(raised.value.build_log) == 16_000
    assert "\n" not in str(raised.value)


async def test_a_here_document_in_a_dockerfile_is_refused_by_name(open_sandbox, dockerfile):
    with pytest.raises(ImageUnavailable, match="here-documents need BuildKit"):
        await open_sandbox(build=dockerfile("RUN cat > /greeting <<END\nhello\nEND"))


async def test_a_slow_build_is_stopped(open_sandbox, dockerfile):
    name = unique()
    build = dockerfile(f"RUN bash -c '(exec -a {name} sleep 1000) & while :; do echo busy; sleep 0.1; done'")
    opening = asyncio.create_task(open_sandbox(build=build, build_timeout=4))
    await eventually(lambda: processes_named(name))
    with pytest.raises(ImageUnavailable, match="not done in 4 s"):
        await opening
    await eventually(lambda: not processes_named(name))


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


async def test_memory_that_no_kill_can_free_is_a_wreck(open_sandbox):
    sandbox = await open_sandbox(memory_mb=16)
    await confirm_isolation(sandbox)
    with pytest.raises(SandboxWrecked):
        for _ in range(20):
            await sandbox.run("head -c 60M /dev/zero >>/dev/shm/big", 60)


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
