"""A temporary database, for a record that grows with a task set and must not grow in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from megaflow.schemas.errors import MegaFlowError


@contextmanager
def scratch(schema: str) -> Iterator[sqlite3.Connection]:
    """SQLite holds 2 MB of it, and the rest in a file that goes when the process does, however it ends."""
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as connection:
            connection.executescript(f"PRAGMA journal_mode = OFF; {schema}")
            yield connection
    except sqlite3.OperationalError as error:
        raise MegaFlowError(f"cannot write a temporary file ({error}): set TMPDIR to a folder with room") from error
