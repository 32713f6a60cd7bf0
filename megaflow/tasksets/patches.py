"""What the repository task sets share: their sandbox, patches, the files that they touch, and lists of tests."""

import codecs
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from megaflow.schemas.tasks import Environment, Solution
from megaflow.tasksets.bundles import Bundler

HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
HEADERS = {
    "--- ": ("old", "a/"),
    "+++ ": ("new", "b/"),
    "rename from ": ("old", ""),
    "rename to ": ("new", ""),
    "copy to ": ("new", ""),
}

SOLVE_SCRIPT = """\
#!/bin/bash
cd {path} || exit
git apply --whitespace=nowarn {flag}/solution/fix.patch || patch --batch --fuzz=5 -p1 {direction} -i /solution/fix.patch
"""


@dataclass
class Change:
    """One file's names, from the repository's root."""

    old: str | None = None
    """None for a file that the patch creates."""
    new: str | None = None
    """None for one that it deletes."""


@lru_cache(maxsize=2)  # A row's fix and its test patch are each asked about several times.
def changes(patch: str) -> Sequence[Change]:
    found = []
    for section in _sections(patch):
        name = _unchanged_name(section[0])
        change = Change(name, name)
        for line in section:
            for start, (side, prefix) in HEADERS.items():
                if line.startswith(start):
                    setattr(change, side, _name(line.removeprefix(start), prefix))
        if any(line.startswith(("new file mode", "copy from ")) for line in section):
            change.old = None
        if any(line.startswith("deleted file mode") for line in section):
            change.new = None
        if change.old or change.new:
            found.append(change)
    return found


def touched(patch: str) -> list[str]:
    """Each file that it creates, changes or deletes, and both names of one that it renames."""
    return list(dict.fromkeys(name for change in changes(patch) for name in (change.old, change.new) if name))


def solution(patch: str, path: str, bundler: Bundler, *, reverse: bool = False) -> Solution:
    """Applies the patch to the repository at `path`, or undoes it."""
    flag, direction = ("--reverse ", "--reverse") if reverse else ("", "--forward")
    script = SOLVE_SCRIPT.format(path=shlex.quote(path), flag=flag, direction=direction)
    return Solution(files=bundler.bundle_text({"solve.sh": script, "fix.patch": patch}))


def environment(image: str, path: str, setup: str | None = None, *, reads_bashrc: bool = True) -> Environment:
    """Most sets' images activate their Python environment in /root/.bashrc."""
    variables = {"BASH_ENV": "/root/.bashrc"} if reads_bashrc else {}
    return Environment(
        image=image, workdir=path, setup=setup, variables=variables, cpus=4, memory_mb=8192, processes=8192
    )


def _sections(patch: str) -> list[list[str]]:
    """The header lines of each file. Those of a plain diff start at `---`."""
    sections: list[list[str]] = []
    for line in _outside_hunks(patch):
        is_open = bool(sections) and not any(seen.startswith("+++ ") for seen in sections[-1][-1:])
        if line.startswith("diff --git ") or (line.startswith("--- ") and not is_open):
            sections.append([line])
        elif is_open:
            sections[-1].append(line)
    return sections


def _outside_hunks(patch: str) -> Iterator[str]:
    """Lines are counted, because a removed line that starts with `-- ` looks like a header."""
    old = new = 0
    for line in patch.split("\n"):
        line = line.removesuffix("\r")
        if (old > 0 or new > 0) and line[:1] in ("", " ", "-", "+", "\\"):
            old -= line[:1] in ("", " ", "-")
            new -= line[:1] in ("", " ", "+")
        elif hunk := HUNK.match(line):
            old, new = (int(count or 1) for count in hunk.groups())
        else:
            old = new = 0
            yield line


def _unchanged_name(header: str) -> str | None:
    """Names may hold spaces, so the header can be split only when its two names are the same."""
    names = header.removeprefix("diff --git ")
    return None if names == header else _name(names[: len(names) // 2], "a/")


def _name(text: str, prefix: str) -> str | None:
    text = text.partition("\t")[0]
    if text.startswith('"'):
        text = codecs.escape_decode(text[1:].removesuffix('"').encode())[0].decode(errors="replace")
    return None if text == "/dev/null" else text.removeprefix(prefix)


def _check_patch(patch: str) -> str:
    if not patch.strip():
        return ""
    if not changes(patch):
        raise ValueError("must be a unified diff")
    return patch if patch.endswith("\n") else f"{patch}\n"


def from_json(cell: object) -> object:
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise ValueError("is text, and not JSON") from None


Unicode = Annotated[str, Field(min_length=0)]
"""With a constraint, pydantic refuses the lone surrogates that JSON can spell and UTF-8 cannot."""
Patch = Annotated[Unicode, AfterValidator(_check_patch)]
"""A unified diff with the last line break that git needs, or nothing."""
TestNames = Annotated[list[Unicode], BeforeValidator(from_json)]
