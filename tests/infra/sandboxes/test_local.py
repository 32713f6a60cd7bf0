"""What only the bubblewrap runtime does."""

import asyncio
import os
import shlex
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from megaflow.infra.namespace.launch import Launch
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.bubblewrap import Namespaces
from megaflow.infra.sandboxes.cgroups import Cgroups
from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import parent_of, processes_named, say, start_sleeping, unique

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module", params=["local"])
def kind(request):
    return request.param


async def test_a_sandbox_opens_under_a_python_that_has_no_memfd_create(open_sandbox, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's builds.

    assert "2" in await say(await open_sandbox(), "grep Seccomp: /proc/self/status")


async def test_with_no_store_a_task_that_needs_an_image_is_refused_by_name(open_sandbox):
    with pytest.raises(ImageUnavailable, match="some/image:1"):
        await open_sandbox(image="some/image:1")
    with pytest.raises(ImageUnavailable, match="Dockerfile"):
        await open_sandbox(build=Files(text={"Dockerfile": "FROM scratch"}))


async def test_with_no_store_sidecars_and_pushing_are_refused_by_name(open_sandbox, sandbox):
    with pytest.raises(ImageUnavailable, match="sidecars"):
        await open_sandbox(sidecars=[{"name": "db", "image": "db"}])
    with pytest.raises(ImageUnavailable, match="cannot be pushed"):
        await sandbox.push("some/image:1")


async def test_a_signal_that_a_background_job_ignores_still_reaches_commands():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        async with LocalRuntime("test", "host") as runtime:
            sandbox = await runtime.open(Environment(), None)
            assert (await sandbox.run("sh -c 'kill -INT $$'", 60)).exit_code == 130
    finally:
        signal.signal(signal.SIGINT, before)


async def test_one_that_is_removed_while_bubblewrap_starts_leaves_no_process(runtime):
    async def read_until_no_process_holds_the_pipes(namespaces):
        async for _ in namespaces.read():
            pass

    wanted = Launch(runtime._bubblewrap.on_machine(Environment(), {}))
    for moment in range(60):
        namespaces = Namespaces(runtime._bubblewrap, Environment(), wanted)
        reading = asyncio.create_task(read_until_no_process_holds_the_pipes(namespaces))
        time.sleep(moment / 10_000)  # The loop's timers are too coarse.
        await namespaces.remove()

        _, left = await asyncio.wait([reading], timeout=20)
        if left:
            with suppress(ProcessLookupError):
                os.killpg(namespaces._process.pid, signal.SIGKILL)
        assert not left


async def test_a_working_folder_among_the_machines_programs_is_refused(open_sandbox):
    with pytest.raises(ImageUnavailable, match="Read-only"):
        await open_sandbox(workdir=f"/usr/{unique()}")


async def test_the_machine_is_read_only_and_its_secrets_are_absent(sandbox):
    await say(sandbox, "[ ! -w /usr/bin ] && [ ! -e /etc/shadow ] && [ ! -e /home ] && [ ! -e /run ]")
    assert await say(sandbox, "ls -A /root; grep CapBnd /proc/self/status") == "CapBnd:\t0000000000000000\n"


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/dev"])
async def test_writable_space_is_capped(runtime, open_sandbox, folder):
    if not runtime._bubblewrap.can_size:
        pytest.skip("NOT TESTED: this bubblewrap cannot cap writable space")
    outcome = await (await open_sandbox(memory_mb=32)).run(f"head -c 40M /dev/zero >{folder}/big", 60)
    assert "No space left" in outcome.output or "Read-only" in outcome.output


CALLS = """
import ctypes, errno, socket
libc = ctypes.CDLL(None, use_errno=True)
for call in (lambda: libc.syscall(425, 1, bytes(120)), lambda: libc.unshare(0), lambda: libc.socket(38, 5, 0)):
    print(errno.errorcode[ctypes.get_errno()] if call() < 0 else "allowed")
"""


async def test_risky_system_calls_are_refused_and_threads_still_start(sandbox):
    assert await say(sandbox, f"python3 -c '{CALLS}'") == "ENOSYS\nEPERM\nEAFNOSUPPORT\n"
    await say(sandbox, "python3 -c 'import threading; threading.Thread().start()'")


@pytest.fixture
def cgroups(runtime):
    parents = runtime._bubblewrap.cgroups.parents
    if len(parents) < 2:
        pytest.skip("NOT TESTED: this user can make no control groups")
    return parents


async def test_memory_is_limited_for_all_processes_together(cgroups, open_sandbox):
    sandbox = await open_sandbox(memory_mb=100)
    hoard = "python3 -c 'import os, sys; hoard = bytes(1) * 60 * 2**20; sys.exit(os.system(sys.argv[1]) != 0)'"
    await say(sandbox, f"{hoard} true")
    assert (await sandbox.run(f"{hoard} {shlex.quote(f'{hoard} true')}", 60)).exit_code in (1, 137)
    await say(sandbox, "true")


async def test_memory_that_no_kill_can_free_is_a_wreck(cgroups, open_sandbox):
    sandbox = await open_sandbox(memory_mb=16)
    with pytest.raises(SandboxWrecked):
        for _ in range(20):
            await sandbox.run("for big in /tmp/big /dev/shm/big; do head -c 60M /dev/zero >>$big; done", 60)


async def test_cpu_is_limited_and_the_groups_go_with_the_sandbox(cgroups, open_sandbox):
    sandbox = await open_sandbox(cpus=0.1)
    used = await say(sandbox, "TIMEFORMAT=%P; time timeout 1.5 bash -c 'while :; do :; done'; :")
    assert float(used) < 15

    folders = sandbox._namespaces._cgroup._folders.values()
    assert all(folder.exists() for folder in folders)
    await sandbox.close()
    assert not any(folder.exists() for folder in folders)


async def test_without_control_groups_each_process_is_limited_and_the_runtime_says_so(monkeypatch):
    monkeypatch.setattr(Cgroups, "find", Cgroups)
    monkeypatch.setattr("megaflow.infra.sandboxes.slirp.find_program", lambda _: None)
    async with LocalRuntime("test", "host") as runtime:
        sandbox = await runtime.open(Environment(memory_mb=100), None)
        assert "MemoryError" in (await sandbox.run("python3 -c 'bytes(1) * 300 * 2**20'", 60)).output
        gaps = " ".join(await runtime.gaps())
    assert all(gap in gaps for gap in ("not for their sum", "CPU is not limited", "apt install slirp4netns"))


async def test_a_machine_on_which_slirp4netns_fails_gives_no_network_and_says_why(monkeypatch, tmp_path):
    for name, script in {"slirp4netns": "echo 'no tun device' >&2; exit 1", "nft": "exit 0"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    async with LocalRuntime("test", "host") as runtime:
        sandbox = await runtime.open(Environment(network=True), None)
        await say(sandbox, "! grep eth0 /proc/net/dev")
    assert sandbox.network_limit.endswith("slirp4netns failed: no tun device")


async def test_a_firewall_that_does_not_load_leaves_no_network(runtime, open_sandbox):
    if await runtime.why_no_network():
        pytest.skip("NOT TESTED: local sandboxes get no network here")
    sandbox = await open_sandbox()
    with pytest.raises(SandboxLost, match="nft failed"):
        await sandbox.connect(SimpleNamespace(is_off=False, rules=lambda *_: time.sleep(0.3) or "no rules"))
    await say(sandbox, "! grep eth0 /proc/net/dev")


async def test_killing_bubblewrap_is_a_loss_and_ctrl_c_does_not_reach_it(open_sandbox):
    call, name = await start_sleeping(await open_sandbox())
    bubblewrap = parent_of(parent_of(parent_of(*processes_named(name))))
    assert parent_of(bubblewrap) == os.getpid()
    assert os.getsid(bubblewrap) != os.getsid(0)

    os.kill(bubblewrap, signal.SIGKILL)
    with pytest.raises(SandboxLost):
        await call


async def test_missing_bubblewrap_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match="install"):
        await LocalRuntime("d", "h").__aenter__()


async def test_bubblewrap_that_cannot_make_namespaces_says_why(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match=r"\(No permissions to create new namespace\): allow user namespaces"):
        await LocalRuntime("d", "h").__aenter__()
