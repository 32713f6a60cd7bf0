"""What both runtimes' sandboxes add to the shell for checkpoints."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from megaflow.infra.checkpoints import NoCheckpoint, operations, processes
from megaflow.infra.sandboxes import Changes, ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.spool import Content, Spool
from megaflow.infra.stopwatch import Stopwatch

T = TypeVar("T")

RESTART_SECONDS = 60

_MADE = ("/logs/agent", "/logs/artifacts", "/logs/verifier", "/root", "/tmp", "/var/tmp")


class CheckpointingSandbox(ShellSandbox, ABC):
    checkpoint_base = ""
    _no_checkpoints: str | None = None
    """Why it has none."""
    _tracked = b""

    async def track_changes(self) -> None:
        self._tracked, _ = await self._operate(operations.begin, [os.path.normpath(self.workdir), *_MADE])

    async def checkpoint(self, notes: Mapping[str, str], limit: int) -> Changes | None:
        if not self._tracked:
            await self.track_changes()
        try:
            shell = os.fsdecode(await self._describe_shell())
        except (SandboxLost, SandboxWrecked) as error:  # Its next command meets the same fault.
            raise NoCheckpoint(str(error)) from error
        layered, tar = await self._operate(operations.capture, self._tracked, shell, dict(notes), limit)
        self._tracked = layered.state or self._tracked
        if not (moment := layered.moment):
            return None
        running = moment["running"]
        commands = list(map(processes.command_line, running["processes"]))
        return Changes(
            tar, layered.kept, layered.size, moment["written"], moment["removed"], commands, running["obstacle"]
        )

    async def restore(self, layers: Sequence[Content]) -> dict[str, str]:
        for layer in layers:
            moment, _ = await self._operate(operations.restore, given=layer)
        try:
            await self._resume_shell(os.fsencode(moment["shell"]))
            await self._restart(moment["running"])
        except (ImageUnavailable, SandboxWrecked) as error:
            raise NoCheckpoint(str(error)) from error
        return moment["notes"]

    async def _restart(self, running: processes.Running) -> None:
        for process in running["processes"]:
            started = await self.run_apart(processes.start_script(process), RESTART_SECONDS, {}, process["user"])
            if started.exit_code != 0:
                raise NoCheckpoint(f"{processes.command_line(process)} did not start again")
        silent = set(running["ports"])
        with Stopwatch() as stopwatch:
            while silent and (silent := silent - set((await self._operate(operations.listening_ports))[0])):
                if stopwatch.seconds > RESTART_SECONDS:
                    raise NoCheckpoint(f"its processes were started again, and none listens on port {min(silent)}")
                await asyncio.sleep(0.01 + stopwatch.seconds / 20)

    async def _operate(self, operation: Callable[..., T], *arguments: Any, given: Content = b"") -> tuple[T, Spool]:
        if self._no_checkpoints:
            raise NoCheckpoint(self._no_checkpoints)
        try:
            return await self.inspect(operation, *arguments, given=given)
        except SandboxLost as error:
            raise NoCheckpoint(str(error)[:300]) from error

    @property
    def image_variables(self) -> Mapping[str, str]:
        return {}

    async def inspect(self, operation: Callable[..., T], *arguments: Any, given: Content = b"") -> tuple[T, Spool]:
        """Work on its files from outside, even if it can have no checkpoints.

        Raises `NoCheckpoint` if its host never can, and `SandboxLost` for a fault that may pass.
        """
        try:
            return await self._from_outside(operation, arguments, given)
        except (OSError, RecursionError) as error:
            raise SandboxLost(f"its files cannot be reached: {error}"[:300]) from error

    @abstractmethod
    async def _from_outside(
        self, operation: Callable[..., T], arguments: Sequence[Any], given: Content
    ) -> tuple[T, Spool]:
        """Call one of `operations` with a file that holds `given`, and return its result and what it wrote there."""
