"""What earlier releases stored must open for good. A sample is never changed: a new format gets a folder of its own.

`home.tar.gz` holds a task and a home with the run `sample`: one rollout graded after a rebuild, one failed, one killed
in its third step, and one waiting. `events.jsonl` is that log's events, with one of each type that it lacks.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from megaflow.bus.sqlite import database
from megaflow.schemas import envelope, trajectories
from megaflow.schemas.envelope import Envelope
from megaflow.schemas.events import PAYLOADS
from tests.services.model import commands, step_of

SAMPLES = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdigit())


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, megaflow):
    with tarfile.open(request.param / "home.tar.gz") as archive:
        archive.extractall(megaflow.folder, filter="data")
    return request.param


def holds(new, old):
    """Later releases may add fields, and must keep each old one."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_every_saved_event_opens_whole(sample):
    for line in (sample / "events.jsonl").read_bytes().splitlines():
        assert holds(json.loads(Envelope.parse(line).open().encode())["data"], json.loads(line)["data"])


def test_a_saved_log_replays_to_its_saved_results_and_trajectories(sample, megaflow):
    assert megaflow("replay", "sample", "-o", "rebuilt").returncode == 0

    saved = megaflow.home / "runs" / "sample"
    files = [path.relative_to(saved) for path in saved.glob("*/*.json")]
    assert len(files) == 4
    for file in files:
        new, old = (json.loads((folder / file).read_text()) for folder in (megaflow.folder / "rebuilt", saved))
        old.pop("trajectory_sha256", None)  # A field that is added to trajectories changes it.
        assert holds(new, old)


def test_a_saved_run_goes_on_from_its_last_step(sample, megaflow, model):
    megaflow.use_model(model)
    model.script = commands("X=42", "true", "echo $X > answer")

    done = megaflow("run", "answer", "-n", 4, "--name", "sample", "--concurrency", 1, "--json")

    assert sorted((line["sample"], line["reward"]) for line in done.lines) == [(0, 1), (1, None), (2, 1), (3, 1)]
    assert [step_of(body) for body in model.requests] == [2, 3, 0, 1, 2, 3]


def test_the_newest_sample_is_of_the_formats_that_are_written_today(megaflow):
    with tarfile.open(SAMPLES[-1] / "home.tar.gz") as archive:
        archive.extractall(megaflow.folder, filter="data")
    events = [json.loads(line) for line in (SAMPLES[-1] / "events.jsonl").read_text().splitlines()]
    trajectory = json.loads(next(megaflow.home.glob("runs/sample/trajectories/*")).read_text())
    with closing(sqlite3.connect(megaflow.home / "runs" / "sample" / "log.sqlite")) as log:
        assert log.execute("PRAGMA user_version").fetchone() == (database.FORMAT,)

    assert {event["format"] for event in events} == {envelope.FORMAT}
    assert {event["type"] for event in events} <= PAYLOADS.keys()
    assert trajectory["extra"]["format"] == trajectories.FORMAT


def test_a_saved_rollout_forks_by_replay(sample, megaflow, model):
    megaflow.use_model(model)
    model.script = commands("never", "never", "echo $X > answer")
    results = (json.loads(path.read_text()) for path in megaflow.home.glob("runs/sample/results/*"))
    (graded,) = (result["rollout_id"] for result in results if result["reward"])

    (fork,) = megaflow("fork", graded, "--step", 2, "--json").lines

    assert fork["reward"] == 1
