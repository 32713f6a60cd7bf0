import json

import pytest

from megaflow import tasksets
from megaflow.domain.grading.task_checks import CheckedRollout, judge
from megaflow.exports import pinning
from megaflow.schemas.errors import BadInput
from tests.builders import write_task

IMAGE = f"registry.example.com/tasks@sha256:{'0' * 64}"


def pin(source, output):
    tasks = list(tasksets.load([str(source)]))
    pinning.refuse_output(output, tasks)
    trials = [CheckedRollout("id", "oracle", 1, image=IMAGE), CheckedRollout("id", "nop", 0, image=IMAGE)]
    pinning.write(output, [(loaded, judge(loaded.task, trials)) for loaded in tasks])
    return [loaded.task for loaded in tasksets.load([str(output)])]


@pytest.mark.parametrize(
    "toml",
    [
        'version = "1.0"',
        '[environment.env]\nA = "1"',
        '\ufeff[Environment] # ours\r\ncpus = 2\r\ndocker_image = "old:1"\r\n[agent]\r\ntimeout_sec = 9\r\n',
        '[task]\nname = "team/other"\n[environment]\ndocker_image = "old:1"',
    ],
)
def test_a_harbor_task_changes_in_its_image_alone(tmp_path, toml):
    source = write_task(tmp_path / "task", environment__Dockerfile="FROM base")
    (source / "task.toml").write_text(toml)
    (before,) = (loaded.task for loaded in tasksets.load([str(source)]))

    (after,) = pin(source, tmp_path / "out")

    environment = before.environment.model_copy(update={"image": IMAGE, "build": None})
    assert after == before.model_copy(update={"environment": environment})


def test_a_task_that_names_no_image_is_not_pinned(tmp_path):
    (after,) = pin(write_task(tmp_path / "task"), tmp_path / "out")

    assert after.environment.image is None


def test_a_task_that_a_pin_would_break_is_written_as_it_was(tmp_path):
    source = write_task(tmp_path / "task")
    (source / "task.toml").write_text('environment = { docker_image = "old:1" }')

    assert [task.environment.image for task in pin(source, tmp_path / "out")] == ["old:1"]


@pytest.mark.parametrize("named", [{}, {"Docker_Image": "old:1"}])
def test_a_row_keeps_its_columns_and_names_the_digest(tmp_path, named):
    patch = "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-1\n+2\n"
    row = dict.fromkeys(["instance_id", "repo", "base_commit", "problem_statement", "mine"], "a")
    row |= {"patch": patch, "test_patch": "", "test_cmds": ["pytest -rA"], "log_parser": "pytest", **named}
    row |= {"FAIL_TO_PASS": ["test"], "PASS_TO_PASS": []}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))

    (after,) = pin(tmp_path / "rows.jsonl", tmp_path / "out.jsonl")

    assert after.environment.image == IMAGE
    assert json.loads((tmp_path / "out.jsonl").read_text()) == row | dict.fromkeys(named or ["image"], IMAGE)


def test_only_an_earlier_checks_output_is_replaced(tmp_path):
    pin(write_task(tmp_path / "first"), tmp_path / "out")
    assert [task.name for task in pin(write_task(tmp_path / "second"), tmp_path / "out")] == ["second"]

    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(BadInput, match="holds more than an earlier check's tasks"):
        pin(tmp_path / "first", tmp_path / "out")


@pytest.mark.parametrize(
    ("output", "complaint"),
    [(".", "is being checked"), ("task/out", "is being checked"), ("out.jsonl", "name a folder")],
)
def test_an_output_that_cannot_serve_is_refused(tmp_path, output, complaint):
    with pytest.raises(BadInput, match=complaint):
        pin(write_task(tmp_path / "task"), tmp_path / output)
