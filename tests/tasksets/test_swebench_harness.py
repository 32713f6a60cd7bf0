"""Our images, commands and choice of log reader, beside those of the swebench package."""

import json
import re
from pathlib import Path

import pytest

from megaflow.tasksets import load
from megaflow.tasksets.swebench import multilingual, repositories
from tests.services import django
from tests.services.swebench_releases import with_swebench
from tests.tasksets.instances import END, INSTANCE, START, marked, script_of

DATA = Path(__file__).parents[3] / "shared" / "data"

# `make_test_spec` would download each repository's requirements, which the script does not depend on.
BOTH = """
from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS as SPECS
from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
from swebench.harness.test_spec import test_spec
from megaflow.tasksets import load
from megaflow.tasksets.swebench.instances import reader_named

test_spec.make_env_script_list = test_spec.make_repo_script_list = lambda *_: []
rows = given["rows"] + [
    given["like"] | {"repo": repo, "version": version, "instance_id": f"{repo.replace('/', '__')}-{version}"}
    for repo in given["repos"]
    for version in SPECS[repo]
]
with open(given["file"], "w") as file:
    json.dump(rows, file)
answer = []
for row, loaded in zip(rows, load([given["file"]]), strict=True):
    task, spec = loaded.task, test_spec.make_test_spec(row, namespace="swebench")
    reader = reader_named(MAP_REPO_TO_PARSER[row["repo"]].__name__, row["instance_id"])
    ours = [task.environment.image, task.verifier.suite.parser, task.verifier.files.text["test.sh"]]
    answer.append([ours, [spec.instance_image_key, f"swebench:{reader}", spec.eval_script], row["test_patch"]])
"""
OURS_ALONE = ("exec 2>&1", "rm -f tests/cases.json")
ONLY_FOR_THE_RECORD = ("git status", "git show", "git -c core.fileMode=false diff", 'echo "No test files')


def steps(script, test_patch):
    """What a script does before its tests, less what the manual lists as different."""
    script = script.replace(f"- <<'EOF_114329324912'\n{test_patch}\nEOF_114329324912", "/tests/test.patch")
    lines = script.partition(START)[0].replace(" -- tests/", " tests/").splitlines()
    return {line for line in lines if not line.startswith(OURS_ALONE + ONLY_FOR_THE_RECORD)}


def both(tmp_path, rows=(), repos=()):
    given = {"rows": list(rows), "repos": list(repos), "like": INSTANCE, "file": str(tmp_path / "rows.json")}
    return with_swebench(4, BOTH, given)


def real(name):
    if not DATA.exists():
        pytest.skip("NOT TESTED: the public rows are not here")
    return list(load([str(DATA / name)]))


@pytest.mark.download
def test_every_version_of_every_repository_gets_the_harness_s_image_reader_and_commands(tmp_path):
    pairs = both(tmp_path, repos=[*repositories.SWE_BENCH, *multilingual.READERS])

    assert len(pairs) > 500
    for (*ours, script), (*theirs, official), test_patch in pairs:
        assert (ours, marked(script)) == (theirs, marked(official))
        assert steps(script, test_patch) == steps(official, test_patch)


@pytest.mark.download
def test_the_django_row_that_the_tests_make_is_the_published_one():
    (published,) = (loaded.row for loaded in real("swe-bench-lite.json") if loaded.name == django.NAME)
    made = django.made_row()

    for patch in ("patch", "test_patch"):
        ours, theirs = (sorted(re.findall(r"(?m)^[-+].*", row[patch])) for row in (made, published))
        assert ours == theirs
    assert made["FAIL_TO_PASS"] == published["FAIL_TO_PASS"]
    assert len(set(published["PASS_TO_PASS"]) - set(made["PASS_TO_PASS"])) == 1  # A spelling was mended since.


@pytest.mark.download
def test_real_swe_bench_rows_get_the_harness_s_image_reader_and_test_command(tmp_path):
    public = real("swe-bench-lite.json") + real("swe-bench-verified.jsonl") if DATA.exists() else []
    pairs = both(tmp_path, [loaded.row for loaded in public] or [django.made_row()])

    assert len(pairs) in (1, 9)
    for (*ours, script), (*theirs, official), _ in pairs:
        assert (ours, marked(script)) == (theirs, marked(official))


def test_public_swe_gym_rows_get_its_image_and_run_the_files_of_their_failing_tests():
    """Its harness is not a package, so the command is the one that it gave when run from its repository."""
    tasks = [loaded.task for loaded in real("swe-gym.jsonl")]

    assert len(tasks) == 5
    for task in tasks:
        words = marked(script_of(task)).split()
        assert task.environment.image == f"xingyaoww/sweb.eval.x86_64.getmoto_s_moto-{task.name[-4:]}:latest"
        assert words[:3] == ["pytest", "-n0", "-rA"]
        assert {test.partition("::")[0] for test in task.verifier.suite.fail_to_pass} <= set(words[3:])


@pytest.mark.download
def test_a_row_with_a_script_runs_what_swebench_5_runs(write_rows, one):
    script = f"#!/bin/bash\nset -uxo pipefail\ncd /testbed\n{START}\ngo test ./...\n{END}\ngit checkout .\n"
    row = INSTANCE | {"image": "x/y:1", "eval_script": script, "log_parser": "parse_log_gotest"}
    row |= {"eval_type": "pass_and_fail", "FAIL_TO_PASS": json.dumps(["TestIt"])}
    code = "from swebench.harness.utils import make_test_spec\nspec = make_test_spec(given)\n"

    image, official, tests = with_swebench(5, f"{code}answer = spec.image, spec.eval_script, spec.FAIL_TO_PASS", row)

    task = one(write_rows(row)).task
    assert (task.environment.image, task.verifier.suite.fail_to_pass) == (image, tests)
    ours, theirs = ([line for line in text.splitlines() if "$" not in line] for text in (script_of(task), official))
    assert ours[-len(theirs) :] == theirs
    assert marked(script_of(task)) == 'go test ./...\necho ">>>>> Test Exit Code: $?"'
