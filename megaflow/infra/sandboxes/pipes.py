"""A child process's three pipes, without asyncio's subprocesses, which cost a thread each."""

import asyncio
import os
import subprocess
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from megaflow.infra.sandboxes.supervisor import OutputChannel


class Pipes:
    def __init__(self, command: Sequence[str], pipe_owner: int | None = None, **options: Any) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, cwd="/", start_new_session=True, **options
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._input = self._process.stdin
        self._outputs = {OutputChannel.SHELL: self._process.stdout, OutputChannel.CONTROL: self._process.stderr}
        for end in (self._input, *self._outputs.values()):
            os.set_blocking(end.fileno(), False)
            if pipe_owner:
                os.fchown(end.fileno(), pipe_owner, pipe_owner)  # Or `echo >/dev/stderr` is refused.
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._readable = asyncio.Event()
        self._ended = asyncio.Event()
        self._last_output = b""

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
        await self._status(within=1)

    def _close_input(self) -> None:
        if not self._input.closed:
            self._loop.remove_writer(self._input.fileno())
            self._input.close()

    async def _status(self, within: float) -> int | None:
        try:
            return await asyncio.to_thread(self._process.wait, within)
        except subprocess.TimeoutExpired:
            return None
