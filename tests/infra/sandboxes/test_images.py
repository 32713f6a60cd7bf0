"""What a sandbox on an image does, the same with and without Docker."""

import asyncio
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import (
    eventually,
    new_runtime,
    pack,
    processes_named,
    reward_of,
    say,
    sleeper,
    tar_of,
    unique,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module", params=["images", "docker"])
def kind(request):
    return request.param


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
    if not sandbox._storage._disk._folder:
        pytest.skip("the engine's disk is on another machine")
    with pytest.raises(SandboxLost, match="disk was full"):
        async with sandbox.for_verifier(tar_of({"test.sh": ""}), None) if meeting == "tests" else nullcontext():
            with monkeypatch.context() as patch:
                patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=2**40, used=2**40, free=0))
                sandbox._storage._disk.read()
            if meeting != "tests":
                await (sandbox.run("true", 60) if meeting == "action" else sandbox.capture("true", 60, 100))
    await say(await open_sandbox(), "true")


async def test_tests_beside_a_server_keep_their_files_on_disk_and_leave_none(open_sandbox, kind, request):
    sandbox = await open_sandbox(memory_mb=64)
    await say(sandbox, "sleep 1000 &")
    script = "head -c 100M /dev/zero >/tests/scratch && echo 1 >/logs/verifier/reward.txt"
    assert await reward_of(sandbox, script) == 1
    if kind == "docker":
        changes = partial(request.getfixturevalue("docker_engine").client.api.diff, sandbox._container.name)
        await eventually(lambda: not any("megaflow-" in change["Path"] for change in changes()))
    else:
        await eventually(lambda: not any((sandbox._upper / "sys").glob("*")))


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
async def test_an_image_that_cannot_hold_a_shell_is_refused(kind, image, dockerfile, line, cause, request):
    deployment = unique()
    async with new_runtime(kind, image, deployment) as runtime:
        with pytest.raises(ImageUnavailable, match=cause) as raised:
            await runtime.open(Environment(build=dockerfile(line)), pack)
        assert line in raised.value.build_log
        assert kind != "docker" or not request.getfixturevalue("docker_engine").containers(deployment)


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


PACKAGE = r"""
mkdir -p /tmp/p/{DEBIAN,usr/bin} /tmp/repository && cd /tmp/p
printf 'Package: hello\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: says hello\n' >DEBIAN/control
printf '#!/bin/sh -e\nuseradd -r hello\ninstall -d -o hello -g adm /var/lib/hello\n' >DEBIAN/postinst
printf '#!/bin/sh\necho hello\n' >usr/bin/hello; chmod +x DEBIAN/postinst usr/bin/hello
dpkg-deb -b . ../repository/hello.deb && cd ../repository
{ dpkg-deb -f hello.deb; echo Filename: hello.deb; stat -c 'Size: %s' hello.deb
  echo SHA256: $(sha256sum <hello.deb | cut -c-64); } >Packages
python3 -m http.server -b 127.0.0.1 8000 &>/dev/null &
until : </dev/tcp/127.0.0.1/8000; do sleep 0.02; done 2>/dev/null
echo 'deb [trusted=yes] http://127.0.0.1:8000/ ./' >/etc/apt/sources.list
"""


async def test_apt_installs_a_package_that_makes_a_user(open_sandbox, runtime):
    sandbox = await open_sandbox()
    await say(sandbox, PACKAGE)
    await say(sandbox, "apt-get update && apt-get install -y hello")
    owner = "root:root" if any("only user" in gap for gap in await runtime.gaps()) else "hello:adm"
    assert await say(sandbox, "hello; stat -c %U:%G /var/lib/hello") == f"hello\n{owner}\n"


async def test_the_images_files_are_ordinary_files_and_no_other_sandbox_sees_a_change(open_sandbox):
    first = await open_sandbox()
    await say(first, "cp /etc/issue /tmp/before; gzip /etc/issue.net; echo changed >>/etc/issue; chmod 0 /etc/skel")
    second = await open_sandbox()
    assert (
        await say(second, "cat /etc/issue; ls /etc/issue*")
        == await say(first, "cat /tmp/before") + "/etc/issue\n/etc/issue.net\n"
    )
