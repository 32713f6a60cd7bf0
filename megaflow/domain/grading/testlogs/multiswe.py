"""Multi-SWE-bench's own recipe for each pull request, from the `multiswe` extra, and the log reader in it."""

import re
from importlib import import_module
from typing import Any

from megaflow.domain.grading.testlogs import Parser
from megaflow.schemas.errors import BadInput, to_install
from megaflow.schemas.repositories import TestStatus

NAME = re.compile(r"([^/]+)/([^/]+)/([0-9]{1,9})")
PUBLISHED = "mswebench"


def recipe(name: str, *, commit: str = "", ref: str = "", test_patch: str = "") -> Any:
    """For a name such as `google/gson/1787`. It is never told the fix, so none of its files can hold that."""
    if not (parts := NAME.fullmatch(name)):
        raise BadInput(f"{name[:200]!r} must be ORGANISATION/REPOSITORY/NUMBER")
    instances, images, pulls = map(_module, ("instance", "image", "pull_request"))
    pull = pulls.PullRequest(
        *(parts[1], parts[2], int(parts[3])),
        state="",
        title="",
        body="",
        base=pulls.Base(label="", ref=ref, sha=commit),
        resolved_issues=[],
        fix_patch="",
        test_patch=test_patch,
    )
    try:
        found = instances.Instance.create(pull, images.Config(need_clone=False, global_env=None, clear_env=False))
        is_published = found.dependency().image_prefix() == PUBLISHED
    except ValueError as error:
        raise BadInput(f"the multi-swe-bench package has no recipe for {name[:200]!r}: {error}") from None
    if not is_published:
        raise BadInput(f"{name!r} is not supported: its recipe installs packages in each sandbox, over the network")
    return found


def parser(variant: str) -> Parser:
    read = recipe(variant).parse_log

    def parse(log: str) -> dict[str, TestStatus]:
        try:
            result = read(log)
        except Exception:  # As when a test both passes and fails. The harness finds no results then either.
            return {}
        kinds: dict[TestStatus, set[str]] = {
            "passed": result.passed_tests,
            "failed": result.failed_tests,
            "skipped": result.skipped_tests,
        }
        return {name: status for status, names in kinds.items() for name in sorted(names)}

    return parse


def _module(name: str) -> Any:
    try:
        return import_module(f"multi_swe_bench.harness.{name}")
    except ImportError as error:
        raise BadInput(f"Multi-SWE needs {to_install('multiswe')}, here and on each host ({error})") from None
