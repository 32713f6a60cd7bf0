"""Workers, sandboxes, engines and disks that fail in the middle of a rollout."""

import asyncio
import json
import os
import random
import signal
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.builders import WRITE_ANSWER, write_task
from tests.services import unavailable
from tests.services.cli import MegaFlow, wait_until
from tests.services.docker import DockerEngine
from tests.services.model import commands, refusal, step_of
from tests.services.s3 import S3Server

STEPS = ["mkdir work; cd work; WORD=kept; date +%N", *(f"echo {n} $WORD >> marks" for n in range(4))]
CHECK_MARKS = """[ "$(cat /app/work/marks)" = "$(printf '%s kept\\n' 0 1 2 3)" ] && r=1 || r=0
echo $r > /logs/verifier/reward.txt"""
SANDBOXES = {"label": "megaflow.deployment"}


class Gate:
    """A script that holds its answer to one step until it is opened."""

    def __init__(self, step):
        self.reached, self.open = threading.Event(), threading.Event()
        self._step, self._script = step, commands(*STEPS)

    async def __call__(self, body):
        if step_of(body) == self._step:
            self.reached.set()
            while not self.open.is_set():
                await asyncio.sleep(0.01)
        return self._script(body)


@pytest.fixture
def gate(megaflow, model):
    megaflow.use_model(model)
    model.script = Gate(step=3)
    return model.script


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "marks", test=CHECK_MARKS)


def asked(model):
    return [step_of(body) for body in model.requests]


def incidents(result):
    found = json.loads(Path(result["trajectory"]).read_text())["extra"]["incidents"]
    return [incident.get("cause") or f"step {incident['step']} differed" for incident in found]


def stored(megaflow):
    (path,) = wait_until(lambda: list(megaflow.home.glob("runs/*/results/*.json")))
    return json.loads(path.read_text())


def test_a_run_killed_at_any_instant_goes_on_and_asks_for_no_recorded_answer(megaflow, model, task):
    megaflow.use_model(model)
    model.script, chance = commands(*STEPS), random.Random(4)
    command = ("run", task, "-n", 12, "--name", "mortal", "--json")
    for kills in range(1, 6):
        running = megaflow.start(*command, "--concurrency", kills % 3 + 1)
        wait_until(lambda: len(model.requests) >= 6 * kills)  # noqa: B023
        time.sleep(chance.uniform(0, 0.02))
        running.kill()
        running.wait()

    done = megaflow(*command)

    assert [line["reward"] for line in done.lines] == [1] * 12
    answers = Counter((it["subject"], it["data"]["step"]) for it in megaflow.events("model.responded"))
    assert set(answers.values()) == {1}
    assert len(model.requests) <= len(answers) + 5 * 3


def test_another_address_and_order_rerun_nothing_and_another_recipe_is_refused(megaflow, model, tmp_path):
    megaflow.use_model(model)
    first, second = write_task(tmp_path / "first"), write_task(tmp_path / "second")
    megaflow("run", first, second, "--name", "fixed")

    again = megaflow("run", second, first, "--name", "fixed", "--json", base_url=f"{model.url}/moved")
    assert (again.returncode, len(again.lines), len(model.requests)) == (0, 2, 2)

    def refusal_of(*flags):
        refused = megaflow("run", first, "--name", "fixed", *flags)
        assert refused.returncode == 2
        return refused.err

    assert "model was 'scripted' and is now 'other'" in refusal_of("--model", "other")
    assert "sampling.temperature was None and is now 0.5" in refusal_of("--temperature", 0.5)
    write_task(first, test="echo 1 > /logs/verifier/reward.txt")
    assert "in task 'first', verifier.files.text.test.sh" in refusal_of()


def test_an_outage_pauses_the_run_and_its_failures_are_retried_from_their_last_step(megaflow, model, task):
    megaflow.use_model(model)
    script = commands(*STEPS)
    model.script = lambda body: refusal(503, "Down") if step_of(body) == 2 else script(body)
    command = ("run", task, "-n", 8, "--concurrency", 1, "--name", "outage", "--json")

    paused = megaflow(*command, model_patience=0.01, pause_after=3)
    assert (paused.returncode, [line["reward"] for line in paused.lines]) == (1, [None] * 3)
    assert "3 rollouts in a row failed" in paused.err
    assert "score 0.000 over 8 rollouts; 0 graded, 3 failed (3 model_unavailable), 5 unfinished" in paused.err

    model.script = script
    assert "score 0.625 over 8 rollouts; 5 graded (their score 1.000), 3 failed" in megaflow(*command).err
    retried = megaflow(*command, "--retry-failed")
    assert sorted((line["reward"], line["retry"]) for line in retried.lines) == [(1, 0)] * 5 + [(1, 1)] * 3
    assert asked(model).count(0) == asked(model).count(1) == 8
    assert [(it["requested"], it["graded"]) for it in megaflow("status", "--json").lines] == [(8, 8)]


@pytest.mark.parametrize(
    ("action", "stop_reason"),
    [
        ("rm -rf /*", "sandbox_wrecked"),
        ("mkfifo answer", "tests_wrecked"),
        ("touch plant; " + WRITE_ANSWER, "tests_wrecked"),
    ],
)
def test_an_agent_that_wrecks_its_sandbox_or_its_tests_gets_zero(
    megaflow, model, docker_engine, tmp_path, action, stop_reason
):
    megaflow.use_docker(docker_engine)
    megaflow.use_model(model)
    model.script = commands("mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt", action)
    test = "[ -e plant ] && exit; cat answer; echo 0.5 > /logs/verifier/reward.txt"

    (line,) = megaflow(
        "run", write_task(tmp_path / "frail", test=test, toml="[verifier]\ntimeout_sec = 3"), "--json"
    ).lines

    assert (line["status"], line["reward"], line["stop_reason"], asked(model)) == ("graded", 0, stop_reason, [0, 1, 2])


def test_a_broken_verifier_or_image_fails_with_its_cause(megaflow, docker_engine, tmp_path):
    megaflow.use_docker(docker_engine)
    for name, text in {"empty": "", "nan": "nan"}.items():
        write_task(tmp_path / "tasks" / name, test=f"echo {text} > /logs/verifier/reward.txt")
    write_task(tmp_path / "tasks" / "unpulled", toml='[environment]\ndocker_image = "127.0.0.1:1/Misspelt:1"')

    done = megaflow("run", "tasks", "--agent", "oracle", "--json")

    causes = {"empty": "verifier_broken", "nan": "verifier_broken", "unpulled": "image_unavailable"}
    assert {line["task"]: line["cause"] for line in done.lines} == causes
    assert (done.returncode, {(line["status"], line["reward"]) for line in done.lines}) == (1, {("failed", None)})


@pytest.mark.parametrize("fault", ["removed", "restarted"])
def test_a_lost_container_is_rebuilt_with_its_folder_and_variables(megaflow, model, gate, task, tmp_path, fault):
    with DockerEngine(tmp_path / "engine") as engine:
        if not engine.is_own:
            unavailable("this test needs a Docker engine of its own")
        megaflow.use_docker(engine)
        running = megaflow.start("run", task, "--json")
        assert gate.reached.wait(60)
        wait_until(lambda: any(it["data"]["last"] == 3 for it in megaflow.events("checkpoint.stored")))
        (sandbox,) = engine.client.containers.list(filters=SANDBOXES)
        engine.restart() if fault == "restarted" else sandbox.remove(force=True)
        gate.open.set()

        (line,) = running.finished().lines
        assert (line["reward"], asked(model)) == (1, [0, 1, 2, 3, 4, 5])
        assert set(incidents(line)) == {"sandbox_lost"}
        assert [it["data"]["step"] for it in megaflow.events("action.executed")] == [1, 2, 3, 4, 5]
        assert not engine.client.containers.list(all=True)


def test_a_silent_host_is_replaced_and_changes_nothing_when_it_comes_back(megaflow, model, gate, task):
    megaflow.worker("worker", "scheduler"), megaflow.worker("worker", "agent")
    frozen = megaflow.worker("worker", "host")
    megaflow("submit", task)
    assert gate.reached.wait(60)
    megaflow.worker("worker", "host")
    freeze_between_writes(frozen, megaflow.home / "log.sqlite")
    gate.open.set()

    result = stored(megaflow)
    frozen.send_signal(signal.SIGCONT)

    wait_until(lambda: megaflow("status").out.count("sandboxes, 0 open") == 2)
    assert (result["reward"], asked(model), incidents(result)[0]) == (1, [0, 1, 2, 3, 4, 5], "host_silent")
    assert [event["data"] for event in megaflow.events("trajectory.stored")] == [result]


def freeze_between_writes(process, log):
    """One that is frozen with the log's write lock would hold up everyone."""
    with closing(sqlite3.connect(log, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)


def test_sigterm_lets_a_call_and_a_sandbox_finish(megaflow, model, gate, task):
    megaflow.worker("worker", "scheduler")
    draining = [megaflow.worker("worker", role, drain_timeout=120) for role in ("agent", "host")]
    megaflow("submit", task)
    assert gate.reached.wait(60)
    for worker in draining:
        worker.terminate()
        wait_until(lambda: "draining" in worker.err)  # noqa: B023
    gate.open.set()

    assert draining[0].finished().returncode == 0
    assert asked(model) == [0, 1, 2, 3]
    megaflow.worker("worker", "agent")

    assert draining[1].finished().returncode == 0
    result = stored(megaflow)
    assert (result["reward"], asked(model), incidents(result)) == (1, [0, 1, 2, 3, 4, 5], [])


def test_a_run_clears_up_after_a_dead_one_and_leaves_live_ones_and_strangers_alone(
    megaflow, gate, task, docker_engine, tmp_path
):
    megaflow.use_docker(docker_engine)
    containers = docker_engine.client.containers
    living = megaflow.start("run", task, "--json")
    assert gate.reached.wait(60)
    (alive,) = containers.list(filters=SANDBOXES)

    def never_started(**labels):
        return containers.create(
            docker_engine.image, "true", labels={f"megaflow.{key}": it for key, it in labels.items()}
        )

    orphan = never_started(deployment=alive.labels["megaflow.deployment"], host="dead")
    strangers = [never_started(deployment="other", host="dead"), never_started()]
    with MegaFlow(tmp_path / "other home") as other:
        other.use_docker(docker_engine)
        assert other("run", task, "--agent", "nop").returncode == 0

    assert megaflow("run", task, "--agent", "nop").returncode == 0

    left = containers.list(all=True)
    assert [it in left for it in (orphan, alive, *strangers)] == [False, True, True, True]
    gate.open.set()
    assert incidents(living.finished().lines[0]) == []
    for stranger in strangers:
        stranger.remove()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True).returncode:
        unavailable("filling a disk needs the right to mount one")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("holding", ["home", "blobs"])
def test_a_full_disk_holds_the_work_and_loses_none(megaflow, model, gate, task, small_disk, holding):
    running = megaflow.start("run", task, "--json", **{holding: small_disk / "megaflow"})
    assert gate.reached.wait(60)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(17 * 2**20))
    gate.open.set()

    wait_until(lambda: "waiting out an outage" in running.err)
    assert not running.lines
    (small_disk / "ballast").unlink()

    assert (running.finished().lines[0]["reward"], asked(model)) == (1, [0, 1, 2, 3, 4, 5])


def test_an_s3_outage_holds_the_work_and_loses_none(megaflow, model, gate, task, tmp_path):
    with S3Server(tmp_path / "s3") as s3:
        megaflow.variables |= s3.environment
        running = megaflow.start("run", task, "--json", blobs="s3://megaflow", s3__endpoint=s3.endpoint)
        assert gate.reached.wait(60)
        s3.kill()
        gate.open.set()

        wait_until(lambda: "waiting out an outage" in running.err)
        assert not running.lines
        s3.start()

        assert (running.finished().lines[0]["reward"], asked(model)) == (1, [0, 1, 2, 3, 4, 5])
