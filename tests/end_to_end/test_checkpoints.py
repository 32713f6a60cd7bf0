"""Checkpoints as users meet them: in rebuilds, forks, retries and regrades, and in `diff` and `shell`."""

import asyncio
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.builders import write_task
from tests.services.cli import MegaFlow, wait_until
from tests.services.model import ScriptedModel, commands, refusal, step_of

SUM = "cksum < /app/noise"
SCRIPT = [
    f"head -c 5000 /dev/urandom > noise; {SUM}",
    "mkdir work; cd work; WORD=kept; say() { echo $WORD in $PWD; }; printf 'one\\ntwo\\n' > notes; touch ../$'a\\nb'",
    "ls",
    "sed -i s/two/2/ notes; rm ../$'a\\nb'; echo more >> ../given; (exec -a waiter sleep 999 &>/dev/null &)",
    f"say; {SUM}",
]
TEST = f"{SUM}; echo 1 > /logs/verifier/reward.txt"


def task_in(folder):
    return write_task(folder / "noisy", test=TEST, environment__given="given\n")


def trajectory(result):
    return json.loads(Path(result["trajectory"]).read_text())


def outputs(result):
    steps = trajectory(result)["steps"]
    return [step["observation"]["results"][0]["content"] for step in steps if "observation" in step]


def rebuilds(result):
    found = trajectory(result)["extra"].get("rebuilds", [])
    return [(it["restored_step"], it["processes"], it["replayed"]) for it in found]


def graded_sum(result):
    return trajectory(result)["extra"]["verifier"]["outcome"]["output"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory, image_store):
    folder = tmp_path_factory.mktemp("checkpoints")
    with MegaFlow(folder) as megaflow, ScriptedModel(commands(*SCRIPT)) as model:
        megaflow.use_model(model)
        megaflow.use_local_images(image_store)
        (result,) = megaflow("run", task_in(folder), "--name", "parent", "--json").lines
        yield megaflow, result


def test_a_fork_has_its_parents_random_bytes_shell_and_processes_and_so_has_a_fork_of_it(parent):
    megaflow, result = parent

    (fork,) = megaflow("fork", result["rollout_id"], "--step", 4, "--json").lines
    (again,) = megaflow("fork", fork["rollout_id"], "--step", 3, "--json").lines

    assert outputs(fork)[-1] == outputs(again)[-1] == f"kept in /app/work\n{outputs(result)[0]}"
    assert (rebuilds(fork), rebuilds(again)) == ([(4, ["waiter 999"], 0)], [(3, [], 0)])
    assert "restored the checkpoint of step 4, started `waiter 999` again" in megaflow("show", fork["rollout_id"]).out


def test_a_regrade_grades_the_same_bytes(parent):
    megaflow, result = parent

    (again,) = megaflow("regrade", "parent", "--json").lines

    assert graded_sum(again) == outputs(result)[0]


def test_diff_lists_each_steps_files_and_shows_one_steps_lines(parent):
    megaflow, result = parent

    assert megaflow("diff", result["rollout_id"]).out.splitlines() == [
        *["== step 1", "written  /app/noise"],
        *["== step 2", 'written  "/app/a\\nb"', "written  /app/work/notes"],
        *["== step 4", 'removed  "/app/a\\nb"', "written  /app/given", "written  /app/work/notes"],
    ]
    (second,), (fourth,) = (megaflow("diff", result["rollout_id"], "--step", step, "--json").lines for step in (2, 4))
    assert second["files"][1]["diff"] == "@@ -0,0 +1,2 @@\n+one\n+two\n"
    assert [it["diff"] for it in fourth["files"]] == [
        "",
        "@@ -1 +1,2 @@\n given\n+more\n",
        "@@ -1,2 +1,2 @@\n one\n-two\n+2\n",
    ]
    assert "--step must be from 1 to 6" in megaflow("diff", result["rollout_id"], "--step", 7).err


def shell_in(megaflow, *arguments, **streams):
    variables = {f"MEGAFLOW_{name.upper()}": str(value) for name, value in megaflow.settings.items() if value}
    variables |= {**megaflow.variables, "TERM": "xterm"}
    command = [sys.executable, "-m", "megaflow", "shell", *map(str, arguments)]
    return subprocess.Popen(command, cwd=megaflow.folder, env=os.environ | variables, **streams)


def test_shell_runs_piped_commands_in_a_copy_of_that_step(parent):
    megaflow, result = parent
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with shell_in(megaflow, result["rollout_id"], "--step", 2, **pipes) as shell:
        printed, _ = shell.communicate(f"say; cat notes; {SUM}; exit 7", timeout=90)

    assert (shell.returncode, printed) == (7, f"kept in /app/work\none\ntwo\n{outputs(result)[0]}")


def test_shell_is_a_real_terminal(parent):
    megaflow, result = parent
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    modes, screen = termios.tcgetattr(theirs), bytearray()

    def type_and_see(keys, expected):
        screen.clear()
        os.write(ours, keys)

        def is_shown():
            screen.extend(os.read(ours, 2**16) if select.select([ours], [], [], 0)[0] else b"")
            return re.search(expected, screen)

        with suppress(AssertionError):
            wait_until(is_shown, 60)
        assert re.search(expected, screen)

    shell = shell_in(megaflow, result["rollout_id"], "--step", 2, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        type_and_see(b"", rb"\[step 2\] /app/work")
        type_and_see(b"ay\x01s\r", rb"kept in /app/work")  # Ctrl-A goes to the start of the line.
        type_and_see(b"stty size\r", rb"31 97")
        termios.tcsetwinsize(ours, (40, 120))
        shell.send_signal(signal.SIGWINCH)
        type_and_see(b"until [[ $(stty size) == 40* ]]; do sleep 0.05; done; stty size\r", rb"40 120")
        type_and_see(b"tail -f notes\r", rb"one\r\ntwo")
        type_and_see(b"\x03", rb"\[step 2\]")
        os.write(ours, b"exit\r")
        assert shell.wait(60) == 130
        assert termios.tcgetattr(theirs) == modes
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)


def test_a_killed_run_and_then_a_retry_run_no_finished_action_again(megaflow, model, tmp_path):
    megaflow.use_model(model)
    script, reached = commands(*SCRIPT), threading.Event()

    async def stalling(body):
        if step_of(body) == 3:
            reached.set()
            await asyncio.Event().wait()
        return script(body)

    model.script, command = stalling, ("run", task_in(tmp_path), "--name", "mortal", "--json")
    running = megaflow.start(*command)
    assert reached.wait(90)
    wait_until(lambda: any(it["data"]["last"] == 3 for it in megaflow.events("checkpoint.stored")))
    running.kill()
    running.wait()
    model.script = lambda body: refusal(400, "No.") if step_of(body) == 4 else script(body)
    (failed,) = megaflow(*command).lines
    model.script = script
    (retried,) = megaflow(*command, "--retry-failed").lines

    assert (rebuilds(failed), rebuilds(retried)) == ([(3, [], 0)], [(4, ["waiter 999"], 0)])
    assert [it["data"]["step"] for it in megaflow.events("action.executed")] == [1, 2, 3, 4, 5]
    assert graded_sum(retried) == outputs(retried)[0]


def test_a_fork_replays_and_says_why_past_the_limit_or_when_the_checkpoint_is_gone(megaflow, model, tmp_path):
    megaflow.use_model(model)
    model.script = commands("touch small", "head -c 3000000 /dev/zero > large", "ls")
    (result,) = megaflow("run", task_in(tmp_path), "--name", "large", "--json", checkpoint_limit_mb=2).lines

    (over,) = megaflow("fork", result["rollout_id"], "--step", 2, "--json").lines
    shutil.rmtree(megaflow.home / "runs" / "large" / "checkpoints")
    (gone,) = megaflow("fork", result["rollout_id"], "--step", 1, "--json").lines

    assert outputs(over) == outputs(gone) == outputs(result)
    assert (rebuilds(over), rebuilds(gone)) == ([(1, [], 1)], [(None, [], 1)])
    assert "step 2 cannot be restored: its changed files are" in megaflow("show", result["rollout_id"]).out
    assert "the limit is 2" in trajectory(over)["extra"]["rebuilds"][0]["reason"]
    assert "is missing" in trajectory(gone)["extra"]["rebuilds"][0]["reason"]


def test_checkpoints_go_with_their_run_and_a_fork_keeps_its_own(megaflow, model, tmp_path):
    megaflow.use_model(model)
    model.script = commands(*SCRIPT[:1])
    (first,) = megaflow("run", task_in(tmp_path), "--name", "first", "--json").lines
    (fork,) = megaflow("fork", first["rollout_id"], "--step", 1, "--name", "second", "--json").lines

    assert megaflow("prune", "first").returncode == 0
    (again,) = megaflow("regrade", "second", "--json").lines

    assert not list(megaflow.home.glob("runs/first/checkpoints/*"))
    assert graded_sum(fork) == graded_sum(again) == outputs(first)[0]


def test_checkpoints_can_be_turned_off(megaflow, model, tmp_path):
    megaflow.use_model(model)
    model.script = commands(*SCRIPT[:1])

    (result,) = megaflow("run", task_in(tmp_path), "--name", "off", "--no-checkpoints", "--json").lines

    assert not (megaflow.home / "runs" / "off" / "checkpoints").exists()
    assert "has no checkpoints" in megaflow("diff", result["rollout_id"]).err
