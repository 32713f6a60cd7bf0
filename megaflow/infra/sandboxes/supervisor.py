"""The host's end of the conversation with a sandbox's PID 1."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from importlib.resources import files
from typing import Protocol

from megaflow.infra.sandboxes import SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.cpu_wait import CpuWait
from megaflow.infra.sandboxes.replies import KEPT_BYTES, Excerpt, ShellReply
from megaflow.infra.spool import CHUNK_BYTES, Content, chunks
from megaflow.schemas.events import MAX_STRETCH

_SCRIPT = files(__package__).joinpath("supervisor.bash").read_bytes()

# With -p, bash ignores the image's BASH_ENV and exported functions.
COMMAND = ["bash", "-p", "-c", f'read -r mf_key && read -r -N {len(_SCRIPT)} mf && eval "$mf"', "sandbox"]

PATIENCE = 30.0
"""Seconds that PID 1 may take over something that should be instant."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_BURST_BYTES, _BYTES_A_SECOND, _IDLE_BYTES_A_SECOND = 2**18, 2**28, 2**20


class OutputChannel(IntEnum):
    """PID 1's standard output and standard error."""

    SHELL = 1
    CONTROL = 2


class Streams(Protocol):
    """The input and output of a process that runs COMMAND."""

    def write(self, data: bytes) -> None:
        """Queue bytes for PID 1's standard input."""

    @property
    def unsent(self) -> int:
        """How many bytes are still queued."""

    def read(self) -> AsyncGenerator[tuple[OutputChannel, bytes], None]:
        """Yield what PID 1 and its children write, until the enclosure ends."""

    async def remove(self) -> None:
        """End every process and remove everything."""


class Enclosure(Streams, Protocol):
    """A container or a set of namespaces, with COMMAND as its PID 1."""

    async def blame(self, symptom: str, *, ended: bool) -> SandboxLost | SandboxWrecked:
        """Find out, in bounded time, whose doing it is that the stream has ended or PID 1 does not serve."""


def quote(word: str) -> str:
    """Make one bash word of any text, in ASCII and on one line."""
    escaped = re.sub(rb"[^\w /=.,:-]", lambda byte: b"\\%03o" % byte[0][0], word.encode(errors="replace"))
    return f"$'{escaped.decode()}'"


def assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


class Supervisor:
    """Sends requests, hands the stream to the replies that are due, and remembers a failure for good."""

    def __init__(self, enclosure: Enclosure, cpus: float) -> None:
        self.cpu_wait = CpuWait(cpus)
        self._enclosure = enclosure
        self._key = secrets.token_hex(8)
        self._mark = ""
        self._unpaced = 0
        self._due: dict[OutputChannel, ShellReply] = {}
        self._news = asyncio.Event()
        self._asked = asyncio.Event()
        self._failure: SandboxLost | SandboxWrecked | None = None
        self._listener = asyncio.create_task(self._listen())

    def greet(self) -> None:
        """Send PID 1 its script, before any request."""
        self._enclosure.write(f"{self._key}\n".encode() + _SCRIPT)

    def begin(self) -> str:
        """Forget the last request's replies, and return the mark for the next one's."""
        self.raise_failure()
        self._due = {}
        self.cpu_wait.restart()
        self._mark = secrets.token_hex(8)
        return self._mark

    def expect(self, channel: OutputChannel, kept: int | Excerpt = KEPT_BYTES) -> ShellReply:
        self._due[channel] = ShellReply(self._mark, kept)
        self._due[channel].on_load = self._note_load
        self._asked.set()
        return self._due[channel]

    def send(self, *words: str | int, payload: bytes = b"") -> None:
        self.evaluate(" ".join(quote(str(word)) for word in words), payload)

    def set_list(self, name: str, words: Sequence[str]) -> None:
        self.evaluate(f"{name}=({' '.join(map(quote, words))})")

    def evaluate(self, line: str, payload: bytes = b"") -> None:
        if not self._listener.done():
            self._enclosure.write(f"\n{self._key} {line}\n".encode() + payload)

    async def ask(self, request: str, *words: str | int, payload: Content = b"", kept: int = KEPT_BYTES) -> ShellReply:
        """Make a request that PID 1 answers by itself."""
        mark = self.begin()
        reply = self.expect(OutputChannel.CONTROL, kept)
        self.send(request, mark, *words)
        await self.stream(payload)
        await self.insist(lambda: bool(reply.ending), seconds=PATIENCE + len(payload) / 2**20)
        return reply

    async def wait(self, is_done: Callable[[], bool], seconds: float, check: Sequence[str] = ()) -> bool:
        """Wait for replies, each of which wakes it at once.

        A child that is killed sends none, and bash cannot wait for its input and a child together. So `check` is a
        request, sent after each pause, that has PID 1 look. It also reports the sandbox's load, and time that the
        sandbox spent waiting for a CPU does not count.
        """
        loop, pause = asyncio.get_running_loop(), _FIRST_PAUSE
        waited_before, most_added = self.cpu_wait.seconds, (MAX_STRETCH - 1) * seconds
        while not is_done():
            self.raise_failure()
            if (left := seconds + min(self.cpu_wait.seconds - waited_before, most_added)) <= 0:
                return False
            started = loop.time()
            if await _is_set_within(self._news, min(pause, left)):
                pause = _FIRST_PAUSE
            else:
                pause = min(2 * pause, _LONGEST_PAUSE)
                if check:
                    self.send(*check)
            # Time in which this process was frozen is not held against the sandbox.
            seconds -= min(loop.time() - started, 2 * _LONGEST_PAUSE)
        return True

    async def insist(self, is_done: Callable[[], bool], check: Sequence[str] = (), seconds: float = 0) -> None:
        if not await self.wait(is_done, seconds or PATIENCE, check):
            raise await self.fail("it has stopped answering")

    async def fail(self, symptom: str) -> SandboxLost | SandboxWrecked:
        """Give the sandbox up, and return the error that says whose fault that is."""
        failure = await self._enclosure.blame(symptom, ended=False)
        self._failure = self._failure or failure
        return self._failure

    def give_up(self, failure: SandboxLost | SandboxWrecked) -> None:
        self._failure = self._failure or failure
        self._news.set()

    async def close(self) -> None:
        self._failure = SandboxLost("the sandbox was closed")
        self._news.set()
        self._asked.set()
        try:
            await self._enclosure.remove()
        finally:
            self._listener.cancel()
            await asyncio.wait([self._listener])

    async def stream(self, payload: Content) -> None:
        """PID 1 has been told its size, so it would take the next request for the rest of one that is broken off."""
        try:
            for chunk in chunks(payload):
                await self.insist(lambda: self._enclosure.unsent <= 4 * CHUNK_BYTES)
                self._enclosure.write(chunk)
        except asyncio.CancelledError:
            self._failure = self._failure or SandboxLost("an upload to it was cancelled")
            raise

    def _note_load(self, ticks: int, runnable: int) -> None:
        self.cpu_wait.add(time.monotonic(), ticks, runnable)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    async def _listen(self) -> None:
        with suppress(OSError, EOFError):
            async for channel, data in self._enclosure.read():
                if (reply := self._due.get(channel)) and not reply.ending:
                    had_begun = reply.begun
                    reply.feed(data)
                    if reply.ending or reply.begun != had_begun:
                        self._news.set()
                await self._pace(len(data))

        if not self._failure:
            failure = await self._enclosure.blame("its first process ended", ended=True)
            self._failure = self._failure or failure
        self._news.set()

    async def _pace(self, size: int) -> None:
        """Slow a flood down, the more so when nobody waits for it, and let other tasks run."""
        self._unpaced += max(size, 1024)  # A small piece costs as much work as a larger one.
        if self._unpaced < _BURST_BYTES:
            return
        self._unpaced = 0
        if self._failure or not all(reply.ending for reply in self._due.values()):
            await asyncio.sleep(_BURST_BYTES / _BYTES_A_SECOND)
        else:
            await _is_set_within(self._asked, _BURST_BYTES / _IDLE_BYTES_A_SECOND)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    event.clear()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
