"""A sandbox's checkpoints on its host: captured between its commands, then stored and announced in the background."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import structlog

from megaflow.bus.backoff import persist
from megaflow.consumers.cancelling import cancel_and_forget
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.checkpoints.recorder import Captured, Recorder
from megaflow.schemas import events as e

T = TypeVar("T")

CAPTURE_SECONDS = 120.0
"""Well within what an agent worker allows a host, so that no number of files can make the host look silent."""
MOST_UNSTORED = 4
STALL_SECONDS = 10.0
"""How long a step waits for the blob store to catch up. Later steps do not wait until it has."""
LINGER_SECONDS = 0.05
"""Quick units that change nothing share one event."""
MOST_REASON = 500

log = structlog.get_logger()


@dataclass(slots=True)
class Report:
    """On a row of units."""

    first: int
    last: int
    captured: Captured | None = None
    problem: str | None = None


class Recording:
    """Nothing that goes wrong here ends the sandbox: its units are only reported as skipped."""

    def __init__(
        self, recorder: Recorder, sandbox: int, done: int, post: Callable[[e.Payload], Awaitable[object]]
    ) -> None:
        self._recorder, self._sandbox, self._done, self._post = recorder, sandbox, done, post
        self._reports: deque[Report] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._room = asyncio.Semaphore(MOST_UNSTORED)
        self._is_stalled = False
        self._is_wanted = asyncio.Event()
        self._obstacle: str | None = None
        """Why this sandbox gets no more checkpoints."""
        self._failure: str | None = None
        """Why one could not be stored."""

    async def begin(self, notes: Mapping[str, str]) -> None:
        try:
            await self._attempt(self._recorder.begin(notes))
        except NoCheckpoint as problem:
            self._obstacle = str(problem)

    async def capture(self) -> None:
        """Call it after each unit of work has been answered, and before the next begins."""
        self._done += 1
        report = Report(self._done, self._done)
        try:
            report.captured = await self._capture()
        except NoCheckpoint as problem:
            report.problem = str(problem)[:MOST_REASON] or "it failed"

        last = self._reports[-1] if self._reports else None
        if last and not report.captured and bool(last.problem) == bool(report.problem):
            last.last = report.last
        else:
            self._reports.append(report)
        if report.captured:
            self._is_wanted.set()
        if not self._sender:
            self._sender = asyncio.create_task(self._send_all())

    async def flush(self, seconds: float) -> None:
        """Wait for all that was captured to be in the log, but no longer than that."""
        if self._sender:
            self._is_wanted.set()
            await asyncio.wait([self._sender], timeout=seconds)

    def stop(self) -> None:
        if self._sender:
            cancel_and_forget(self._sender)

    async def _capture(self) -> Captured | None:
        if self._obstacle:
            raise NoCheckpoint(self._obstacle)
        await self._take_room()
        captured = None
        try:
            captured = await self._attempt(self._recorder.capture())
        finally:
            if not captured:
                self._room.release()
        return captured

    async def _take_room(self) -> None:
        try:
            async with asyncio.timeout(0 if self._is_stalled else STALL_SECONDS):
                await self._room.acquire()
        except TimeoutError:
            self._is_stalled = True
            raise NoCheckpoint("the blob store had not taken the checkpoints before it") from None
        self._is_stalled = False

    async def _attempt(self, call: Awaitable[T]) -> T:
        """If the sandbox itself has broken, its next command meets that."""
        try:
            async with asyncio.timeout(CAPTURE_SECONDS):
                return await call
        except NoCheckpoint:
            raise
        except TimeoutError:
            self._obstacle = f"taking a checkpoint took over {CAPTURE_SECONDS:g} s"
        except Exception as error:
            self._obstacle = _described(error)
        raise NoCheckpoint(self._obstacle)

    async def _send_all(self) -> None:
        while self._reports:
            report = self._reports[0]
            if not report.captured:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        await self._is_wanted.wait()
            checkpoint = None
            if report.captured and not self._failure:
                try:
                    checkpoint = await persist(self._recorder.store, report.captured)
                except Exception as error:  # Each later report would build on this one.
                    self._failure = self._obstacle = _described(error)
            if report.captured:
                self._room.release()

            self._reports.popleft()
            place = {"sandbox": self._sandbox, "first": report.first, "last": report.last}
            if problem := self._failure or report.problem:
                await self._post(e.CheckpointSkipped(**place, reason=problem))
            else:
                await self._post(e.CheckpointStored(**place, checkpoint=checkpoint))
        self._sender = None
        self._is_wanted.clear()


def _described(error: Exception) -> str:
    log.debug("a checkpoint failed", exc_info=error)
    return _warn_once(f"taking a checkpoint failed: {str(error) or repr(error)}"[:MOST_REASON])


@lru_cache(maxsize=100)
def _warn_once(reason: str) -> str:
    """Every sandbox of a kind that has no checkpoints meets the same."""
    log.warning("a sandbox gets no more checkpoints", cause=reason)
    return reason
