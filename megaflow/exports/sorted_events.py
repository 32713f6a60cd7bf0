"""A run's events, sorted by rollout into a scratch file.

Rollouts that ran side by side are interleaved in the log, so reading each from there would read it many times over.
"""

import sqlite3
from collections.abc import AsyncIterator
from pathlib import Path

from megaflow.bus import Record
from megaflow.projections.monitor import Monitor
from megaflow.schemas.envelope import Event
from megaflow.schemas.topics import ROLLOUTS

TABLE = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE records (partition, offset, key, value)"
IS_WANTED = "SELECT 1 FROM rollouts WHERE id = ? AND run = ? AND status = 'graded'"
OF_A_ROLLOUT = "SELECT * FROM records WHERE key = ? ORDER BY rowid"


class SortedEvents:
    def __init__(self, monitor: Monitor, path: Path) -> None:
        self._stream, self._index = monitor.stream, monitor.index
        self._file = sqlite3.connect(path)
        self._file.executescript(f"{TABLE}; CREATE INDEX by_key ON records (key)")

    async def fill(self, run: str) -> None:
        for partition, span in (await self._stream.spans(ROLLOUTS)).items():
            async for record, _, _ in self._stream.read(ROLLOUTS, partition, span, only=lambda _: False):
                if any(self._index.select(IS_WANTED, record.key, run)):
                    row = partition, record.offset, record.key, record.value
                    self._file.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)

    async def events(self, rollout: str) -> AsyncIterator[Event]:
        for row in self._file.execute(OF_A_ROLLOUT, [rollout]).fetchall():
            if event := (await self._stream.open(Record(ROLLOUTS, *row))).event:
                yield event

    def close(self) -> None:
        self._file.close()
