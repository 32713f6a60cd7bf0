"""The command line, driven as a user drives it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

NO_IMAGES = "/dev/null/sandboxes"
"""With this folder, local sandboxes run no images, so a task's image is never looked for in a public registry."""
NOT_INHERITED = ("MEGAFLOW_", "OPENAI_", "ANTHROPIC_", "PYTHONDONTWRITEBYTECODE")


def wait_until(condition, timeout=90):
    """For what another process does, which gives no event to wait on."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Process(subprocess.Popen):
    """Its output goes to files, so that it never waits for a reader."""

    def __init__(self, command, files, **options):
        self._out, self._err = files.with_suffix(".out"), files.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            super().__init__(
                command, stdout=out, stderr=err, stdin=subprocess.DEVNULL, start_new_session=True, **options
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    @property
    def lines(self):
        return json_lines(self.out.rpartition("\n")[0])

    def finished(self, timeout=150):
        self.wait(timeout)
        return self

    def interrupt(self):
        """As a terminal does on Ctrl-C: to the whole process group."""
        os.killpg(self.pid, signal.SIGINT)
        return self.finished()


class MegaFlow:
    """Commands that share a working folder, a home and `settings`, which are MEGAFLOW_* variables."""

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.settings = {"home": self.home, "sandbox": "local", "sandboxes_dir": NO_IMAGES, **settings}
        self.variables = {"DOCKER_HOST": f"unix://{self.folder}/no-engine"}
        self._processes = []

    def __enter__(self):
        (self.folder / "output").mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def use_docker(self, engine):
        self.settings |= {"sandbox": "docker", "default_image": engine.image}
        self.variables["DOCKER_HOST"] = engine.host

    def use_local_images(self, store):
        """The deployment's own blob store stays empty: the host's store has the image."""
        self.settings |= {"sandbox": "local", "sandboxes_dir": None, "default_image": store.image}
        self.settings["images__store"] = store.store

    def use_model(self, model):
        self.settings |= {"model": "scripted", "base_url": model.url}

    def start(self, *arguments, python=sys.executable, **settings):
        ours = {f"MEGAFLOW_{name.upper()}": str(value) for name, value in (self.settings | settings).items() if value}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
        command = [python, "-m", "megaflow", *map(str, arguments)]
        files = self.folder / "output" / f"{len(self._processes)}-{arguments[0]}"
        self._processes.append(Process(command, files, cwd=self.folder, env=inherited | self.variables | ours))
        return self._processes[-1]

    def __call__(self, *arguments, **settings):
        return self.start(*arguments, **settings).finished()

    def worker(self, *arguments, **settings):
        """Start `up`, or `worker ROLE`, and return once it is up."""
        process = self.start(*arguments, log_format="json", **settings)
        wait_until(lambda: '"event": "up"' in process.err or process.poll() is not None)
        assert process.poll() is None, process.err
        return process

    def events(self, *kinds):
        return [event for event in self("events", "--json").lines if not kinds or event["type"] in kinds]


@pytest.fixture
def megaflow(tmp_path):
    with MegaFlow(tmp_path) as commands:
        yield commands


@pytest.fixture(params=["embedded", "kafka"])
def on_each_bus(request, megaflow):
    if request.param == "kafka":
        megaflow.settings |= {"bus": request.getfixturevalue("kafka_url"), "kafka__partitions": 3}
    return megaflow
