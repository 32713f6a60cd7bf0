"""SWE-smith's own profile of each repository, from the `swesmith` extra, and the log reader in it."""

import os
from functools import cache
from importlib import import_module
from typing import Any

from megaflow.domain.grading.testlogs import Parser
from megaflow.schemas.errors import BadInput, to_install
from megaflow.schemas.repositories import TestStatus

STATUSES: dict[str, TestStatus] = {"PASSED": "passed", "ERROR": "error", "SKIPPED": "skipped", "XFAIL": "xfail"}
NO_DOTENV = "PYTHON_DOTENV_DISABLED"


def profile(repository: str) -> Any:
    """For a name such as `mewwts__addict.75284f95`. Many of its members call GitHub, so take care which are used."""
    try:
        return _registry().get(repository)
    except KeyError:
        raise BadInput(f"the swesmith package has no profile of the repository {repository[:200]!r}") from None


def parser(variant: str) -> Parser:
    read = profile(variant).log_parser

    def parse(log: str) -> dict[str, TestStatus]:
        try:
            return {name: STATUSES.get(status, "failed") for name, status in read(log).items()}
        except Exception:  # The agent's code writes to the log, and must not escape a 0 by breaking its reader.
            return {}

    return parse


@cache
def _registry() -> Any:
    # As it is imported, the package would copy the nearest .env file into our variables.
    is_set = NO_DOTENV in os.environ
    os.environ.setdefault(NO_DOTENV, "1")
    try:
        return import_module("swesmith.profiles").registry
    except ImportError as error:
        raise BadInput(f"SWE-smith needs {to_install('swesmith')}, here and on each host ({error})") from None
    finally:
        if not is_set:
            os.environ.pop(NO_DOTENV, None)
