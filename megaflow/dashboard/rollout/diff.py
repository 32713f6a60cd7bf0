"""A patch as files and numbered lines."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_LINES = 2000
MAX_BYTES = 200_000
HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")


class DiffLine(NamedTuple):
    kind: str
    """`added`, `removed`, `kept`, `hunk` or `note`."""
    text: str
    old: int | None = None
    new: int | None = None


@dataclass
class File:
    path: str
    lines: list[DiffLine] = field(default_factory=list)

    def count(self, kind: str) -> int:
        return sum(line.kind == kind for line in self.lines)


class Diff(NamedTuple):
    files: list[File]
    is_cut: bool
    size: int


def diff_of(patch: bytes) -> Diff:
    """A hunk is as long as its heading says, so a removed `-- comment` does not pass for a file's name."""
    lines = patch[:MAX_BYTES].decode(errors="replace").removesuffix("\n").split("\n") if patch else []
    files: list[File] = []
    old = new = old_end = new_end = 0
    for text in lines[:MAX_LINES]:
        sign = text[:1]
        if (old < old_end or new < new_end) and sign in "+- ":
            kind = {"+": "added", "-": "removed"}.get(sign, "kept")
            files[-1].lines.append(DiffLine(kind, text, None if sign == "+" else old, None if sign == "-" else new))
            old, new = old + (sign != "+"), new + (sign != "-")
        elif files and (hunk := HUNK.match(text)):
            old, new = int(hunk[1]), int(hunk[3])
            old_end, new_end = old + int(hunk[2] or 1), new + int(hunk[4] or 1)
            files[-1].lines.append(DiffLine("hunk", text))
        else:
            _read_heading(text, files)
    return Diff(files, len(patch) > MAX_BYTES or len(lines) > MAX_LINES, len(patch))


def _read_heading(text: str, files: list[File]) -> None:
    if text.startswith("diff --git "):
        files.append(File(text.rpartition(" b/")[2]))
        return
    if not files or (text.startswith("--- ") and files[-1].count("hunk")):
        files.append(File(""))
    if not text.startswith(("--- ", "+++ ", "index ")):
        files[-1].lines.append(DiffLine("note", text))
    elif not text.startswith("index ") and (path := text[4:].partition("\t")[0]) != "/dev/null":
        files[-1].path = re.sub(r"^[ab]/", "", path)
