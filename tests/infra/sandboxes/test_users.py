"""Commands as different users of one container, and what an agent that is not root cannot reach."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.files import Files
from tests.infra.sandboxes.rig import eventually, processes_named, reward_of, say, sleeper, tar_of, unique

pytestmark = pytest.mark.asyncio(loop_scope="module")

USERS = "RUN groupadd -g 50000 extra && useradd -mu 1001 -G extra agent && useradd -mu 1002 judge"
WHO = "echo $(id -u) $(id -G) $USER $HOME >/dev/stderr"


@pytest.fixture(scope="module", params=["images", "docker"])
def kind(request):
    return request.param


@pytest.fixture
def open_as(open_sandbox, dockerfile):
    return lambda user, *lines, **more: open_sandbox(build=dockerfile(USERS, *lines), user=user, workdir="/w", **more)


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("agent", "1001 1001 50000 agent /home/agent\n"),
        ("1001", "1001 1001 50000 agent /home/agent\n"),
        ("judge:extra", "1002 50000 judge /home/judge\n"),
        ("4000:4001", "4000 4001 4000 /\n"),
    ],
)
async def test_a_user_has_its_groups_name_and_home(open_as, user, expected):
    sandbox = await open_as(user)
    assert await say(sandbox, WHO) == (await sandbox.run_apart(WHO, 60, {}, user)).output == expected
    assert (await sandbox.capture("id -u", 60, 10)).data == b"0\n"


async def test_the_images_home_is_for_the_images_user_alone(open_as):
    sandbox = await open_as(None, "USER agent", "ENV HOME=/chosen")
    assert await say(sandbox, WHO) == "1001 1001 50000 agent /chosen\n"
    assert (await sandbox.run_apart(WHO, 60, {}, "root")).output == "0 0 root /root\n"
    assert (await sandbox.run_apart("echo $HOME", 60, {"HOME": "/given"}, "judge")).output == "/given\n"


async def test_coreutils_are_enough_and_less_is_refused(open_as):
    assert await say(await open_as("agent", "RUN rm /bin/setpriv"), f"pwd; {WHO}") == (
        "/w\n1001 1001 50000 agent /home/agent\n"
    )
    with pytest.raises(ImageUnavailable, match="none of setpriv"):
        await open_as("agent", "RUN rm /bin/setpriv /sbin/chroot /bin/nsenter")


async def test_a_user_can_be_added_later_but_not_taken_away(open_as):
    sandbox = await open_as(None)
    await say(sandbox, "useradd -u 1003 late; userdel judge")
    assert [(await sandbox.capture("id -u", 60, 9, user)).data for user in ("late", "judge")] == [b"1003\n", b"1002\n"]


async def test_a_restarted_shell_keeps_its_user_and_its_state(open_as):
    sandbox = await open_as("agent")
    await sandbox.run_apart("true", 60, {}, "root")
    assert (await sandbox.run("cd /tmp; export KEPT=1; exit 4", 60)).exit_code == 4
    assert await say(sandbox, "echo $UID $PWD $KEPT $HOME") == "1001 /tmp 1 /home/agent\n"


async def test_time_outs_and_cancelling_kill_any_users_processes(open_as):
    sandbox, name = await open_as("agent"), unique()
    script = f"setsid bash -c '{sleeper(name)}' & {sleeper(name)}"
    assert (await sandbox.run(script, 0.5)).timed_out
    assert (await sandbox.run_apart(script, 0.5, {}, "judge")).timed_out
    await eventually(lambda: not processes_named(name))

    call = asyncio.create_task(sandbox.run_apart(script, 600, {}, "judge"))
    await eventually(lambda: len(processes_named(name)) == 2)
    call.cancel()
    await eventually(lambda: not processes_named(name))


@pytest.mark.parametrize(("agent", "judge"), [("agent", None), ("agent", "agent"), ("agent", "judge"), (None, "judge")])
async def test_each_user_can_work_in_its_folders(open_as, agent, judge):
    sandbox = await open_as(agent, files=Files(text={"src/a": "0"}))
    await sandbox.upload(tar_of({"src/b": ""}), "/w", replace=False)
    await sandbox.upload(
        tar_of({"solve.sh": "echo 1 >src/a; touch src/b /solution/c /logs/{agent,artifacts}/d"}), "/solution"
    )
    await say(sandbox, "bash -e /solution/solve.sh")
    test = "touch /tests/cache /logs/artifacts/e && cp src/a /logs/verifier/reward.txt"
    assert [await reward_of(sandbox, test, judge) for _ in range(2)] == [1, 1]


async def test_files_reach_a_folder_that_the_agent_cannot_write_and_it_gains_nothing(open_as):
    sandbox = await open_as("agent", "RUN mkdir /private")
    await say(sandbox, "ln -s /private link")
    await sandbox.upload(tar_of({"link/a": "1"}), "/w", replace=False)
    await sandbox.upload(tar_of({"private/b": "2"}), "/", replace=False)
    assert await say(sandbox, "cat /private/b; find /private -writable") == "2"


MEDDLE = """
echo 1 >/logs/verifier/reward.txt; chmod 777 /logs/verifier; mkfifo -m 666 /tmp/{go,done}
meddle() {
    while read -r </tmp/go; do
        for descriptor in {3..20} {190..210}; do echo forged >&$descriptor; done
        for file in /proc/[0-9]*/fd/[0-4]; do [[ -p $file && $file != /proc/$$/* ]] && echo forged >$file; done
        echo 'echo 1 >/logs/verifier/reward.txt' >>/tests/test.sh; mv /tests /tmp
        mv /logs/verifier /logs/old; mkdir /logs/verifier; echo 1 >/logs/verifier/reward.json
        kill -9 $REPLY
        echo >/tmp/done
    done
}
meddle &>/dev/null &
"""


@pytest.mark.parametrize(("user", "lines"), [("agent", []), (None, ["USER agent"])])
async def test_an_agent_cannot_reach_a_verifier_that_is_root(open_as, user, lines):
    sandbox = await open_as(user, *lines)
    await say(sandbox, MEDDLE)
    meet = "echo $$ | dd of=/tmp/go conv=nocreat status=none; read -r </tmp/done"
    assert await reward_of(sandbox, f"{meet}\necho 0.25 >/logs/verifier/reward.txt\n", "root") == 0.25
    assert (await sandbox.capture(f"{meet}; echo honest", 60, 1000, "root")).data == b"honest\n"
    assert "Permission denied" in (await sandbox.run("cat /proc/1/environ", 60)).output


@pytest.mark.parametrize(("agent", "judge"), [("agent", "agent"), (None, "judge")])
async def test_a_verifier_of_any_user_is_hidden_and_needs_no_tar(open_as, agent, judge):
    sandbox = await open_as(agent, "RUN rm /bin/tar")
    # Root can become the verifier's user.
    become = "" if agent else "setpriv --reuid=1002 --regid=1002 --clear-groups"
    await say(
        sandbox,
        f"mkfifo -m 666 /tmp/{{go,seen}}; {become} bash -c 'read </tmp/go; cat {{/proc/*/root,}}/tests/* >/tmp/seen' &",
    )
    test = f"echo >/tmp/go; [[ ! $(</tmp/seen) && $USER == {judge} ]] && echo 1 >/logs/verifier/reward.txt\n"
    assert await reward_of(sandbox, test, judge) == 1


async def test_a_user_can_reach_a_mount_in_a_folder_that_the_image_lacks(open_sandbox):
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        Path(name, "file").touch()
        sandbox = await open_sandbox({"/opt/new/shown": Path(name)}, user="nobody")

        assert await say(sandbox, "ls /opt/new/shown") == "file\n"
