"""Other people's tools on real Kafka during a run: the examples as their README prints them, and the JSON Schema."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.builders import WRITE_ANSWER, write_task
from tests.consumers.model.service import until
from tests.services import unavailable
from tests.services.cli import Process, json_lines, wait_until
from tests.services.event_schema import faults, types_by_topic
from tests.services.model import commands, step_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "watch"
HOSTILE = "true \x9b2J"


@pytest.fixture
def shell(megaflow, kafka_cluster, kafka_url, model, tmp_path):
    """Workers are up, and the README's variables name their topics."""
    if not (shutil.which("kcat") and shutil.which("jq")):
        unavailable("this test needs kcat and jq")
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 3}
    megaflow.use_model(model)
    megaflow.worker("up")
    variables = {"BROKERS": kafka_cluster.bootstrap, "PREFIX": kafka_url.rpartition("/")[2] + "."}
    variables |= {"MEGAFLOW_BUS": kafka_url, "MEGAFLOW_HOME": str(megaflow.home)}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE": "1"}
    with ExitStack() as stack:

        def start(name, script):
            process = Process(["sh", "-c", script], tmp_path / name, cwd=EXAMPLE, env=os.environ | variables)
            stack.callback(process.wait)
            stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
            return process

        yield start


def test_the_examples_show_a_run_as_it_goes(shell, megaflow, model, tmp_path):
    _, *scripts = re.findall(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)
    actions, failures, results = (shell(f"example-{number}", script) for number, script in enumerate(scripts))
    seen, script = threading.Event(), commands(HOSTILE, WRITE_ANSWER)

    async def reply(body):
        await until(lambda: step_of(body) == 0 or seen.is_set(), 240)
        return script(body)

    model.script = reply
    tasks = write_task(tmp_path / "answer"), write_task(tmp_path / "broken", test="true")
    running = megaflow.start("run", *tasks, "--name", "watched", "--json")

    wait_until(lambda: len(actions.lines) == 2)
    assert ([it["command"] for it in actions.lines], actions.out.isascii()) == ([HOSTILE] * 2, True)
    seen.set()

    ended = {it["task"]: it for it in running.finished().lines}
    wait_until(lambda: len(actions.lines) == 4 and failures.lines and results.out.count("\n") == 2)
    assert {it["rollout"] for it in actions.lines} == {it["rollout_id"] for it in ended.values()}
    assert failures.lines == [{key: ended["broken"][key] for key in ("run", "task", "cause", "error")}]
    assert sorted(results.out.splitlines()) == ["watched 'answer' graded 1.0", "watched 'broken' failed None"]


def test_every_event_of_a_run_is_valid_and_on_a_topic_that_lists_it(shell, megaflow, model, tmp_path):
    model.script = commands(WRITE_ANSWER)
    tasks = write_task(tmp_path / "long", instruction="y" * 2**18), write_task(tmp_path / "broken", test="true")
    shell("junk", 'echo junk | kcat -P -b "$BROKERS" -t "${PREFIX}requests.default"').finished()
    megaflow("run", *tasks)

    stored = {}
    for topic, types in types_by_topic().items():
        lines = shell(topic.replace(".", "-"), f'kcat -C -e -q -b "$BROKERS" -t "${{PREFIX}}{topic}"').finished().out
        stored[topic] = json_lines(lines.removeprefix("junk\n"))
        assert {event["type"] for event in stored[topic]} <= types
    events = [event for of_topic in stored.values() for event in of_topic]

    assert [fault for event in events for fault in faults(event)] == []
    assert {"trajectory.stored", "rollout.failed", "message.rejected", "worker.heartbeat"} <= {
        it["type"] for it in events
    }
    large = [event for event in events if "dataref" in event]
    assert {event["type"] for event in large} == {"rollout.requested", "rollout.admitted"}
    for event in large:
        assert faults({"type": event["type"], "data": json.loads((megaflow.home / event["dataref"]).read_text())}) == []
