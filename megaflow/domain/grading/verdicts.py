"""What a test log says of a suite's tests."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import islice

from megaflow.domain.grading.testlogs import Parser, Statuses, parser
from megaflow.domain.grading.testlogs.swebench.python import PYTEST
from megaflow.schemas.repositories import Repository, Suite, TestStatus

MAX_REPORTED = 200
WORST_LAST: list[TestStatus] = ["passed", "xfail", "skipped", "failed", "error"]
COLOURS = re.compile(r"\x1b\[[0-9;?]{0,64}[A-Za-z]|\x1b\(B")
PYTEST_PROGRESS = re.compile(rf" ({'|'.join(PYTEST)})(?= \(| +\[|$)")


def text_of(log: bytes) -> str:
    """The harnesses read their logs in text mode, where a carriage return ends a line."""
    return log.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def between_markers(suite: Suite, log: str) -> str:
    """No marker in the midst of the tests ends them."""
    return log.partition(suite.markers[0])[2].rpartition(suite.markers[1])[0] if suite.markers else log


def read_officially(suite: Suite, log: str, *, is_exact: bool = True) -> Statuses:
    """Unless `is_exact`, it also finds the tests that the harness's reader misses."""
    parse = parser(suite.parser) if is_exact else _thorough_parser(suite)
    if not suite.markers:
        return parse(log)
    start, end = suite.markers
    if start not in log or end not in log:
        return {}
    return parse(log.split(start)[1].split(end)[0]) or parse(log)


def read_strictly(suite: Suite, log: str) -> Statuses:
    """No line overrules one that says that a test did not pass."""
    parse, log = _thorough_parser(suite), between_markers(suite, log)
    statuses = parse(log)
    for line in dict.fromkeys(log.split("\n")):
        for name, status in (parse(line) | _heading(line)).items():
            if name in statuses:
                statuses[name] = max(status, statuses[name], key=WORST_LAST.index)
    return statuses


def _thorough_parser(suite: Suite) -> Parser:
    """Many readers are blind to a log in colour, and those of pytest's end a test's name at its first space."""
    parse, names = parser(suite.parser), set(listed(suite))

    def read(log: str) -> Statuses:
        plain = COLOURS.sub("", log)
        # A list that was made from a log in colour may have its codes in the names.
        coloured = {name: it for name, it in parse(log).items() if name in names} if plain != log else {}
        return dict(_pytest_results(plain, names)) | coloured | parse(plain)

    return read


def _pytest_results(log: str, names: Container[str]) -> Iterator[tuple[str, TestStatus]]:
    for line in log.split("\n"):
        word, _, rest = line.partition(" ")
        if word in PYTEST:  # The summary, where a message may follow the name.
            ends = [len(rest), *(dash.start() for dash in islice(re.finditer(" - ", rest), 20))]
            yield from ((rest[:end], PYTEST[word]) for end in ends if rest[:end] in names)
        elif "::" in word and (found := PYTEST_PROGRESS.search(line)) and line[: found.start()] in names:
            yield line[: found.start()], PYTEST[found[1]]


def _heading(line: str) -> Statuses:
    """unittest heads each failure with the test's whole name, of which the harnesses read one word."""
    word, _, name = line.partition(": ")
    return {name: "failed"} if word in ("FAIL", "ERROR") else {}


def listed(suite: Suite) -> list[str]:
    return [*(suite.fail_to_pass or []), *(suite.pass_to_pass or [])]


def has_results(suite: Suite, statuses: Statuses, repository: Repository | None) -> bool:
    """A log that names no listed test may come from a broken image, unless no sound run is known to name one."""
    is_known = suite.pass_to_pass or (repository and repository.fix_files)
    return any(name in statuses for name in listed(suite)) if is_known else bool(statuses)


def unmet(suite: Suite, statuses: Statuses) -> list[str]:
    unfixed = [name for name in suite.fail_to_pass or [] if statuses.get(name) not in suite.fixed]
    return unfixed + [name for name in suite.pass_to_pass or [] if statuses.get(name) not in suite.kept]


def not_passed(suite: Suite, statuses: Statuses) -> Statuses:
    found = ((name, statuses[name]) for name in listed(suite) if statuses.get(name, "passed") != "passed")
    return dict(islice(found, MAX_REPORTED))


def some(names: Iterable[str], shown: int = 5) -> str:
    every = list(names)
    more = f" and {len(every) - shown} more" if len(every) > shown else ""
    return ", ".join(name[:200] for name in every[:shown]) + more


def shortfall(names: list[str], statuses: Statuses) -> str:
    return "these tests did not pass: " + some(f"{name[:150]} ({statuses.get(name, 'not run')})" for name in names)
