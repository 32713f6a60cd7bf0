"""A real Prometheus with our rules, its `promtool`, and a worker's metrics port as a client sees it."""

import json
import shutil
import subprocess
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.services import free_port, needed, unavailable
from tests.services.cli import json_lines, wait_until
from tests.services.process import Server

MONITORING = Path(__file__).parents[2] / "monitoring"


def _program(name):
    needed("prometheus")
    return shutil.which(name) or unavailable(f"this test needs {name}, from the package prometheus")


def promtool(*arguments, text=None):
    done = subprocess.run([_program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def alert_rules():
    (group,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def get(port, path):
    try:
        answer = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=60)
    except HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.status, answer.read().decode()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class Port:
    """That of a worker that logs JSON and was given `--metrics`."""

    def __init__(self, process):
        self.process = process

        def announced():
            lines = json_lines(process.err.rpartition("\n")[0])
            return [line for line in lines if line["event"] == "serving metrics"]

        (line,) = wait_until(announced)
        self.address, self.number = line["address"], line["port"]

    def checks(self):
        """Its state, and the statuses of /health and /ready."""
        health, (ready, body) = get(self.number, "/health")[0], get(self.number, "/ready")
        return json.loads(body)["state"], health, ready

    def text(self):
        status, body = get(self.number, "/metrics")
        assert status == 200, body
        return body

    def whole_text(self):
        """A scheduler's, or None if a slow bus made the scrape go without some figures."""
        text = self.text()
        return text if all(f"megaflow_{it}" in text for it in ("consumer_lag", "queue_depth", "dead_letters")) else None

    def total(self, name, **labels):
        """None if it has no such series."""
        found = [it.value for it in samples(self.text()) if it.name == name and it.labels.items() >= labels.items()]
        return sum(found) if found else None


class Prometheus:
    def __init__(self, folder, ports):
        self._folder, self._port = folder, free_port()
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yml")],
            "scrape_configs": [
                {"job_name": "megaflow", "static_configs": [{"targets": [f"127.0.0.1:{it.number}" for it in ports]}]}
            ],
        }

    def __enter__(self):
        config = self._folder / "prometheus.yml"
        config.write_text(yaml.safe_dump(self._config))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={self._folder / 'series'}"]
        command = [_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{self._port}"]
        self._server = Server(command, self._folder / "prometheus.log")
        self._server.wait_for_port(self._port)
        wait_until(lambda: get(self._port, "/-/ready")[0] == 200)
        return self

    def __exit__(self, *_):
        self._server.kill()

    def query(self, expression):
        """Each value, by those of its labels, with spaces between."""
        status, body = get(self._port, f"/api/v1/query?{urlencode({'query': expression})}")
        assert status == 200, body
        results = json.loads(body)["data"]["result"]
        return {" ".join(it["metric"].values()): float(it["value"][1]) for it in results}

    def comes_to(self, expression, expected):
        try:
            wait_until(lambda: self.query(expression) == expected)
        except AssertionError:
            assert self.query(expression) == expected, expression
