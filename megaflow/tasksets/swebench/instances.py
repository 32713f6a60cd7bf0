"""The columns that the whole SWE-bench family has, and the task that they make."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from megaflow.domain.grading.testlogs.swebench import READERS
from megaflow.schemas.errors import BadInput
from megaflow.schemas.repositories import Repository, Suite
from megaflow.schemas.tasks import Task, Verifier
from megaflow.tasksets import patches
from megaflow.tasksets.bundles import Bundler

ROOT = "/testbed"
MARKERS = (">>>>> Start Test Output", ">>>>> End Test Output")
TEST_SECONDS = 1800

ALIASES = {
    **dict.fromkeys(("astroid", "flask", "marshmallow", "pvlib", "pyvista", "sqlfluff", "xarray"), "pytest"),
    **dict.fromkeys(("pydicom", "pylint", "requests"), "pytest_options"),
    **dict.fromkeys(("astropy", "scikit", "sphinx"), "pytest_v2"),
    **dict.fromkeys(("jekyll 8047", "jekyll 8167", "jekyll 9141"), "minitest"),
    **dict.fromkeys(("jekyll 8761", "jekyll 8771"), "cucumber"),
    "immutable_js 2005": "jest_json",
    "immutable_js 2006": "jest",
}
"""The harness's other names for its readers. Two of them depend on the pull request's number."""


def reader_named(parser: str, instance_id: str) -> str:
    name = parser.lower().removeprefix("parse_log_")
    reader = ALIASES.get(f"{name} {instance_id.rpartition('-')[2]}") or ALIASES.get(name, name)
    if reader not in READERS:
        raise BadInput(f"log_parser: {parser[:60]!r} is not supported; known: {', '.join(sorted(READERS))}")
    return reader


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must hold no NUL character")
    return text


def _check_commit(commit: str) -> str:
    if not re.fullmatch(r"\w[\w./-]*", commit):
        raise ValueError("must name a commit")
    return commit


Word = Annotated[str, StringConstraints(strip_whitespace=True)]
Text = Annotated[Word, AfterValidator(_not_blank), AfterValidator(_no_nul)]


class SweBenchRow(BaseModel):
    instance_id: Text = Field(max_length=300)
    repo: Text
    base_commit: Annotated[Text, AfterValidator(_check_commit)]
    problem_statement: Annotated[str, AfterValidator(_not_blank)]
    patch: patches.Patch
    test_patch: patches.Patch
    fail_to_pass: patches.TestNames | None = None
    pass_to_pass: patches.TestNames | None = None
    image: Word | None = None
    docker_image: Word | None = None
    image_name: Word | None = None

    def image_in(self, namespace: str, separator: str = "_1776_") -> str:
        """The row's own image, or else the one that its set publishes."""
        published = f"{namespace}/sweb.eval.x86_64.{self.instance_id.lower().replace('__', separator)}:latest"
        return self.image or self.docker_image or self.image_name or published

    def to_task(self, image: str, script: str, reader: str, bundler: Bundler) -> Task:
        # With no test to mend, doing nothing would earn the reward.
        suite = Suite(
            parser=f"swebench:{reader}",
            markers=MARKERS,
            fail_to_pass=self.fail_to_pass or None,
            pass_to_pass=self.pass_to_pass,
            network=True,
        )
        return Task(
            name=self.instance_id,
            instruction=self.problem_statement,
            environment=patches.environment(image, ROOT),
            verifier=Verifier(
                files=bundler.bundle_text({"test.sh": script, "test.patch": self.test_patch}),
                timeout=TEST_SECONDS,
                # The scripts reinstall the project, and with no network pip would try each package six times.
                variables={"BASH_ENV": "", "PIP_RETRIES": "0"},
                suite=suite,
            ),
            solution=patches.solution(self.patch, ROOT, bundler) if self.patch else None,
            repository=Repository(path=ROOT, test_files=self._test_files(), fix_files=patches.touched(self.patch)),
        )

    def _test_files(self) -> list[str]:
        """Listed tests may live in files that the test patch leaves alone, and pytest's names say which."""
        names = [*(self.fail_to_pass or ()), *(self.pass_to_pass or ())]
        homes = [match[1] for name in names if (match := re.match(r"(\w[\w./-]*\.py)::", name))]
        return list(dict.fromkeys([*patches.touched(self.test_patch), *homes]))
