"""Real workers' metrics and health checks, as Prometheus and an orchestrator read them."""

import json
import re
import socket

import openai
import pytest
import yaml

from tests.builders import WRITE_ANSWER, write_task
from tests.end_to_end.test_fleet import hold_after_one_action, megaflow, set_fleet  # noqa: F401
from tests.services import free_port, unavailable
from tests.services.cli import wait_until
from tests.services.docker import DockerEngine
from tests.services.kafka import KafkaCluster
from tests.services.prometheus import MONITORING, Port, Prometheus, alert_rules, promtool, samples
from tests.services.scripted_engine import ScriptedEngine, write_checkpoint

# ruff: noqa: F811

UP = ("up", 200, 200)


def watched(megaflow, *arguments, **settings):
    return Port(megaflow.worker(*arguments, "--metrics", 0, **settings))


def test_prometheus_counts_a_run_on_separate_workers(megaflow, kafka_url, model, tmp_path):
    door = free_port()
    megaflow.use_model(model)
    megaflow.settings |= {"bus": kafka_url, "kafka__partitions": 2, "gateway_token": "secret"}
    priced = json.dumps({"scripted": {"base_url": model.url, "prices": {"input": 100_000, "output": 0}}})
    ports = [
        *(watched(megaflow, "worker", "scheduler", "--concurrency", 2) for _ in range(2)),
        watched(megaflow, "worker", "gateway", "--port", door, models=priced),
        watched(megaflow, "worker", "agent", gateway_url=f"http://127.0.0.1:{door}"),
        watched(megaflow, "worker", "host", "--capacity", 3),
    ]
    go_on = hold_after_one_action(model, WRITE_ANSWER)

    with Prometheus(tmp_path, ports) as prometheus:
        megaflow("submit", write_task(tmp_path / "answer"), "-n", 5)
        megaflow("submit", write_task(tmp_path / "broken", test="true"), "--agent", "nop")
        wait_until(lambda: len(model.requests) == 4)
        for expression, expected in {
            "sum(up)": {"": 5},
            "sum by (queue) (megaflow_rollouts_in_flight)": {"default": 2},
            "sum by (queue) (megaflow_queue_depth)": {"default": 4},
            "sum by (queue) (megaflow_queue_limit)": {"default": 2},
            "sum by (state) (megaflow_hosts > 0)": {"up": 1},
            'sum(megaflow_host_room{resource="sandboxes"})': {"": 3},
            'sum(megaflow_host_room_used{resource="sandboxes"})': {"": 2},
            "sum by (topic) (megaflow_partitions_owned)": {"slots": 1, "rollouts": 2, "hosts": 1},
            "sum by (topic) (megaflow_consumer_lag)": {"slots": 0, "rollouts": 0, "hosts": 0},
        }.items():
            prometheus.comes_to(expression, expected)

        go_on.set()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{door}/v1", api_key="secret")
        client.chat.completions.create(model="scripted", messages=[{"role": "user", "content": "Of no rollout"}])
        ended = "sum by (status, cause, stop_reason) (megaflow_rollouts_ended_total > 0)"
        for expression, expected in {
            ended: {"graded finished": 5, "verifier_broken failed": 1},
            "sum by (phase) (megaflow_phase_seconds_count)": {"start-up": 7, "model": 11, "action": 5, "grading": 7},
            "sum by (kind) (megaflow_tokens_total)": {"prompt": 110, "cached": 0, "completion": 33},
            'sum(megaflow_spent_dollars_total{item="tokens"})': {"": 11},
            "sum(megaflow_rollouts_in_flight + megaflow_queue_depth)": {"": 0},
            "ALERTS": {},
        }.items():
            prometheus.comes_to(expression, expected)

    for port in ports:
        assert port.address == "127.0.0.1"
        promtool("check", "metrics", text=port.text())


def test_a_new_owner_does_not_count_the_history_that_it_reads(megaflow, model, tmp_path):
    megaflow.use_model(model)
    megaflow.worker("worker", "scheduler")
    host, first = megaflow.worker("worker", "host"), watched(megaflow, "worker", "agent")
    go_on = hold_after_one_action(model, "true", WRITE_ANSWER)
    task = write_task(tmp_path / "answer")
    megaflow("submit", task, "--name", "once")
    wait_until(lambda: len(model.requests) == 2)
    assert first.total("megaflow_phase_seconds_count") == 3

    first.process.interrupt()
    second = watched(megaflow, "worker", "agent")
    wait_until(lambda: len(model.requests) == 3)
    assert second.total("megaflow_phase_seconds_count") is None

    megaflow.worker("worker", "host")
    host.interrupt()
    wait_until(lambda: second.total("megaflow_sandboxes_lost_total"))
    go_on.set()
    wait_until(lambda: second.total("megaflow_rollouts_ended_total") == 1)
    assert second.total("megaflow_tokens_total", kind="prompt") == 20


def test_a_fleet_reports_its_hosts_and_every_metric_that_the_rules_and_the_docs_name_exists(megaflow, tmp_path):
    """The rented host inherits the variable that names the port."""
    set_fleet(megaflow, idle=600)
    task, door = write_task(tmp_path / "answer"), free_port()
    with ScriptedEngine() as engine:
        policy = {"engine": "transformers", "base_url": engine.url}
        settings = {"models": json.dumps({"scripted": policy}), "total_concurrency": 4}
        up = Port(megaflow.worker("up", metrics=f"127.0.0.1:{door}", **settings))
        megaflow("weights", "scripted", write_checkpoint(tmp_path / "7", 8), "--version", 7)
        megaflow("submit", task, "--model", "scripted")
        wait_until(lambda: up.total("megaflow_rollouts_ended_total", status="graded"))
        megaflow("submit", task, "--model", "unheard-of")
        wait_until(lambda: up.total("megaflow_runs_paused"))

    assert up.total("megaflow_model_errors_total", model="unheard-of", cause="model_not_found")
    assert up.total("megaflow_weights_version", model="scripted") == 7
    wait_until(lambda: up.total("megaflow_instances", state="joined") == up.total("megaflow_hosts", state="up") >= 1)
    assert up.total("megaflow_fleet_price_dollars") >= 0.1
    assert up.total("megaflow_spent_dollars_total", item="sandboxes") > 0
    text = wait_until(up.whole_text)
    promtool("check", "metrics", text=text)

    def named(text):
        return set(re.findall(r"\bmegaflow_\w+", text))

    served = samples(text)
    selectors = re.findall(r"(megaflow_\w+)(?:\{(.*?)\})?", " ".join(it["expr"] for it in alert_rules().values()))
    assert selectors
    for name, matchers in selectors:
        labels = set(re.findall(r'(\w+)="(.*?)"', matchers))
        assert any(it.name == name and it.labels.items() >= labels for it in served), (name, labels)
    documented = named((MONITORING.parent / "docs/reference/monitoring.md").read_text())
    declared = named(" ".join(re.findall(r"# TYPE \w+", text)))
    assert declared <= documented <= declared | {it.name for it in served}


def test_a_worker_is_unhealthy_while_the_bus_is_away_and_not_ready_before_it_is_there(megaflow, tmp_path):
    with KafkaCluster(tmp_path / "kafka") as cluster:
        megaflow.settings |= {"bus": cluster.url, "kafka__partitions": 1}
        up = watched(megaflow, "up")
        wait_until(lambda: up.checks() == UP and up.total("megaflow_queue_depth") == 0)

        cluster.freeze(0)
        late = Port(megaflow.start("worker", "scheduler", "--metrics", 0, log_format="json"))
        assert late.checks() == ("starting", 200, 503)
        wait_until(lambda: up.checks() == ("cut_off", 503, 503))
        assert up.total("megaflow_worker_state", state="cut_off") == 1

        cluster.thaw(0)
        wait_until(lambda: up.checks() == UP and up.total("megaflow_queue_depth") == 0)


def test_a_host_is_unhealthy_while_its_engine_is_down(megaflow, tmp_path):
    engine = DockerEngine(tmp_path / "engine", has_image=False)
    if not engine.is_own:
        unavailable("stopping an engine needs root and dockerd")
    with engine:
        megaflow.use_docker(engine)
        up = watched(megaflow, "up")
        wait_until(lambda: up.checks() == UP)

        engine.stop()
        wait_until(lambda: up.checks() == ("sick", 503, 503))
        wait_until(lambda: up.total("megaflow_hosts", state="sick") == 1)
        assert up.total("megaflow_host_room") == 0

        engine.start()
        wait_until(lambda: up.checks() == UP)


def test_a_draining_worker_is_healthy_and_not_ready(megaflow, model, tmp_path):
    megaflow.use_model(model)
    megaflow.worker("worker", "scheduler"), megaflow.worker("worker", "host")
    agent = watched(megaflow, "worker", "agent", drain_timeout=200)
    go_on = hold_after_one_action(model, "true")
    megaflow("submit", write_task(tmp_path / "answer"))
    wait_until(lambda: len(model.requests) == 2 and agent.checks() == UP)

    agent.process.terminate()

    wait_until(lambda: agent.checks() == ("draining", 200, 503))
    go_on.set()
    assert agent.process.finished().returncode == 0


def test_a_port_that_is_taken_is_refused_by_name(megaflow):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = megaflow("up", "--metrics", port)

    assert (refused.returncode, f"cannot listen on 127.0.0.1:{port}" in refused.err) == (2, True)


@pytest.mark.prometheus
def test_each_alert_fires_and_stays_quiet_under_promtool():
    promtool("check", "config", MONITORING / "prometheus.yml")
    promtool("test", "rules", MONITORING / "alerts_test.yml")

    tests = yaml.safe_load((MONITORING / "alerts_test.yml").read_text())["tests"]
    seen = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test["alert_rule_test"]}
    assert seen == {(alert, fires) for alert in alert_rules() for fires in (True, False)}


def test_compose_scrapes_and_checks_each_worker_and_publishes_only_on_loopback():
    services = yaml.safe_load((MONITORING.parent / "docker-compose.yml").read_text())["services"]
    (job,) = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    (targets,) = job["dns_sd_configs"]
    workers = {name: it for name, it in services.items() if it.get("command", [""])[0] == "worker"}

    assert set(workers) == set(targets["names"])
    for worker in workers.values():
        assert worker["environment"]["MEGAFLOW_METRICS"] == f"0.0.0.0:{targets['port']}"
        assert f":{targets['port']}/ready" in worker["healthcheck"]["test"][-1]
    assert {port.partition(":")[0] for it in services.values() for port in it.get("ports", [])} == {"127.0.0.1"}
