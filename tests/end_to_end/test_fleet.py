"""The fleet on the local cloud, whose instances are real hosts."""

import asyncio
import json
import os
import re
import threading
import urllib.request
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.builders import write_task
from tests.infra.sandboxes.registry import ACCOUNT, MB, real_registry, shell_files  # noqa: F401
from tests.services import unavailable
from tests.services.cli import json_lines, wait_until
from tests.services.docker import DockerEngine
from tests.services.fakes.alibaba_ecs import ZONES, fake_ecs  # noqa: F401
from tests.services.model import commands, step_of

TOKEN = "token-of-the-bridge"
SETTINGS = """
[host]
reserved_memory_mb = 0

[fleet]
cloud = "local"
idle_seconds = {idle}
docker_hosts = {engines}
types.small = {{ cpus = 4, memory_mb = 16384, price = 0.3, spot_price = 0.1 }}
"""
"""An instance holds eight sandboxes."""


@pytest.fixture
def start_engines(tmp_path):
    with ExitStack() as stack:

        def start(count):
            engines = [DockerEngine(tmp_path / f"engine-{number}", has_image=False) for number in range(count)]
            if not engines[0].is_own:
                unavailable("an engine for each instance needs root and dockerd")
            return [stack.enter_context(engine) for engine in engines]

        yield start


@pytest.fixture
def pushed_task(real_registry, megaflow, kafka_url, tmp_path):  # noqa: F811
    """Writes a task whose image is in a registry that asks for a password. Also counts its own layer's downloads."""
    logins = {real_registry.address: dict(zip(("username", "password"), ACCOUNT, strict=True))}
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 2, "sandbox": "docker"}
    megaflow.settings["images__registries"] = json.dumps(logins)
    base = real_registry.add_layer("fleet", shell_files())

    def write(name, mb=1):
        own = real_registry.add_layer("fleet", {"own": os.urandom(mb * MB)})
        real_registry.add_image("fleet", name, [base, own])
        toml = f'[environment]\ndocker_image = "{real_registry.address}/fleet:{name}"\n'
        toml += 'network_mode = "no-network"\nworkdir = "/app"'
        download = f'"GET /v2/fleet/blobs/{own[1]["digest"]} HTTP/1.1" 200'
        return write_task(tmp_path / name, toml=toml), lambda: real_registry.log.read_text().count(download)

    return write


@pytest.fixture
def megaflow(megaflow):
    """Instances outlive their fleet worker, so a test that fails must end them."""
    yield megaflow
    megaflow.__exit__()
    for record in megaflow.home.glob("instances/*/records/*"):
        with suppress(FileNotFoundError):
            os.utime(record, (0, 0))
    wait_until(lambda: not processes(megaflow))


def set_fleet(megaflow, engines=(), idle=2):
    hosts = json.dumps([engine.host for engine in engines])
    (megaflow.folder / "megaflow.toml").write_text(SETTINGS.format(idle=idle, engines=hosts))


def processes(megaflow):
    """The keepers of this home's instances, and their hosts, which all write to its logs."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "fd/2").readlink().is_relative_to(megaflow.home / "instances"):
                found.append(process.name)
    return found


def of_type(follower, kind, topic=None):
    return [event for event in follower.lines if event["type"] == kind and topic in (None, event["topic"])]


def subjects(follower, kind):
    return {event["subject"] for event in of_type(follower, kind)}


def placements(follower):
    """Each rollout's instances, by the number of its sandbox."""
    found = defaultdict(dict)
    for event in of_type(follower, "env.placed", "rollouts"):
        found[event["subject"]][event["data"]["sandbox"]] = event["data"]["instance"]
    return found


def hold_after_one_action(model, *script):
    """Each rollout's second call is answered once the event is set."""
    go_on = threading.Event()

    async def reply(body):
        while step_of(body) == 1 and not go_on.is_set():
            await asyncio.sleep(0.05)
        return commands(*script)(body)

    model.script = reply
    return go_on


def warn(fleet, instance, seconds_left):
    (port,) = (line["port"] for line in json_lines(fleet.err) if line["event"] == "listening")
    given = datetime.now(UTC) - timedelta(seconds=300 - seconds_left)
    event = {"type": "ecs:Instance:PreemptibleInstanceInterruption", "time": given.isoformat()}
    body = json.dumps(event | {"data": {"instanceId": instance, "action": "delete"}}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"http://127.0.0.1:{port}/cloud-events?token={TOKEN}", body).close()


def test_a_burst_scales_up_from_zero_outlives_a_spot_warning_and_scales_back(
    megaflow, start_engines, pushed_task, model
):
    engines, (task, pulls) = start_engines(3), pushed_task("answer")
    go_on = hold_after_one_action(model, "echo 4 > /app/half", "echo $(cat /app/half)2 > /app/answer")
    megaflow.use_model(model)
    set_fleet(megaflow, engines)
    megaflow.worker("worker", "scheduler", "--concurrency", 16), megaflow.worker("worker", "agent")
    fleet = megaflow.worker("worker", "fleet", "--port", 0, bridge_token=TOKEN)
    follower = megaflow.start("events", "--follow", "--json")
    assert not processes(megaflow)

    run = megaflow.start("run", task, "-n", 16, "--json")
    wait_until(lambda: len(model.requests) == 32 == 2 * len(placements(follower)) or run.poll() is not None, 200)
    loads = Counter(sandboxes[1] for sandboxes in placements(follower).values())
    assert list(loads.values()) == [8, 8], run.err
    assert sorted(
        len(engine.client.containers.list(filters={"label": "megaflow.deployment"})) for engine in engines
    ) == [0, 8, 8]
    assert len(processes(megaflow)) == 4

    warned = min(loads)
    warn(fleet, warned, seconds_left=5)
    wait_until(lambda: warned in subjects(follower, "instance.billed"))
    go_on.set()

    assert [line["reward"] for line in run.finished().lines] == [1] * 16, run.err
    assert Counter(map(step_of, model.requests)) == {0: 16, 1: 16, 2: 16}
    wait_until(lambda: len(subjects(follower, "rollout.closed")) == 16)
    moved = [list(sandboxes.values()) for sandboxes in placements(follower).values() if len(sandboxes) > 1]
    assert [(first == warned, second == warned) for first, second in moved] == [(True, False)] * 8

    used = {instance for sandboxes in placements(follower).values() for instance in sandboxes.values()}
    assert pulls() == len(used)
    wait_until(lambda: subjects(follower, "instance.changed") <= subjects(follower, "instance.billed"))
    wait_until(lambda: not processes(megaflow))
    assert [engine.client.containers.list(all=True) for engine in engines] == [[], [], []]
    assert TOKEN not in fleet.err + follower.out


def test_an_instance_keeps_its_disk_budget_over_more_images_than_fit(megaflow, start_engines, pushed_task):
    (engine,) = start_engines(1)
    tasks, pulls = zip(*(pushed_task(name, mb=4) for name in "abcde"), strict=True)
    budget_mb = sum(map(len, shell_files().values())) // MB + 2 * 4 + 2
    set_fleet(megaflow, [engine], idle=3600)
    megaflow.worker("up", "--concurrency", 1, images__disk_budget_mb=budget_mb)

    run = megaflow("run", *tasks, "--agent", "oracle", "--json")

    assert [line["reward"] for line in run.lines] == [1] * 5, run.err
    assert all(count() for count in pulls)
    (helper,) = engine.client.images.list("megaflow-helper")
    wait_until(lambda: 0 < engine.client.df()["LayersSize"] - helper.attrs["Size"] <= budget_mb * MB)
    assert len(set(engine.client.images.list()) - {helper}) <= 2


def test_an_ephemeral_rollout_has_an_instance_to_itself_and_its_grader(megaflow, kafka_url, tmp_path):
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 2}
    set_fleet(megaflow, idle=3600)
    task = write_task(tmp_path / "answer", toml='artifacts = ["/app/answer"]\nverifier.environment_mode = "separate"')
    megaflow.worker("up", "--concurrency", 2)
    follower = megaflow.start("events", "--follow", "--json")

    run = megaflow("run", task, "--agent", "oracle", "-n", 3, "--mode", "ephemeral", "--json")

    assert [line["reward"] for line in run.lines] == [1] * 3, run.err
    assert "waiting for workers" not in run.err
    wait_until(lambda: len(subjects(follower, "rollout.closed")) == 3)
    pairs = [tuple(sandboxes.values()) for sandboxes in placements(follower).values()]
    used = {agents for agents, graders in pairs if agents == graders}
    assert len(used) == 3
    wait_until(lambda: used <= subjects(follower, "instance.billed"))
    wait_until(lambda: not processes(megaflow))
    assert subjects(follower, "instance.changed") == used


def test_instances_outlive_a_killed_fleet_worker_and_share_an_engine_in_peace(megaflow, docker_engine, model, tmp_path):
    """On the embedded log. Each new host sweeps the engine, and must leave the other's sandbox alone."""
    go_on = hold_after_one_action(model, "echo 42 > /app/answer")
    megaflow.use_model(model), megaflow.use_docker(docker_engine)
    set_fleet(megaflow)
    task = write_task(tmp_path / "large", toml='[environment]\nmemory_mb = 10000\nnetwork_mode = "no-network"')
    megaflow.worker("worker", "scheduler"), megaflow.worker("worker", "agent")
    fleet = megaflow.worker("worker", "fleet")
    follower = megaflow.start("events", "--follow", "--json")
    megaflow("submit", task)
    wait_until(lambda: len(model.requests) == 2)

    fleet.kill()
    megaflow.worker("worker", "fleet")
    megaflow("submit", task)
    wait_until(lambda: len(model.requests) == 4)

    room = "room for 8 CPUs, 16384 MB of memory"
    busy = rf"host on the persistent instance i-\w+: docker sandboxes, 1 open, {room}"
    wait_until(lambda: len(re.findall(busy, megaflow("status").out)) == 2)
    assert f"fleet: launches instances with {room}" in megaflow("status").out
    assert re.search(r"ok +cloud .* instances: 2;", megaflow("doctor", model=None).out)
    go_on.set()

    wait_until(lambda: len(subjects(follower, "instance.billed")) == 2)
    assert [event["data"]["reward"] for event in of_type(follower, "trajectory.stored")] == [1, 1]
    assert of_type(follower, "env.lost") == []


def test_an_ephemeral_run_is_refused_when_no_fleet_is_up(on_each_bus, tmp_path):
    megaflow = on_each_bus
    set_fleet(megaflow)

    run = megaflow("run", write_task(tmp_path / "answer"), "--agent", "oracle", "--mode", "ephemeral")

    assert run.returncode == 2
    assert "--mode ephemeral needs a fleet" in run.err
    assert not (megaflow.home / "instances").exists()


def test_a_fleet_worker_says_which_setting_it_lacks(megaflow):
    assert "[fleet]" in megaflow("worker", "fleet").err
    set_fleet(megaflow)
    assert "MEGAFLOW_BRIDGE_TOKEN" in megaflow("worker", "fleet", "--port", 0).err


def test_doctor_asks_ecs_with_the_workers_key(megaflow, kafka_url, s3_server, fake_ecs):  # noqa: F811
    types = {"ecs.c8a.xlarge": {"cpus": 4, "memory_mb": 8192, "price": 0.15}}
    fleet = {"cloud": "ecs", "types": types, "zones": ZONES, "alibaba": fake_ecs.settings().model_dump()}
    megaflow.variables |= s3_server.environment
    megaflow.settings |= {"bus": kafka_url, "blobs": "s3://megaflow/doctor", "s3__endpoint": s3_server.endpoint}
    megaflow.settings |= {"sandbox": None, "fleet": json.dumps(fleet)}
    megaflow.variables["DOCKER_HOST"] = f"unix://{megaflow.folder}/no-engine"

    assert re.search(r"ok +cloud .* instances: 0;", megaflow("doctor").out)
    assert re.search(r"FAIL +cloud .* could not join: the embedded log", megaflow("doctor", bus=None).out)

    megaflow.variables["ALIBABA_CLOUD_ACCESS_KEY_SECRET"] = "mistyped"
    doctor = megaflow("doctor")
    assert (doctor.returncode, "FAIL  cloud" in doctor.out, "mistyped" in doctor.out) == (1, True, False)
