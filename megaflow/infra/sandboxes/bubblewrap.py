"""One bubblewrap process: what it shows of the machine, its limits, and why it ended."""

import asyncio
import json
import os
import platform
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from megaflow.infra.sandboxes import Mounts, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.cgroups import Cgroup, Cgroups
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.infra.sandboxes.pipes import Pipes
from megaflow.infra.sandboxes.seccomp import system_call_filter
from megaflow.infra.sandboxes.slirp import Slirp
from megaflow.infra.sandboxes.supervisor import COMMAND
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
    cgroups: Cgroups

    @property
    def user(self) -> int | None:
        return NOBODY if self.as_nobody else None

    @cached_property
    def _shown(self) -> list[str]:
        return _machine_files()

    def arguments(self, environment: Environment, mounts: Mounts) -> list[str]:
        # Files are memory. Room is left beside them, so that a full disk is an error and not the sandbox's end.
        space_mb = min(environment.memory_mb * 3 // 4, environment.storage_limit_mb)
        size = ["--size", str(space_mb * 2**20)] if self.can_size else []
        return [
            *(self.path, "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
            *("--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox"),
            *(["--disable-userns"] if self.can_disable_userns else []),
            *(*size, "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"),
            *(*size, "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
            *("--dir", "/tmp", "--dir", "/var/tmp", "--dir", "/root", "--dir", "/etc", "--chdir", "/"),
            *self._shown,
            *(word for target, source in mounts.items() for word in ("--ro-bind", str(source), target)),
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


class Namespaces(Pipes):
    """Made in the event loop's thread, because bwrap dies with the thread that started it."""

    def __init__(self, bubblewrap: Bubblewrap, environment: Environment, mounts: Mounts) -> None:
        self._cgroup = Cgroup(bubblewrap.cgroups)
        self._slirp: Slirp | None = None
        self._is_disconnected = False
        try:
            with ExitStack() as stack:
                self._start(stack, bubblewrap, environment, mounts)
        except OSError:
            self._cgroup.remove(within=0)
            raise

    def _start(self, stack: ExitStack, bubblewrap: Bubblewrap, environment: Environment, mounts: Mounts) -> None:
        entrances = self._cgroup.create(environment.memory_mb, environment.cpus)
        joins = [stack.enter_context(path.open("wb")).fileno() for path in entrances]
        command = bubblewrap.arguments(environment, mounts)
        self._info = TemporaryFile(buffering=0)  # noqa: SIM115 (conda's Python has no os.memfd_create)
        passed = {"--info-fd": self._info.fileno()}
        if code := system_call_filter(platform.machine()):
            passed["--seccomp"] = stack.enter_context(TemporaryFile(buffering=0)).fileno()  # noqa: SIM115
            os.pwrite(passed["--seccomp"], code, 0)
        command[1:1] = [str(word) for option in passed.items() for word in option]
        if joins:
            script = "".join(f"echo 0 >&{it} && exec {it}>&- && " for it in joins) + 'exec "$@"'
            command = ["bash", "-p", "-c", script, "bwrap", *command]

        user = bubblewrap.user
        identity: dict[str, Any] = {"user": user, "group": user, "extra_groups": [] if user else None}
        super().__init__(command, user, env=_VARIABLES, pass_fds=[*joins, *passed.values()], **identity)

    @property
    def first_pid(self) -> int:
        """Known once that process has answered a request."""
        if self._info.closed:
            raise SandboxLost("the sandbox was closed")
        return int(json.loads(os.pread(self._info.fileno(), 4096, 0))["child-pid"])

    async def connect(self, firewall: Firewall) -> None:
        self._slirp = Slirp()
        await self._slirp.connect(self.first_pid, firewall, when_ended=self._disconnect)

    def _disconnect(self) -> None:
        self._is_disconnected = True
        self._kill()

    async def blame(self, symptom: str, *, ended: bool) -> SandboxLost | SandboxWrecked:
        status = await self._status(within=5 if ended else 0.1)
        if self._is_disconnected:
            return SandboxLost("the sandbox's slirp4netns ended")
        # Only a signal from outside reaches bwrap, or kills a PID 1.
        if status is not None and (status < 0 or status == 128 + signal.SIGKILL):
            if self._cgroup.has_run_out_of_memory:
                return SandboxWrecked("the sandbox is unusable: its memory is full")
            return SandboxLost("the sandbox was killed from outside")
        if ended and self._last_output.startswith(b"bwrap: ") and status == 1:
            symptom = self._last_output.decode(errors="replace").partition("\n")[0]
        return SandboxWrecked(f"the sandbox is unusable: {symptom}")

    async def remove(self) -> None:
        self._kill()
        self._close_input()
        self._info.close()
        if self._slirp:
            await self._slirp.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                await self._ended.wait()
        await self._status(within=5)
        await asyncio.to_thread(self._cgroup.remove, within=5)

    def _kill(self) -> None:
        if self._process.poll() is None:
            # All of its group: a child that bwrap has only just made would wait for its word for ever.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
