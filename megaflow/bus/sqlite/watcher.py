"""Wakes the readers of a partition or a group when this process, or another, has changed it."""

import asyncio
import time
from contextlib import suppress

from megaflow.bus.sqlite.database import Database
from megaflow.schemas.errors import MegaFlowError

BUSY_POLL_SECONDS = 0.001
IDLE_POLL_SECONDS = 0.05

Subject = tuple[str, int | str]
"""A topic, with one of its partitions or one of its groups."""

MARKS = """
    SELECT topic, number, end FROM partitions
    UNION ALL SELECT topic, "group", group_concat(seat) FROM members GROUP BY topic, "group"
"""


class Watcher:
    def __init__(self, database: Database, expects_answers: bool) -> None:
        """Without `expects_answers`, all workers are in this process, and another writes only to cancel or the like."""
        self._database = database
        self._expects_answers = expects_answers
        self._changes: dict[Subject, asyncio.Event] = {}
        self._marks: dict[Subject, object] = {}
        self._version = None
        self._last_change = time.monotonic()
        self._changed_lately = asyncio.Event()

    def next_change(self, subject: Subject) -> asyncio.Event:
        """Take this before reading, so that no change slips in between the read and the wait."""
        if subject not in self._changes:
            self._changes[subject] = asyncio.Event()
        return self._changes[subject]

    def announce(self, subject: Subject) -> None:
        self._last_change = time.monotonic()
        self._changed_lately.set()
        if change := self._changes.pop(subject, None):
            change.set()

    async def run(self) -> None:
        while True:
            await (self._wait_to_poll() if self._expects_answers else asyncio.sleep(IDLE_POLL_SECONDS))
            with suppress(MegaFlowError):  # the readers and writers report it
                await self._poll()

    async def _wait_to_poll(self) -> None:
        """Look less often the longer it has been quiet, but hurry after a write of ours: an answer may follow."""
        await asyncio.sleep(BUSY_POLL_SECONDS)
        quiet = time.monotonic() - self._last_change
        if quiet > 20 * BUSY_POLL_SECONDS:
            self._changed_lately.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(quiet / 20, IDLE_POLL_SECONDS)):
                    await self._changed_lately.wait()

    async def _poll(self) -> None:
        [(version,)] = await self._database.rows("PRAGMA data_version")
        if version == self._version:
            return

        marks = {(topic, part): mark for topic, part, mark in await self._database.rows(MARKS)}
        for subject in marks.keys() | self._marks.keys():
            if marks.get(subject) != self._marks.get(subject):
                self.announce(subject)
        self._version, self._marks = version, marks
