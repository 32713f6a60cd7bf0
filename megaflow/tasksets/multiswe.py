"""Multi-SWE-bench and Multi-SWE-RL: pull requests in many languages, each with an image that holds its test script."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, field_validator

from megaflow.domain.grading.testlogs import multiswe
from megaflow.schemas.errors import BadInput
from megaflow.schemas.repositories import Repository, Suite
from megaflow.schemas.tasks import Task, Verifier
from megaflow.tasksets import patches
from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.rows import DataSet, required_columns
from megaflow.tasksets.swebench.instances import MARKERS, Word

TIMEOUT = 3600
"""The harness has none, and many of these projects are compiled first."""

# The harness's script applies /home/fix.patch, and git refuses an empty one. The agent's patch is in place by then,
# so the script gets one that only removes a file made for the purpose.
TEST_SCRIPT = """\
#!/bin/bash
exec 2>&1
cd {path} || exit
install -m 755 /tests/home/* /home/
echo > .megaflow
printf '%s\\n' 'diff --git a/.megaflow b/.megaflow' 'deleted file mode 100644' '--- a/.megaflow' '+++ /dev/null' \\
    '@@ -1 +0,0 @@' - > /home/fix.patch
{command}
"""


def _names(cell: object) -> object:
    """Arrow holds a map as pairs, as columns, or as a record with every row's keys and null for the others'."""
    cell = patches.from_json(cell)
    if isinstance(cell, dict):
        names = cell.get("name")
        return names if isinstance(names, list) else [name for name, runs in cell.items() if runs is not None]
    if isinstance(cell, list):
        return [pair[0] if isinstance(pair, list | tuple) and pair else pair for pair in cell]
    return [] if cell is None else cell


def _records(cell: object) -> object:
    if isinstance(cell, dict) and cell and all(isinstance(column, list) for column in cell.values()):
        return [dict(zip(cell, record, strict=True)) for record in zip(*cell.values(), strict=True)]
    return cell


Name = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
Tests = Annotated[list[str], BeforeValidator(_names)]


class Base(BaseModel):
    sha: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[0-9a-fA-F]{7,64}$")]
    ref: str
    """In Python rows it is the test command."""


class Issue(BaseModel):
    title: Word
    body: Word | None = None


class MultiSweRow(BaseModel):
    org: Name
    repo: Name
    number: int = Field(ge=0, lt=10**9)
    base: Base
    resolved_issues: Annotated[list[Issue], BeforeValidator(_records)] = Field(min_length=1)
    fix_patch: patches.Patch = Field(pattern=r"\S")
    test_patch: patches.Patch
    f2p_tests: Tests
    s2p_tests: Tests
    n2p_tests: Tests
    p2p_tests: Tests
    tag: str | None = None
    number_interval: str | None = None

    @field_validator("tag", "number_interval")
    @classmethod
    def _has_a_published_image(cls, value: str | None) -> None:
        if value:
            raise ValueError("such rows are not supported: they install packages in each sandbox, over the network")


def build(columns: Mapping[str, object], bundler: Bundler) -> Task:
    row = MultiSweRow.model_validate(columns)
    pull = f"{row.org}/{row.repo}/{row.number}"
    fixed = row.f2p_tests + row.s2p_tests + row.n2p_tests
    if not fixed:
        raise BadInput("f2p_tests, s2p_tests and n2p_tests are all empty, so doing nothing would pass")
    recipe = multiswe.recipe(pull, commit=row.base.sha, ref=row.base.ref, test_patch=row.test_patch)
    files = _files(recipe)

    path = re.findall(r"^\s*cd (/[\w./-]+)", files["fix-run.sh"], re.MULTILINE)[0]
    tests = {f"home/{name}": content for name, content in files.items() if name != "fix.patch"}
    # In Python rows it ends by taking the hidden tests out again, and hardened grading needs them afterwards.
    tests["home/fix-run.sh"] = "".join(files["fix-run.sh"].partition(f": '{MARKERS[1]}'\n")[:2])
    tests["test.sh"] = TEST_SCRIPT.format(path=path, command=recipe.fix_patch_run())
    # The image's copies hold the fix and the hidden tests.
    setup = f"cd /home && rm -f -- {shlex.join(sorted({*files, 'fix.patch', 'test.patch'}))}"
    suite = Suite(
        parser=f"multiswe:{pull}",
        fail_to_pass=fixed,
        pass_to_pass=row.p2p_tests,
        fixed=["passed"],
        kept=["passed"],
        network=True,
    )
    return Task(
        name=f"{row.org}__{row.repo}-{row.number}",
        # The pull request's own title and body describe the fix.
        instruction="\n\n".join(text for issue in row.resolved_issues for text in (issue.title, issue.body) if text),
        environment=patches.environment(recipe.name(), path, setup),
        verifier=Verifier(files=bundler.bundle_text(tests), timeout=TIMEOUT, variables={"BASH_ENV": ""}, suite=suite),
        solution=patches.solution(row.fix_patch, path, bundler),
        repository=Repository(
            path=path, test_files=patches.touched(row.test_patch), fix_files=patches.touched(row.fix_patch)
        ),
    )


def _files(recipe: Any) -> dict[str, str]:
    """Those that the harness copies to /home as it builds the image."""
    try:
        return {file.name: file.content for file in recipe.dependency().files()}
    except Exception as error:  # Some recipes parse the patch, each in its own way.
        raise BadInput(f"test_patch: the multi-swe-bench package cannot read it: {error}") from None


DATA_SET = DataSet("Multi-SWE", required_columns(MultiSweRow), build)
