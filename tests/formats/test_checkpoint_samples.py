"""Checkpoints that an earlier release stored must restore for good. A sample is never changed.

`home.tar.gz` holds the run `sample`, whose fourth step went over the size limit, and `forked`, its fork at step 3.
`events.jsonl` is their events.
"""

import json
import tarfile
from pathlib import Path

import pytest

from megaflow.schemas.envelope import Envelope
from tests.formats.test_samples import holds
from tests.services.model import commands

SAMPLE = Path(__file__).with_name("checkpoints-1")
ROLLOUT = "4342bd1812ecc2761e2c"


@pytest.fixture
def home(megaflow):
    with tarfile.open(SAMPLE / "home.tar.gz") as archive:
        archive.extractall(megaflow.folder, filter="data")


def test_every_saved_event_opens_whole():
    lines = (SAMPLE / "events.jsonl").read_bytes().splitlines()

    assert {"checkpoint.stored", "checkpoint.skipped"} <= {json.loads(line)["type"] for line in lines}
    for line in lines:
        assert holds(json.loads(Envelope.parse(line).open().encode())["data"], json.loads(line)["data"])


def test_the_saved_runs_replay_to_their_saved_trajectories(home, megaflow):
    assert [megaflow("replay", run).returncode for run in ("sample", "forked")] == [0, 0]


def test_a_saved_checkpoint_restores_its_random_bytes_shell_and_process(home, megaflow, model):
    megaflow.use_model(model)
    model.script = commands(
        *["never"] * 3, "cksum < ../noise; say; ls ..; grep -zlx 'waite[r]' /proc/[0-9]*/cmdline | wc -l"
    )

    megaflow("fork", ROLLOUT, "--step", 3)

    _, saved, _, now = (it["content"] for it in model.requests[-1]["messages"] if it["role"] == "tool")
    assert now == f"{saved}kept in /app/work\nnoise\nwork\n1\n"
