"""Streams the values of a JSON Lines file or of one JSON array, each with the line on which it starts."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

from megaflow.schemas.errors import BadInput

MAX_ROW_CHARACTERS = 16 * 2**20
CHUNK = 2**16

DECODER = json.JSONDecoder(parse_constant=lambda _: None)
"""An empty cell is NaN in pandas, and Python writes it so."""


def read(path: Path) -> Iterator[tuple[int, object]]:
    with path.open("rb") as file:
        yield from stream(file, str(path))


def stream(binary: IO[bytes], name: str) -> Iterator[tuple[int, object]]:
    """Content tells the two apart, because `Dataset.to_json` writes JSON Lines whatever the file's name."""
    try:
        with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
            cursor = _FilePosition(file, name)
            if cursor.skip("["):
                yield from _array(cursor)
            else:
                while cursor.peek():
                    yield cursor.value()
    except UnicodeDecodeError as error:
        raise BadInput(f"{name}: not UTF-8 text; save it as UTF-8") from error


def _array(cursor: "_FilePosition") -> Iterator[tuple[int, object]]:
    while not cursor.skip("]"):
        yield cursor.value()
        if not cursor.skip(",") and cursor.peek() != "]":
            raise cursor.error("broken JSON: expected ',' or ']' after a row")
    if cursor.peek():
        raise cursor.error("broken JSON: text follows the end of the array")


class _FilePosition:
    """A place in a file, with little more than one row of it in memory."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._ahead = ""
        self._line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            # Files joined with `cat` have byte order marks in the middle.
            self._advance(len(self._ahead) - len(self._ahead.lstrip(" \t\n\ufeff")))
            if self._ahead or not self._read_more():
                return self._ahead[:1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._advance(int(found))
        return found

    def value(self) -> tuple[int, object]:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = DECODER.raw_decode(self._ahead)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend an error on a line that is complete.
                if "\n" in self._ahead[error.pos :] or not self._read_more():
                    raise self.error(self._describe(error)) from error
            except (RecursionError, ValueError) as error:
                raise self.error(f"broken JSON: {error}") from error
            else:
                self._advance(end)
                return line, value

    def error(self, cause: str) -> BadInput:
        return BadInput(f"{self._name}:{self._line}: {cause}")

    def _describe(self, error: json.JSONDecodeError) -> str:
        place = f"column {error.colno}" if error.lineno == 1 else f"line {self._line + error.lineno - 1}"
        return f"broken JSON: {error.msg.removesuffix(' at')} at {place}"

    def _advance(self, count: int) -> None:
        self._line += self._ahead.count("\n", 0, count)
        self._ahead = self._ahead[count:]

    def _read_more(self) -> bool:
        room = MAX_ROW_CHARACTERS - len(self._ahead)
        if room <= 0:
            raise self.error(f"the row is broken, or over the limit of {MAX_ROW_CHARACTERS >> 20} MiB")
        more = self._file.read(min(room, max(CHUNK, len(self._ahead))))
        self._ahead += more
        return bool(more)
