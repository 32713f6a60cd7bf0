"""SWE-smith: a bug put into a working repository by the row's patch, with the tests that show it taken out."""

import re
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from megaflow.domain.grading.testlogs import swesmith
from megaflow.schemas.errors import BadInput
from megaflow.schemas.repositories import Repository, Suite
from megaflow.schemas.tasks import Task, Verifier
from megaflow.tasksets import patches
from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.rows import DataSet, required_columns
from megaflow.tasksets.swebench.instances import MARKERS, Text, Word

PATH = "/testbed"
GO_TESTS = "*_test.go"
MAX_TESTS_SHOWN = 20

NO_STATEMENT = "These tests fail because of a bug in /testbed. Fix it, and leave the tests as they are."

COMMIT = """\
commit() {
    env GIT_{AUTHOR,COMMITTER}_{NAME=MegaFlow,EMAIL=megaflow@localhost,DATE='946684800 +0000'} \\
        git -c core.hooksPath=/dev/null -c gc.auto=0 commit -q --allow-empty --no-gpg-sign -m 'Starting point'
}"""

# The harness fetches a branch for each task. This makes its two commits from the row, with no network.
SETUP = """\
set -e
cd /testbed
{commit}
bug={patch}
printf %s "$bug" | git apply --whitespace=nowarn || printf %s "$bug" | patch -tN --fuzz=5 --no-backup-if-mismatch -p1
git add -A --force -- {fix_files}
commit
git update-ref refs/megaflow/bug HEAD
{hide}
commit
find . -name __pycache__ -prune -exec rm -rf {{}} +
"""

RESTORE = """\
git diff -z --name-only --no-renames --diff-filter=a refs/megaflow/bug -- {files} |
    xargs -0r git checkout -q refs/megaflow/bug --"""

TEST_SCRIPT = """\
#!/bin/bash
exec 2>&1
cd /testbed || exit
{restore}
# Otherwise the code under test could read the fix from history.
{commit}
rm -rf .git && git init -q 2> /dev/null && git add -A && commit
set -uxo pipefail
: '{markers[0]}'
{command}
: '{markers[1]}'
"""


def _none_if_blank(cell: object) -> object:
    return None if isinstance(cell, str) and not cell.strip() else cell


class SweSmithRow(BaseModel):
    instance_id: Text = Field(max_length=300)
    image_name: Word
    problem_statement: Annotated[Text | None, BeforeValidator(_none_if_blank)]
    """A row with none names its failing tests instead, and keeps them in view."""
    patch: patches.Patch = Field(pattern=r"\S")
    fail_to_pass: patches.TestNames = Field(min_length=1)
    pass_to_pass: patches.TestNames

    @property
    def repository(self) -> str:
        return self.instance_id.rpartition(".")[0]

    @property
    def instance(self) -> dict[str, object]:
        """As the package spells it."""
        return self.model_dump() | {"FAIL_TO_PASS": self.fail_to_pass, "PASS_TO_PASS": self.pass_to_pass}


def build(columns: Mapping[str, object], bundler: Bundler) -> Task:
    if columns.get("test_patch"):  # Its patch is then the fix, and would be applied as the bug.
        raise BadInput("a row with test_patch needs version, or test_cmds and log_parser")
    row = SweSmithRow.model_validate(columns)
    profile = swesmith.profile(row.repository)
    fix_files = patches.touched(row.patch)
    hide, test_files = _tests(row, profile, fix_files)
    restored = [GO_TESTS] if _is_go(profile) else test_files
    setup = SETUP.format(
        commit=COMMIT,
        patch=shlex.quote(row.patch),
        fix_files=shlex.join(fix_files),
        hide=hide if row.problem_statement else "",
    )
    script = TEST_SCRIPT.format(
        restore=RESTORE.format(files=shlex.join(restored)) if restored else "",
        commit=COMMIT,
        markers=MARKERS,
        command=_command(row, profile),
    )
    # The harness counts a skipped test neither for nor against a patch.
    suite = Suite(
        parser=f"swesmith:{row.repository}",
        markers=MARKERS,
        fail_to_pass=row.fail_to_pass,
        pass_to_pass=row.pass_to_pass,
        fixed=["passed", "xfail", "skipped"],
        network=True,
    )
    return Task(
        name=row.instance_id,
        instruction=row.problem_statement or "\n".join([NO_STATEMENT, "", *row.fail_to_pass[:MAX_TESTS_SHOWN]]),
        environment=patches.environment(_image(row, profile), PATH, setup),
        # Its limit for one task, often 90 seconds, would fail right answers on a crowded host.
        verifier=Verifier(
            files=bundler.bundle_text({"test.sh": script}),
            timeout=profile.timeout_ref,
            variables={"BASH_ENV": ""},
            suite=suite,
        ),
        solution=patches.solution(row.patch, PATH, bundler, reverse=True),
        repository=Repository(path=PATH, history_holds_fix=True, test_files=test_files, fix_files=fix_files),
    )


def _image(row: SweSmithRow, profile: Any) -> str:
    """Early rows name an image on the machine that made them. The package's name follows this machine's processor."""
    return row.image_name if "/" in row.image_name else str(profile.image_name).replace(".arm64.", ".x86_64.", 1)


def _is_go(profile: Any) -> bool:
    return bool(profile.exts == [".go"])


def _tests(row: SweSmithRow, profile: Any, fix_files: list[str]) -> tuple[str, list[str]]:
    """A command that takes the failing tests' files out, and the files of all listed tests, where those are known."""
    if _is_go(profile):  # The package clones the repository to make this search.
        names = "|".join(name for name in row.fail_to_pass if re.fullmatch(r"\w+", name))
        return rf"git grep -lzE '^\s*func\s+({names})\b' -- '{GO_TESTS}' | xargs -0r git rm -qf --" if names else "", []

    # A doctest lives in the very file that must be fixed.
    failing, passing = (
        {name for name in names if _is_inside(name)} - set(fix_files) for names in profile.get_test_files(row.instance)
    )
    hide = f"git rm -qf --ignore-unmatch -- {shlex.join(sorted(failing))}" if failing else ""
    return hide, sorted(failing | passing)


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _command(row: SweSmithRow, profile: Any) -> str:
    if profile.test_cmd.endswith(" -k"):  # mypy's, which the package leaves without its argument.
        arguments = [" or ".join(test.rpartition("::")[2] for test in row.fail_to_pass + row.pass_to_pass)]
    else:
        _, arguments = profile.get_test_cmd(row.instance)
    return f"{profile.test_cmd} {shlex.join(arguments)}".strip()


DATA_SET = DataSet("SWE-smith", required_columns(SweSmithRow), build)
