"""The one container beside a host's Docker sandboxes that does, from outside, what none of them may be trusted with.

It loads their firewalls, measures and checkpoints their files, and starts their verifiers. No task's code runs in it.
"""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from megaflow.infra import stopwatch
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.docker_api import ENGINE_ERRORS, DockerApi, cause
from megaflow.infra.sandboxes import SandboxLost
from megaflow.infra.sandboxes.container import AttachedContainer, Execution
from megaflow.infra.sandboxes.enter import PYTHON_OPTIONS
from megaflow.infra.sandboxes.helper_image import ENTER, SERVER
from megaflow.infra.sandboxes.helper_server import CHUNK_BYTES, LENGTH_BYTES, SCRATCH, framed
from megaflow.infra.sandboxes.supervisor import OutputChannel
from megaflow.infra.spool import Content, Spool, chunks

T = TypeVar("T")

_ANSWER_SECONDS = 120
_PYTHON = ["python3", *PYTHON_OPTIONS, "-c"]
_HOST_CONFIG = {
    "AutoRemove": True,
    "Init": False,
    "LogConfig": {"Type": "none"},
    "ReadonlyRootfs": True,
    **dict.fromkeys(["PidMode", "NetworkMode", "CgroupnsMode", "UsernsMode"], "host"),
    "CapAdd": ["NET_ADMIN", "SYS_ADMIN", "SYS_PTRACE", "WAKE_ALARM"],
    "SecurityOpt": ["apparmor=unconfined", "label=disable", "seccomp=unconfined"],
    "Ulimits": [{"Name": "core", "Soft": 0, "Hard": 0}],  # Verifiers inherit it.
    "Binds": ["/sys/fs/cgroup:/sys/fs/cgroup"],
}


class Helper:
    """It starts when it is first needed, and again if it has gone. Any failure is `SandboxLost`."""

    def __init__(self, api: DockerApi, get_image: Callable[[], Awaitable[str]], labels: dict[str, str]) -> None:
        self._api, self._get_image, self._labels = api, get_image, labels
        self._starting = asyncio.Lock()
        self._container: AttachedContainer | None = None
        self._listener: asyncio.Task[None] | None = None
        self._numbers = itertools.count()
        self._due: dict[int, asyncio.Future[Any]] = {}

    async def call(self, name: str, *arguments: object) -> Any:
        """Call a function of `helper_server`."""
        container, number = await self._running(), next(self._numbers)
        self._due[number] = asyncio.get_running_loop().create_future()
        container.write(framed((number, name, *arguments)))
        try:
            async with stopwatch.timeout(_ANSWER_SECONDS):
                return await self._due[number]
        except TimeoutError:
            raise SandboxLost("the helper container does not answer") from None
        finally:
            del self._due[number]

    async def operate(
        self, pid: int, container: str, operation: Callable[..., T], arguments: Sequence[Any], given: Content
    ) -> tuple[T, Spool]:
        """Call one of a checkpoint's operations, and return its result and what it wrote."""
        number, written = next(self._numbers), Spool()
        for chunk in chunks(given):
            await self.call("give", number, chunk)
        result, chunk = await self.call("operate", pid, container, number, operation, arguments)
        while written.write(chunk) == CHUNK_BYTES:
            chunk = await self.call("take", number)
        return result, written

    async def enter(self, request: str) -> Execution:
        """Run the program `enter`."""
        container = await self._running()
        try:
            return await container.execute([*_PYTHON, ENTER, request])
        except ENGINE_ERRORS as error:
            raise SandboxLost(f"the helper container runs nothing: {cause(error)}") from error

    async def close(self) -> None:
        container, listener = self._container, self._listener
        self._container = self._listener = None
        if listener:
            listener.cancel()
        if container:
            await container.remove()

    async def _running(self) -> AttachedContainer:
        async with self._starting:
            if not (self._container and self._listener) or self._listener.done():
                await self.close()
                try:
                    self._container = AttachedContainer(self._api, self._config(await self._get_image()))
                    await self._container.started()
                except ENGINE_ERRORS as error:
                    raise SandboxLost(f"the helper container did not start: {cause(error)}") from error
                self._listener = asyncio.create_task(self._listen(self._container))
            return self._container

    def _config(self, image: str) -> dict[str, Any]:
        """Like a sandbox, it removes itself when this process dies."""
        own: dict[str, Any] = {"Image": image, "Entrypoint": [*_PYTHON, SERVER], "User": "0:0", "Labels": self._labels}
        own["Volumes"] = {SCRATCH: {}}
        return own | {"OpenStdin": True, "StdinOnce": True, "StopSignal": "SIGKILL", "HostConfig": _HOST_CONFIG}

    async def _listen(self, container: AttachedContainer) -> None:
        unread, last_output = bytearray(), b""
        with suppress(OSError, EOFError):
            async for channel, data in container.read():
                if channel is OutputChannel.CONTROL:
                    last_output = data[-300:]
                    continue
                unread += data
                while len(unread) >= (end := LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES], "big")):
                    self._settle(*pickle.loads(unread[LENGTH_BYTES:end]))
                    del unread[:end]
        for number in self._due:
            self._settle(number, None, f"it ended {last_output.decode(errors='replace')}".strip())

    def _settle(self, number: int, result: object, error: Exception | str | None) -> None:
        if (reply := self._due.get(number)) and not reply.done():
            if isinstance(error, NoCheckpoint):
                reply.set_exception(error)
            elif error:
                reply.set_exception(SandboxLost(f"the helper container failed: {error}"))
            else:
                reply.set_result(result)
