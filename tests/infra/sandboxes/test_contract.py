"""What both runtimes promise around the shell: files, commands apart, isolation, limits, blame and clean ends."""

import asyncio
import hashlib
import os
import random
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked, supervisor
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import (
    confirm_isolation,
    count_possible_processes,
    eventually,
    new_runtime,
    pack,
    parent_of,
    processes_named,
    say,
    sleeper,
    start_sleeping,
    tar_of,
    unique,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_sandbox_opens_with_its_files_folder_and_variables(open_sandbox):
    files = Files(text={"bin/hello": "#!/bin/sh\necho $WORD"}, executable=["bin/hello"])
    sandbox = await open_sandbox(files=files, workdir="/my work's", variables={"WORD": "é'$x", "PAGER": "mine"})
    assert await say(sandbox, "pwd; bin/hello; echo $PAGER") == "/my work's\né'$x\nmine\n"


async def test_python_runs_in_the_default_folder(open_sandbox):
    assert await say(await open_sandbox(), "python3 -c 'import os; print(os.getcwd())'") == "/app\n"


async def test_a_command_apart_is_untouched_by_the_shell(sandbox):
    await say(sandbox, "cd /tmp; export KEPT=1 PATH=; ls() { :; }; set -x")
    outcome = await sandbox.run_apart(
        'ls -d "$PWD"; echo "${KEPT-unset} $GIVEN" >&2; cat; exit 9', 60, {"GIVEN": "a\nb"}
    )
    assert (outcome.output, outcome.exit_code) == ("/app\nunset a\nb\n", 9)
    assert (await sandbox.run_apart(f"echo ${{GIVEN-unset}} # {'x' * 2**20}", 60, {})).output == "unset\n"


async def test_a_command_apart_neither_waits_for_its_children_nor_hears_them_later(sandbox):
    assert (await sandbox.run_apart("yes & echo $! >/tmp/child", 60, {})).exit_code == 0
    assert (await sandbox.run_apart("kill -0 $(</tmp/child) && echo 1", 60, {})).output == "1\n"


async def test_a_command_apart_times_out_alone(sandbox):
    server, child = unique(), unique()
    await say(sandbox, f"plain=kept; {sleeper(server)} &")
    outcome = await sandbox.run_apart(f"echo before; {sleeper(child)}", 0.5, {})
    assert (outcome.output, outcome.exit_code) == ("before\n", None)
    await eventually(lambda: not processes_named(child))
    assert processes_named(server)
    assert await say(sandbox, "echo $plain") == "kept\n"


@pytest.mark.parametrize("command", ["kill -9 -1", "kill -9 0", "kill -STOP -1"])
async def test_a_command_apart_that_signals_everything_still_ends(sandbox, command):
    assert (await sandbox.run_apart(f"sleep 0.1; {command}", 1, {})).exit_code in (None, 137)
    assert (await sandbox.run_apart("echo next", 60, {})).output == "next\n"


@pytest.mark.parametrize(
    "planted",
    ["mkdir -p /tests/a; touch /tests/a/b /tests/.c; chmod 0 /tests/a", "touch /tests", "ln -s /tmp/other /tests"],
)
async def test_an_upload_replaces_whatever_was_there(sandbox, planted):
    await say(sandbox, f"rm -rf /tests; mkdir -p /tmp/other; touch /tmp/other/file; {planted}")
    await sandbox.upload(tar_of({"test.sh": "echo ok"}), "/tests")
    assert await say(sandbox, "ls -A /tests; ls -A /tmp/other; bash /tests/test.sh") == "test.sh\nfile\nok\n"


async def test_a_large_binary_upload_arrives_whole(sandbox):
    data = random.Random(0).randbytes(20 * 2**20 + 1)
    await sandbox.upload(tar_of({"data": data}), "/deep/folder")
    assert await say(sandbox, "sha256sum </deep/folder/data") == f"{hashlib.sha256(data).hexdigest()}  -\n"


async def test_an_upload_can_add_to_what_is_there(sandbox):
    await sandbox.upload(tar_of({"kept": "1", "deep/changed": "2"}), "/added")
    await sandbox.upload(tar_of({"deep/changed": "3", "new": "4"}), "/added", replace=False)
    await sandbox.upload(tar_of({"added/last": "5"}), "/", replace=False)
    assert await say(sandbox, "cd /added; cat kept deep/changed new last") == "1345"


async def test_a_capture_keeps_every_byte_up_to_its_limit(sandbox):
    data = random.Random(0).randbytes(2**20)
    await sandbox.upload(tar_of({"data": data}), "/captured")
    assert await sandbox.capture("cat /captured/data; exit 3", 60, len(data)) == (data, 3, True)
    assert await sandbox.capture("cat /captured/data", 60, len(data) - 1) == (data[:-1], 0, False)
    assert await sandbox.capture("printf '\\0'; sleep 1000", 1, 10) == (b"\0", None, True)


async def test_cancelling_a_command_apart_kills_it_alone(sandbox):
    server, child = unique(), unique()
    await say(sandbox, f"{sleeper(server)} &")
    call = asyncio.create_task(
        sandbox.run_apart(f"setsid bash -c '{sleeper(child)}' & yes & {sleeper(child)}", 600, {})
    )
    await eventually(lambda: len(processes_named(child)) == 2)
    call.cancel()
    await asyncio.wait([call])
    await eventually(lambda: not processes_named(child))
    assert (await sandbox.run_apart("echo next", 60, {})).output == "next\n"
    assert processes_named(server)


async def test_a_mount_is_read_only_and_its_sockets_work(open_sandbox):
    def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    with tempfile.TemporaryDirectory() as name:  # Short enough for a socket, and within nobody's reach.
        folder = Path(name)
        (folder / "file").write_text("shown")
        async with await asyncio.start_unix_server(greet, folder / "socket"):
            for path in (folder, *folder.iterdir()):
                path.chmod(0o777)
            sandbox = await open_sandbox({"/opt/shown": folder})
            client = 'import socket; s = socket.socket(socket.AF_UNIX); s.connect("socket"); print(s.recv(9).decode())'
            assert await say(sandbox, f"cd /opt/shown; cat file; python3 -c '{client}'") == "shownhello\n"
            assert (await sandbox.run("echo >file; touch new", 60)).output.count("Read-only file system") == 2


async def test_root_can_be_asked_for_and_finds_the_log_folders(open_sandbox):
    sandbox, script = await open_sandbox(user="root"), "echo $UID $USER $HOME /logs/*"
    expected = "0 root /root /logs/agent /logs/artifacts /logs/verifier\n"
    assert await say(sandbox, script) == (await sandbox.run_apart(script, 60, {}, "0:0")).output == expected


async def test_a_user_who_is_not_there_is_refused_and_does_no_harm(open_sandbox, sandbox):
    with pytest.raises(ImageUnavailable, match="runs as missing"):
        await open_sandbox(user="missing")
    with pytest.raises(ImageUnavailable, match="runs as root:missing"):
        await sandbox.capture("true", 60, 10, "root:missing")
    await say(sandbox, "true")


async def test_no_variable_of_the_host_gets_in(kind, image, monkeypatch):
    monkeypatch.setenv("A_KEY", "hush-hush")
    async with new_runtime(kind, image) as runtime:
        everything = await say(await runtime.open(Environment(), pack), "env; cat /proc/[0-9]*/environ")
    assert "PATH=" in everything
    assert "hush-hush" not in everything


async def test_sandboxes_see_neither_each_other_nor_the_host(sandbox, open_sandbox, tmp_path):
    name = unique()
    await say(sandbox, f"touch /tmp/{name}; {sleeper(name)} &")
    seen = await say(await open_sandbox(), f"ls /tmp; cat /proc/[0-9]*/cmdline; [ ! -e {tmp_path} ]")
    assert name not in seen


async def test_without_network_a_server_of_the_host_is_out_of_reach(sandbox):
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
        outcome = await sandbox.run(f": </dev/tcp/127.0.0.1/{server.sockets[0].getsockname()[1]}", 60)
    assert "Connection refused" in outcome.output


async def test_a_memory_hog_fails_alone(open_sandbox):
    sandbox = await open_sandbox(memory_mb=100)
    await say(sandbox, "plain=kept; python3 -c 'b\"x\" * 30 * 2**20'")
    assert (await sandbox.run("python3 -c 'b\"x\" * 300 * 2**20'", 60)).exit_code in (1, 137)
    assert await say(sandbox, "echo $plain") == "kept\n"


async def test_a_fork_bomb_is_held_and_then_cleared(runtime, open_sandbox):
    if not getattr(runtime, "caps_processes", True):
        pytest.skip("NOT TESTED: local sandboxes have no process limit on this machine")
    sandbox = await open_sandbox(processes=40)
    await confirm_isolation(sandbox)
    assert 30 < await count_possible_processes(sandbox, at_most=100) < 40

    assert (await sandbox.run("(:(){ :|:& };:); sleep 1000", 1)).timed_out
    assert await count_possible_processes(sandbox, at_most=100) > 30


async def test_removing_every_file_is_a_wreck(open_sandbox):
    sandbox = await open_sandbox()
    await confirm_isolation(sandbox)
    await sandbox.run("rm -rf /bin /lib /lib64 /usr/bin /dev /etc 2>&-", 60)
    with pytest.raises(SandboxWrecked):
        await sandbox.upload(tar_of({"test.sh": "x" * 2**18}), "/tests")
        await sandbox.run_apart("echo", 60, {})
    with pytest.raises(SandboxWrecked):
        await sandbox.run("echo", 60)


@pytest.mark.parametrize("call", [lambda box: box.run("exit", 60), lambda box: box.run_apart("echo", 60, {})])
async def test_a_sandbox_where_bash_cannot_start_is_a_wreck(open_sandbox, call):
    sandbox = await open_sandbox()
    await confirm_isolation(sandbox)
    await say(sandbox, "rm -rf /lib /lib64")
    with pytest.raises(SandboxWrecked, match="bash"):
        await call(sandbox)


async def test_a_supervisor_that_is_starved_from_inside_is_a_wreck(open_sandbox, monkeypatch):
    sandbox = await open_sandbox()
    await confirm_isolation(sandbox)
    await say(sandbox, "python3 -c 'import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))'")
    monkeypatch.setattr(supervisor, "PATIENCE", 1)
    with pytest.raises(SandboxWrecked):
        await sandbox.run_apart("echo", 60, {})


@pytest.mark.skipif(os.geteuid() != 0, reason="NOT TESTED: killing a container's process needs root")
async def test_a_kill_from_outside_in_mid_command_is_a_loss(open_sandbox):
    sandbox = await open_sandbox()
    call, name = await start_sleeping(sandbox)
    os.kill(parent_of(parent_of(*processes_named(name))), signal.SIGKILL)
    with pytest.raises(SandboxLost):
        await call
    with pytest.raises(SandboxLost):
        await sandbox.upload(tar_of({"a": ""}), "/tests")


async def test_closing_in_mid_command_ends_the_call_and_every_process(open_sandbox):
    sandbox = await open_sandbox()
    await say(sandbox, "yes &")
    call, name = await start_sleeping(sandbox)
    await asyncio.gather(sandbox.close(), sandbox.close())
    with pytest.raises(SandboxLost):
        await call
    await eventually(lambda: not processes_named(name))


async def test_leaving_the_runtime_closes_its_sandboxes(kind, image):
    async with new_runtime(kind, image) as runtime:
        call, name = await start_sleeping(await runtime.open(Environment(), pack))
    with pytest.raises(SandboxLost):
        await call
    await eventually(lambda: not processes_named(name))


async def test_open_sandboxes_take_no_thread_each(open_sandbox):
    before = threading.active_count()
    sandboxes = await asyncio.gather(*(open_sandbox(variables={"N": str(n)}) for n in range(24)))
    assert await asyncio.gather(*(say(box, "printf $N") for box in sandboxes)) == [str(n) for n in range(24)]
    assert threading.active_count() - before < 24
    await asyncio.gather(*(sandbox.close() for sandbox in sandboxes))


HOST = """
import asyncio, sys
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes import rig
from tests.infra.sandboxes.rig import new_runtime, pack, sleeper
from tests.services.local_images import ImageStore

async def main(kind, image, name, store):
    rig.image_store = store and ImageStore(store)
    async with new_runtime(kind, image, deployment=name) as runtime:
        idle, busy = await runtime.open(Environment(), pack), await runtime.open(Environment(), pack)
        await idle.run(f"setsid bash -c '{sleeper(name)}' &", 60)
        await busy.run(f"yes & {sleeper(name)}", 600)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_sandboxes_die_with_a_killed_host(kind, image, request):
    name, store = unique(), request.getfixturevalue("image_store").folder if kind == "images" else ""
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, kind, image or "", name, store, cwd=request.config.rootpath
    )
    try:
        await eventually(lambda: len(processes_named(name)) == 2)
    finally:
        host.kill()
        await host.wait()

    await eventually(lambda: not processes_named(name))
    if kind == "docker":
        engine = request.getfixturevalue("docker_engine")
        await eventually(lambda: not engine.containers(name))
