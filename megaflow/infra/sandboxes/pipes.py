"""A child process's three pipes, without asyncio's subprocesses, which cost a thread each."""

import asyncio
import io
import os
import signal
import subprocess
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from megaflow.infra.namespace.client import Descriptor, UserNamespace
from megaflow.infra.namespace.launch import Launch
from megaflow.infra.sandboxes.supervisor import OutputChannel


class Process(Protocol):
    """As much of `subprocess.Popen` as is needed."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> int: ...


class Child:
    """A child of this process that another process has started."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None
        self._polling = threading.Lock()

    def poll(self) -> int | None:
        with self._polling:
            if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def wait(self, timeout: float) -> int:
        deadline, pause = time.monotonic() + timeout, 0.0005
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(pause := min(2 * pause, 0.05))
        return status


def start_in(namespace: UserNamespace, wanted: Launch, descriptors: Sequence[int]) -> Process:
    return Child(namespace.launch(wanted._replace(descriptors=[*map(Descriptor, descriptors)])))


def spawn(command: Sequence[str], ends: Sequence[int], **options: Any) -> Process:
    stdin, stdout, stderr = ends
    return subprocess.Popen(
        command, stdin=stdin, stdout=stdout, stderr=stderr, cwd="/", start_new_session=True, **options
    )


class Pipes:
    def __init__(self, start: Callable[[Sequence[int]], Process], pipe_owner: int | None = None) -> None:
        """`start` is given the child's input, output and error."""
        with ExitStack() as ours, ExitStack() as theirs:
            ends, far_ends = [], []
            for is_input in (True, False, False):
                read, write = os.pipe()
                ends.append(ours.enter_context(io.FileIO(write, "w") if is_input else io.FileIO(read)))
                far_ends.append(read if is_input else write)
                theirs.callback(os.close, far_ends[-1])
                os.set_blocking(ends[-1].fileno(), False)
                if pipe_owner:
                    os.fchown(read, pipe_owner, pipe_owner)  # Or `echo >/dev/stderr` is refused.
            self._process = start(far_ends)
            ours.pop_all()
        self._input, self._outputs = ends[0], dict(zip(OutputChannel, ends[1:], strict=True))
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._readable = asyncio.Event()
        self._ended = asyncio.Event()
        self._last_output = b""

    @property
    def pid(self) -> int:
        return self._process.pid

    def write(self, data: bytes) -> None:
        if not self._input.closed:
            self._unsent += data
            self._flush()

    @property
    def unsent(self) -> int:
        return len(self._unsent)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._input.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._input.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._input.fileno())

    async def read(self) -> AsyncGenerator[tuple[OutputChannel, bytes], None]:
        pipes = dict(self._outputs)
        try:
            while pipes:
                await self._until_readable([pipe.fileno() for pipe in pipes.values()])
                for channel, pipe in list(pipes.items()):
                    data = pipe.read(2**16)
                    if data:
                        self._last_output = data[-300:] if channel is OutputChannel.CONTROL else self._last_output
                        yield channel, data
                    elif data is not None:
                        del pipes[channel]
        finally:
            for pipe in self._outputs.values():
                pipe.close()
            self._ended.set()

    async def _until_readable(self, descriptors: list[int]) -> None:
        self._readable.clear()
        for descriptor in descriptors:
            self._loop.add_reader(descriptor, self._readable.set)
        try:
            await self._readable.wait()
        finally:
            for descriptor in descriptors:
                self._loop.remove_reader(descriptor)

    async def remove(self) -> None:
        """End its input, which a supervisor takes for the order to exit."""
        self._close_input()
        await self.status(within=1)

    def _kill(self) -> None:
        if self._process.poll() is None:
            # All of its group: a child that bwrap has only just made would wait for its word for ever.
            for kill in (os.kill, os.killpg):  # It may not have made the group yet.
                with suppress(ProcessLookupError):
                    kill(self._process.pid, signal.SIGKILL)

    def _close_input(self) -> None:
        if not self._input.closed:
            self._loop.remove_writer(self._input.fileno())
            self._input.close()

    async def status(self, within: float) -> int | None:
        if (status := self._process.poll()) is not None or not within:
            return status
        try:
            return await asyncio.to_thread(self._process.wait, within)
        except subprocess.TimeoutExpired:
            return None
