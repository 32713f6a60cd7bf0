"""The errors that cross module borders."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class MegaFlowError(Exception):
    """An error whose message is one line that a user can act on."""


class BadInput(MegaFlowError):
    """A file, flag, setting or message is wrong. Trying again cannot help."""


class Outage(MegaFlowError):
    """The bus or the blob store cannot serve right now. Trying again can help."""


def to_install(extra: str) -> str:
    """By path, since the name `megaflow` on PyPI is another project's."""
    return f"pip install '.[{extra}]' in MegaFlow's clone"


def explain(error: ValidationError) -> str:
    """Name the first few wrong fields and why, on one line and without their values, which may be secret."""
    problems = [
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        for problem in error.errors(include_url=False, include_input=False)[:3]
    ]
    return "; ".join(problems)


@contextmanager
def as_bad_input(place: object = "", *others: type[Exception]) -> Iterator[None]:
    """Turn a wrong field, a file that cannot be used, or one of `others` into a `BadInput` that says where."""
    try:
        yield
    except ValidationError as error:
        raise BadInput(f"{place}: {explain(error)}" if place else explain(error)) from None
    except OSError as error:
        raise BadInput(f"{error.filename or place}: {error.strerror or error}") from error
    except others as error:
        raise BadInput(f"{place}: {error}") from error
