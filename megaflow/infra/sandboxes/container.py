"""Starts and removes Docker containers. A sandbox's own also has a stream, sidecars, and a cause when it ends."""

import asyncio
import secrets
import signal
import struct
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import docker
import structlog
from docker.errors import APIError, NotFound

from megaflow.infra.docker_api import ENGINE_ERRORS, DockerApi, cause
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.supervisor import OutputChannel
from megaflow.infra.spool import Content, reader

log = structlog.get_logger()

_FRAME = struct.Struct(">BxxxI")
_REMOVAL_SECONDS = 180


class Container:
    """Starts in a task of its own, so that a cancelled caller cannot leave it half made."""

    def __init__(self, api: DockerApi, config: dict[str, Any]) -> None:
        self.name = f"megaflow-{secrets.token_hex(8)}"
        self._api = api
        self._is_wanted = True
        self._starting = asyncio.create_task(self._start(config))

    async def started(self) -> None:
        await asyncio.shield(self._starting)

    async def state(self) -> dict[str, Any]:
        return dict((await self._api.call(lambda client: client.inspect_container(self.name)))["State"])

    async def describe(self) -> dict[str, Any]:
        return dict(await self._ask(lambda client: client.inspect_container(self.name)))

    async def layer_bytes(self) -> int:
        listed = await self._ask(lambda client: client.containers(all=True, size=True, filters={"name": self.name}))
        return sum(each.get("SizeRw") or 0 for each in listed)

    async def _ask(self, request: Callable[[Any], Any]) -> Any:
        try:
            return await self._api.call(request)
        except ENGINE_ERRORS as error:
            raise SandboxLost(f"the Docker engine does not describe the container: {cause(error)}") from error

    async def last_output(self) -> str:
        return bytes(await self._api.call(lambda client: client.logs(self.name, tail=10))).decode(errors="replace")

    async def remove(self) -> None:
        self._is_wanted = False
        try:
            async with asyncio.timeout(_REMOVAL_SECONDS):
                await asyncio.wait([self._starting])
                self._starting.exception()  # Its waiter may have left.
                await self._api.call(lambda client: remove_container(client, self.name))
        except ENGINE_ERRORS as error:
            log.warning("a container could not be removed", container=self.name, cause=cause(error))
        finally:
            self._starting.cancel()

    async def _start(self, config: dict[str, Any]) -> None:
        def create(client: Any) -> None:
            if self._is_wanted:  # The call may have waited long for its turn.
                client.create_container_from_config(config, self.name)

        await self._api.call(create)
        await self._launch()

    async def _launch(self) -> None:
        await self._api.call(lambda client: client.start(self.name) if self._is_wanted else None)


class Execution:
    """A process that the engine runs in a container, or the container's own, with its input and output attached."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    @property
    def unsent(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    async def read(self) -> AsyncGenerator[tuple[OutputChannel, bytes], None]:
        while True:
            channel, size = _FRAME.unpack(await self._reader.readexactly(_FRAME.size))
            if channel not in (OutputChannel.SHELL, OutputChannel.CONTROL):  # An error message from the engine.
                return
            yield OutputChannel(channel), await self._reader.readexactly(size)

    async def remove(self) -> None:
        self._writer.transport.abort()


class AttachedContainer(Container):
    def __init__(self, api: DockerApi, config: dict[str, Any]) -> None:
        super().__init__(api, config)
        self._first: Execution | None = None
        self._early_input = b""

    async def _launch(self) -> None:
        self._first = Execution(*await self._api.attach(self.name))
        await super()._launch()
        self._first.write(self._early_input)

    def write(self, data: bytes) -> None:
        if not self._starting.done():
            self._early_input += data
        elif self._first:
            self._first.write(data)

    @property
    def unsent(self) -> int:
        return self._first.unsent if self._first else 0

    async def read(self) -> AsyncGenerator[tuple[OutputChannel, bytes], None]:
        await asyncio.wait([self._starting])
        if self._first and not self._starting.exception():
            async for frame in self._first.read():
                yield frame

    async def execute(self, command: list[str]) -> Execution:
        made = await self._api.call(lambda client: client.exec_create(self.name, command, stdin=True))
        return Execution(*await self._api.start_execution(made["Id"]))

    async def remove(self) -> None:
        try:
            await super().remove()
        finally:
            if self._first:
                await self._first.remove()


class SandboxContainer(AttachedContainer):
    def __init__(self, api: DockerApi, config: dict[str, Any]) -> None:
        super().__init__(api, config)
        self.sidecars: list[Container] = []

    async def until_running(self) -> None:
        try:
            await self.started()
        except ENGINE_ERRORS as error:
            if 'exec: "bash"' in cause(error):
                raise ImageUnavailable(f"the image needs bash: {cause(error)}") from error
            raise SandboxLost(f"the container did not start: {cause(error)}") from error

    def add_sidecar(self, config: dict[str, Any]) -> Container:
        if not self._is_wanted:
            raise SandboxLost("the sandbox was closed")
        joined = {**config["HostConfig"], "NetworkMode": f"container:{self.name}"}
        self.sidecars.append(Container(self._api, {**config, "HostConfig": joined}))
        return self.sidecars[-1]

    async def put(self, tar: Content, folder: str) -> None:
        await self._api.call(lambda client: client.put_archive(self.name, folder, reader(tar)))

    async def blame(self, symptom: str, *, ended: bool) -> SandboxLost | SandboxWrecked:
        try:
            is_wrecked = await self._api.probe(lambda client: _is_wrecked(client, self.name, ended=ended))
        except ENGINE_ERRORS as error:
            return SandboxLost(f"the Docker engine does not answer: {cause(error)}")
        if is_wrecked:
            return SandboxWrecked(f"the sandbox is unusable: {symptom}")
        return SandboxLost("the container was stopped or removed from outside")

    async def remove(self) -> None:
        self._is_wanted = False
        await asyncio.gather(super().remove(), *(sidecar.remove() for sidecar in self.sidecars))


def remove_container(client: docker.APIClient, name: str) -> None:
    with suppress(NotFound):
        try:
            client.remove_container(name, v=True, force=True)
        except APIError as error:
            if error.status_code != 409:
                raise
            client.wait(name, timeout=_REMOVAL_SECONDS, condition="removed")  # It is removing itself.


def _is_wrecked(client: docker.APIClient, name: str, *, ended: bool) -> bool:
    if not ended:
        with suppress(NotFound):
            state = client.inspect_container(name)["State"]
            if state["Running"]:
                return not state["Paused"]

    # The container has removed itself by now, so only the engine's recent events tell how it ended.
    now = datetime.fromisoformat(client.info()["SystemTime"]).timestamp()
    events = client.events(since=int(now) - 60, until=int(now) + 2, filters={"container": name}, decode=True)
    return _died_from_inside(list(events))


def _died_from_inside(events: list[dict[str, Any]]) -> bool:
    last = {event["Action"]: event for event in events}
    if "die" not in last or "kill" in last:
        return False
    exit_code = int(last["die"]["Actor"]["Attributes"]["exitCode"])
    if exit_code == 128 + signal.SIGKILL:
        return "oom" in last and bool(abs(last["die"]["timeNano"] - last["oom"]["timeNano"]) < 2e9)
    # PID 1 exits with 0 when our connection breaks, and 255 is the engine's word for a container that it lost.
    return exit_code not in (0, 255)
