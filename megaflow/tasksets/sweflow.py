"""SWE-Flow: one step of building a project, whose functions have been emptied and whose tests are given."""

import shlex
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from megaflow.domain.grading.testlogs.sweflow import EXIT
from megaflow.schemas.repositories import Repository, Suite
from megaflow.schemas.tasks import Solution, Task, Verifier
from megaflow.tasksets import patches
from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.rows import DataSet, required_columns
from megaflow.tasksets.swebench.instances import MARKERS, Text

PATH = "/workspace"
TIMEOUT = 900

# /testbed and its bytecode hold the finished project.
SETUP = """\
set -e
cp -r /testbed/. /workspace
rm -rf /testbed
ln -s /workspace /testbed
cd /workspace
git checkout -q {commit} --
find . -name __pycache__ -prune -exec rm -rf {{}} +
"""

TEST_SCRIPT = """\
#!/bin/bash
cd /workspace || exit
# Otherwise the code under test could read the finished project from history.
rm -rf .git && git init -q 2> /dev/null
echo '{markers[0]}'
python -m pytest -v --verbosity=1 --color=no -rfEpxX {tests} 2>&1
printf '\\n{exit} %s\\n{markers[1]}\\n' $?
"""

# The set's own patches have no a/ and b/ before their names.
SOLVE_SCRIPT = """\
#!/bin/bash
cd /workspace || exit
git apply /solution/fix.patch || git apply -p0 /solution/fix.patch
"""


class SweFlowRow(BaseModel):
    instance_id: Text = Field(max_length=300)
    problem_statement: Text
    base_commit: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[0-9a-fA-F]{7,64}$")]
    reference_commit: str
    patch: patches.Patch = Field(pattern=r"\S")
    docker_image: Text
    fail_to_pass: patches.TestNames = Field(min_length=1)
    pass_to_pass: patches.TestNames


def build(columns: Mapping[str, object], bundler: Bundler) -> Task:
    row = SweFlowRow.model_validate(columns)
    tests, fix_files = row.fail_to_pass + row.pass_to_pass, patches.touched(row.patch)
    setup = SETUP.format(commit=row.base_commit)
    script = TEST_SCRIPT.format(markers=MARKERS, tests=shlex.join(tests), exit=EXIT)
    suite = Suite(
        parser="sweflow",
        markers=MARKERS,
        fail_to_pass=[*row.fail_to_pass, EXIT],
        pass_to_pass=row.pass_to_pass,
        fixed=["passed", "xfail", "skipped"],
        network=True,
    )
    return Task(
        name=row.instance_id,
        instruction=row.problem_statement,
        environment=patches.environment(row.docker_image, PATH, setup, reads_bashrc=False),
        verifier=Verifier(files=bundler.bundle_text({"test.sh": script}), timeout=TIMEOUT, suite=suite),
        solution=Solution(files=bundler.bundle_text({"solve.sh": SOLVE_SCRIPT, "fix.patch": row.patch})),
        repository=Repository(
            path=PATH,
            history_holds_fix=True,
            test_files=sorted({test.partition("::")[0] for test in tests} - set(fix_files)),
            fix_files=fix_files,
        ),
    )


DATA_SET = DataSet("SWE-Flow", required_columns(SweFlowRow), build)
