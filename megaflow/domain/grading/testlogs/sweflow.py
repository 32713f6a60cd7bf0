"""Reads a log of `pytest -v -rfEpxX` that ends with its exit code, by which alone SWE-Flow's harness judges."""

import re

from megaflow.domain.grading.testlogs import Parser
from megaflow.schemas.errors import BadInput
from megaflow.schemas.repositories import TestStatus

EXIT = "pytest exit code"
"""It is reported as one more test, which passes with 0."""

STATUSES: dict[str, TestStatus] = {
    "PASSED": "passed",
    "XPASS": "passed",
    "XFAIL": "xfail",
    "SKIPPED": "skipped",
    "FAILED": "failed",
    "ERROR": "error",
}
WORST_LAST = list(STATUSES.values())

STATUS = rf"(?P<status>{'|'.join(STATUSES)})"
TEST = r"(?P<test>[^\s:]+::[^\s\[]+(?:\[.{0,2000}?\])?)"
# A test that prints or logs parts its name from its status, which only the summary then mends. That names no skip.
LINES = [
    re.compile(rf"{TEST}(?: <- \S+)? {STATUS}(?: |$)"),
    re.compile(rf"(?:\[gw\d+\] (?:\[[^]]*\] )?)?{STATUS} {TEST}(?: - | ?$)"),
]


def parser(variant: str) -> Parser:
    if variant:
        raise BadInput(f"the reader of SWE-Flow's logs has no variant {variant!r}")
    return _parse


def _parse(log: str) -> dict[str, TestStatus]:
    found: dict[str, TestStatus] = {}
    lines = log.strip().splitlines()
    for line in lines:
        if match := LINES[0].match(line) or LINES[1].match(line):
            test, status = match["test"], STATUSES[match["status"]]
            found[test] = max(status, found.get(test, status), key=WORST_LAST.index)
    # With no test run, the image may be at fault.
    if found and lines[-1].startswith(EXIT):
        found[EXIT] = "passed" if lines[-1] == f"{EXIT} 0" else "failed"
    return found
