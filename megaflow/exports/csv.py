"""A row for each rollout, for a spreadsheet."""

import csv
import re
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from megaflow.exports import Format
from megaflow.exports.candidates import ENDED, Candidate
from megaflow.schemas.text import CONTROLS, ESCAPES

FIELDS = ("run", "task", "group", "sample", "retry", "status", "reward", "stop_reason", "cause", "steps")
TIMES = ("requested", "started", "ended")

FORMULA = re.compile(r"[\t\n]|\s*[=+@-]")


class CsvFormat(Format[list[object]]):
    statuses = (*ENDED, "waiting", "running")

    async def open(self, path: Path, stack: ExitStack) -> None:
        self._writer = csv.writer(stack.enter_context(path.open("w", encoding="utf-8", newline="")))
        self._writer.writerow(["rollout_id", *FIELDS, "cost", *TIMES, "error", "grading"])

    async def read(self, candidate: Candidate) -> list[object]:
        entry = candidate.entry
        times = [_time(getattr(entry, name)) for name in TIMES]
        cost = entry.cost or None  # What has no price did not cost 0.
        return [entry.id, *(getattr(entry, name) for name in FIELDS), cost, *times, entry.error, entry.grading]

    def write(self, piece: list[object]) -> None:
        self._writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in piece])


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _as_text(cell: str) -> str:
    """Escapes go first, since one could hide the start of a formula."""
    text = CONTROLS.sub("", ESCAPES.sub("", re.sub(r"\r\n?", "\n", cell)))
    return f"'{text}" if FORMULA.match(text) else text
