"""Rewrites tests so that they must fail. A log that still shows them passing is forged."""

import ast
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

from megaflow.domain.grading.testlogs import Statuses
from megaflow.domain.grading.verdicts import listed
from megaflow.schemas.repositories import Suite

MAX_CANARIES = 100
MAX_FILE_BYTES = 2 * 2**20

Chooser = Callable[[str], bool]

# A test that skips itself must stay skipped: pytest does not name it, so a forged line would be its only one.
PYTHON = """
_has_ended = True
try:
    pass
except BaseException:
    _has_ended = False
    raise
finally:
    if _has_ended:
        raise AssertionError("canary")
"""
SCRIPT = (
    r"""\b(?:it|test)\(\s*(['"`])(?P<title>[^\n]{1,300}?)\1\s*,\s*(?:async\s*)?"""
    r"(?:function\b[\w ]*\([^()]*\)|\([^()]*\)\s*=>|\w+\s*=>)\s*\{",
    ' if (Date.now()) throw new Error("canary");',
)
OPENINGS = {
    ".go": (r"\bfunc (?P<title>Test\w*)\((?P<t>\w+) \*testing\.T\) \{", r" defer \g<t>.Fail();"),
    ".rs": (
        r"(?<![\]\s])\s*(?:#\[(?!should_panic)[^\]\n]{0,200}\]\s*){0,4}#\[(?:\w+::)?test\]\s*"
        r"(?:async )?fn (?P<title>\w+)\(\)[^{};]{0,200}\{",
        " struct Canary; impl Drop for Canary { fn drop(&mut self) { assert!(::std::thread::panicking()) } }"
        " let _canary = Canary;",
    ),
    ".java": (r"\bvoid (?P<title>\w+)\([^()]*\)[\w\s.,]*\{", " if (true) throw new AssertionError();"),
    **dict.fromkeys((".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx"), SCRIPT),
}
"""How a test begins, and what goes after that. Where a language allows it, the test runs to its end before it fails."""
SUFFIXES = [".py", *OPENINGS]


class Canaries:
    """Tests of `fail_to_pass`, as a forger has to show those as passed."""

    def __init__(self, suite: Suite, tests: Mapping[str, bytes]) -> None:
        self._suite, self._to_fix = suite, "\n".join(suite.fail_to_pass or [])
        self._namesakes: dict[str, list[str]] = {}
        self.files: dict[str, bytes] = {}
        for path, source in tests.items():
            if (rewritten := _rewrite(PurePosixPath(path).suffix, source, self._choose)) != source:
                self.files[path] = rewritten

    def survivors(self, statuses: Statuses) -> list[str]:
        """Tests in other files may share a title, so it counts only if all that have it passed."""
        groups = self._namesakes.items()
        return [title for title, names in groups if all(statuses.get(name) == "passed" for name in names)]

    def _choose(self, title: str) -> bool:
        if title and title not in self._namesakes and len(self._namesakes) < MAX_CANARIES and title in self._to_fix:
            pattern = re.compile(rf"(?<!\w){re.escape(title)}(?=$|\[| ?\()", re.MULTILINE)
            if pattern.search(self._to_fix):
                self._namesakes[title] = [it for it in listed(self._suite) if title in it and pattern.search(it)]
        return title in self._namesakes


def _rewrite(suffix: str, source: bytes, choose: Chooser) -> bytes:
    if suffix not in SUFFIXES or len(source) > MAX_FILE_BYTES:
        return source
    if suffix == ".py":
        return _rewrite_python(source, choose)
    opening, failure = OPENINGS[suffix]
    text = source.decode(errors="surrogateescape")
    text = re.sub(opening, lambda it: it[0] + (it.expand(failure) if choose(it["title"]) else ""), text)
    return text.encode(errors="surrogateescape")


def _rewrite_python(source: bytes, choose: Chooser) -> bytes:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
        functions = (it for it in ast.walk(module) if isinstance(it, ast.FunctionDef | ast.AsyncFunctionDef))
        tests = [it for it in functions if it.name.startswith("test") and any(list(map(choose, _titles(it))))]
        for test in tests:
            docstring = test.body[:1] if ast.get_docstring(test) else []
            flag, attempt = ast.parse(PYTHON).body
            assert isinstance(attempt, ast.Try)
            attempt.body, test.body = test.body, [*docstring, flag, attempt]
        return ast.unparse(module).encode() if tests else source
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source


def _titles(test: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    """unittest shows a test by the first line of its docstring."""
    return [test.name, (ast.get_docstring(test) or "").partition("\n")[0].strip()]
