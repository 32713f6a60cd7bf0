"""What the sandbox tests share: tar files, waiting, and proof of isolation before anything destructive."""

import asyncio
import io
import os
import secrets
import tarfile
from contextlib import suppress
from pathlib import Path

from megaflow.consumers.environment.grading import grade
from megaflow.infra.sandboxes.docker import DockerRuntime
from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.schemas import events as e
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment, Verifier

image_store = None
"""The fixture's, once a test of the kind `images` has asked for its image."""


def new_runtime(kind, image=None, deployment=None, host="one", mirrors=None):
    deployment = deployment or unique()
    if kind == "images":
        return image_store.runtime(deployment, host)
    return DockerRuntime(deployment, host, image, mirrors) if kind == "docker" else LocalRuntime(deployment, host)


def unique():
    return f"t{secrets.token_hex(6)}"


def tar_of(files, executable=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755 if name in executable else 0o644
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


async def pack(files):
    return tar_of(files.text, files.executable)


async def say(sandbox, command):
    outcome = await sandbox.run(command, 60)
    assert outcome.exit_code == 0, outcome
    return outcome.output


async def verdict_of(sandbox, script, user=None, timeout=60, **files):
    verifier = Verifier(files=Files(text={"test.sh": script, **files}), user=user, timeout=timeout)
    return await grade(sandbox, e.Grade(sandbox=0, verifier=verifier), pack)


async def reward_of(sandbox, script, user=None, **files):
    return (await verdict_of(sandbox, script, user, **files)).reward


async def eventually(condition):
    async with asyncio.timeout(60):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.02)


def processes_named(name):
    """The machine's processes, in any sandbox, that were started by `exec -a NAME`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().startswith(f"{name}\0".encode()):
                found.append(int(path.parent.name))
    return found


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def sleeper(name):
    return f"(exec -a {name} sleep 1000)"


async def start_sleeping(sandbox):
    """Return a call that is in mid-command, and the name of its process."""
    name = unique()
    call = asyncio.create_task(sandbox.run(sleeper(name), 120))
    await eventually(lambda: processes_named(name))
    return call, name


async def confirm_isolation(sandbox):
    for namespace in ("pid", "mnt"):
        inside = await say(sandbox, f"readlink /proc/self/ns/{namespace}")
        assert inside.strip() != str(Path(f"/proc/self/ns/{namespace}").readlink())
    await say(sandbox, f"[ ! -e {__file__} ]")
    machine = f"{os.major(Path('/usr').stat().st_dev)}:{os.minor(Path('/usr').stat().st_dev)}"
    for mount in map(str.split, (await say(sandbox, "cat /proc/self/mountinfo")).splitlines()):
        is_dockers_own_file = (
            mount[4] in ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf") and "/containers/" in mount[3]
        )
        assert mount[2] != machine or mount[5].startswith("ro") or is_dockers_own_file, mount


async def count_possible_processes(sandbox, at_most):
    script = f"""
import os, signal
children = []
try:
    while len(children) < {at_most}:
        children.append(os.fork() or signal.pause())
except OSError:
    pass
for child in children:
    os.kill(child, 9)
    os.waitpid(child, 0)
print(len(children))
"""
    return int(await say(sandbox, f"python3 -c '{script}'"))


async def use(runtime, **environment):
    """Open a sandbox, see that it works, and close it."""
    sandbox = await runtime.open(Environment(**environment), pack)
    await say(sandbox, "true")
    await sandbox.close()
    return sandbox
