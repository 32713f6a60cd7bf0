"""SWE-smith's rows, against its own package, and run in stand-ins for its images."""

import pytest

from megaflow.schemas.errors import BadInput
from tests.services.harnesses import our_task, our_verdict, swesmith_plan, swesmith_verdict
from tests.services.stand_ins import DOUBLE, GIT, GO, HALF, PYTHON, READ_HISTORY, SEARCH, SECRET, broken, diff, under

ROW = {
    "instance_id": "mewwts__addict.75284f95.func_basic__made0up",
    "repo": "swesmith/mewwts__addict.75284f95",
    "image_name": "megaflow-tests/swesmith-python",
    "problem_statement": "double(21) gives 23.",
    "patch": diff(PYTHON, broken(PYTHON)),
    "FAIL_TO_PASS": [DOUBLE],
    "PASS_TO_PASS": [HALF],
}
GO_ROW = ROW | {
    "instance_id": "gin-gonic__gin.3c12d2a8.func_basic__made0up",
    "image_name": "megaflow-tests/swesmith-go",
    "patch": diff(GO, broken(GO)),
    "FAIL_TO_PASS": ["TestDouble"],
    "PASS_TO_PASS": ["TestHalf"],
}


def in_repository(name, **changes):
    return ROW | {"instance_id": f"{name}.pr_1", "repo": f"swesmith/{name}", **changes}


@pytest.fixture
def task_of(with_extras, write_rows):
    return lambda row: with_extras(our_task, write_rows(row))


@pytest.fixture(scope="module")
def images(build_image):
    """Each holds the working code on its one branch."""
    build_image(ROW["image_name"], under("testbed", PYTHON), f"cd /testbed; {GIT}; python -c 'import calc'")
    build_image(GO_ROW["image_name"], under("testbed", GO), f"cd /testbed; {GIT}")


@pytest.mark.parametrize("name", ["mewwts__addict.75284f95", "pandas-dev__pandas.95280573", "gin-gonic__gin.3c12d2a8"])
def test_image_and_command_are_the_harness_s(name, task_of, with_extras):
    row = in_repository(name, image_name=f"swesmith.x86_64.{name}")
    image, command = with_extras(swesmith_plan, row)

    task = task_of(row)

    assert task.environment.image == image.replace("arm64", "x86_64")
    assert f"\n{command}\n" in task.verifier.files.text["test.sh"]
    assert not task.environment.network


def test_mypy_s_tests_are_chosen_by_name(task_of):
    task = task_of(in_repository("python__mypy.e93f06ce"))

    assert "-k 'test_double or test_half'\n" in task.verifier.files.text["test.sh"]


@pytest.mark.parametrize("fixed", ["PASSED", "FAILED", "SKIPPED", "XFAIL", "ERROR", "absent"])
@pytest.mark.parametrize("kept", ["PASSED", "FAILED", "SKIPPED", "absent"])
def test_verdicts_are_the_harness_s(fixed, kept, task_of, with_extras):
    log = f"+ : '>>>>> Start Test Output'\n{DOUBLE} {fixed}\n{HALF} {kept}\n+ : '>>>>> End Test Output'\n"

    assert with_extras(our_verdict, task_of(ROW), log) == with_extras(swesmith_verdict, ROW, log)


def test_a_file_with_both_the_bug_and_a_doctest_is_no_test_file(task_of):
    task = task_of(ROW | {"FAIL_TO_PASS": ["calc/__init__.py::calc.double", "../outside.py::test", DOUBLE]})

    assert task.repository.test_files == ["tests/test_double.py", "tests/test_half.py"]
    assert task.repository.fix_files == ["calc/__init__.py"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"instance_id": "no__such.12345678.pr_1"}, "has no profile of the repository 'no__such.12345678'"),
        ({"patch": "words"}, "patch: must be a unified diff"),
        ({"problem_statement": "a\0"}, "problem_statement: "),
        ({"patch": " "}, "patch: "),
        ({"FAIL_TO_PASS": "[]"}, "fail_to_pass: "),
    ],
)
def test_a_bad_row_is_named(changes, cause, task_of):
    with pytest.raises(BadInput, match=f"rows.jsonl:1: .*{cause}"):
        task_of(ROW | changes)


def test_the_missing_extra_is_named(write_rows, refusal):
    assert "rows.jsonl:1: SWE-smith needs pip install '.[swesmith]'" in refusal(write_rows(ROW))


@pytest.mark.usefixtures("images", "megaflow_with_extras")
class TestInDocker:
    @pytest.mark.parametrize(
        ("agent", "grading", "reward"), [("oracle", "official", 1), ("oracle", "hardened", 1), ("nop", "official", 0)]
    )
    def test_only_the_fix_passes(self, agent, grading, reward, rollouts):
        lines = rollouts(agent, [GO_ROW, ROW], "--grading", grading)

        assert [(line["reward"], bool(line["notes"])) for line in lines] == [(reward, not reward)] * 2

    def test_the_agent_finds_neither_the_fix_nor_the_failing_tests(self, rollouts):
        unstated = ROW | {"instance_id": f"{ROW['instance_id']}2", "problem_statement": ""}
        script = [SEARCH, "git ls-files '*test*'; git status --short", "git log --all --oneline | wc -l"]

        go, python, without_statement = rollouts(script, [GO_ROW, ROW, unstated])

        assert go["printed"] == ["0", "half_test.go", "1"]
        assert python["printed"] == ["0", "tests/test_half.py", "1"]
        assert without_statement["printed"] == ["0", "tests/test_double.py\ntests/test_half.py", "1"]

    def test_the_agent_s_own_version_of_a_hidden_test_is_replaced(self, rollouts):
        (line,) = rollouts(["echo 'def test_double(): pass' > tests/test_double.py", "pytest -q"], [ROW])

        assert "2 passed" in line["printed"][1]
        assert line["reward"] == 0

    def test_the_code_under_test_cannot_read_the_fix_from_history(self, rollouts):
        assert [line["reward"] for line in rollouts([READ_HISTORY], [ROW])] == [0]

    def test_the_search_finds_the_fix_in_the_image(self, docker_engine):
        found = docker_engine.client.containers.run(
            ROW["image_name"],
            ["bash", "-c", f"cd /testbed; sed -i '/{SECRET[:6]}/d' calc/*.py; {SEARCH}"],
            remove=True,
        )

        assert found.split()[0] == b"1"
        assert b".pyc" in found
