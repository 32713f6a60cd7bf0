"""The log's file: its format, and transactions that never hold up the event loop for another process."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tenacity import AsyncRetrying, retry_if_exception, wait_random_exponential

from megaflow.schemas.errors import BadInput, Outage

T = TypeVar("T")

FORMAT = 1
LOCK_SECONDS = 10.0

TABLES = (
    "CREATE TABLE log (identity TEXT NOT NULL)",
    """CREATE TABLE partitions (
        id INTEGER PRIMARY KEY, topic TEXT NOT NULL, number INTEGER NOT NULL, retention REAL,
        start INTEGER NOT NULL DEFAULT 0, end INTEGER NOT NULL DEFAULT 0, UNIQUE (topic, number))""",
    """CREATE TABLE records (
        partition INTEGER NOT NULL, offset INTEGER NOT NULL, time REAL NOT NULL,
        key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (partition, offset))""",
    """CREATE TABLE members (
        seat INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,
        "group" TEXT NOT NULL, topic TEXT NOT NULL, seen REAL NOT NULL)""",
    """CREATE TABLE commits (
        "group" TEXT NOT NULL, topic TEXT NOT NULL, number INTEGER NOT NULL,
        offset INTEGER NOT NULL, note TEXT NOT NULL, PRIMARY KEY ("group", topic, number))""",
)


class Database:
    """Statements run on the event loop: each takes less time than a hand-over to a thread and back."""

    _connection: sqlite3.Connection

    def __init__(self, path: Path) -> None:
        self._path = path
        self._write_lock = asyncio.Lock()
        self._waiting = 0

    async def open(self) -> None:
        with self._explained():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._path, timeout=0, isolation_level=None)
        try:
            await self._in_order(self._prepare)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        with self._explained():
            return await _when_unlocked(lambda: query(self._connection))

    async def rows(self, statement: str, *parameters: object) -> list[Any]:
        return await self.read(lambda connection: connection.execute(statement, parameters).fetchall())

    async def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Apply all of `change` or none of it, after the changes that were asked for earlier."""
        return await self._in_order(lambda: self._transact(change))

    def flush(self) -> None:
        """Bring what is committed onto the disk. It blocks, so it has its own connection, for use in a thread."""
        # A flush that fails is made up for by the next, and a full disk is reported by the writes.
        existing = f"{self._path.absolute().as_uri()}?mode=rw"
        with suppress(sqlite3.Error), closing(sqlite3.connect(existing, uri=True, timeout=0)) as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    async def _in_order(self, work: Callable[[], T]) -> T:
        with self._explained():
            if not self._waiting:
                with _unless_locked():
                    return work()
            self._waiting += 1
            try:
                async with asyncio.timeout(LOCK_SECONDS), self._write_lock:
                    return await _when_unlocked(work)
            finally:
                self._waiting -= 1

    def _transact(self, change: Callable[[sqlite3.Connection], T]) -> T:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            return change(self._connection)

    def _prepare(self) -> None:
        new = self._is_new()
        self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.execute("PRAGMA synchronous = NORMAL")
        # SQLite's own checkpoint waits for the disk inside a commit, so it is only the backstop for `flush`.
        self._connection.execute("PRAGMA wal_autocheckpoint = 8000")
        if new:
            self._transact(self._lay_out)

    def _is_new(self) -> bool:
        version, tables = self._connection.execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        ).fetchone()
        if version > FORMAT:
            raise BadInput(f"{self._path} has log format {version}, and this MegaFlow reads {FORMAT}: upgrade it")
        if version < FORMAT and tables:
            raise BadInput(f"{self._path} is not a MegaFlow log: it is some other database")
        return not tables

    def _lay_out(self, connection: sqlite3.Connection) -> None:
        if not self._is_new():  # another process got there first
            return
        for table in TABLES:
            connection.execute(table)
        connection.execute("INSERT INTO log VALUES (?)", [secrets.token_hex(6)])
        connection.execute(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise Outage(f"another process has kept the log {self._path} locked for {LOCK_SECONDS:g} s") from error
        except (sqlite3.OperationalError, OSError) as error:
            raise Outage(f"cannot use the log {self._path}: {error}") from error
        except sqlite3.DatabaseError as error:
            if _code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                raise BadInput(f"{self._path} is not a MegaFlow log: {error}") from error
            raise


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_locked(error: BaseException) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


@contextmanager
def _unless_locked() -> Iterator[None]:
    """For a bare first try, because setting up a wait costs as much as the write itself."""
    try:
        yield
    except sqlite3.OperationalError as error:
        if not _is_locked(error):
            raise


async def _when_unlocked(work: Callable[[], T]) -> T:
    with _unless_locked():
        return work()

    async def again() -> T:
        return work()

    retrying = AsyncRetrying(retry=retry_if_exception(_is_locked), wait=wait_random_exponential(0.0005, max=0.01))
    async with asyncio.timeout(LOCK_SECONDS):
        return await retrying(again)
