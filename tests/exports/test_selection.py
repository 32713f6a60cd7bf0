"""Which rollouts an export holds, and what its summary says of the rest."""

import csv
import re
from pathlib import Path

import pytest

from megaflow.schemas.rollouts import PastStep
from tests.builders import reply


def calls(*prompts):
    usages = [{"prompt_tokens": prompt, "completion_tokens": 5} for prompt in prompts]
    return [PastStep(time="", reply=reply(usage=usage)) for usage in usages]


def kept(home, *flags):
    summary = home.export("csv", "out.csv", *flags)
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert summary["rollouts"] == len(rows)
    return " ".join(row["task"] + row["group"] + row["sample"] for row in rows), summary["left_out"]


@pytest.mark.parametrize(
    ("flags", "tasks", "left_out"),
    [
        ("", "a0 b0 c0 d0 e0", {}),
        ("--min-reward 0", "a0 b0", {"reward": 3}),
        ("--min-reward -0.5 --max-reward 0", "b0 c0", {"reward": 3}),
        ("--stop-reason timeout --stop-reason max_steps", "b0 c0", {"stop_reason": 3}),
        ("--max-steps 2", "a0 c0 d0", {"not_ended": 1, "steps": 1}),
        ("--max-tokens 105", "a0 d0", {"not_ended": 1, "tokens": 1, "tokens_unknown": 1}),
        ("--max-tokens 104", "d0", {"not_ended": 1, "tokens": 2, "tokens_unknown": 1}),
    ],
)
def test_each_filter_keeps_its_bounds_and_counts_the_rest(home, flags, tasks, left_out):
    home.add("a", 1, steps=calls(90, 100))
    home.add("b", 0, "max_steps", steps=calls(10, 500, 20))
    home.add("c", -0.5, "timeout", steps=calls(None))
    home.add("d", error="broken", steps=[])
    home.add("e", None)

    assert kept(home, *flags.split()) == (tasks, left_out)


def test_samples_per_task_are_the_lowest_that_pass_whatever_order_they_came_in(home):
    for sample in reversed(range(12)):
        for name in "ba":
            home.add(name, sample % 2 if name == "a" else 1, sample=sample)
    home.add("c", group="y")
    home.add("c", group="x", sample=7)
    home.add("c", group="z")

    assert kept(home, "--samples-per-task", 2, "--min-reward", 1) == (
        "a1 a3 b0 b1 cx7 cy0",
        {"extra_sample": 19, "reward": 2},
    )


def test_a_retry_stands_for_its_failure_and_other_runs_stay_out(home):
    home.add("a", error="broken")
    retry = home.add("a", retry=1)
    home.add("b", run="other")

    assert kept(home) == ("a0", {})
    assert retry in Path("out.csv").read_text()


@pytest.mark.parametrize("form", ["atif", "chat", "swebench", "csv"])
def test_every_format_is_filtered_and_says_so(home, form):
    home.add("good", patch=b"x")
    home.add("bad", 0, patch=b"x")

    done = home.try_export(form, "out", "--min-reward", 1)

    assert re.fullmatch(r"out: 1 .*; 1 left out for their reward\n", done.stdout)
    assert "nothing to export: 2 left out for their reward" in home.refusal(form, "none", "--min-reward", 2)
    assert not Path("none").exists()


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--min-reward nan", "--min-reward must be a finite number"),
        ("--max-reward inf", "--max-reward must be a finite number"),
        ("--min-reward 1 --max-reward 0", "--min-reward 1.0 is above --max-reward 0.0"),
        ("--stop-reason finished --stop-reason MAX-STEP", "the nearest is max_steps"),
        ("--stop-reason ?", "choose from finished, max_steps"),
        ("--samples-per-task 0", "--samples-per-task"),
        ("--max-steps -1", "--max-steps"),
    ],
)
def test_a_bad_filter_is_named(home, flags, error):
    assert error in home.refusal("csv", "out", *flags.split())


def test_an_unknown_run_names_the_nearest(home):
    home.add(run="run1")

    assert "run1" in home.refusal("csv", "out")
