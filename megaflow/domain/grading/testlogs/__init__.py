"""Readers of test logs, by the name that a suite gives: `MODULE` or `MODULE:VARIANT`, for a module of this package."""

from collections.abc import Callable
from importlib import import_module

from megaflow.schemas.errors import BadInput
from megaflow.schemas.repositories import TestStatus

Statuses = dict[str, TestStatus]
Parser = Callable[[str], Statuses]


def parser(name: str) -> Parser:
    """Each module has `parser(variant)`, which raises `BadInput` for one that it lacks."""
    module, _, variant = name.partition(":")
    try:
        find: Callable[[str], Parser] = import_module(f"{__name__}.{module}").parser
    except (ImportError, AttributeError, ValueError) as error:
        raise BadInput(f"there is no reader of test logs named {name!r} on this machine ({error})") from None
    return find(variant)
