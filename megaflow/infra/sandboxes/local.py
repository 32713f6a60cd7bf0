"""Sandboxes made with bubblewrap from the machine's own programs, for tasks that need no image."""

import asyncio
import os
import platform
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from typing import Self

import structlog

from megaflow.infra.sandboxes import ImageUnavailable, Mounts, Pack, Sandbox, SandboxLost
from megaflow.infra.sandboxes.bubblewrap import Bubblewrap, Namespaces
from megaflow.infra.sandboxes.shell import DEFAULT_WORKDIR, ShellSandbox, require_root
from megaflow.infra.sandboxes.supervisor import quote
from megaflow.infra.spool import Content
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import BadInput
from megaflow.schemas.tasks import Environment

log = structlog.get_logger()

OPENS_AT_ONCE = 16
"""In a burst, more would only starve each other until their first processes seemed to have stopped answering."""

_OWN_SETTINGS = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}


class LocalRuntime:
    """Its sandboxes die with this process, so they need no labels and no sweeping."""

    kind: SandboxKind = "local"

    def __init__(self, deployment: str, host: str) -> None:
        self.version = ""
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
        if not self.caps_processes:
            self._log.warning("local sandboxes have no process limit on this machine")
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes))

    @property
    def caps_processes(self) -> bool:
        return _caps_processes(self._bubblewrap)

    async def open(self, environment: Environment, pack: Pack, mounts: Mounts | None = None) -> Sandbox:
        require_root(environment.user)
        if environment.sidecars:
            raise ImageUnavailable("the task needs sidecars, which the local sandbox cannot run: use --sandbox docker")
        if environment.needs_image:
            need = f"the image {environment.image}" if environment.image else "an image built from its Dockerfile"
            raise ImageUnavailable(f"the task needs {need}, which the local sandbox cannot run: use --sandbox docker")
        tar = await pack(environment.files) if environment.files else None
        async with self._opens:
            return await self._open(self._bubblewrap, environment, tar, mounts or {})

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        pass

    def stock(self) -> dict[str, list[str]]:
        return {}

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        return 0

    async def _open(
        self, bubblewrap: Bubblewrap, environment: Environment, tar: Content | None, mounts: Mounts
    ) -> Sandbox:
        try:
            sandbox = ShellSandbox(Namespaces(bubblewrap, environment, mounts), self._sandboxes)
        except OSError as error:
            raise SandboxLost(f"bubblewrap did not start: {error}") from error
        async with sandbox.opening():
            workdir = environment.workdir or DEFAULT_WORKDIR
            await sandbox.prepare(workdir, environment.variables, tar, _first_steps(bubblewrap, environment))
        return sandbox

    async def _first_that_works(self, ways: list[Bubblewrap]) -> Bubblewrap:
        for bubblewrap in ways:
            try:
                await (await self._open(bubblewrap, Environment(), None, {})).close()
            except (ImageUnavailable, SandboxLost) as error:
                cause = str(error).rpartition("bwrap: ")[2]
            else:
                return bubblewrap
        raise BadInput(f"bubblewrap cannot make a sandbox ({cause}): allow user namespaces, or use Docker")


def _ways_to_call(path: str, usage: str) -> list[Bubblewrap]:
    """The safest first."""
    return [
        Bubblewrap(path, as_nobody, can_size="--size" in usage, can_disable_userns=can_disable_userns)
        for as_nobody in ([True, False] if os.geteuid() == 0 else [False])
        for can_disable_userns in ([True, False] if "--disable-userns" in usage else [False])
    ]


def _caps_processes(bubblewrap: Bubblewrap) -> bool:
    """Before Linux 5.14 the limit would count the user's processes outside the sandbox too."""
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return kernel >= (5, 14) and (bubblewrap.as_nobody or os.geteuid() != 0)


def _first_steps(bubblewrap: Bubblewrap, environment: Environment) -> str:
    steps = [f"printf %s {quote(text)} >{path}" for path, text in _OWN_SETTINGS.items()]
    # Runtimes reserve far more address space than they use, so the limit is on writable memory.
    steps += ["ulimit -c 0", f"ulimit -d {environment.memory_mb * 1024}"]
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
