"""Writes test.sh: what the harness runs once the agent's patch is in place."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from megaflow.domain.grading.testlogs.swebench import EXIT_CODE
from megaflow.schemas.errors import BadInput
from megaflow.tasksets import patches
from megaflow.tasksets.swebench.instances import MARKERS, ROOT, SweBenchRow

# The trace prints the markers, and with no `-e` the tests run even if conda or the install step fails.
HEAD = ["#!/bin/bash", "exec 2>&1", "set -uxo pipefail"]
ACTIVATE = ["source /opt/miniconda3/bin/activate", "conda activate testbed"]
ENTER = [f"git config --global --add safe.directory {ROOT}", f"cd {ROOT}"]
NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


@dataclass(frozen=True)
class Commands:
    test: str = "pytest -rA"
    """The tests to run follow it."""
    install: str = "python -m pip install -e ."
    prepare: tuple[str, ...] = ()
    reader: str = "pytest"


def in_conda(instance: SweBenchRow, commands: Commands) -> str:
    tests = " ".join([commands.test, *map(shlex.quote, _targets(instance))])
    steps = [*ACTIVATE, *ENTER, *commands.prepare, commands.install, *_add_tests(instance, "-v"), *_marked([tests])]
    return _script(steps)


def plain(instance: SweBenchRow, build: Sequence[str], tests: Sequence[str]) -> str:
    return _script([*ENTER, *_add_tests(instance, "--verbose --reject"), *build, *_marked(tests)])


def given(script: str) -> str:
    """Like the harness, it records the tests' exit code."""
    lines = script.split("\n")
    if lines[0].endswith("\r"):
        raise BadInput("eval_script: has Windows line ends, which bash cannot run")
    if not all(marker in script for marker in MARKERS):
        raise BadInput(f"eval_script: must print {MARKERS[0]!r} before its tests and {MARKERS[1]!r} after them")
    end = max(number for number, line in enumerate(lines) if MARKERS[1] in line)
    return _script([*lines[:end], f'echo "{EXIT_CODE}$?"', *lines[end:]])


def _script(steps: Sequence[str]) -> str:
    return "\n".join([*HEAD, *steps, ""])


def _marked(tests: Sequence[str]) -> list[str]:
    return [f": '{MARKERS[0]}'", *tests, f": '{MARKERS[1]}'"]


def _add_tests(instance: SweBenchRow, flags: str) -> list[str]:
    """Undoes what the agent did to the test patch's files, or the patch might not apply."""
    changes = patches.changes(instance.test_patch)
    old = [change.old for change in changes if change.old]
    new = [change.new for change in changes if change.new and change.new not in old]
    return [
        *([shlex.join(["git", "checkout", instance.base_commit, "--", *old])] if old else []),
        *([shlex.join(["rm", "-f", "--", *new])] if new else []),
        *([f"git apply {flags} /tests/test.patch"] if changes else []),
    ]


def _targets(instance: SweBenchRow) -> list[str]:
    repo = instance.repo.lower()
    if repo == "python/mypy":
        return [" or ".join(re.findall(r"\[case ([^\]]+)\]", instance.test_patch))]
    names = (change.new or change.old or "" for change in patches.changes(instance.test_patch))
    files = [name for name in names if not name.endswith(NOT_TESTS)]
    if repo == "django/django":
        return [name.removesuffix(".py").removeprefix("tests/").replace("/", ".") for name in files]
    return files
