"""Predictions, as SWE-bench's harness and our own reader take them."""

from pathlib import Path

import pytest

from megaflow.tasksets import predictions
from tests.services.swebench_releases import with_swebench

PATCH = "--- a/é\r\n+++ b/é\n+漢\u2028\x0c\n"
LOAD = """
from swebench.harness.utils import get_predictions_from_file
answer = [get_predictions_from_file(path, "", "") for path in given]
"""


@pytest.mark.usefixtures("with_extras")  # Installed before the test's clock starts.
@pytest.mark.parametrize("release", [4, 5])
def test_the_harness_and_our_reader_get_each_patch_as_it_was_taken(home, release):
    home.add("fixed", patch=PATCH.encode())
    home.add("idle", 0, patch=b"")
    home.add("wrecked", 0, "sandbox_wrecked")
    home.add("huge", 0, problem="the patch is too large")
    home.add("ungraded", error="broken", patch=b"late")
    home.add("lost", error="broken")
    home.add("latin", patch=b"+caf\xe9\n")
    home.add("waiting", None)
    paths = [home.folder / "predictions.json", home.folder / "predictions.jsonl"]
    expected = {"fixed": PATCH, "idle": "", "wrecked": "", "huge": "", "ungraded": "late"}

    for path in paths:
        summary = home.export("swebench", path)
        assert (summary["rollouts"], summary["empty_patches"]) == (5, 3)
        assert summary["left_out"] == {"not_ended": 1, "no_patch": 1, "not_utf8": 1}
        assert predictions.read(path) == {name: patch.encode() for name, patch in expected.items()}
    as_list, as_lines = with_swebench(release, LOAD, list(map(str, paths)))

    assert as_list == as_lines
    assert {it["instance_id"]: it["model_patch"] for it in as_list} == expected
    assert {it["model_name_or_path"] for it in as_list} == {"scripted"}


def test_no_outcome_and_no_filter_lets_a_later_sample_stand_in(home):
    for name in ("wrong", "failed", "right"):
        home.add(name, sample=1, patch=b"second")
    home.add("wrong", 0, patch=b"first")
    home.add("failed", error="broken")
    home.add("right", patch=b"first")

    assert home.export("swebench", "all.jsonl")["left_out"] == {"extra_sample": 3, "no_patch": 1}
    assert home.export("swebench", "best.jsonl", "--min-reward", 1)["left_out"] == {"extra_sample": 3, "reward": 2}
    assert predictions.read(Path("all.jsonl")) == {"right": b"first", "wrong": b"first"}
    assert predictions.read(Path("best.jsonl")) == {"right": b"first"}
    assert "one prediction a task" in home.refusal("swebench", "two.jsonl", "--samples-per-task", 2)


def test_a_run_with_no_repository_is_refused(home):
    home.add()

    assert "Only a task with a repository" in home.refusal("swebench", "out.jsonl")
