"""The host's end of the namespace: it starts the process there, and has it and its workers call functions."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from megaflow.infra.namespace import server
from megaflow.infra.namespace.ids import IdMap, id_maps
from megaflow.infra.namespace.launch import Launch, launch
from megaflow.infra.namespace.messages import HEADER, encode, send
from megaflow.infra.namespace.messages import Descriptor as Descriptor
from megaflow.infra.namespace.system_calls import CLONE
from megaflow.schemas.errors import MegaFlowError

T = TypeVar("T")

IDLE_WORKERS = 16

_START = "import sys; sys.path[:] = sys.argv[2:]; import megaflow.infra.namespace.server as s; s.main(int(sys.argv[1]))"


class NamespaceUnavailable(MegaFlowError):
    """This machine allows no user namespace."""


class _Worker(NamedTuple):
    pid: int
    line: socket.socket

    def kill(self) -> None:
        with self.line, suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


class UserNamespace:
    """It is entered in the event loop's thread, because sandboxes die with the thread that started its process."""

    def __init__(self) -> None:
        self.ids: IdMap
        self._idle: list[_Worker] = []
        self._line: socket.socket
        self._process: subprocess.Popen[bytes]

    async def __aenter__(self) -> Self:
        cause = f"nothing is known of {os.uname().machine} processors"
        for self.ids in id_maps() if os.uname().machine in CLONE else ():
            self._spawn()
            try:
                await asyncio.to_thread(self._enter)
                return self
            except BaseException as error:
                self._stop()
                if not isinstance(error, OSError | subprocess.CalledProcessError):
                    raise
                cause = getattr(error, "strerror", None) or str(error)
        raise NamespaceUnavailable(f"no user namespace can be made ({cause})")

    async def __aexit__(self, *_: object) -> None:
        self._stop()

    def own(self, folder: Path) -> Path:
        """Make a folder that only the namespace's root can enter."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        os.chown(folder, *self.ids.root_outside)
        return folder

    def launch(self, wanted: Launch) -> int:
        """The process is a child of this one. Raises `OSError`."""
        self._revive()
        return self._ask(launch, wanted, self.ids)

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """In a worker of its own, which is killed with its children if this is cancelled.

        The function's exception is raised here, and `ConnectionError` if the worker dies.
        """
        self._revive()
        worker = self._idle.pop() if self._idle else self._start_worker()
        loop, (body, descriptors) = asyncio.get_running_loop(), encode((function, arguments))
        try:
            socket.send_fds(worker.line, [HEADER.pack(len(body))], descriptors)
            await loop.sock_sendall(worker.line, body)
            reply = await _read(worker.line, *HEADER.unpack(await _read(worker.line, HEADER.size)))
        except BaseException:
            worker.kill()
            raise
        if len(self._idle) < IDLE_WORKERS:
            self._idle.append(worker)
        else:
            worker.kill()
        result: T = _result_of(reply)
        return result

    def _spawn(self) -> None:
        self._line, far_end = socket.socketpair()
        paths = [str(Path(__file__).parents[3]), *filter(None, sys.path)]
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, str(far_end.fileno()), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
                cwd="/",
                env={name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
            )

    def _enter(self) -> None:
        self._ask(server.unshare)
        self.ids.apply(self._process.pid)
        self._ask(server.become_root, self.ids)

    def _stop(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        self._process.kill()
        self._process.wait()
        self._line.close()

    def _revive(self) -> None:
        """Replace a process that was killed. Its sandboxes live on, out of the new one's reach."""
        if self._process.poll() is not None and self._line.fileno() >= 0:
            self._stop()
            self._spawn()
            self._enter()

    def _ask(self, function: Callable[..., T], *arguments: object) -> T:
        """It blocks, for about as long as a fork takes."""
        send(self._line, (function, arguments))
        header = self._line.recv(HEADER.size, socket.MSG_WAITALL)
        if not header:
            raise ConnectionError("the user namespace's process has ended")
        result: T = _result_of(self._line.recv(HEADER.unpack(header)[0], socket.MSG_WAITALL))
        return result

    def _start_worker(self) -> _Worker:
        line, far_end = socket.socketpair()
        with far_end:
            pid = self._ask(server.start_worker, Descriptor(far_end.fileno()))
        line.setblocking(False)
        return _Worker(pid, line)


@contextmanager
def opened(path: Path | str, flags: int = os.O_PATH) -> Iterator[Descriptor]:
    descriptor = os.open(path, flags)
    try:
        yield Descriptor(descriptor)
    finally:
        os.close(descriptor)


async def _read(line: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(line, size - len(data))):
            raise ConnectionError("a worker of the user namespace has ended")
        data += piece
    return bytes(data)


def _result_of(reply: bytes) -> Any:
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result
