"""The index's file, which is thrown away when it is damaged."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import resources
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from megaflow.projections.index import RolloutIndex
from megaflow.projections.indexer import Indexer
from megaflow.schemas.errors import MegaFlowError

TABLES = resources.files(__package__).joinpath("index.sql").read_text()
VERSION = f"{zlib.crc32(TABLES.encode()):08x}"
PATIENCE = 60.0
DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def open_index(folder: Path, identity: str) -> Iterator[tuple[RolloutIndex, Indexer]]:
    """Each has a connection of its own, so that a question never waits for a batch."""
    path = folder / f"{identity}-{VERSION}.sqlite"
    try:
        with ExitStack() as stack:
            indexer = stack.enter_context(closing(Indexer(_create(path))))
            yield RolloutIndex(stack.enter_context(closing(sqlite3.connect(path, PATIENCE)))), indexer
    except* sqlite3.DatabaseError as errors:
        if errors.subgroup(lambda error: _code(error) in DAMAGED):
            _delete(path)
            raise MegaFlowError(f"the index {path} was damaged and has been deleted: try again") from errors
        raise MegaFlowError(f"cannot use the index {path}: {errors.exceptions[0]}") from errors


def delete_index(folder: Path, identity: str) -> None:
    for path in folder.glob(f"{identity}-*.sqlite"):
        _delete(path)


def _code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


@retry(  # SQLite does not wait for another process that is turning WAL on.
    retry=retry_if_exception(lambda error: _code(error) in (sqlite3.SQLITE_BUSY, *DAMAGED)),
    wait=wait_random(0, 0.1),
    stop=stop_after_delay(PATIENCE),
    reraise=True,
)
def _create(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, PATIENCE, isolation_level=None, check_same_thread=False)
    try:
        connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {TABLES}")
    except sqlite3.Error as error:
        connection.close()
        if _code(error) in DAMAGED:
            _delete(path)
        raise
    return connection


def _delete(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
