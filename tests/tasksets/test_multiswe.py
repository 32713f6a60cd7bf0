"""Multi-SWE's rows, against its own package, and run in stand-ins for its images."""

import pytest

from megaflow.schemas.errors import BadInput
from tests.services.harnesses import multiswe_image, multiswe_verdict, our_task, our_verdict
from tests.services.stand_ins import DOUBLE, GIT, GO, HALF, PYTHON, SEARCH, broken, diff, under


def result(passed, failed):
    tests = {"passed": passed, "failed": failed, "skipped": []}
    return {f"{kind}_tests": names for kind, names in tests.items()} | {
        f"{kind}_count": len(names) for kind, names in tests.items()
    }


def start_of(files):
    return {name: text for name, text in broken(files).items() if "double" not in name}


def row_of(org, repo, files, fixed, kept, ref):
    return {
        "org": org,
        "repo": repo,
        "number": 999999,
        "state": "closed",
        "title": "Multiply in double",
        "body": None,
        "base": {"label": f"{org}:main", "ref": ref, "sha": "0" * 40},
        "resolved_issues": [{"number": 1, "title": "Wrong answer", "body": "double(21) gives 23."}],
        "fix_patch": diff(broken(files), files),
        "test_patch": diff(start_of(files), broken(files)),
        "f2p_tests": {fixed: {"run": "NONE", "test": "FAIL", "fix": "PASS"}},
        "p2p_tests": {kept: {"run": "PASS", "test": "PASS", "fix": "PASS"}},
        "s2p_tests": {},
        "n2p_tests": {},
        "run_result": result([kept], []),
        "test_patch_result": result([kept], [fixed]),
        "fix_patch_result": result([kept, fixed], []),
    }


ROW = row_of("cli", "cli", GO, "TestDouble", "TestHalf", "main")
PYTHON_ROW = row_of("psf", "requests", PYTHON, DOUBLE, HALF, "pytest -rA")


@pytest.fixture
def task_of(with_extras, write_rows):
    return lambda row: with_extras(our_task, write_rows(row))


@pytest.fixture(scope="module")
def images(build_image, with_extras):
    """Each has the harness's own files in /home, and the fix on a later branch."""
    for row, files, folder in (ROW, GO, "home/cli"), (PYTHON_ROW, PYTHON, "testbed"):
        name, home = with_extras(multiswe_image, row)
        content = under(folder, start_of(files)) | under("home", home | {"fix.patch": row["fix_patch"]})
        later = "git checkout -qb later; git apply /home/fix.patch; git commit -qam fix; git checkout -q main"
        build_image(name, content, f"cd /{folder}; {GIT}; {later}")


def test_a_row_gives_the_issue_and_not_the_pull_request(task_of):
    task = task_of(ROW)

    assert (task.name, task.instruction) == ("cli__cli-999999", "Wrong answer\n\ndouble(21) gives 23.")
    assert (task.environment.image, task.environment.network) == ("mswebench/cli_m_cli:pr-999999", False)
    assert (task.repository.path, task.repository.test_files) == ("/home/cli", ["double_test.go"])
    assert task.repository.fix_files == ["calc.go"]


@pytest.mark.parametrize(
    "changes",
    [
        {"f2p_tests": {"name": ["TestDouble"], "run": ["NONE"], "test": ["FAIL"], "fix": ["PASS"]}},
        {"f2p_tests": ROW["f2p_tests"] | {"AnotherRowsTest": None}, "s2p_tests": None},
        {"f2p_tests": list(ROW["f2p_tests"].items())},
        {"f2p_tests": '{"TestDouble": {"run": "NONE", "test": "FAIL", "fix": "PASS"}}'},
        {"resolved_issues": {"number": [1], "title": ["Wrong answer"], "body": ["double(21) gives 23."]}},
        {"number": "999999", "tag": None, "number_interval": ""},
        {"f2p_tests": {}, "n2p_tests": ROW["f2p_tests"]},
        {"f2p_tests": {}, "s2p_tests": ROW["f2p_tests"]},
    ],
)
def test_other_forms_of_a_row_give_the_same_task(changes, task_of):
    assert task_of(ROW | changes) == task_of(ROW)


@pytest.mark.parametrize("fixed", ["PASS", "FAIL", "SKIP", "absent"])
@pytest.mark.parametrize("kept", ["PASS", "FAIL", "SKIP", "absent"])
def test_verdicts_are_the_harness_s(fixed, kept, task_of, with_extras):
    log = f"--- {fixed}: TestDouble (0.00s)\n--- {kept}: TestHalf (0.00s)\n"

    assert with_extras(our_verdict, task_of(ROW), log) == with_extras(multiswe_verdict, ROW, log)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"repo": "nothing"}, "has no recipe for 'cli/nothing/999999'"),
        ({"number_interval": "cli_2_to_1"}, "number_interval: such rows are not supported"),
        ({"org": "facebook", "repo": "zstd_2032_to_1754"}, "is not supported: its recipe installs packages"),
        ({"org": "cli/cli"}, "org: "),
        ({"f2p_tests": {}}, "doing nothing would pass"),
        ({"resolved_issues": []}, "resolved_issues: "),
        ({"base": {"ref": "main", "sha": "$(reboot)"}}, "base.sha: "),
    ],
)
def test_a_bad_row_is_named(changes, cause, task_of):
    with pytest.raises(BadInput, match=f"rows.jsonl:1: .*{cause}"):
        task_of(ROW | changes)


def test_the_missing_extra_is_named(write_rows, refusal):
    assert "rows.jsonl:1: Multi-SWE needs pip install '.[multiswe]'" in refusal(write_rows(ROW))


@pytest.mark.usefixtures("images", "megaflow_with_extras")
class TestInDocker:
    @pytest.mark.parametrize("grading", ["official", "hardened"])
    def test_the_fix_passes(self, grading, rollouts):
        lines = rollouts("oracle", [ROW, PYTHON_ROW], "--grading", grading)

        assert [(line["reward"], line["notes"]) for line in lines] == [(1, [])] * 2

    def test_doing_nothing_fails_even_if_no_test_compiles_without_the_fix(self, rollouts, build_image):
        build_image("mswebench/cli_m_cli:pr-999998", under("home/cli", start_of(GO)), f"cd /home/cli; {GIT}")
        uncompiled = ROW | {"number": 999998, "test_patch": ROW["test_patch"].replace("Double(", "Twice(")}
        uncompiled["fix_patch"] = diff(broken(GO), GO | {"calc.go": GO["calc.go"].replace("Double(", "Twice(")})
        uncompiled |= {"n2p_tests": ROW["f2p_tests"] | ROW["p2p_tests"], "f2p_tests": {}, "p2p_tests": {}}

        assert [line["reward"] for line in rollouts("nop", [uncompiled, ROW, PYTHON_ROW])] == [0, 0, 0]

    def test_the_agent_finds_neither_the_fix_nor_the_hidden_tests(self, rollouts):
        lines = rollouts([SEARCH, "grep -rs '(21)' /home /testbed | wc -l"], [ROW, PYTHON_ROW])

        assert [line["printed"] for line in lines] == [["0", "0"]] * 2
