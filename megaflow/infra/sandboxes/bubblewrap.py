"""One bubblewrap process: what it shows of the machine, its pipes, and why it ended."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megaflow.infra.sandboxes import Mounts, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.supervisor import COMMAND, Channel
from megaflow.schemas.tasks import Environment

NOBODY = 65534

_PROGRAMS = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"]
_HARMLESS_SETTINGS = [
    "alternatives", "ca-certificates", "fonts", "java*", "ld.so.*", "localtime", "mime.types", "os-release",
    "pki/ca-trust", "pki/tls/cert.pem", "pki/tls/certs", "protocols", "python3*", "services", "ssl/cert.pem",
    "ssl/certs", "ssl/openssl.cnf", "terminfo",
]  # fmt: skip
_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "USER": "root",
    "LANG": "C.UTF-8",
}


@dataclass(frozen=True)
class Bubblewrap:
    """A way to call bwrap that works on this machine."""

    path: str
    as_nobody: bool
    """Root's sandboxes belong to `nobody` where that is allowed: a process limit does not bind root."""
    can_size: bool
    can_disable_userns: bool

    @cached_property
    def _shown(self) -> list[str]:
        return _machine_files()

    def arguments(self, environment: Environment, mounts: Mounts) -> list[str]:
        size = ["--size", str(environment.memory_mb * 2**20)] if self.can_size else []
        return [
            *(self.path, "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
            *("--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"),
            *(["--disable-userns"] if self.can_disable_userns else []),
            *(*size, "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"),
            *(*size, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
            *("--dir", "/tmp", "--dir", "/var/tmp", "--dir", "/root", "--dir", "/etc", "--chdir", "/"),
            *self._shown,
            *(word for target, source in mounts.items() for word in ("--ro-bind", str(source), target)),
            *(["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"] if environment.network else []),
            *COMMAND,
        ]


def _machine_files() -> list[str]:
    arguments = []
    for path in map(Path, _PROGRAMS):
        if path.is_symlink():
            arguments += ["--symlink", str(path.readlink()), str(path)]
        elif path.is_dir():
            arguments += ["--ro-bind", str(path), str(path)]
    for pattern in _HARMLESS_SETTINGS:
        for path in Path("/etc").glob(pattern):
            arguments += ["--ro-bind-try", str(path), str(path)]
    return arguments


class Namespaces:
    """Made in the event loop's thread, because bwrap dies with the thread that started it.

    It does without asyncio's subprocesses, which cost a thread each.
    """

    def __init__(self, bubblewrap: Bubblewrap, environment: Environment, mounts: Mounts) -> None:
        user = NOBODY if bubblewrap.as_nobody else None
        self._process = subprocess.Popen(
            bubblewrap.arguments(environment, mounts),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            cwd="/",
            env=_VARIABLES,
            start_new_session=True,
            user=user,
            group=user,
            extra_groups=[] if user else None,
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._input = self._process.stdin
        self._outputs = {Channel.SHELL: self._process.stdout, Channel.CONTROL: self._process.stderr}
        for pipe in (self._input, *self._outputs.values()):
            os.set_blocking(pipe.fileno(), False)
            if user:
                os.fchown(pipe.fileno(), user, user)  # Or `echo >/dev/stderr` is refused.
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._readable = asyncio.Event()
        self._ended = asyncio.Event()
        self._last_words = b""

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

    async def read(self) -> AsyncIterator[tuple[Channel, bytes]]:
        pipes = dict(self._outputs)
        while pipes:
            await self._until_readable([pipe.fileno() for pipe in pipes.values()])
            for channel, pipe in list(pipes.items()):
                data = pipe.read(2**16)
                if data:
                    self._last_words = data[-300:] if channel is Channel.CONTROL else self._last_words
                    yield channel, data
                elif data is not None:
                    del pipes[channel]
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

    async def blame(self, symptom: str, *, ended: bool) -> SandboxLost | SandboxWrecked:
        status = await self._status(within=5 if ended else 0.1)
        # Only a signal from outside reaches bwrap, or kills a PID 1.
        if status is not None and (status < 0 or status == 128 + signal.SIGKILL):
            return SandboxLost("the sandbox was killed from outside")
        if ended and self._last_words.startswith(b"bwrap: ") and status == 1:
            symptom = self._last_words.decode(errors="replace").partition("\n")[0]
        return SandboxWrecked(f"the sandbox is unusable: {symptom}")

    async def remove(self) -> None:
        if self._process.poll() is None:
            # All of its group: a child that bwrap has only just made would wait for its word for ever.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._loop.remove_writer(self._input.fileno())
        self._input.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                await self._ended.wait()
        await self._status(within=5)

    async def _status(self, within: float) -> int | None:
        try:
            return await asyncio.to_thread(self._process.wait, within)
        except subprocess.TimeoutExpired:
            return None
