"""Sandboxes made with bubblewrap from the machine's own programs, for tasks that need no image."""

import asyncio
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Self

import structlog

from megaflow.infra.sandboxes import ImageUnavailable, Mounts, Pack, Sandbox, SandboxLost, enter, slirp
from megaflow.infra.sandboxes.accounts import ROOT, Account
from megaflow.infra.sandboxes.bubblewrap import Bubblewrap, Namespaces
from megaflow.infra.sandboxes.cgroups import Cgroups
from megaflow.infra.sandboxes.firewall import CLOSED, Firewall
from megaflow.infra.sandboxes.pipes import Pipes
from megaflow.infra.sandboxes.seccomp import system_call_filter
from megaflow.infra.sandboxes.shell import DEFAULT_WORKDIR, ShellSandbox, require_root
from megaflow.infra.sandboxes.supervisor import Streams
from megaflow.infra.sandboxes.task_sandbox import TaskSandbox
from megaflow.infra.spool import Content
from megaflow.schemas.errors import BadInput
from megaflow.schemas.sandbox_kinds import LOCAL
from megaflow.schemas.tasks import Environment

log = structlog.get_logger()

OPENS_AT_ONCE = 16
"""In a burst, more would only starve each other until their first processes seemed to have stopped answering."""

_OWN_SETTINGS = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}


class LocalSandbox(TaskSandbox):
    def __init__(
        self, bubblewrap: Bubblewrap, environment: Environment, mounts: Mounts, siblings: set[ShellSandbox]
    ) -> None:
        self._namespaces, self._user_outside = Namespaces(bubblewrap, environment, mounts), bubblewrap.user
        super().__init__(self._namespaces, siblings, environment, min(environment.cpus, len(os.sched_getaffinity(0))))

    async def connect(self, firewall: Firewall) -> None:
        await self._confirm_alive()
        await self._namespaces.connect(firewall)

    async def _account(self, user: str | None) -> Account:
        require_root(user)
        return ROOT

    def _machine(self) -> str:
        return platform.machine()

    async def _first_pid(self) -> int:
        return self._namespaces.first_pid

    async def _enter(self, request: str) -> Streams:
        try:
            return Pipes([sys.executable, *enter.PYTHON_OPTIONS, enter.__file__, request], self._user_outside)
        except OSError as error:
            raise SandboxLost(f"the verifier cannot enter the sandbox: {error}") from error


class LocalRuntime:
    """Its sandboxes die with this process, so they need no labels, and leave at most an empty control group."""

    kind = LOCAL

    def __init__(self, deployment: str, host: str, firewall: Firewall | None = None) -> None:
        self.version = ""
        self._firewall = firewall or Firewall()
        self._no_network: asyncio.Task[str | None] | None = None
        self._log = log.bind(deployment=deployment, host=host)
        self._sandboxes: set[ShellSandbox] = set()
        self._opens = asyncio.Semaphore(OPENS_AT_ONCE)
        self._bubblewrap: Bubblewrap

    async def __aenter__(self) -> Self:
        path = shutil.which("bwrap")
        if not path:
            raise BadInput("the local sandbox needs bubblewrap: install it (apt install bubblewrap), or use Docker")
        _stop_passing_on_ignored_signals()
        self.version = (await _output_of(path, "--version")).strip()
        self._bubblewrap = await self._first_that_works(_ways_to_call(path, await _output_of(path, "--help")))
        self._bubblewrap.cgroups.remove_stale()
        if not self.caps_processes:
            self._log.warning("local sandboxes have no process limit on this machine")
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._no_network:
            self._no_network.cancel()
            await asyncio.wait([self._no_network])
        await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes))

    @property
    def caps_processes(self) -> bool:
        return _caps_processes(self._bubblewrap)

    async def gaps(self) -> list[str]:
        limited = self._bubblewrap.cgroups.parents
        no_cgroup = "this user can make no control group for it"
        gaps = {
            f"memory is limited for each process and not for their sum: {no_cgroup}": "memory" not in limited,
            f"CPU is not limited: {no_cgroup}": "cpu" not in limited,
            "processes are not limited": not self.caps_processes,
            f"system calls are not filtered on {platform.machine()}": not system_call_filter(platform.machine()),
        }
        return [*(gap for gap, is_so in gaps.items() if is_so), *filter(None, [await self._why_no_network()])]

    async def open(self, environment: Environment, pack: Pack, mounts: Mounts | None = None) -> Sandbox:
        require_root(environment.user)
        if environment.sidecars:
            raise ImageUnavailable("the task needs sidecars, which the local sandbox cannot run: use --sandbox docker")
        if environment.needs_image:
            need = f"the image {environment.image}" if environment.image else "an image built from its Dockerfile"
            raise ImageUnavailable(f"the task needs {need}, which the local sandbox cannot run: use --sandbox docker")
        tar = await pack(environment.files) if environment.files else None
        no_network = await self._why_no_network() if environment.network else None
        is_connected = environment.network and not no_network
        async with self._opens:
            sandbox = await self._open(self._bubblewrap, environment, tar, mounts or {}, is_connected)
        sandbox.network_limit = CLOSED if is_connected else no_network
        return sandbox

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        pass

    def held_images(self) -> dict[str, list[str]]:
        return {}

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        return 0

    async def _open(
        self, bubblewrap: Bubblewrap, environment: Environment, tar: Content | None, mounts: Mounts, is_connected: bool
    ) -> LocalSandbox:
        try:
            sandbox = LocalSandbox(bubblewrap, environment, mounts, self._sandboxes)
        except OSError as error:
            raise SandboxLost(f"bubblewrap did not start: {error}") from error
        async with sandbox.opening():
            if is_connected:
                await sandbox.connect(self._firewall)
            sandbox.write_files(
                _OWN_SETTINGS | ({"/etc/resolv.conf": slirp.resolv_conf()} if environment.network else {})
            )
            workdir = environment.workdir or DEFAULT_WORKDIR
            await sandbox.prepare(workdir, environment.variables, tar, _limits(bubblewrap, environment))
        return sandbox

    async def _why_no_network(self) -> str | None:
        self._no_network = self._no_network or asyncio.create_task(self._try_network())
        return await asyncio.shield(self._no_network)

    async def _try_network(self) -> str | None:
        try:
            if missing := slirp.missing_programs(self._firewall):
                raise SandboxLost(f"{' and '.join(missing)} must be installed (apt install slirp4netns nftables)")
            await (await self._open(self._bubblewrap, Environment(network=True), None, {}, True)).close()
        except SandboxLost as error:
            self._log.warning("tasks that ask for the network get none", cause=str(error))
            return f"local sandboxes get no network here: {error}"
        return None

    async def _first_that_works(self, ways: list[Bubblewrap]) -> Bubblewrap:
        for bubblewrap in ways:
            try:
                await (await self._open(bubblewrap, Environment(), None, {}, False)).close()
            except (ImageUnavailable, SandboxLost) as error:
                cause = str(error).rpartition("bwrap: ")[2]
            else:
                return bubblewrap
        raise BadInput(f"bubblewrap cannot make a sandbox ({cause}): allow user namespaces, or use Docker")


def _ways_to_call(path: str, usage: str) -> list[Bubblewrap]:
    """The safest first."""
    found = Cgroups.find()
    return [
        Bubblewrap(path, as_nobody, "--size" in usage, can_disable_userns, cgroups)
        for as_nobody in ([True, False] if os.geteuid() == 0 else [False])
        for can_disable_userns in ([True, False] if "--disable-userns" in usage else [False])
        for cgroups in ([found, Cgroups()] if found.parents else [found])
    ]


def _caps_processes(bubblewrap: Bubblewrap) -> bool:
    """Before Linux 5.14 the limit would count the user's processes outside the sandbox too."""
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return kernel >= (5, 14) and (bubblewrap.as_nobody or os.geteuid() != 0)


def _limits(bubblewrap: Bubblewrap, environment: Environment) -> str:
    steps = ["ulimit -c 0"]
    if "memory" not in bubblewrap.cgroups.parents:
        # Runtimes reserve far more address space than they use, so the limit is on writable memory.
        steps.append(f"ulimit -d {environment.memory_mb * 1024}")
    if _caps_processes(bubblewrap):
        steps.append(f"ulimit -u {environment.processes}")
    return "; ".join(steps)


async def _output_of(*command: str) -> str:
    try:
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"bubblewrap does not run ({error}): install it again, or use Docker") from error
    return done.stdout


def _stop_passing_on_ignored_signals() -> None:
    """A background job or `nohup` ignores these, and so would every command. A handler, unlike that, ends at exec."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
