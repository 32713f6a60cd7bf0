"""The model endpoint that a host serves to one sandbox, on a socket that only that sandbox is shown."""

import asyncio
import os
import secrets
import shutil
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from megaflow.infra.apis.server import client_app
from megaflow.infra.engines import ModelError
from megaflow.schemas.models import Answer, Call, Reply, Sampling
from megaflow.schemas.rollouts import Cause

SOCKET = "model"
DETACH = "detach"
"""A named pipe beside the socket. An empty line on it ends the program's shell alone, and any other the program."""
MAX_WAITING = 32
STALE_SECONDS = 600


@dataclass(eq=False)
class Pending:
    call: Call
    reply: asyncio.Future[Reply] = field(default_factory=asyncio.Future)
    is_wanted: bool = True
    """False while its client has hung up."""


class SandboxEndpoint:
    """It holds each call until the rollout's worker has answered it. Calls made side by side go one after another."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key = f"sk-sandbox-{secrets.token_hex(12)}"
        self._calls: list[Pending] = []
        self._waiting: list[Pending] = []
        self._arrival = asyncio.Event()

    async def answer(self, call: Call) -> Answer:
        """A client that hung up and asks the same again gets the answer to its first try."""
        pending = next((it for it in self._calls if not it.is_wanted and it.call == call), None) or self._add(call)
        pending.is_wanted = True
        self._arrival.set()
        try:
            reply = await asyncio.shield(pending.reply)
        finally:
            pending.is_wanted = False
        with suppress(ValueError):
            self._calls.remove(pending)
        return Answer(reply=reply, seconds=0)

    def _add(self, call: Call) -> Pending:
        if len(self._calls) >= MAX_WAITING:
            self._calls = [it for it in self._calls if it.is_wanted]
            self._waiting = [it for it in self._waiting if it.is_wanted]
        if len(self._calls) >= MAX_WAITING:
            raise ModelError(Cause.MODEL_UNAVAILABLE, f"{MAX_WAITING} calls are waiting already", 1, is_busy=True)
        pending = Pending(call)
        self._calls.append(pending)
        self._waiting.append(pending)
        return pending

    def ask_to_detach(self, *, ends_program: bool) -> bool:
        """Say whether that was heard."""
        with suppress(OSError):  # The agent may have killed its reader.
            pipe = os.open(self.folder / DETACH, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            with os.fdopen(pipe, "wb", buffering=0) as file:
                file.write(b"end\n" if ends_program else b"\n")
            return True
        return False

    def forget(self) -> None:
        self._calls, self._waiting = [], []

    async def arrival(self) -> None:
        while not any(it.is_wanted for it in self._waiting):
            self._arrival.clear()
            await self._arrival.wait()

    def take(self) -> Pending | None:
        pending = next((it for it in self._waiting if it.is_wanted), None)
        if pending:
            self._waiting.remove(pending)
        return pending


@asynccontextmanager
async def serving(sockets: Path) -> AsyncIterator[SandboxEndpoint]:
    endpoint = SandboxEndpoint(sockets / secrets.token_hex(4))
    app = client_app(endpoint, endpoint.key, Sampling(), [])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    try:
        endpoint.folder.mkdir(parents=True)
        with _address(endpoint.folder) as address:
            listener = socket.create_server(address, family=socket.AF_UNIX)
        await web.SockSite(runner, listener).start()
        os.mkfifo(endpoint.folder / DETACH)
        modes = {
            sockets: 0o755,
            endpoint.folder: 0o755,
            endpoint.folder / SOCKET: 0o666,
            endpoint.folder / DETACH: 0o644,
        }
        for path, mode in modes.items():
            path.chmod(mode)  # The sandbox's user may be anyone.
        yield endpoint
    finally:
        shutil.rmtree(endpoint.folder, ignore_errors=True)
        await runner.cleanup()


def remove_dead(sockets: Path) -> None:
    """Those of hosts that were killed."""
    for path in sockets.glob(f"*/{SOCKET}"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe, _address(path.parent) as address:
            probe.setblocking(False)
            try:
                probe.connect(address)
            except ConnectionRefusedError:
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    shutil.rmtree(path.parent)


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's address may have only 107 bytes, and its folder's path may be longer."""
    handle = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{handle}/{SOCKET}"
    finally:
        os.close(handle)
