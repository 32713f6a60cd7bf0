"""The logs of pytest, and of Django's and SymPy's own runners."""

import re
from collections.abc import Iterator
from itertools import pairwise

from megaflow.domain.grading.testlogs import Parser, Statuses
from megaflow.schemas.repositories import TestStatus

PYTEST: Statuses = {"PASSED": "passed", "FAILED": "failed", "ERROR": "error", "SKIPPED": "skipped", "XFAIL": "xfail"}
SKIP_COUNT = re.compile(r"SKIPPED\s+\[\d+\](\s|$)")
COLOUR = re.compile(r"\[\d+m|[\x01-\x09\x0b-\x1f]")

DJANGO_ENDINGS: Statuses = {
    " ... ok": "passed",
    " ... OK": "passed",
    " ...  OK": "passed",
    " ... FAIL": "failed",
    " ... ERROR": "error",
}
DJANGO_HEADINGS: Statuses = {"FAIL:": "failed", "ERROR:": "error"}
DJANGO_VERSION_TEST = "--version is equivalent to version"
DJANGO_MIGRATION = re.compile(r"^Applying sites\.0002_alter_domain_unique\.\.\.(?=test_no_migrations)")
SYMPY: Statuses = {"ok": "passed", "F": "failed", "E": "error"}


def _summary(line: str) -> tuple[list[str], TestStatus] | None:
    """The words after the status, on a line of `pytest -rA`'s summary."""
    words = line.split()
    if len(words) < 2 or words[0] not in PYTEST or line[0].isspace() or SKIP_COUNT.match(line):
        return None
    return words[1:], PYTEST[words[0]]


def pytest(log: str) -> Statuses:
    """A name ends at its first space."""
    return {words[0]: status for words, status in filter(None, map(_summary, log.split("\n")))}


def pytest_options(log: str) -> Statuses:
    """A parameter that is an absolute path keeps only its last part."""
    return {_shorten(name): status for name, status in pytest(log).items()}


def _shorten(name: str) -> str:
    test, _, rest = name.partition("[")
    parameter, closed, _ = rest.rpartition("]")
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{test}[{parameter}]" if closed else name


def matplotlib(log: str) -> Statuses:
    return pytest(log.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3"))


def _coloured(log: str) -> Iterator[tuple[list[str], TestStatus]]:
    """Old releases of pytest have no summary, and put the status last."""
    for line in COLOUR.sub("", log).split("\n"):
        words = line.split()
        if found := _summary(line.partition(" - ")[0] if line.startswith("FAILED") else line):
            yield found
        elif len(words) > 1 and words[-1] in PYTEST and line.endswith(words[-1]):
            yield words[:-1], PYTEST[words[-1]]


def pytest_v2(log: str) -> Statuses:
    return {words[0]: status for words, status in _coloured(log)}


def pytest_spaced(log: str) -> Statuses:
    """Names keep their spaces. Older lists cut them inside a parameter, so such a stump gets the worst of its tests."""
    whole = {" ".join(words): status for words, status in _coloured(log)}
    stumps: Statuses = {}
    for name, status in whole.items():
        stump = name.partition(" ")[0]
        if stump.count("[") > stump.count("]") and stumps.get(stump, "passed") in ("passed", "xfail"):
            stumps[stump] = status
    return stumps | whole


def pydantic(log: str) -> Statuses:
    return pytest_v2(re.sub(r"FAILED *\[[^\]\n]{0,200}\]", "FAILED", COLOUR.sub("", log)))


def seaborn(log: str) -> Statuses:
    statuses: Statuses = {}
    for line in log.split("\n"):
        match line.split():
            case [name, "PASSED", _, *_]:
                statuses[name] = "passed"
            case ["PASSED" | "FAILED" as word, name, *_] if line.startswith(word):
                statuses[name] = PYTEST[word]
    return statuses


def sympy(log: str) -> Statuses:
    statuses: Statuses = {}
    for line in log.split("\n"):
        heading = line.partition(" ")[2].rpartition(" ")[0]
        if ".py:" in heading:
            statuses[heading] = "failed"
        words = line.split()
        if words and words[0].startswith("test_") and words[-1] in SYMPY:
            statuses[words[0]] = SYMPY[words[-1]]
    return statuses


def django(log: str) -> Statuses:
    """What a test prints comes between its name and its `ok`, and the runner's banner may land there too."""
    statuses: Statuses = {}
    running = interrupted = None
    for before, line in pairwise(["", *map(str.strip, log.split("\n"))]):
        statuses.update(_django_line(line))
        if " ... " in line:
            running, _, output = line.partition(" ... ")
            interrupted = running if output.startswith("Testing against Django installed in ") else interrupted
        if running is not None and line.startswith("ok"):
            statuses[running] = "passed"
        if interrupted and line == "ok" and before.endswith(" silenced)."):
            statuses[interrupted], interrupted = "passed", None
    return statuses


def _django_line(line: str) -> Iterator[tuple[str, TestStatus]]:
    if DJANGO_VERSION_TEST in line:
        yield DJANGO_VERSION_TEST, "passed"
    for ending, status in DJANGO_ENDINGS.items():
        if line.endswith(ending):
            yield DJANGO_MIGRATION.sub("", line).removesuffix(ending), status
    if " ... skipped" in line:
        yield line.partition(" ... skipped")[0], "skipped"
    words = line.split()
    if len(words) > 1 and words[0] in DJANGO_HEADINGS:
        yield words[1], DJANGO_HEADINGS[words[0]]


READERS: dict[str, Parser] = {
    reader.__name__: reader
    for reader in (pytest, pytest_options, pytest_v2, pytest_spaced, django, matplotlib, pydantic, seaborn, sympy)
}
