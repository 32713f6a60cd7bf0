"""The logs of the test runners in SWE-bench Multilingual."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from megaflow.domain.grading.testlogs import Parser, Statuses

MAX_LINE = 2000
"""The agent's code writes the log, and some patterns take time with the square of a line's length."""
DURATION = r"(?:\s\(\d+\s*m?s\))?"


def _lines(log: str) -> Iterator[str]:
    return (line for line in log.split("\n") if len(line) <= MAX_LINE)


def _by_line(pattern: str, passed: str, failed: str, skipped: str = "") -> Parser:
    """The pattern has the groups `name` and `mark`. Each status lists its marks, with `|` between."""
    listed: Statuses = {passed: "passed", failed: "failed", skipped: "skipped"}
    marks = {mark: status for group, status in listed.items() for mark in group.split("|")}
    compiled = re.compile(pattern)

    def read(log: str) -> Statuses:
        found = (compiled.match(line.strip()) for line in _lines(log))
        return {match["name"]: marks[match["mark"]] for match in found if match and match["mark"] in marks}

    return read


def redis(log: str) -> Statuses:
    """A failure ends with the file that it is in."""
    read = _by_line(rf"\[(?P<mark>\w+)\]:\s(?P<name>.+?){DURATION}$", "ok", "err", "skip|ignore")
    return {
        re.sub(r"\s++in\s++\S+$", "", name) if status == "failed" else name: status
        for name, status in read(log).items()
    }


def doctest(log: str) -> Statuses:
    report, end, _ = log[max(log.find("<doctest"), 0) :].partition("</doctest>")
    try:
        root = ElementTree.fromstring(report + end) if report.startswith("<doctest") else ElementTree.Element("none")
    except ElementTree.ParseError:
        return {}
    return {
        f"{case.get('name')} > {part.get('name')}": (
            "passed" if all(check.get("success") == "true" for check in part.iter("Expression")) else "failed"
        )
        for case in root.iter("TestCase")
        for part in case.iter("SubCase")
    }


def maven(log: str) -> Statuses:
    """Each test has a command of its own, which the script's trace shows."""
    names = [found[-1] for line in _lines(log) if (found := re.findall(r"-Dtest=(\S+)", line))]
    ends = [match[1] for line in _lines(log) if (match := re.search(r"BUILD (SUCCESS|FAILURE)$", line.strip()))]
    return {name: "passed" if end == "SUCCESS" else "failed" for name, end in zip(names, ends, strict=False)}


def gradle_custom(log: str) -> Statuses:
    """Other output may push a test's status to a later line."""
    statuses: Statuses = {}
    waiting = None
    for line in map(str.strip, _lines(log)):
        if re.fullmatch(r"[^>]\S*\s+>\s+\S+", line) and not line.endswith((" PASSED", " FAILED")):
            waiting = line
        elif match := re.fullmatch(r"(?:([^>].+)\s)?(PASSED|FAILED)", line):
            if name := match[1] or waiting:
                statuses[name] = "passed" if match[2] == "PASSED" else "failed"
            waiting = None
    return statuses


def phpunit(log: str) -> Statuses:
    marks: Statuses = {"✔": "passed", "✘": "failed", "↩": "skipped"}
    statuses: Statuses = {}
    suite = None
    for line in _lines(log):
        if heading := re.fullmatch(r"(\w.+) \(.+\)", line):
            suite = heading[1]
        elif (mark := line.lstrip()[:1]) in marks:
            statuses[f"{suite} > {line.lstrip()[1:].lstrip()}"] = marks[mark]
    return statuses


def karma(log: str) -> Statuses:
    """A heading that is deeper than the last opens a suite, and one that is shallower closes one."""
    statuses: Statuses = {}
    suites: list[str] = []
    depth = 0
    report = log.partition("\nSUMMARY:")[0].partition("Starting browser")[2].partition("\n")[2]
    for line in _lines(report):
        if test := re.match(r"\s*([✔✖])\s(.*)", line):
            statuses[" > ".join([*suites, test[2]])] = "passed" if test[1] == "✔" else "failed"
        elif (indent := len(line) - len(line.lstrip())) > 1 and indent != depth:
            suites = [*suites, line.lstrip()] if indent > depth else suites[:-1]
            depth = indent
    return statuses


READERS: dict[str, Parser] = {
    **{reader.__name__: reader for reader in (doctest, gradle_custom, karma, maven, phpunit, redis)},
    "ant": _by_line(r"\[junit\]\s+\[(?P<mark>\w+)\]\s+(?P<name>.*)", "PASS", "FAIL|ERR"),
    "cargo": _by_line(r"test\s+(?P<name>\S+)\s+\.{3}\s+(?P<mark>\w+)$", "ok", "FAILED"),
    "cucumber": _by_line(r"(?P<name>.*) \.+(?P<mark>[.F])", ".", "F"),
    "googletest": _by_line(r"(?=.*\)$).*\[\s*(?P<mark>OK|FAILED)\s*\]\s(?P<name>.*)\s\(.*\)$", "OK", "FAILED"),
    "gotest": _by_line(r"--- (?P<mark>\w+): (?P<name>.+) \(.+\)$", "PASS", "FAIL", "SKIP"),
    "jest": _by_line(rf"(?P<mark>.)\s++(?P<name>.*?\S)\s*?{DURATION}$", "✓", "✕", "○"),
    "jest_json": _by_line(r"\[(?P<mark>\w+)\]\s(?P<name>.+)", "PASSED", "FAILED"),
    "jq": _by_line(r"(?P<mark>\w+):\s(?P<name>.+)", "PASS", "FAIL"),
    "micropython_test": _by_line(r"(?P<mark>\w+)\s+(?P<name>.+)", "pass", "FAIL", "skip"),
    "minitest": _by_line(r"(?P<name>.+)\. [^=]*+=.*(?P<mark>[.FE])", ".", "F|E"),
    "rspec_transformed_json": _by_line(r"(?P<name>.+) - (?P<mark>passed|failed)", "passed", "failed"),
    "ruby_unit": _by_line(r"(?:test: )?(?P<name>.+):\s+(?P<mark>\.|[EFO]\b)", ".", "E|F", "O"),
    "tap": _by_line(r"(?P<mark>ok|not ok) \d+ (?P<name>.+)", "ok", "not ok"),
    "vitest": _by_line(r"(?P<mark>.)\s(?P<name>.+?)(?:\s(?:\d+\s*m?s?|\[skipped\]))?$", "✓", "\u00d7", "↓"),
}
