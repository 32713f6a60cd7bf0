"""Workers in processes of their own, on both buses."""

import asyncio
import json
import shutil
import subprocess
from itertools import accumulate

import pytest

from tests.builders import CHECK_ANSWER, WRITE_ANSWER, write_task
from tests.services import unavailable
from tests.services.cli import json_lines, wait_until
from tests.services.model import commands


def results(follower, count):
    def stored():
        found = {it["subject"]: it["data"] for it in follower.lines if it["type"] == "trajectory.stored"}
        return len(found) >= count and list(found.values())

    return wait_until(stored)


def of_type(follower, kind):
    return [event for event in follower.lines if event["type"] == kind]


def took_the_lead(scheduler):
    return max((line["timestamp"] for line in json_lines(scheduler.err) if line["event"] == "leading"), default="")


def test_two_schedulers_keep_the_order_and_the_limit_through_a_takeover(on_each_bus, tmp_path):
    megaflow = on_each_bus
    schedulers = [megaflow.worker("worker", "scheduler", "--concurrency", 3) for _ in range(2)]
    megaflow.worker("worker", "agent"), megaflow.worker("worker", "host")
    follower = megaflow.start("events", "--follow", "--json")
    task = write_task(tmp_path / "slow", solution=f"sleep 0.$((RANDOM % 5)); {WRITE_ANSWER}")

    (submitted,) = megaflow("submit", task, "--agent", "oracle", "-n", 30, "--json").lines
    results(follower, 6)
    max(schedulers, key=took_the_lead).kill()

    assert [result["reward"] for result in results(follower, 30)] == [1] * 30
    events = {event["id"]: event for event in megaflow.events("rollout.admitted", "rollout.graded")}.values()
    events = sorted(events, key=lambda event: event["time"])
    assert [it["subject"] for it in events if it["type"] == "rollout.admitted"] == submitted["rollouts"]
    assert max(accumulate(1 if it["type"] == "rollout.admitted" else -1 for it in events)) == 3


def test_a_cancellation_reaches_running_and_waiting_rollouts_and_no_other_run(on_each_bus, model, tmp_path):
    megaflow, task = on_each_bus, write_task(tmp_path / "answer")
    model.script = lambda _: asyncio.Event().wait()
    megaflow.use_model(model)
    megaflow.worker("up", "--concurrency", 2)
    follower = megaflow.start("events", "--follow", "--json")
    (stuck,) = megaflow("submit", task, "-n", 5, "--name", "stuck", "--json").lines
    megaflow("submit", task, "--agent", "oracle", "--name", "behind")
    wait_until(lambda: len(model.requests) == 2)

    megaflow("cancel", stuck["rollouts"][-1][:8])
    assert [(it["rollout_id"], it["status"]) for it in results(follower, 1)] == [(stuck["rollouts"][-1], "cancelled")]

    megaflow("cancel", "stuck")
    results(follower, 6)
    counts = {
        it["run"]: (it["cancelled"], it["graded"], it["waiting"], it["running"])
        for it in megaflow("status", "--json").lines
    }
    assert counts == {"stuck": (5, 0, 0, 0), "behind": (0, 1, 0, 0)}
    assert len(model.requests) == 2


def test_cancelling_a_run_that_holds_requests_back_cancels_those_too(megaflow, kafka_url, model, tmp_path):
    model.script = lambda _: asyncio.Event().wait()
    megaflow.use_model(model)
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 2}
    megaflow.worker("up")
    running = megaflow.start(
        "run", write_task(tmp_path / "answer"), "-n", 5, "--concurrency", 1, "--name", "paced", "--json"
    )
    wait_until(lambda: model.requests)
    assert [it["requested"] for it in megaflow("status", "--json").lines] == [1]

    megaflow("cancel", "paced")

    assert [line["status"] for line in running.finished().lines] == ["cancelled"] * 5


def test_a_request_that_a_worker_cannot_fetch_fails_and_frees_its_slot(megaflow, tmp_path):
    megaflow.worker("worker", "scheduler", "--concurrency", 1)
    megaflow.worker("worker", "agent", blobs=tmp_path / "elsewhere"), megaflow.worker("worker", "host")
    follower = megaflow.start("events", "--follow", "--json")

    megaflow(
        "submit",
        write_task(tmp_path / "long", instruction="y" * 2**18),
        write_task(tmp_path / "short"),
        "--agent",
        "nop",
    )

    assert {it["task"]: it["cause"] for it in results(follower, 2)} == {"long": "dead_letter", "short": None}


def test_any_kafka_client_can_start_a_rollout_and_junk_stops_nothing(megaflow, kafka_cluster, kafka_url):
    if not shutil.which("kcat"):
        unavailable("this test needs kcat")
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 2}
    up = megaflow.worker("up")
    follower = megaflow.start("events", "--follow", "--json")

    def write(topic, *values):
        command = ["kcat", "-P", "-b", kafka_cluster.bootstrap, "-t", f"{kafka_url.rpartition('/')[2]}.{topic}"]
        subprocess.run(command, input="\n".join(values), text=True, check=True)

    task = {"name": "by-hand", "instruction": "Anything", "verifier": {"files": {"text": {"test.sh": CHECK_ANSWER}}}}
    request = json.dumps({"type": "rollout.requested", "data": {"run": "outside", "agent": "nop", "task": task}})
    write("slots", "junk")
    write("rollouts", "junk")
    write("requests.default", "junk", '{"type": "rollout.requested", "data": {}}', request + " " * 600_000, request)

    (result,) = results(follower, 1)
    assert (result["task"], result["status"], result["reward"]) == ("by-hand", "graded", 0)
    wait_until(lambda: len({event["id"] for event in of_type(follower, "message.rejected")}) == 5)

    wait_until(lambda: of_type(follower, "rollout.closed"))
    write("requests.default", request)
    wait_until(lambda: len(of_type(follower, "trajectory.stored")) == 2)
    assert [event["data"] for event in of_type(follower, "trajectory.stored")] == [result, result]
    assert len(of_type(follower, "env.ready")) == 1
    assert up.interrupt().returncode == 0


@pytest.fixture
def no_containers(docker_engine):
    def ours():
        return {
            it["Id"] for it in docker_engine.client.api.containers(all=True, filters={"label": "megaflow.deployment"})
        }

    before = ours()
    return lambda: not ours() - before


def test_separate_workers_on_kafka_with_docker_and_s3(
    megaflow, kafka_url, docker_engine, s3_server, model, no_containers
):
    megaflow.use_docker(docker_engine)
    megaflow.variables |= s3_server.environment
    megaflow.settings |= {"bus": kafka_url, "blobs": "s3://megaflow/end-to-end", "s3__endpoint": s3_server.endpoint}
    model.script = commands("cat /built > /app/answer", "test $(wc -c < /big) = 200000 || rm /app/answer")
    dockerfile = f"FROM {docker_engine.image}\nCOPY big /big\nRUN echo 42 > /built\nWORKDIR /app\n"
    task = write_task(megaflow.folder / "built", environment__Dockerfile=dockerfile, environment__big="x" * 200_000)
    for role in ("scheduler", "agent", "host"):
        megaflow.worker("worker", role, base_url=model.url, home=megaflow.folder / role)

    done = megaflow("run", task, "--model", "scripted", "-n", 4, "--json")

    assert [line["reward"] for line in done.lines] == [1] * 4, done.err
    assert all(line["trajectory"].startswith("s3://megaflow/end-to-end/") for line in done.lines)
    assert "workers up: 3" in megaflow("status").out
    wait_until(no_containers)


def test_run_brings_its_own_workers_to_kafka_and_ctrl_c_leaves_no_container(
    megaflow, kafka_url, docker_engine, model, no_containers
):
    megaflow.use_docker(docker_engine)
    megaflow.use_model(model)
    model.script = commands("sleep 600")
    running = megaflow.start("run", "examples", "--concurrency", 3, "--bus", kafka_url)
    wait_until(lambda: len(model.requests) == 3)
    assert not no_containers()

    assert running.interrupt().returncode == 130

    assert no_containers()
    assert "Traceback" not in running.err
