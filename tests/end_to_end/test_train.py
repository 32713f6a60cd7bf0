"""`megaflow train` through the whole product, with a tiny model on the real Transformers engine."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from megaflow.client.feed_cursor import FeedCursor, GroupOrder
from tests.builders import write_task
from tests.services.cli import json_lines, wait_until
from tests.services.engines import VARIABLES, engine_python, real_engine, run_with_torch

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1200)]

TASKS = ["a", "b", "c", "d"]
LOTTERY = "echo 0.$(od -An -N2 -tu2 /dev/urandom | tr -d ' ') > /logs/verifier/reward.txt"
"""A random model earns nothing, and there must be something to train on."""
CONFIG = """
model = "policy"
weights = "{weights}"
tasks = ["tasks"]
output = "out"
groups = 2
samples = 3
minibatch = 3
temperature = 0.8
learning_rate = 1e-3
{more}

[evaluation]
tasks = ["held-out"]
every = 2
samples = 2

[settings]
max_steps = 1
sampling.max_tokens = 6
"""
READ_CURVES = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

print(json.dumps([[it.step, it.value] for it in EventAccumulator(sys.argv[1]).Reload().Scalars("train/reward")]))
"""


class Training:
    def __init__(self, megaflow, weights):
        self.output = megaflow.folder / "out"
        self._megaflow, self._weights = megaflow, weights

    def start(self, *flags, **fields):
        more = "\n".join(f"{name} = {json.dumps(value)}" for name, value in fields.items())
        (self._megaflow.folder / "train.toml").write_text(CONFIG.format(weights=self._weights, more=more))
        return self._megaflow.start("train", "train.toml", *flags, python=engine_python())

    def run(self, *flags, **fields):
        done = self.start(*flags, **fields).finished(900)
        assert done.returncode == 0, done.err
        return done

    def lines(self, kind):
        path = self.output / "metrics.jsonl"
        whole = path.read_text().rpartition("\n")[0] if path.exists() else ""
        return [line for line in json_lines(whole) if line["kind"] == kind]

    def checkpoints(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.output.glob("checkpoints/step-*"))

    def check_curves(self):
        curve = json.loads(run_with_torch("-c", READ_CURVES, self.output / "tensorboard"))
        assert curve == [[line["step"], pytest.approx(line["reward"])] for line in self.lines("train")]


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    with real_engine("transformers", tmp_path_factory.mktemp("engine"), str(tiny_model)) as engine:
        yield engine


@pytest.fixture
def training(megaflow, engine):
    for name in TASKS:
        write_task(megaflow.folder / "tasks" / name, LOTTERY, instruction=f"Say {name}.")
    write_task(megaflow.folder / "held-out", LOTTERY)
    endpoint = {"engine": engine.kind, "base_url": engine.url, "api_key": engine.key, "served_as": engine.model}
    megaflow.settings["models"] = json.dumps({"policy": endpoint})
    megaflow.variables |= VARIABLES | {"OMP_NUM_THREADS": "1"}
    return Training(megaflow, engine.model)


def trained(lines):
    return [(group["task"], group["key"]) for line in lines for group in line["groups"]]


def test_two_steps_on_two_ranks_move_the_weights_that_the_engine_samples_from(training, tiny_model):
    training.run("--ranks", 2, steps=2, ahead=0)

    steps = training.lines("train")
    assert [line["step"] for line in steps] == [1, 2]
    assert sorted(trained(steps)) == [(task, "epoch-0") for task in TASKS]
    assert all(line["grad_norm"] > 0 and line["graded"] == 6 for line in steps)
    assert all(0 < line["logprob_gap"] < 1e-4 for line in steps), "the engine and the trainer have other weights"
    assert [(line["step"], line["graded"]) for line in training.lines("evaluation")] == [(0, 2), (2, 2)]

    assert training.checkpoints() == [1, 2]
    before = load_file(tiny_model / "model.safetensors")
    after = load_file(training.output / "checkpoints/step-2/model/model.safetensors")
    assert all(np.abs(after[name] - before[name]).max() > 1e-4 for name in before)
    training.check_curves()


def children(process):
    listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(process.pid)], capture_output=True, text=True)
    return listed.stdout.split()


def has_ended(pid):
    try:
        return ") Z " in Path("/proc", pid, "stat").read_text()
    except OSError:
        return True


def test_with_the_trainer_and_a_worker_killed_no_group_is_trained_on_twice_or_skipped(training, megaflow):
    recipe = {"steps": 8, "checkpoint_every": 3, "drop_flat": False}
    worker, trainer = megaflow.worker("up"), training.start("--ranks", 2, **recipe)
    wait_until(lambda: len(training.lines("evaluation")) >= 3 or trainer.poll() is not None, 900)
    assert trainer.poll() is None, trainer.err
    ranks = children(trainer)
    trainer.kill()
    worker.kill()
    assert len(ranks) == 2
    wait_until(lambda: all(map(has_ended, ranks)))
    before, saved = training.lines("train"), training.checkpoints()[-1]
    assert 3 <= saved < 8

    megaflow.worker("up")
    resumed = training.run(**recipe)

    assert f"from step {saved}" in resumed.err
    steps = training.lines("train")
    assert [line["step"] for line in steps] == list(range(1, 9))
    assert steps[:saved] == before[:saved]
    cursor = FeedCursor.parse(json.loads((training.output / "checkpoints/step-8/state.json").read_text())["cursor"])
    passed = [GroupOrder(TASKS, 0)[number] for number in range(cursor.end) if cursor.covers(number)]
    assert sorted(trained(steps)) == sorted(passed)
    assert len(set(passed)) == 16

    assert [line["step"] for line in training.lines("evaluation")] == [0, 2, 4, 6, 8]
    assert training.checkpoints() == [6, 8]
    if saved == 3:  # Version 4 has served, so the trainer must go back. A very busy machine may kill it later.
        assert megaflow.events("weights.live")[-1]["data"]["branches"] == {"1": 0, "2": 3}
    training.check_curves()
