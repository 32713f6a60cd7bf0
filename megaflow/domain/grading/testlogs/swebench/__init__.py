"""Reads test logs as the SWE-bench harness and its forks do, quirks included, since their test lists came that way."""

import re
from functools import partial

from megaflow.domain.grading.testlogs import Parser
from megaflow.domain.grading.testlogs.swebench import multilingual, python
from megaflow.schemas.errors import BadInput
from megaflow.schemas.repositories import TestStatus

READERS: dict[str, Parser] = python.READERS | multilingual.READERS
EXIT_CODE = ">>>>> Test Exit Code: "
"""A script may print this and a number after its tests."""


def parser(variant: str) -> Parser:
    if variant not in READERS:
        raise BadInput(f"there is no SWE-bench reader of test logs named {variant!r}; known: {', '.join(READERS)}")
    return partial(_read, READERS[variant])


def _read(reader: Parser, log: str) -> dict[str, TestStatus]:
    """A log with no failure, from a command that failed, is not believed."""
    # The harness opens logs in text mode, where a carriage return ends a line.
    statuses = reader(log.replace("\r\n", "\n").replace("\r", "\n"))
    codes = re.findall(rf"{EXIT_CODE}(\d+)", log)
    has_failed = bool(codes) and codes[-1] != "0"
    return {} if has_failed and {"failed", "error"}.isdisjoint(statuses.values()) else statuses
