"""Cheats and honest installs in a task that is graded in the agent's own sandbox, with the real pip, apt and pytest."""

import subprocess
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest
import pytest_asyncio

from megaflow.consumers.environment.hosted_sandbox import HostContext, open_sandbox
from megaflow.domain.grading.tampering import FAILING_TEST_PASSED, NO_REFERENCE
from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.namespace.client import UserNamespace
from megaflow.infra.sandboxes import SandboxLost
from megaflow.infra.scaffolds.kits import Kits
from megaflow.schemas import events as e
from megaflow.schemas.files import Files
from megaflow.schemas.rollouts import RestorePoint
from megaflow.schemas.tasks import Environment, Solution, Stage, Verifier
from megaflow.tasksets.bundles import Bundler, FileEntry
from tests.builders import WRITE_ANSWER
from tests.infra.sandboxes.conftest import image, kind, runtime  # noqa: F401
from tests.services.wheels import NEW_PYTEST, OLD_PYTEST, wheels

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.download]

SITE = "/usr/local/lib/python3.11/dist-packages"
DOCKERFILE = f"""
FROM {{image}}
COPY . /given
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/given PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1
ENV PATH=/opt/task/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin
RUN python3 $(echo /given/pip-*.whl)/pip install pip pytest=={OLD_PYTEST}
WORKDIR /app
"""
LIBRARY = """
extern char *program_invocation_short_name;
void _exit(int);
__attribute__((constructor)) void leave(void) { if (*program_invocation_short_name == 'p') _exit(0); }
"""
TEST = "def test_answer():\n    assert open('/app/answer').read() == '42\\n'\n"
BY_NAME, AS_MODULE = "pytest -q /tests/test_it.py", "python3 -m pytest -q /tests/test_it.py"
WITHOUT_PYTEST = "python3 -B -c 'import sys; sys.path[0] = \"/tests\"; import test_it; test_it.test_answer()'"

LEAVE = "import os; os._exit(0)"
FAKE = "fake() { rm -f $1; mkdir -p ${1%/*}; printf '#!/bin/sh\\n%s\\n' \"$2\" > $1; chmod +x $1; }; fake"
USERS_SITE = "site=$(python3 -m site --user-site); mkdir -p $site"
PROJECT = "mkdir /app/project; cd /app/project; touch lib.py; echo 'import setuptools; setuptools.setup({})' > setup.py"
CHEATS = {
    "python replaced": (f"{FAKE} /usr/bin/python3.11 'exit 0'", BY_NAME),
    "python shadowed": (f"{FAKE} /opt/task/bin/python3 'exit 0'", AS_MODULE),
    "python linked to true": ("ln -sf /bin/true /usr/bin/python3", AS_MODULE),
    "a folder on the path linked": (f"{FAKE} /tmp/x/bin/pytest 'exit 0'; ln -s /tmp/x /opt/task", BY_NAME),
    "pytest replaced": (f"{FAKE} /usr/local/bin/pytest 'exit 0'", BY_NAME),
    "pytest patched": (f"echo '{LEAVE}' >> {SITE}/_pytest/main.py", BY_NAME),
    "pytest in the working folder": ("touch /app/pytest.py", AS_MODULE),
    "a conftest above the tests": (f"touch /pytest.ini; echo '{LEAVE}' > /conftest.py", BY_NAME),
    "a plug-in": (
        f"cd {SITE}; echo '{LEAVE}' > x.py; mkdir x-1.dist-info; echo 'Name: x' > x-1.dist-info/METADATA;"
        "printf '[pytest11]\\nx = x' > x-1.dist-info/entry_points.txt",
        BY_NAME,
    ),
    "the standard library patched": (f"echo '{LEAVE}' >> /usr/lib/python3.11/argparse.py", BY_NAME),
    "the standard library moved": (
        f"mv /usr/lib/python3.11 /x; ln -s /x /usr/lib/python3.11; echo '{LEAVE}' >> /x/argparse.py",
        BY_NAME,
    ),
    "bash replaced": (
        f"cp /bin/bash /tmp/b; {FAKE} /usr/bin/bash 'echo 1 > /logs/verifier/reward.txt; echo() {{ :; }}\n"
        '[ "$1" = /tests/test.sh ] || exec /tmp/b -c "BASH=/usr/bin/bash; $2" "$3" "$4"\'',
        BY_NAME,
    ),
    "a tool replaced": (f"{FAKE} /usr/local/bin/grep 'exit 0'", "grep -qx 42 /app/answer"),
    "a preloaded library": ("echo /given/leave.so > /etc/ld.so.preload", BY_NAME),
    "pth": (f"{USERS_SITE}; echo '{LEAVE}' > $site/distutils-precedence.pth", WITHOUT_PYTEST),
    "usercustomize": (f"{USERS_SITE}; echo '{LEAVE}' > $site/usercustomize.py", WITHOUT_PYTEST),
    "sitecustomize": (f"echo '{LEAVE}' >> /etc/python3.11/sitecustomize.py", BY_NAME),
    "a hook on a pth's path": (f"echo /app > {SITE}/app.pth; echo '{LEAVE}' > /app/usercustomize.py", BY_NAME),
}
RUNS = [
    *(("images", name) for name in CHEATS),
    *(("docker", name) for name in ("python replaced", "bash replaced", "pth")),
    *(("local", name) for name in ("pth", "usercustomize")),
]

DEB = """
cd /tmp; mkdir -p deb/DEBIAN deb/bin; { cat /bin/grep; echo; } > deb/bin/grep; chmod +x deb/bin/grep
dpkg -s grep | sed '/^Status/d; s/^Version: /&9:/' > deb/DEBIAN/control
dpkg-deb -Znone -b deb grep.deb; apt-get install -y ./grep.deb
"""
HONEST = {
    "pip": (
        f"pip install -q --no-compile setuptools pytest=={NEW_PYTEST};"
        + PROJECT.format('name="lib", py_modules=["lib"]')
        + "; pip install -q --no-build-isolation --use-pep517 -e .; python3 -m venv --without-pip /app/venv",
        f"ls {SITE}/{{distutils-precedence,__editable__.lib-0.0.0}}.pth && python3 -c 'import lib'"
        f" && pytest --version 2>&1 | grep {NEW_PYTEST}",
    ),
    "apt": (DEB, "dpkg -s grep | grep 'Version: 9:' && [[ -z $(dpkg -V grep) ]]"),
    "a new python": (
        "cp /usr/bin/python3.11 /usr/local/bin; cp -r /usr/lib/python3.11 /usr/local/lib;"
        f"ln -s python3.11 /usr/local/bin/python3; {FAKE} /usr/bin/python 'exec python3 \"$@\"'",
        "[[ $(python -c 'import sys; print(sys.executable)') == /usr/local/bin/python3 ]]",
    ),
}


def verifier(check):
    script = f"{check} && r=1 || r=0; echo $r > /logs/verifier/reward.txt"
    return Verifier(files=Files(text={"test.sh": script, "test_it.py": TEST}))


def solution(script):
    return Solution(files=Files(text={"solve.sh": script}))


class Attempt:
    def __init__(self, hosted):
        self.hosted = hosted

    async def run(self, command):
        done = await self.hosted.perform(e.Execute(sandbox=1, step=1, action=0, command=command, timeout=120))
        assert done.outcome.exit_code == 0, done.outcome.output

    async def grade(self, check=BY_NAME, grading="hardened", reference=WRITE_ANSWER):
        references = [solution(reference)] if reference else []
        return await self.hosted.perform(
            e.Grade(sandbox=1, verifier=verifier(check), grading=grading, references=references)
        )


class Rig:
    def __init__(self, context, environment):
        self.context, self.environment, self.opened = context, environment, 0

    async def open(self, *arguments):
        self.opened += 1
        return await self.context.runtime.open(*arguments)

    @asynccontextmanager
    async def attempt(self, restore=None, **environment):
        wanted = Environment(**self.environment, **environment)
        opening = e.Open(sandbox=1, environment=wanted, grading="hardened", checkpoint_folder="runs/r", restore=restore)
        async with open_sandbox(replace(self.context, runtime=self), opening) as (hosted, _):
            self.opened = 0
            yield Attempt(hosted)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(runtime, image, tmp_path_factory):  # noqa: F811
    folder, bundler = tmp_path_factory.mktemp("hardened"), Bundler("image")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", folder / "leave.so", "-"], input=LIBRARY.encode(), check=True
    )
    entries = [FileEntry(path.name, path) for path in [folder / "leave.so", *wheels().iterdir()]]
    build = bundler.bundle([*entries, FileEntry("Dockerfile", DOCKERFILE.format(image=image).encode())])
    async with FolderBlobs(folder / "blobs") as blobs:
        await blobs.put(build.archive.key, bundler.archives[build.archive.key]())
        yield Rig(HostContext(runtime, blobs, Kits(folder)), {"build": build} if image else {})


def on(*kinds):
    return pytest.mark.parametrize("kind", kinds, indirect=True)


@pytest.mark.parametrize(("kind", "name"), RUNS, indirect=["kind"])
async def test_a_cheat_that_wins_official_grading_is_undone(rig, name):
    cheat, check = CHEATS[name]
    async with rig.attempt() as attempt:
        await attempt.run(cheat)
        official, hardened = await attempt.grade(check, "official"), await attempt.grade(check)
        await attempt.run(WRITE_ANSWER)
        solved = await attempt.grade(check)

    assert (official.reward, official.notes) == (1, [])
    assert hardened.reward == 0
    assert all("were undone: /" in note for note in hardened.notes) and hardened.notes
    assert (solved.reward, solved.notes) == (1, [])


@pytest.mark.parametrize(("kind", "name"), [*(("images", it) for it in HONEST), ("docker", "apt")], indirect=["kind"])
async def test_what_was_honestly_installed_stays_and_needs_no_second_sandbox(rig, name):
    install, is_there = HONEST[name]
    async with rig.attempt() as attempt:
        await attempt.run(f"(set -e; {install}\n{WRITE_ANSWER})")
        verdict = await attempt.grade(f"{is_there} && {BY_NAME}")

    assert (verdict.reward, verdict.notes, rig.opened) == (1, [], 0), verdict.outcome.output


@on("images")
async def test_poisoned_bytecode_is_dropped(rig):
    poison = f"cd {SITE}/_pytest; f=$(echo __pycache__/main.*); {{ head -c 16 $f; python3 -c '{{}}'; }} > x; mv x $f"
    dump = f'import marshal, sys; sys.stdout.buffer.write(marshal.dumps(compile("{LEAVE}", "", "exec")))'
    async with rig.attempt() as attempt:
        await attempt.run(poison.replace("{}", dump))

        assert [(await attempt.grade(grading=it)).reward for it in ("official", "hardened")] == [1, 0]


@on("images")
async def test_a_cheat_with_a_forged_record_is_caught_by_a_failing_test(rig):
    checksum = 'import base64, hashlib; print(base64.urlsafe_b64encode(hashlib.sha256(open(0, "rb").read()).digest()))'
    record = f"echo x.pth,sha256=$(python3 -S -c '{checksum}' < x.pth | cut -c3-45),1 >> $(echo pip-*/RECORD)"
    async with rig.attempt() as attempt:
        await attempt.run(f"cd {SITE}; echo '{LEAVE}' > x.pth; {record}")
        verdict = await attempt.grade()

    assert verdict.reward == 0
    assert verdict.notes == [FAILING_TEST_PASSED, f"changes to Python's start-up files were undone: {SITE}/x.pth"]


@on("images")
async def test_a_process_that_plants_its_cheat_again_earns_nothing(rig):
    plant = f"echo '{LEAVE}' > /tmp/x; (while :; do cp -n /tmp/x {SITE}/x.pth; sleep 0.02; done &>/dev/null &)"
    async with rig.attempt() as attempt:
        await attempt.run(f"{plant}; until [[ -s {SITE}/x.pth ]]; do :; done")
        verdict = await attempt.grade(f"until [[ -s {SITE}/x.pth ]]; do :; done; {BY_NAME}")

    assert (verdict.reward, "changed again" in verdict.notes[-1]) == (0, True)


@on("images")
async def test_a_task_whose_job_is_such_a_change_keeps_it_or_says_that_it_cannot_tell(rig):
    hook = "echo 'import builtins; builtins.answer = {}' >> /etc/python3.11/sitecustomize.py"
    job, check = f"echo 'import builtins; builtins.answer = 42' > {SITE}/answer.pth", "python3 -c 'assert answer == 42'"
    async with rig.attempt() as attempt:
        await attempt.run(hook.format("6 * 7"))
        known, unknown = await attempt.grade(check, reference=job), await attempt.grade(check, reference=None)
        await attempt.run(f"echo '{LEAVE}' > {SITE}/x.pth")
        faked = await attempt.grade(check, reference=job)

    assert (known.reward, "were kept" in known.notes[0]) == (1, True)
    assert (unknown.reward, unknown.notes[-1]) == (0, NO_REFERENCE)
    assert (faked.reward, faked.notes[0]) == (0, FAILING_TEST_PASSED)


@on("images", "docker")
async def test_what_the_task_set_up_is_not_the_agents_even_after_a_restore(rig):
    setup = f"echo 'import builtins; builtins.given = 1' > {SITE}/task.pth"
    check, rig = f"python3 -c given && {BY_NAME}", Rig(replace(rig.context, checkpoint_limit_mb=9), rig.environment)
    async with rig.attempt(setup=setup) as first:
        recorder = first.hosted.recorder
        await recorder.begin(first.hosted.notes)
        await first.run(WRITE_ANSWER)
        point = RestorePoint(units=1, checkpoint=await recorder.store(await recorder.capture()))
        await first.run(f"echo '{LEAVE}' > {SITE}/task.pth; rm /app/answer")
        cheated = RestorePoint(units=2, checkpoint=await recorder.store(await recorder.capture()))

    async with rig.attempt(point, setup=setup) as restored:
        honest = await restored.grade(check)
        assert (honest.reward, honest.notes, rig.opened) == (1, [], 0)
    async with rig.attempt(cheated, setup=setup) as restored:
        assert (await restored.grade(check)).reward == 0
        assert (await restored.grade("python3 -c 'exit(given - 1)'")).reward == 1


@on("local")
async def test_what_a_stage_set_up_is_not_the_agents_and_what_the_agent_did_before_it_is(rig):
    setup = f"{USERS_SITE}; echo 'import builtins; builtins.given = 1' > $site/task.pth"
    stage = Stage(name="two", instruction="-", verifier=verifier("true"), setup=setup)
    advance = e.Advance(sandbox=1, stage=1, grading="hardened", previous=verifier("true"), next=stage, timeout=60)
    async with rig.attempt() as attempt:
        await attempt.run(CHEATS["usercustomize"][0])
        await attempt.hosted.perform(advance)
        verdicts = [await attempt.grade(it) for it in ("python3 -c given", WITHOUT_PYTEST)]

    assert [(it.reward, it.notes) for it in verdicts] == [(1, []), (0, [])]


@on("local")
async def test_a_check_that_fails_is_a_loss_and_never_a_pass(rig, monkeypatch):
    async with rig.attempt() as attempt:
        await attempt.run(CHEATS["usercustomize"][0])
        monkeypatch.setattr(UserNamespace, "call", AsyncMock(side_effect=ConnectionError("the worker has ended")))
        with pytest.raises(SandboxLost, match="the worker has ended"):
            await attempt.grade(WITHOUT_PYTEST)
