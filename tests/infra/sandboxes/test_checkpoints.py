"""A checkpoint of any kind of sandbox brings back its files, its shell and its processes in another."""

import asyncio
import random
from contextlib import suppress

import pytest
import pytest_asyncio

from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.checkpoints.recorder import Held, NoCheckpoint, Recorder, read_changes, read_files
from megaflow.infra.sandboxes import checkpoints
from megaflow.infra.sandboxes.local_sandbox import ONLY_ROOT
from megaflow.schemas.files import Files
from tests.infra.sandboxes.rig import reward_of, say

pytestmark = pytest.mark.asyncio(loop_scope="module")

LIST = """find {} \\( -type d -printf '%p %m %U:%G\\n' -o -printf '%p %y %m %U:%G %s %n %T@ %l\\n' \\) | sort
find {} -type f -exec md5sum {{}} + | sort"""


def listing(*folders):
    return LIST.format(*[" ".join(folders)] * 2)


@pytest.fixture
def blobs(tmp_path):
    return FolderBlobs(tmp_path)


class Recorded:
    def __init__(self, sandbox, blobs, limit_mb=100):
        self.sandbox, self.recorder = sandbox, Recorder(sandbox, blobs, "runs/r/checkpoints", limit_mb)

    async def step(self, command):
        await say(self.sandbox, command)
        return await self.checkpoint()

    async def checkpoint(self):
        captured = await self.recorder.capture()
        return captured and await self.recorder.store(captured)


@pytest_asyncio.fixture(loop_scope="module")
async def record(open_sandbox, blobs):
    async def record(checkpoint=None, limit_mb=100, **environment):
        recorded = Recorded(await open_sandbox(**environment), blobs, limit_mb)
        notes = await recorded.recorder.restore(checkpoint) if checkpoint else {"note": "kept"}
        assert notes == {"note": "kept"}
        await recorded.recorder.begin(notes)
        return recorded

    return record


async def test_files_of_every_kind_come_back_as_they_were(record):
    first = await record(files=Files(text={"given": "1", "gone": "2"}))
    checkpoint = await first.step(
        r"""head -c 3000000 /dev/urandom >random; rm gone; rmdir /logs/agent; mkdir -p a/b empty; echo x >a/b/c
        ln a/b/c hard; ln -s /etc/passwd soft; mkfifo pipe; echo >$'odd\n\xff name'; echo >.wh.given; echo >closed
        chmod 4750 hard; chmod 500 empty; touch -d '2001-02-03 04:05:06.123456789' given"""
    )
    assert (checkpoint.removed, checkpoint.obstacle) == (["/app/gone", "/logs/agent"], None)
    assert "/app/odd\n\ufffd name" in checkpoint.written
    second = await record(checkpoint)
    assert await say(second.sandbox, listing("/app /logs")) == await say(first.sandbox, listing("/app /logs"))


async def test_what_was_done_to_the_images_own_files_comes_back(record, kind):
    if kind == "local":
        pytest.skip("a sandbox with no image cannot change its programs")
    first = await record()
    await first.step("echo more >>/etc/issue; rm /etc/issue.net; rm -r /etc/apt; mv /etc/skel /etc/moved")
    await first.step("mkdir /etc/apt; echo new >/etc/apt/only; head -c 99999 /dev/urandom >/etc/large")
    checkpoint = await first.step("echo >/etc/apt/later; rm -r /etc/default; echo >/etc/default; chown 7:8 /etc/issue")
    folders = "/etc -mindepth 1 \\( -name hosts -o -name hostname -o -name resolv.conf -o -name mtab \\) -prune -o"
    second = await record(checkpoint)
    assert await say(second.sandbox, listing(folders)) == await say(first.sandbox, listing(folders))


async def test_two_names_stay_one_file_when_the_folder_of_one_is_moved(record):
    first = await record()
    await first.step("head -c 900000 /dev/urandom >other; mkdir a; echo 1 >file; ln file a/name")
    second = await record(await first.step("mv a b"))
    assert await say(second.sandbox, "echo 2 >>file; cat b/name") == "1\n2\n"


ATTRIBUTES = """python3 -c 'import os, struct
entries = [(1, 7, -1), (2, 5, 0), (4, 5, -1), (16, 5, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *it) for it in entries)
{}'"""


async def test_extended_attributes_come_back(record, kind):
    if kind == "local":
        pytest.skip("files in memory have them only on new kernels")
    first = await record()
    await first.step("head -c 900000 /dev/urandom >other; mkdir d; touch d/plain program")
    await first.step(ATTRIBUTES.format('os.setxattr("d", "system.posix_acl_default", acl)'))
    await first.step(ATTRIBUTES.format('os.setxattr("d", "user.old", b""); os.setxattr("other", "user.a", b"\\xff")'))
    capability = 'os.setxattr("program", "security.capability", struct.pack("<5I", 2 << 24, 1024, 0, 0, 0))'
    await first.step(ATTRIBUTES.format(f'{capability}; os.removexattr("d", "user.old")'))
    second = await record(await first.step("echo 1 >d/plain; touch d/heir"))
    show = "for p in os.sys.argv[1:]: print([(n, os.getxattr(p, n)) for n in sorted(os.listxattr(p))])"
    show = f"{ATTRIBUTES.format(show)} * d/*"
    before = await say(first.sandbox, show)
    assert all(name in before for name in ("user.a", "acl_default", "acl_access", "capability"))
    assert await say(second.sandbox, show) == before


async def test_a_folder_that_every_sandbox_starts_with_stays_removed_in_a_copy_of_a_copy(record):
    second = await record(await (await record()).step("cd /; mv /app /moved; rmdir /logs/agent"))
    checkpoint = await second.checkpoint()
    assert checkpoint.changes == 0
    await say((await record(checkpoint)).sandbox, "[[ -d /moved && ! -e /app && ! -e /logs/agent ]]")


async def test_there_is_none_while_a_device_exists_or_the_shells_folder_is_gone(record, kind):
    recorded = await record()
    with pytest.raises(NoCheckpoint, match="removed or moved"):
        await recorded.step("mkdir a; cd a; mv ../a ../b")
    if kind == "docker":
        with pytest.raises(NoCheckpoint, match="device"):
            await recorded.step("cd /app; mknod null c 1 3")
    assert await say((await record(await recorded.step("cd /app; rm -f null"))).sandbox, "ls") == "b\n"


async def test_a_user_who_is_not_root_can_write_a_reward_though_root_had_its_folder(record, kind, runtime):
    if kind == "local" or (kind == "images" and ONLY_ROOT in runtime.shortfalls()):
        pytest.skip("this sandbox has only root")
    first = await record(user="nobody")
    await first.sandbox.run_apart(":", 60, {}, "root")
    second = await record(await first.checkpoint(), user="nobody")
    assert (await second.sandbox.run_apart("echo 1 >/logs/verifier/reward.txt", 60, {}, "nobody")).exit_code == 0


async def test_a_step_that_changes_nothing_has_no_checkpoint_and_each_quick_write_has_one(record):
    recorded = await record(files=Files(text={"given": "1"}))
    assert (await recorded.step("true")).changes == 0
    assert await recorded.step("cat given; echo >brief; rm brief; (exit 0)") is None
    for letter in "abcdefghij":
        assert (await recorded.step(f"printf {letter} 1<>given")).written == ["/app/given"]
        assert await recorded.checkpoint() is None


async def test_any_of_many_random_steps_is_restored_from_a_few_layers(record, blobs):
    chance, first, seen = random.Random(3), await record(), []
    commands = [
        "head -c {size} /dev/urandom >{0}/{1}", "mkdir -p {0}/{1}", "rm -rf {0}", "rm -rf {0}/{1}", "mv {0} {1}",
        "mkdir {0}", "ln -sfn {0} {1}", "echo {size} >>{0}", "ln {0} {1}/{0}", "head -c {size} /dev/urandom >f{size}",
    ]  # fmt: skip
    for _ in range(120):
        command = chance.choice(commands).format(*chance.sample("abcd", 2), size=chance.choice([1, 9, 30_000, 400_000]))
        checkpoint = await first.step(f"{command} 2>/dev/null; true") or seen[-1][0]
        seen.append((checkpoint, await say(first.sandbox, listing("/app"))))
    assert 1 < max(len(checkpoint.layers) for checkpoint, _ in seen) <= 8
    for checkpoint, files in seen[19::20]:
        assert await say((await record(checkpoint)).sandbox, listing("/app")) == files


async def test_a_large_file_is_not_stored_again_with_each_small_change(record, blobs):
    recorded = await record()
    first = await recorded.step("head -c 2000000 /dev/urandom >large")
    for number in range(30):
        last = await recorded.step(f"echo {number} >small{number}; touch $(seq -f f%g {number} 40)")
    assert last.layers[0] == first.layers[0]
    assert all([len(await blobs.get(key)) < 10_000 for key in last.layers[1:]])
    assert await read_files(blobs, last, ["/app/small3", "/app/large", "/app/none"], 99) == {
        "/app/small3": b"3\n",
        "/app/large": Held.OTHER,
    }
    many = await recorded.step("touch $(seq 100); rm small3")
    assert (many.changes, len(many.written)) == (101, 20)
    assert await read_changes(blobs, many) == (sorted(f"/app/{n}" for n in range(1, 101)), ["/app/small3"])
    assert await read_files(blobs, many, ["/app/small3"], 99) == {"/app/small3": Held.NO_FILE}


SHELL = r"""mkdir 'a b'; pushd /tmp; pushd '/app/a b'; export OUT=$'1\n"2\''; plain='declare -- x="y"
z'; list=(a 'b c'); declare -A map=([k]=v); unset PAGER; umask 077; set -o pipefail; shopt -s extglob expand_aliases
alias hi='echo hello'; trap 'echo caught' USR1"""
ASK = 'pwd; declare -p OUT plain list map; echo "${PAGER-unset}" $OLDPWD; f ab; umask; shopt -o pipefail; hi; env | wc'
ASK += "; dirs; echo $SHLVL; kill -USR1 $$"


async def test_the_shell_keeps_its_folder_variables_functions_and_options(record):
    first = await record()
    await first.step(SHELL)
    await first.sandbox.run("f() { case $1 in +([ab])) echo yes;; esac; }; (exit 7)", 60)
    checkpoint = await first.checkpoint()
    assert await say(first.sandbox, "echo $?") == "7\n"
    second = await record(checkpoint)
    assert await say(second.sandbox, ASK) == await say(first.sandbox, ASK)
    third = await record(await second.checkpoint())
    assert await say(third.sandbox, ASK) == await say(first.sandbox, ASK)


async def test_what_the_shell_lost_to_a_stages_tests_is_lost_in_a_copy_too(record):
    first = await record()
    checkpoint = await first.step("plain=1; export kept=2")
    assert await reward_of(first.sandbox, "echo 1 >/logs/verifier/reward.txt") == 1
    second = await record(await first.checkpoint() or checkpoint)
    assert await say(second.sandbox, "echo $plain $kept") == await say(first.sandbox, "echo $plain $kept")


async def test_a_server_is_started_again_and_its_command_is_not(record):
    first = await record()
    checkpoint = await first.step(
        """mkdir site; head -c 9 /dev/urandom | md5sum >site/page; echo once >>count
        (cd site; umask 027; WORD=mine exec python3 -m http.server 8123 -b 127.0.0.1 &>>../log) &
        until : </dev/tcp/127.0.0.1/8123; do sleep 0.02; done 2>/dev/null"""
    )
    assert checkpoint.processes == ["python3 -m http.server 8123 -b 127.0.0.1"]
    second = await record(checkpoint)
    get = """python3 -c 'import urllib.request as it; print(it.urlopen("http://127.0.0.1:8123/page").read())'
    grep -c GET log; cat count; grep -lz WORD=mine /proc/[0-9]*/environ 2>/dev/null | wc -l
    cat /proc/[0-9]*/status 2>/dev/null | grep -c 'Umask:.0027'"""
    assert await say(second.sandbox, get) == await say(first.sandbox, get)
    assert (await second.checkpoint()).processes == checkpoint.processes
    assert await reward_of(second.sandbox, ": </dev/tcp/127.0.0.1/8123 && echo 1 >/logs/verifier/reward.txt") == 1
    async with asyncio.timeout(30):  # The verifier's last processes take a moment to end.
        while not (after := await second.checkpoint()) or after.obstacle:
            await asyncio.sleep(0.02)
    assert after.processes == checkpoint.processes


@pytest.mark.parametrize(
    ("command", "obstacle"),
    [
        ("while :; do sleep 1; done &", "copy of a shell"),
        ("sleep 1000 | cat &", "reads from a pipe"),
        ("(exec -a 'server: master' sleep 1000) &", "written over its command line"),
        ("echo >/dev/shm/file", "/dev/shm"),
    ],
)
async def test_what_cannot_be_brought_back_is_named_until_it_is_gone(record, command, obstacle):
    recorded = await record()
    checkpoint = await recorded.step(f"{command}\nsleep 0.2")
    assert obstacle in checkpoint.obstacle
    with pytest.raises(NoCheckpoint, match=obstacle):
        await record(checkpoint)
    assert (await recorded.step("kill -9 -1; wait; rm -f /dev/shm/file")).obstacle is None


async def test_processes_that_have_just_been_killed_are_no_obstacle(record):
    recorded = await record(cpus=0.1)
    await say(recorded.sandbox, "for _ in {1..20}; do { sleep 1000; :; } & done; sleep 1.5")
    await say(recorded.sandbox, "kill -9 -1")
    assert (await recorded.checkpoint()).obstacle is None


async def test_a_server_that_does_not_come_back_fails_the_restore(record, monkeypatch):
    monkeypatch.setattr(checkpoints, "RESTART_SECONDS", 2)
    checkpoint = await (await record()).step(
        """echo 'import http.server as it; it.test(port=8123, bind="127.0.0.1")' >serve.py; python3 serve.py &
        until : </dev/tcp/127.0.0.1/8123; do sleep 0.02; done 2>/dev/null; rm serve.py"""
    )
    with pytest.raises(NoCheckpoint, match="none listens on port 8123"):
        await record(checkpoint)


async def test_a_command_that_is_running_apart_is_left_out(record):
    recorded = await record()
    running = asyncio.create_task(recorded.sandbox.run_apart("echo >begun; sleep 1000", 600, {}))
    async with asyncio.timeout(60):
        while not ((checkpoint := await recorded.checkpoint()) and checkpoint.written):
            await asyncio.sleep(0.01)
    assert (checkpoint.written, checkpoint.processes, checkpoint.obstacle) == (["/app/begun"], [], None)
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running


async def test_a_command_apart_gets_its_answer_though_a_checkpoint_was_taken_meanwhile(record):
    recorded = await record()
    await say(recorded.sandbox, ":")
    running = asyncio.create_task(recorded.sandbox.run_apart("echo >begun; sleep 0.5; echo ended", 30, {}))
    await asyncio.sleep(0.1)
    await recorded.checkpoint()
    assert (await running).output == "ended\n"


async def test_past_the_limit_there_is_none_and_a_later_one_has_all(record):
    first = await record(limit_mb=1)
    await first.step("echo 1 >a")
    with pytest.raises(NoCheckpoint, match="its changed files are 2 MB, and the limit is 1"):
        await first.step("echo 2 >b; truncate -s 2M large")
    assert await say((await record(await first.step("rm large"))).sandbox, "cat *") == "1\n2\n"


async def test_one_that_is_damaged_missing_or_of_another_image_is_refused(record, blobs):
    checkpoint = await (await record()).step("echo 1 >a")
    with pytest.raises(NoCheckpoint, match="taken on elsewhere"):
        await record(checkpoint.model_copy(update={"base": "elsewhere"}))
    await blobs.put(checkpoint.layers[0], b"other")
    with pytest.raises(NoCheckpoint, match="damaged"):
        await record(checkpoint)
    await blobs.delete(checkpoint.layers[0])
    with pytest.raises(NoCheckpoint, match="missing"):
        await record(checkpoint)


async def test_a_link_leads_to_nothing_of_the_host(record, tmp_path, blobs):
    (tmp_path / "secret").write_text("hush")
    first = await record()
    await first.step(f"mkdir out; head -c 99999 /dev/urandom >out/secret; ln -s {tmp_path}/secret link")
    checkpoint = await first.step(f"rm -r out; ln -s {tmp_path} out")
    assert await read_files(blobs, checkpoint, ["/app/link", "/app/out/secret"], 10**6) == {
        "/app/link": Held.OTHER,
        "/app/out/secret": Held.NO_FILE,
    }
    await record(checkpoint)
    assert (tmp_path / "secret").read_text() == "hush"
