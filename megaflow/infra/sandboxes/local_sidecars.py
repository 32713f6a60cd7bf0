"""A sidecar of a local sandbox: one more bubblewrap on an overlay, in the sandbox's network and user namespaces."""

import asyncio
import fcntl
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from megaflow.infra.images.local import StoredImage
from megaflow.infra.namespace.chroot import furnish, read_texts
from megaflow.infra.namespace.client import Descriptor, opened
from megaflow.infra.namespace.launch import Launch
from megaflow.infra.sandboxes import ImageUnavailable, Mounts, SandboxLost
from megaflow.infra.sandboxes.accounts import ROOT, Account, Accounts
from megaflow.infra.sandboxes.bubblewrap import Bubblewrap, Confined
from megaflow.infra.sandboxes.cgroups import Cgroup
from megaflow.infra.sandboxes.image_sandbox import variables_of
from megaflow.infra.sandboxes.libraries import libraries_of
from megaflow.infra.sandboxes.overlays import Overlays
from megaflow.infra.sandboxes.pipes import Pipes, start_in
from megaflow.infra.sandboxes.sidecar_health import failed_check, not_ready, poll_pause
from megaflow.infra.sandboxes.slirp import NS_GET_USERNS
from megaflow.infra.stopwatch import Stopwatch
from megaflow.schemas.containers import Healthcheck, Sidecar

_KEPT_BYTES = 2000
_LENT, _LOADER = "/.megaflow", "loader"
_SETPRIV = [f"{_LENT}/{_LOADER}", "--library-path", _LENT, f"{_LENT}/setpriv"]


class _Logged:
    """A process whose output is read and dropped, but for its end."""

    def __init__(self, pipes: Pipes) -> None:
        self.pipes, self.log = pipes, b""
        self._reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        async for _, data in self.pipes.read():
            self.log = (self.log + data)[-_KEPT_BYTES:]
            await asyncio.sleep(len(data) / 2**24)  # A flood must not take the host's time.

    async def wait(self, seconds: float) -> int | None:
        """Its exit code, unless it still runs."""
        await asyncio.wait([self._reading], timeout=seconds)
        return await self.pipes.status(within=5 if self._reading.done() else 0)

    async def remove(self) -> None:
        await self.pipes.remove()
        self._reading.cancel()


class LocalSidecar:
    def __init__(self, bubblewrap: Bubblewrap, wanted: Sidecar, image: StoredImage, folder: Path, beside: int) -> None:
        """`beside` is the id of the sandbox's first process."""
        self._bubblewrap, self._wanted, self._image, self._folder = bubblewrap, wanted, image, folder
        self._beside, self._cgroup = beside, Cgroup(bubblewrap.cgroups)
        self._account, self._workdir = ROOT, wanted.workdir or image.config.get("WorkingDir") or "/"
        self._limits: Mapping[int, int] = {}
        self._first: Confined
        self._processes: list[_Logged] = []
        """One that holds its overlay, the sidecar itself, and its latest health check."""

    async def start(self, overlays: Overlays, files: Mapping[str, str], processes: int, timeout: float) -> None:
        """Return once it is healthy. `files` are texts to write in it first."""
        self._limits = self._bubblewrap.limits(self._wanted.memory_mb, processes)
        wanted, config = self._wanted, self._image.config
        entrypoint = (config.get("Entrypoint") or []) if wanted.entrypoint is None else wanted.entrypoint
        command = wanted.command or (config.get("Cmd") if wanted.entrypoint is None else None) or []
        try:
            self._cgroup.create(wanted.memory_mb, wanted.cpus)
            await self._mount(overlays, files)
            main = self._run([*filter(None, entrypoint), *command], is_check=False)
            await self._until_started(main)
            if problem := await self._unreadiness(main, timeout):
                raise not_ready(wanted.name, problem, main.log.decode(errors="replace"))
        except OSError as error:
            raise SandboxLost(f"the sidecar {wanted.name} did not start: {error}") from error

    async def remove(self) -> None:
        await asyncio.gather(*(process.remove() for process in self._processes))
        await asyncio.to_thread(self._cgroup.remove, within=5)

    async def _mount(self, overlays: Overlays, files: Mapping[str, str]) -> None:
        namespace, image = self._bubblewrap.namespace, self._image
        assert namespace
        with (
            opened(f"/proc/{self._beside}/ns/net", os.O_RDONLY) as network,
            overlays.overlay(self._folder, image.folder, image.lowerdir, [_LENT]) as overlay,
        ):
            wanted = Launch([shutil.which("cat") or "/bin/cat"], overlay=overlay, joined=[network])
            holder = _Logged(Pipes(lambda ends: start_in(namespace, wanted, ends)))
        self._processes.append(holder)
        holder.pipes.write(b"mounted")
        while not holder.log and await holder.wait(0.002) is None:
            pass
        if holder.log != b"mounted":
            raise self._no_start(holder.log)
        with opened(f"/proc/{holder.pipes.pid}/root{self._folder}") as root:
            await namespace.call(furnish, root, self._workdir, files)
            accounts = Accounts(*await namespace.call(read_texts, root, ["/etc/passwd", "/etc/group"]))
        user = self._wanted.user or image.config.get("User") or "0"
        if not (account := accounts.find(user)) or not (account.is_root or self._bubblewrap.has_users):
            raise self._no_start(f"there is no user {user}".encode())
        self._account = account

    def _run(self, command: Sequence[str], *, is_check: bool) -> _Logged:
        wanted, account, config, bubblewrap = self._wanted, self._account, self._image.config, self._bubblewrap
        variables = {"HOME": account.home, "HOSTNAME": "sandbox"} | variables_of(config) | wanted.variables
        switch, mounts = ([], {}) if account.is_root else _switch_to(account)
        options = bubblewrap.on_image(str(self._folder), variables, wanted.memory_mb, mounts)
        # Bubblewrap stays its PID 1, since a process that changes its user no longer dies with its parent.
        options += ["--chdir", self._workdir, *([] if is_check else ["--unshare-pid"])]
        with ExitStack() as stack:

            def namespace_of(process: int, kind: str) -> Descriptor:
                return stack.enter_context(opened(f"/proc/{process}/ns/{kind}", os.O_RDONLY))

            joined = [namespace_of(self._processes[0].pipes.pid, kind) for kind in ("net", "mnt")]
            passed = {"--userns": fcntl.ioctl(joined[0], NS_GET_USERNS)}
            stack.callback(os.close, passed["--userns"])
            if is_check:
                passed["--pidns"] = namespace_of(self._first.first_pid, "pid")
            launch = Launch([*options, "--", *switch, *command], joined=joined, limits=self._limits)
            confined = Confined(bubblewrap, launch, self._cgroup, passed)
        self._first = self._first if is_check else confined
        self._processes.append(_Logged(confined))
        return self._processes[-1]

    async def _until_started(self, main: _Logged) -> None:
        while (status := await main.wait(0.005)) is None:
            with suppress(OSError):
                shown = Path(f"/proc/{self._first.first_pid}/root/proc")  # At first it is still the machine's.
                first, second = ((shown / it / "comm").read_text(errors="replace").strip() for it in "12")
                if first == "bwrap" and second not in ("bwrap", _LOADER):
                    return
        if status and main.log.startswith((b"bwrap: ", b"setpriv: ")):
            raise self._no_start(main.log)

    async def _unreadiness(self, main: _Logged, timeout: float) -> str | None:
        """A check is tried often, and has failed when its own interval would have used up its retries."""
        command, check = _health_check(self._wanted, self._image.config)
        with Stopwatch() as stopwatch:
            while stopwatch.seconds < timeout:
                if (status := await main.wait(0)) is not None and (command or status):
                    return f"exited with {status}"
                if not command:
                    return None
                with suppress(FileNotFoundError, ProcessLookupError):  # It has just exited.
                    checking = self._run(command, is_check=True)
                    status = await checking.wait(check.timeout)
                    await self._processes.pop().remove()
                    if status == 0:
                        return None
                    if stopwatch.seconds > check.start_period + check.retries * check.interval:
                        return failed_check(checking.log.decode(errors="replace"))
                await main.wait(poll_pause(stopwatch.seconds))
        return f"was not healthy in {timeout:g} s"

    def _no_start(self, cause: bytes) -> ImageUnavailable:
        said = " ".join(cause.decode(errors="replace").removeprefix("bwrap: ").split())
        return ImageUnavailable(f"the sidecar {self._wanted.name} did not start: {said}")


def _health_check(wanted: Sidecar, config: Mapping[str, Any]) -> tuple[list[str], Healthcheck]:
    """The task's, or else the image's, which has Docker's defaults. The command is empty if there is none."""
    if wanted.healthcheck:
        return ["/bin/sh", "-c", wanted.healthcheck.command], wanted.healthcheck
    own = config.get("Healthcheck") or {}
    kind, *words = own.get("Test") or ["NONE"]
    interval, timeout, start = (own.get(name, 0) / 1e9 for name in ("Interval", "Timeout", "StartPeriod"))
    times = {"interval": interval or 30, "timeout": timeout or 30, "start_period": start}
    check = Healthcheck(command=kind, retries=own.get("Retries") or 3, **times)
    return {"CMD": words, "CMD-SHELL": ["/bin/sh", "-c", *words]}.get(kind, []), check


def _switch_to(account: Account) -> tuple[list[str], Mounts]:
    """Bubblewrap cannot change user, and an image need not have a program that can. So it is lent this machine's."""
    return [*_SETPRIV, *account.switches()["setpriv"], "--"], _setpriv_files()


@cache
def _setpriv_files() -> Mounts:
    if not (program := shutil.which("setpriv")):
        raise ImageUnavailable("a sidecar that is not root needs setpriv on its host (apt install util-linux)")
    paths = [Path(program), *libraries_of(program)]
    return {f"{_LENT}/{_LOADER if path.name.startswith('ld-') else path.name}": path for path in paths}
