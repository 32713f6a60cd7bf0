"""One bubblewrap process: what it shows of the machine, its limits, and why it ended."""

import asyncio
import os
import platform
import re
import resource
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from megaflow.infra.namespace.client import Descriptor, UserNamespace
from megaflow.infra.namespace.launch import Launch
from megaflow.infra.sandboxes import Mounts, SandboxLost, SandboxWrecked
from megaflow.infra.sandboxes.cgroups import Cgroup, Cgroups
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.infra.sandboxes.pipes import Pipes, Process, spawn, start_in
from megaflow.infra.sandboxes.seccomp import system_call_filter
from megaflow.infra.sandboxes.slirp import Slirp
from megaflow.infra.sandboxes.supervisor import COMMAND
from megaflow.schemas.tasks import Environment

NOBODY = 65534
FIRST_PID = re.compile(rb'"child-pid": (\d+)\D')
"""In what bwrap writes to `--info-fd`, once the whole number is there."""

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
_ROOTS_CAPABILITIES = [
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETFCAP", "SETGID",
    "SETPCAP", "SETUID", "SYS_CHROOT",
]  # fmt: skip
"""Docker's, without devices and packet sockets. They count only in the sandbox's user namespace."""
AS_ROOT = ("--cap-drop", "ALL", *(word for name in _ROOTS_CAPABILITIES for word in ("--cap-add", f"CAP_{name}")))
_PROCESSORS = "/sys/devices/system/cpu"
MOUNT_POINTS = ("/proc", "/dev", "/sys")


@dataclass(frozen=True)
class Bubblewrap:
    """A way to call bwrap that works on this machine."""

    path: str
    namespace: UserNamespace | None
    """It is started from there if possible. Some systems allow user namespaces to bwrap alone."""
    as_nobody: bool
    """Root's sandboxes belong to another user where that is allowed: a process limit does not bind root."""
    can_size: bool
    can_disable_userns: bool
    cgroups: Cgroups

    @property
    def user(self) -> int | None:
        """Whom its sandboxes belong to, if not to this user."""
        if self.namespace and not os.geteuid():
            return self.namespace.ids.root_outside[0]
        return NOBODY if self.as_nobody else None

    @property
    def has_users(self) -> bool:
        return bool(self.namespace and self.namespace.ids.has_range)

    @property
    def caps_processes(self) -> bool:
        """Before Linux 5.14 the limit would count the user's processes outside the sandbox too."""
        kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        return kernel >= (5, 14) and bool(self.user or os.geteuid())

    def limits(self, memory_mb: int, processes: int) -> dict[int, int]:
        """For each process, by `resource`'s numbers."""
        limits = {resource.RLIMIT_CORE: 0}
        if "memory" not in self.cgroups.parents:
            # Runtimes reserve far more address space than they use, so the limit is on writable memory.
            limits[resource.RLIMIT_DATA] = memory_mb * 2**20
        if self.caps_processes:
            limits[resource.RLIMIT_NPROC] = processes
        return limits

    @cached_property
    def _shown(self) -> list[str]:
        return machine_files()

    def on_machine(self, environment: Environment, mounts: Mounts) -> list[str]:
        """The options for a sandbox that is made of this machine's programs."""
        # Files are memory. Room is left beside them, so that a full disk is an error and not the sandbox's end.
        space_mb = min(environment.memory_mb * 3 // 4, environment.storage_limit_mb)
        return [
            *("--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
            *(["--disable-userns"] if self.can_disable_userns else []),
            *(*self._size(space_mb), "--tmpfs", "/", *self._common(space_mb, mounts)),
            *("--dir", "/tmp", "--dir", "/var/tmp", "--dir", "/root", "--dir", "/etc"),
            *self._shown,
        ]

    def on_image(self, root: str, variables: Mapping[str, str], memory_mb: int, mounts: Mounts) -> list[str]:
        """For one whose overlay is at `root`. The image's variables must not reach bwrap itself."""
        return [
            *("--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", *AS_ROOT),
            *("--bind", root, "/", *self._common(memory_mb * 3 // 4, mounts), "--chmod", "1777", "/dev/shm"),
            *("--tmpfs", "/sys", "--ro-bind-try", _PROCESSORS, _PROCESSORS, "--remount-ro", "/sys"),
            *(word for name in _VARIABLES if name != "PATH" for word in ("--unsetenv", name)),
            *(word for name, value in variables.items() for word in ("--setenv", name, value)),
        ]

    def _common(self, shared_mb: int, mounts: Mounts) -> list[str]:
        return [
            *("--die-with-parent", "--new-session", "--hostname", "sandbox", "--proc", "/proc"),
            *("--dev", "/dev", *self._size(shared_mb), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
            *(word for target in mounts for word in ("--dir", str(Path(target).parent))),  # Or it is for root alone.
            *(word for target, source in mounts.items() for word in ("--ro-bind", str(source), target)),
        ]

    def _size(self, megabytes: int) -> list[str]:
        return ["--size", str(megabytes * 2**20)] if self.can_size else []

    def start(self, wanted: Launch, passed: Mapping[str, int], ends: Sequence[int]) -> Process:
        """`wanted` has bwrap's arguments as its command, and `passed` has the options that take a descriptor."""
        numbers = range(3, 3 + len(passed)) if self.namespace else passed.values()
        command = [self.path, *(str(it) for option in zip(passed, numbers, strict=True) for it in option)]
        command += wanted.command
        if self.namespace:
            whole = wanted._replace(command=command, variables=_VARIABLES)
            return start_in(self.namespace, whole, [*ends, *passed.values()])

        if wanted.cgroups:
            script = "".join(f"echo 0 >&{it} && exec {it}>&- && " for it in wanted.cgroups) + 'exec "$@"'
            command = ["bash", "-p", "-c", script, "bwrap", *command]
        user = self.user
        identity: dict[str, Any] = {"user": user, "group": user, "extra_groups": [] if user else None}
        return spawn(command, ends, env=_VARIABLES, pass_fds=[*wanted.cgroups, *passed.values()], **identity)


def machine_files() -> list[str]:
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


def file_of(content: bytes) -> IO[bytes]:
    file = TemporaryFile(buffering=0)  # noqa: SIM115 (conda's Python has no os.memfd_create)
    os.pwrite(file.fileno(), content, 0)
    return file


class Confined(Pipes):
    """One bwrap, in its control group and behind the filter of system calls.

    It is made in the event loop's thread, because bwrap dies with the thread that started it.
    """

    def __init__(
        self, bubblewrap: Bubblewrap, wanted: Launch, cgroup: Cgroup, passed: Mapping[str, int] | None = None
    ) -> None:
        self._cgroup, self._first_pid = cgroup, 0
        with ExitStack() as stack:
            joins = [Descriptor(stack.enter_context(path.open("wb")).fileno()) for path in cgroup.entrances]
            self._info = file_of(b"")
            passed = {"--info-fd": self._info.fileno(), **(passed or {})}
            is_alone = bool(wanted.overlay or wanted.joined) and not bubblewrap.has_users
            if code := system_call_filter(platform.machine(), ignores_chown=is_alone):
                passed["--seccomp"] = stack.enter_context(file_of(code)).fileno()
            super().__init__(partial(bubblewrap.start, wanted._replace(cgroups=joins), passed), bubblewrap.user)

    @property
    def first_pid(self) -> int:
        """It is 0 until bwrap has made that process."""
        if self._input.closed:
            raise SandboxLost("the sandbox was closed")
        if not self._first_pid and (found := FIRST_PID.search(os.pread(self._info.fileno(), 99, 0))):
            self._first_pid = int(found[1])
            self._info.close()
        return self._first_pid

    async def remove(self) -> None:
        self._kill()
        self._close_input()
        self._info.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                await self._ended.wait()
        await self.status(within=5)


class Namespaces(Confined):
    """A sandbox's own, with its network."""

    def __init__(self, bubblewrap: Bubblewrap, environment: Environment, wanted: Launch) -> None:
        self._slirp: Slirp | None = None
        self._is_disconnected = False
        cgroup = Cgroup(bubblewrap.cgroups)
        try:
            cgroup.create(environment.memory_mb, environment.cpus)
            super().__init__(
                bubblewrap, wanted._replace(command=[*wanted.command, "--chdir", "/", "--as-pid-1", *COMMAND]), cgroup
            )
        except OSError:
            cgroup.remove(within=0)
            raise

    async def connect(self, firewall: Firewall) -> None:
        self._slirp = Slirp()
        await self._slirp.connect(self.first_pid, firewall, when_ended=self._disconnect)

    def _disconnect(self) -> None:
        self._is_disconnected = True
        self._kill()

    async def blame(self, symptom: str, *, ended: bool) -> SandboxLost | SandboxWrecked:
        status = await self.status(within=5 if ended else 0.1)
        if self._is_disconnected:
            return SandboxLost("the sandbox's slirp4netns ended")
        # Only a signal from outside reaches bwrap, or kills a PID 1.
        if status is not None and (status < 0 or status == 128 + signal.SIGKILL):
            if self._cgroup.has_run_out_of_memory:
                return SandboxWrecked("the sandbox is unusable: its memory is full")
            return SandboxLost("the sandbox was killed from outside")
        if ended and self._last_output.startswith(b"bwrap: ") and status == 1:
            symptom = self._last_output.decode(errors="replace").partition("\n")[0]
            symptom = "the image needs bash" if "execvp bash" in symptom else symptom
        return SandboxWrecked(f"the sandbox is unusable: {symptom}")

    async def remove(self) -> None:
        self._kill()
        if self._slirp:
            await self._slirp.close()
        await super().remove()
        await asyncio.to_thread(self._cgroup.remove, within=5)
