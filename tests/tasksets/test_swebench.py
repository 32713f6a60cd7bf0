"""Rows in the formats of the SWE-bench family."""

import json
import shlex
import sys

import pytest

from tests.services.stand_ins import GIT, build_image, rollouts  # noqa: F401
from tests.tasksets.instances import END, INSTANCE, START, diff, marked, script_of

FILE = "tests/deep/test_answer.py"
REBENCH = {"install_config": {"test_cmd": "pytest -x", "log_parser": "parse_log_pytest_v2", "install": None}}
LIVE = {"test_cmds": ["make", "pytest -rA"], "log_parser": "pytest"}
SCRIPTED = {"eval_script": f"{START}\nrake\n{END}\n", "log_parser": "parse_log_jekyll", "instance_id": "j__j-8761"}


@pytest.fixture
def task(write_rows, one):
    return lambda **changes: one(write_rows(INSTANCE | changes)).task


@pytest.mark.parametrize(
    ("changes", "image", "reader", "command"),
    [
        ({}, "swebench/pallets_1776_flask-1", "pytest", f"pytest -rA {FILE}"),
        ({"repo": "Project-MONAI/MONAI"}, "xingyaoww/pallets_s_flask-1", "pytest", f"pytest -rA {FILE}"),
        ({"repo": "python/mypy"}, "xingyaoww/pallets_s_flask-1", "pytest", "pytest -rA -k Right"),
        (REBENCH | {"image_name": None}, "swerebench/pallets_1776_flask-1", "pytest_v2", f"pytest -x {FILE}"),
        (LIVE, "starryzhang/pallets_1776_flask-1", "pytest", "make\npytest -rA"),
        (SCRIPTED, "swebench/j_1776_j-8761", "cucumber", 'rake\necho ">>>>> Test Exit Code: $?"'),
        (dict.fromkeys(REBENCH | LIVE), "swebench/pallets_1776_flask-1", "pytest", f"pytest -rA {FILE}"),
    ],
)
def test_a_row_is_told_from_those_of_similar_sets(task, changes, image, reader, command):
    found = task(**changes)

    assert found.environment.image == f"{image.replace('/', '/sweb.eval.x86_64.')}:latest"
    assert (found.verifier.suite.parser, marked(script_of(found))) == (f"swebench:{reader}", command)


@pytest.mark.parametrize("column", ["image", "docker_image", "image_name"])
def test_a_row_s_own_image_wins(task, column):
    assert task(**{column: "mine:1"}).environment.image == "mine:1"


def test_the_repository_knows_its_tests_and_its_fix(task):
    repository = task().repository

    assert repository.test_files == [FILE, "tests/cases.json", "tests/test_other.py"]
    assert repository.fix_files == ["answer.py"]


def test_cells_as_other_tools_save_them_give_the_same_task(task):
    lists = {name: json.dumps(INSTANCE[name]) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}

    assert task(**lists, version=2.0, patch=INSTANCE["patch"].rstrip(), repo=" Pallets/Flask") == task()
    assert task(install_config=json.dumps(REBENCH["install_config"])) == task(**REBENCH)


def test_a_file_s_name_stays_one_word(task):
    name = "tests/test_$(reboot) 'x'.py"

    assert shlex.split(marked(script_of(task(test_patch=diff(name, "1", "2"))))) == ["pytest", "-rA", name]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"repo": "a/b"}, "repo: 'a/b' is not in SWE-bench"),
        ({"version": "latest"}, "version: 'latest' must look like 4.2"),
        ({"repo": "django/django", "version": 1.1}, "version: 1.1 could be 1.1 or 1.10"),
        ({"base_commit": "--force"}, "base_commit: must name a commit"),
        ({"problem_statement": " "}, "problem_statement: must not be empty"),
        ({"test_patch": "see the pull request"}, "test_patch: must be a unified diff"),
        ({"FAIL_TO_PASS": "['a']"}, "fail_to_pass: is text, and not JSON"),
        ({"patch": INSTANCE["patch"] + "\ud800"}, "patch: Input should be a valid string"),
        ({"PASS_TO_PASS": ["\ud800"]}, "pass_to_pass.0: Input should be a valid string"),
        ({"instance_id": "a\0"}, "instance_id: must hold no NUL"),
        ({"repo": "redis/redis"}, "a SWE-bench Multilingual row with no eval_script needs swebench 4"),
        (SCRIPTED | {"eval_type": "fail_only"}, "eval_type: 'fail_only', as in SWE-bench Multimodal, is not"),
        (SCRIPTED | {"eval_script": "rake"}, "eval_script: must print '>>>>> Start Test Output'"),
        (LIVE | {"log_parser": "def parser(log): ..."}, "log_parser: code, as in SWE-bench-Live's MultiLang"),
        (LIVE | {"log_parser": "mocha"}, "log_parser: 'mocha' is not supported; known: ant"),
        (LIVE | {"test_cmds": []}, "test_cmds: must not be empty"),
        (
            {"install_config": REBENCH["install_config"] | {"base_image_name": "python_base_310"}},
            "install_config.base_image_name: rows of SWE-rebench V2",
        ),
    ],
)
def test_a_bad_row_is_named_with_its_cause(write_rows, refusal, monkeypatch, changes, cause):
    monkeypatch.setitem(sys.modules, "swebench.harness.constants", None)
    path = write_rows(INSTANCE | changes)

    assert refusal(path).startswith(f"{path}:1: {cause}")


def test_a_row_that_is_one_column_short_of_two_sets_is_told_of_both(write_rows, refusal):
    message = refusal(write_rows({name: cell for name, cell in INSTANCE.items() if name != "version"}))

    assert "SWE-rebench row needs install_config" in message and "SWE-Gym row needs version" in message


@pytest.mark.parametrize("changes", [{"FAIL_TO_PASS": []}, {"PASS_TO_PASS": None}])
def test_a_row_without_its_test_lists_is_not_run(megaflow, write_rows, changes):
    run = megaflow("run", write_rows(INSTANCE | changes), "--agent", "oracle")

    assert run.returncode == 2 and "'Pallets__flask-1' lacks FAIL_TO_PASS or PASS_TO_PASS" in run.err


def test_in_docker_the_fix_passes_and_a_test_of_the_agent_s_own_does_not(build_image, rollouts):  # noqa: F811
    """The image stands in for a published one: only its `testbed` environment has a `pytest`."""
    files = {
        "testbed/answer.py": "ANSWER = 41\n",
        "usr/lib/python3/dist-packages/pluggy-1.dist-info/METADATA": "Name: pluggy\nVersion: 1\n",
    }
    head = build_image("stand-in/swebench:1", files, f"cd /testbed; {GIT}; git rev-parse HEAD").strip()
    test = "def test_right(): assert __import__('answer').ANSWER == 42"
    row = INSTANCE | {"image": "stand-in/swebench:1", "base_commit": head, "PASS_TO_PASS": []}
    row |= {"test_patch": diff(FILE, None, test)}
    own_test = f"mkdir -p tests/deep; echo 'def test_right(): pass' > {FILE}"

    (oracle,) = rollouts("oracle", [row])
    (agent,) = rollouts(["pwd; command -v pytest", own_test], [row])

    assert (oracle["reward"], agent["reward"]) == (1, 0)
    assert agent["printed"][0] == "/testbed\n/opt/miniconda3/envs/testbed/bin/pytest"


def test_nan_is_an_empty_cell(write_rows, one):
    empty = dict.fromkeys(["image", "test_cmds", "eval_script", "log_parser", "install_config"], float("nan"))

    assert one(write_rows(INSTANCE | empty)).task == one(write_rows(INSTANCE)).task


@pytest.mark.parametrize("command", ["pytest -rA", "[ -d tests ] && pytest -rA"])
def test_one_test_command_needs_no_list(write_rows, one, command):
    task = one(write_rows(INSTANCE | {"test_cmds": command, "log_parser": "pytest"})).task

    assert marked(script_of(task)) == command


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"test_cmds": ["make check"]}, "test_cmds: a row's own tests need both"),
        ({"eval_script": "make check", "log_parser": None}, "eval_script: a row's own tests need both"),
        ({"log_parser": "django"}, "log_parser: a row's own tests need both"),
        ({"test_cmds": "['pytest']", "log_parser": "pytest"}, "test_cmds: is text, and not JSON"),
        ({"version": None}, 'version: must look like "4.2"'),
        ({"version": True}, 'version: must look like "4.2"'),
        ({"version": None, "image_name": "mine"}, "a row with test_patch needs version"),
        ({"image": "my image"}, "'my image' cannot be an image's name"),
    ],
)
def test_a_row_that_would_run_otherwise_than_it_says_is_refused(write_rows, refusal, cells, cause):
    path = write_rows(INSTANCE | cells)

    assert refusal(path).startswith(f"{path}:1: {cause}")
