"""SWE-Flow's rows, run in a stand-in for its images."""

import re

import pytest

from tests.services.stand_ins import DOUBLE, GIT, HALF, PYTHON, READ_HISTORY, SEARCH, broken, diff, under

ROW = {
    "instance_id": "made__--__up-dev-2",
    "repo": "made/up",
    "problem_statement": "Write `double`.",
    "base_commit": "0" * 40,
    "reference_commit": "1" * 40,
    "patch": re.sub(r"(?m)^diff .*\n|(?<=^--- )a/|(?<=^\+\+\+ )b/", "", diff(broken(PYTHON), PYTHON)).rstrip("\n"),
    "docker_image": "megaflow-tests/sweflow",
    "FAIL_TO_PASS": [DOUBLE],
    "PASS_TO_PASS": [HALF],
}


@pytest.fixture(scope="module")
def step(build_image):
    """The image holds the finished project, with a branch for each step's start."""
    skeleton = "git checkout -qb step-2-skeleton; sed -i 's/ \\* 2/ + 2/' calc/*.py; git commit -qam skeleton"
    script = f"cd /testbed; {GIT}; {skeleton}; git rev-parse HEAD; git checkout -q main; python -c 'import calc'"
    return ROW | {"base_commit": build_image(ROW["docker_image"], under("testbed", PYTHON), script).strip()}


def test_a_row_gives_its_image_and_files(write_rows, one):
    task = one(write_rows(ROW)).task

    assert (task.environment.image, task.environment.network) == (ROW["docker_image"], False)
    assert task.repository.test_files == ["tests/test_double.py", "tests/test_half.py"]
    assert task.repository.fix_files == ["calc/__init__.py"]


def test_a_test_s_name_stays_text(write_rows, one):
    task = one(write_rows(ROW | {"PASS_TO_PASS": ["a.py::test[$(x) y]"]})).task

    assert f" {DOUBLE} 'a.py::test[$(x) y]' " in task.verifier.files.text["test.sh"]


@pytest.mark.parametrize("changes", [{"base_commit": "; reboot"}, {"FAIL_TO_PASS": []}, {"docker_image": " "}])
def test_a_bad_row_is_named(changes, write_rows, refusal):
    (column,) = changes

    assert f"rows.jsonl:1: {column.lower()}: " in refusal(write_rows(ROW | changes))


@pytest.mark.parametrize(
    ("agent", "grading", "reward"), [("oracle", "official", 1), ("oracle", "hardened", 1), ("nop", "official", 0)]
)
def test_only_the_fix_passes(agent, grading, reward, step, rollouts):
    assert [line["reward"] for line in rollouts(agent, [step], "--grading", grading)] == [reward]


def test_the_code_under_test_cannot_read_the_fix_from_history(step, rollouts):
    assert [line["reward"] for line in rollouts([READ_HISTORY], [step])] == [0]


def test_the_agent_has_the_tests_and_not_the_finished_project(step, rollouts):
    (line,) = rollouts([SEARCH, "python -m pytest -q | tail -1"], [step])

    assert line["printed"][0] == "0"
    assert line["printed"][1].startswith("1 failed, 1 passed")
