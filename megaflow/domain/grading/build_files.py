"""Takes what concerns tests out of a patch's changes to a build file, and keeps the rest.

It goes by lines, section headings and indentation, which all these formats have in common.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import NamedTuple

from megaflow.schemas.toml import parse_toml

MAX_LINES = 5000
"""Comparing two files takes more than linear time."""

OF_TESTS = re.compile(r"(?<![A-Za-z])(?i:(py|c|g|unit|vi)?test|jest|mocha|junit|surefire)|(?<=[a-z])Test")
HEADING = re.compile(r"\[+[^\]=,]+\]+\s*([#;].*)?$")
WORD = re.compile(r"[\w./@-]+")
SOURCE_FILE = re.compile(r"[\w./-]+\.(c|cc|cpp|cxx|h|hh|hpp|o)")
CLOSER = re.compile(r"[)\]}]|</|end")
PARSERS: dict[str, Callable[[str], object]] = {".json": json.loads, ".toml": parse_toml}


class _Line(NamedTuple):
    text: str
    opener: int | None
    """The line whose block this one is in, or closes."""
    sets_up_tests: bool
    """It does, or the section or block that it is in does."""

    @property
    def test_words(self) -> set[str]:
        return {word for word in WORD.findall(self.text.partition("#")[0]) if OF_TESTS.search(word)}


def without_test_changes(path: str, before: bytes, after: bytes) -> bytes:
    old, new = (list(_lines(it.decode(errors="surrogateescape"))) for it in (before, after))
    if max(len(old), len(new)) > MAX_LINES:
        return before if _of_tests(old) != _of_tests(new) else after

    merged, dropped = [], set[int | None]()
    old_keys, new_keys = ([(it.text, it.sets_up_tests) for it in lines] for lines in (old, new))
    matcher = SequenceMatcher(None, old_keys, new_keys, autojunk=False)
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        were, are = old[old_start:old_end], new[start:end]
        if tag == "equal":
            merged += [it.text for it in are]
            continue
        differing = set[str]().union(*(it.test_words for it in were)) ^ set[str]().union(*(it.test_words for it in are))
        if not differing and _differ_in_sources_only(were, are):
            merged += [it.text for it in are]
            continue
        for number, line in enumerate(are, start):
            if line.sets_up_tests or line.test_words & differing or line.opener in dropped:
                dropped.add(number)
        kept = [line.text for number, line in enumerate(are, start) if number not in dropped]
        restored = [it.text for it in were if it.sets_up_tests or it.test_words & differing]
        if len(were) == len(are):
            pairs = enumerate(zip(were, are, strict=True), start)
            merged += [was.text if at in dropped or was.text in restored else now.text for at, (was, now) in pairs]
        else:
            merged += [it.text for it in were] if are and not kept else kept + restored

    text = "\n".join(merged)
    try:
        PARSERS.get(PurePosixPath(path).suffix, str)(text)
    except (ValueError, RecursionError):
        return before
    return text.encode(errors="surrogateescape")


def _differ_in_sources_only(were: Sequence[_Line], are: Sequence[_Line]) -> bool:
    """A test program has to be linked with a fix's new source file."""
    old, new = ([word for it in lines for word in it.text.split() if word != "\\"] for lines in (were, are))
    old_rest, new_rest = ([word for word in words if not SOURCE_FILE.fullmatch(word)] for words in (old, new))
    return old != new and old_rest == new_rest


def _of_tests(lines: Sequence[_Line]) -> list[str]:
    return [it.text for it in lines if it.sets_up_tests or it.test_words]


def _lines(text: str) -> Iterator[_Line]:
    is_test_section = False
    blocks: list[tuple[int, int, bool]] = []
    for number, line in enumerate(text.split("\n")):
        content = line.strip()
        if not content or content.startswith(("#", "//")):
            yield _Line(line, None, sets_up_tests=False)
            continue
        if HEADING.match(content):
            is_test_section = bool(OF_TESTS.search(content))
        depth = len(line) - len(line.lstrip()) + bool(CLOSER.match(content))
        while blocks and blocks[-1][0] >= depth:
            blocks.pop()
        _, opener, is_in_test_block = blocks[-1] if blocks else (0, None, False)
        key = WORD.search(content)
        # A file's name is no key: it may stand in a list beside the sources.
        has_test_key = bool(key and "/" not in key[0] and OF_TESTS.search(key[0]))
        blocks.append((depth, number, is_in_test_block or has_test_key))
        yield _Line(line, opener, is_test_section or is_in_test_block or has_test_key)
