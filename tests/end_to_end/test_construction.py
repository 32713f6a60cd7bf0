"""The example builds a repository task on Docker, and that task is then checked, solved and regraded."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services import free_port, unavailable
from tests.services.cli import NOT_INHERITED
from tests.services.model import ScriptedModel, commands
from tests.services.process import Server

pytestmark = pytest.mark.timeout(900)

EXAMPLE = Path(__file__).parents[2] / "examples/build-task/build_task.py"
BUGGY = "from helpers import minus\n\n\ndef add(a, b):\n    return a + minus(b)\n"
TESTS = """\
import unittest

from calc import add


class Add(unittest.TestCase):
    def test_zero(self):
        self.assertEqual(add(1, 0), 1)
"""
NEW_TEST = "\n    def test_two(self):\n        self.assertEqual(add(1, 1), 2)\n"
LISTS = {"FAIL_TO_PASS": ["test_two (test_calc.Add.test_two)"], "PASS_TO_PASS": ["test_zero (test_calc.Add.test_zero)"]}
BUILD = (
    "mkdir -p /opt/lib; echo 'def minus(x): return -x' > /opt/lib/helpers.py",
    "echo 'PYTHONPATH=/opt/lib python3 -B -m unittest -v test_calc' > /out/test-command",
    "echo django > /out/log-parser",
)
FIX = "sed -i 's/minus(b)/b/' calc.py"


def write_repository(folder):
    """Its second commit fixes a bug. Its tests need a module that only the builder installs."""
    git = ["git", "-C", folder, "-c", "user.name=tests", "-c", "user.email=tests@example.com"]
    subprocess.run(["git", "init", "-q", folder], check=True)
    fixed = BUGGY.replace("minus(b)", "b")
    for message, code, tests in (("Start", BUGGY, TESTS), ("Make add() add", fixed, TESTS + NEW_TEST)):
        (folder / "calc.py").write_text(code)
        (folder / "test_calc.py").write_text(tests)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", message], check=True)


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    if not shutil.which("docker-registry"):
        unavailable("docker-registry is not installed")
    folder, port = tmp_path_factory.mktemp("registry"), free_port()
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    (folder / "own.yml").write_text(
        json.dumps({"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}})
    )
    server = Server(["docker-registry", "serve", folder / "own.yml"], folder / "log")
    try:
        server.wait_for_port(port)
        yield f"127.0.0.1:{port}"
    finally:
        server.kill()


@pytest.fixture(scope="module")
def row(tmp_path_factory, docker_engine, registry):
    """What the example writes."""
    folder = tmp_path_factory.mktemp("example")
    write_repository(folder / "calc")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)} | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "DOCKER_HOST": docker_engine.host,
        "MEGAFLOW_HOME": str(folder / "home"),
        "MEGAFLOW_IMAGES__STORE": str(folder / "image-store"),
        "MEGAFLOW_IMAGE_REPOSITORY": f"{registry}/tasks",
    }
    with ScriptedModel(commands(*BUILD)) as model:
        flags = ("--image", docker_engine.image, "--model", "scripted", "--base-url", model.url)
        command = [sys.executable, EXAMPLE, "calc", "HEAD", *flags]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "built-task/task.jsonl").read_text())


@pytest.fixture
def megaflow(megaflow, docker_engine):
    megaflow.use_docker(docker_engine)
    return megaflow


def rewards(process):
    return {line["task"]: line["reward"] for line in process.finished(600).lines}


def test_the_example_gives_a_row_with_a_digest_and_derived_tests(row, registry):
    assert re.fullmatch(rf"{registry}/tasks.*@sha256:\w{{64}}", row["image"])
    assert {name: row[name] for name in LISTS} == LISTS
    assert row["problem_statement"] == "Make add() add"


@pytest.mark.parametrize(("to", "complaint"), [("some.test/a", "cannot be pushed"), ("", "setting image_repository")])
def test_a_push_with_nothing_to_send_or_nowhere_to_go_is_refused(megaflow, to, complaint):
    done = megaflow("run", "examples", "--agent", "nop", "--push", sandbox="local", image_repository=to)

    assert (done.returncode, complaint in done.err) == (2, True), done.err


def test_a_check_derives_only_the_list_that_a_row_lacks(megaflow, row, tmp_path):
    idle = row["patch"].replace("+    return a + b", "+    return a - b")
    rows = write_rows(
        tmp_path / "rows.jsonl",
        row | {"instance_id": "half", "PASS_TO_PASS": None},
        row | {"instance_id": "idle", "FAIL_TO_PASS": None, "patch": idle},
        row | {"instance_id": "unwanted"},
    )

    done = megaflow.start("tasks", "check", rows, "--slice", ":2", "-n", 1, "-o", "out.jsonl", "--json").finished(600)

    assert [line["verdict"] for line in done.lines] == ["sound", "unsolvable"], done.err
    assert json.loads((tmp_path / "out.jsonl").read_text()) == row | {"instance_id": "half"}


def test_a_regrade_has_its_own_patch_and_outlives_its_run(megaflow, model, row, registry, docker_engine, tmp_path):
    model.script, task, later = commands(FIX), row["instance_id"], f"{registry}/later"
    flags = ("--model", "scripted", "--base-url", model.url, "--name", "first", "--json")
    assert rewards(megaflow.start("run", write_rows(tmp_path / "row.jsonl", row), *flags)) == {task: 1}
    moved = write_rows(tmp_path / "moved.jsonl", row | {"image": later})
    command = ("regrade", "first", "--tasks", moved, "--grading", "hardened", "--name", "second", "--json")
    assert rewards(megaflow.start(*command)) == {task: None}

    assert list(megaflow.home.glob("runs/first/work/*"))
    assert megaflow("prune", "first", "--results").returncode == 0
    assert not list(megaflow.home.glob("runs/first/work/*"))
    docker_engine.client.images.get(row["image"]).tag(later)
    done = megaflow.start(*command, "--retry-failed")

    assert rewards(done) == {task: 1}, done.err
    patch = done.lines[0]["patch"]
    assert "+    return a + b" in Path(patch).read_text()
    assert f"== patch: {patch}" in megaflow("show", done.lines[0]["rollout_id"]).out
    assert not megaflow.events("sandbox.execute")


def test_exported_predictions_are_regraded_as_their_run_was_graded(megaflow, model, row, tmp_path):
    scripts = {"right": commands(FIX), "wrong": commands(r"printf '# caf\303\251\r\n' >> calc.py"), "idle": commands()}
    model.script = lambda body: scripts[re.search(r"Be (\w+) here", json.dumps(body))[1]](body)
    tasks = (row | {"instance_id": name, "problem_statement": f"Be {name} here."} for name in scripts)
    rows = write_rows(tmp_path / "rows.jsonl", *tasks)
    first = megaflow.start("run", rows, "--model", "scripted", "--base-url", model.url, "--name", "first", "--json")
    assert rewards(first) == {"right": 1, "wrong": 0, "idle": 0}

    (summary,) = megaflow("export", "first", "--format", "swebench", "-o", "preds.jsonl", "--json").lines
    again = megaflow.start("regrade", "preds.jsonl", "--tasks", rows, "--json")

    assert (summary["rollouts"], summary["empty_patches"], rewards(again)) == (3, 1, rewards(first))
    patches = [{it["task"]: Path(it["patch"]).read_bytes() for it in run.lines} for run in (first, again)]
    assert patches[0] == patches[1]
    assert "+# café\r\n".encode() in patches[0]["wrong"]


def test_predictions_are_graded_and_the_unmatched_reported(megaflow, row, tmp_path):
    patches = {"right": row["patch"], "wrong": row["patch"].replace("+    return a + b", "+    return a"), "null": None}
    rows = write_rows(tmp_path / "rows.jsonl", *(row | {"instance_id": name} for name in (*patches, "forgotten")))
    predictions = {name: {"model_patch": patch} for name, patch in (patches | {"stranger": ""}).items()}
    (tmp_path / "preds.json").write_text(json.dumps(predictions))

    done = megaflow.start("regrade", "preds.json", "--tasks", rows, "--json")

    assert (rewards(done), done.returncode) == ({"right": 1, "wrong": 0, "null": 0}, 0), done.err
    assert len(megaflow.events("env.ready")) == 2
    for line in ("no given task: stranger", "no prediction: forgotten", "score 0.333 over 3", "score 0.250 if"):
        assert line in done.err
    (wrong,) = (line["rollout_id"] for line in done.lines if line["task"] == "wrong")
    assert "failed: test_two" in megaflow("show", wrong).out
