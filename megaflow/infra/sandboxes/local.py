"""Sandboxes made with bubblewrap, on a task's image or on the machine's own programs, with no daemon and no root."""

import asyncio
import os
import platform
import resource
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import structlog

from megaflow.infra.images.local import LocalImages, StoredImage
from megaflow.infra.namespace.client import NamespaceUnavailable, UserNamespace
from megaflow.infra.sandboxes import ImageUnavailable, Mounts, Pack, Sandbox, SandboxLost, slirp
from megaflow.infra.sandboxes.bubblewrap import Bubblewrap
from megaflow.infra.sandboxes.cgroups import Cgroups
from megaflow.infra.sandboxes.firewall import CLOSED, Firewall
from megaflow.infra.sandboxes.local_sandbox import (
    APT_SETTINGS,
    ONLY_ROOT,
    LocalContext,
    LocalSandbox,
    MachineSandbox,
    OverlaySandbox,
)
from megaflow.infra.sandboxes.overlays import NoOverlays, Overlays
from megaflow.infra.sandboxes.seccomp import system_call_filter
from megaflow.infra.sandboxes.shell import DEFAULT_WORKDIR, ShellSandbox, require_root
from megaflow.infra.sandboxes.task_images import TaskImages, host_names, workdir_of
from megaflow.infra.spool import Content
from megaflow.schemas.errors import BadInput
from megaflow.schemas.sandbox_kinds import DEFAULT_IMAGE, IMAGES, LOCAL, PUSH
from megaflow.schemas.tasks import Environment

log = structlog.get_logger()

S = TypeVar("S", bound=LocalSandbox)

OPENS_AT_ONCE = 16
"""In a burst, more would only starve each other until their first processes seemed to have stopped answering."""

_OWN_ACCOUNTS = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
}
_ULIMITS = {resource.RLIMIT_CORE: ("c", 1), resource.RLIMIT_DATA: ("d", 1024), resource.RLIMIT_NPROC: ("u", 1)}
"""Bash's option for each limit, and its unit."""
_ALLOW_NAMESPACES = "ask for sysctl kernel.apparmor_restrict_unprivileged_userns=0, or user.max_user_namespaces above 0"


@dataclass(frozen=True)
class LocalImageOptions:
    open_images: Callable[[UserNamespace], LocalImages]
    default_image: str
    """For a task that names none, and has sidecars."""
    is_default_for_all: bool = False
    """Otherwise the other tasks that name none get the machine's own programs."""
    folder: Path | None = None
    """For what sandboxes write."""


class LocalRuntime:
    """Its sandboxes die with this process, so they need no labels. A killed one leaves their files for `sweep`."""

    kind = LOCAL

    def __init__(
        self, deployment: str, host: str, firewall: Firewall | None = None, images: LocalImageOptions | None = None
    ) -> None:
        self._firewall, self._options = firewall or Firewall(), images
        self._no_network: asyncio.Task[str | None] | None = None
        self._no_images = "it was not given a store for them"
        self._log = log.bind(deployment=deployment, host=host)
        self._sandboxes: set[ShellSandbox] = set()
        self._opens = asyncio.Semaphore(OPENS_AT_ONCE)
        self._stack = AsyncExitStack()
        self._context: LocalContext
        self._overlays: Overlays
        self._images: LocalImages
        self._task_images: TaskImages[StoredImage] | None = None

    async def __aenter__(self) -> Self:
        path = shutil.which("bwrap")
        if not path:
            raise BadInput("the local sandbox needs bubblewrap: install it (apt install bubblewrap), or use Docker")
        _stop_passing_on_ignored_signals()
        async with AsyncExitStack() as stack:
            namespace = None
            try:
                namespace = await stack.enter_async_context(UserNamespace())
            except NamespaceUnavailable as error:
                self._no_images = f"{error}: {_ALLOW_NAMESPACES}"
            usage = await _output_of(path, "--help")
            self._context = await self._first_that_works(_ways_to_call(path, usage, namespace))
            if self._bubblewrap.namespace and self._options:
                await self._enable_images(stack, self._bubblewrap.namespace, self._options)
            elif namespace and self._options:
                self._no_images = "bubblewrap does not start in a user namespace of MegaFlow's"
            self._stack = stack.pop_all()
        self._bubblewrap.cgroups.remove_stale()
        if not self.caps_processes:
            self._log.warning("local sandboxes have no process limit on this machine")
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            if self._no_network:
                self._no_network.cancel()
                await asyncio.wait([self._no_network])
            await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes))

    @property
    def caps_processes(self) -> bool:
        return self._bubblewrap.caps_processes

    @property
    def _bubblewrap(self) -> Bubblewrap:
        return self._context.bubblewrap

    async def gaps(self) -> list[str]:
        return [*self.shortfalls(), *filter(None, [await self.why_no_network()])]

    def shortfalls(self) -> list[str]:
        """Its gaps apart from the network, which takes longer to try."""
        bubblewrap = self._bubblewrap
        no_cgroup = "this user can make no control group for it (try systemd-run --user --scope -p Delegate=yes)"
        gaps = {
            f"memory is limited for each process and not for their sum: {no_cgroup}": (
                "memory" not in bubblewrap.cgroups.parents
            ),
            f"CPU is not limited: {no_cgroup}": "cpu" not in bubblewrap.cgroups.parents,
            "processes are not limited: that needs Linux 5.14": not self.caps_processes,
            f"system calls are not filtered on {platform.machine()}": not system_call_filter(platform.machine()),
            f"it runs no images: {self._no_images}": not self._task_images,
            "it takes no checkpoints": not bubblewrap.namespace,
            ONLY_ROOT: bool(self._task_images) and not bubblewrap.has_users,
        }
        return [*(gap for gap, is_so in gaps.items() if is_so), *(self._images.gaps() if self._task_images else [])]

    async def open(self, environment: Environment, pack: Pack, mounts: Mounts | None = None) -> Sandbox:
        tar = await pack(environment.files) if environment.files else None
        no_network = await self.why_no_network() if environment.network else None
        is_connected = environment.network and not no_network
        sandbox: LocalSandbox
        if self._task_images and self._is_on_image(environment):
            async with AsyncExitStack() as leases:
                images = await self._task_images.lease(leases, environment, pack)
                sandbox = on_image = await self._open_on_image(environment, images, tar, mounts or {}, is_connected)
                on_image.leases = leases.pop_all()
        elif environment.needs_image:
            own = "an image built from its Dockerfile" if environment.build else "sidecars"
            need = f"the image {environment.image}" if environment.image else own
            raise ImageUnavailable(f"the task needs {need}, and the local sandbox runs no images: {self._no_images}")
        else:
            require_root(environment.user)
            sandbox = await self._open_on_machine(self._context, environment, tar, mounts or {}, is_connected)
        sandbox.network_limit = CLOSED if is_connected else no_network
        return sandbox

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        if self._task_images and self._is_on_image(environment):
            await self._task_images.prefetch(environment, pack)

    async def has_images(self, environment: Environment) -> bool:
        """Whether they have been converted, on any host."""
        assert self._task_images
        return all([await self._images.is_converted(key) for key in self._task_images.keys(environment)])

    def held_images(self) -> dict[str, list[str]]:
        return self._images.held if self._task_images else {}

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        return await self._overlays.sweep() if self._task_images else 0

    def _is_on_image(self, environment: Environment) -> bool:
        return environment.needs_image or DEFAULT_IMAGE in self.kind.capabilities

    async def _enable_images(self, stack: AsyncExitStack, namespace: UserNamespace, options: LocalImageOptions) -> None:
        parents = [options.folder] if options.folder else [Path("/var/tmp"), Path(tempfile.gettempdir())]
        try:
            self._overlays = await Overlays.in_first_of(list(dict.fromkeys(parents)), namespace)
        except NoOverlays as error:
            self._no_images = f"overlayfs needs Linux 5.11, and a local disk as sandboxes_dir ({error})"
            return
        stack.push_async_callback(self._overlays.close)
        self._images = await stack.enter_async_context(options.open_images(namespace))
        self._task_images = TaskImages(self._images, options.default_image)
        capabilities = {IMAGES, PUSH, DEFAULT_IMAGE} if options.is_default_for_all else {IMAGES, PUSH}
        self.kind = self.kind._replace(capabilities=frozenset(capabilities))

    async def _open_on_machine(
        self, context: LocalContext, environment: Environment, tar: Content | None, mounts: Mounts, is_connected: bool
    ) -> MachineSandbox:
        async with self._opens:
            sandbox = _started(lambda: MachineSandbox(context, environment, mounts))
            async with sandbox.opening():
                await self._set_up(sandbox, _OWN_ACCOUNTS | _network_files(environment), is_connected)
                workdir, limits = environment.workdir or DEFAULT_WORKDIR, _ulimits(context.bubblewrap, environment)
                await sandbox.prepare(workdir, environment.variables, tar, limits)
        return sandbox

    async def _open_on_image(
        self,
        environment: Environment,
        images: Sequence[StoredImage],
        tar: Content | None,
        mounts: Mounts,
        is_connected: bool,
    ) -> OverlaySandbox:
        (image, *beside), files = images, _network_files(environment)
        # Apt downloads as a user of its own.
        for_apt = {} if self._bubblewrap.has_users else {APT_SETTINGS: 'APT::Sandbox::User "root";\n'}
        async with self._opens:
            sandbox = _started(
                lambda: OverlaySandbox(self._context, environment, mounts, self._overlays, self._images, image)
            )
            async with sandbox.opening():
                await self._set_up(sandbox, files | for_apt, is_connected)
                await sandbox.meet_image(environment.user)
        async with sandbox.opening():
            for sidecar, its_image in zip(environment.sidecars, beside, strict=True):
                await sandbox.start_sidecar(sidecar, its_image, files)
            workdir = workdir_of(environment, image.config.get("WorkingDir"))
            await sandbox.prepare(workdir, environment.variables, tar, _ulimits(self._bubblewrap, environment))
        return sandbox

    async def _set_up(self, sandbox: LocalSandbox, files: dict[str, str], is_connected: bool) -> None:
        sandbox.write_files(files)
        await sandbox.hold_root()
        if is_connected:
            await sandbox.connect(self._firewall)

    async def why_no_network(self) -> str | None:
        self._no_network = self._no_network or asyncio.create_task(self._try_network())
        return await asyncio.shield(self._no_network)

    async def _try_network(self) -> str | None:
        try:
            if missing := slirp.missing_programs(self._firewall):
                raise SandboxLost(f"{' and '.join(missing)} must be installed (apt install slirp4netns nftables)")
            await (await self._open_on_machine(self._context, Environment(network=True), None, {}, True)).close()
        except SandboxLost as error:
            self._log.warning("tasks that ask for the network get none", cause=str(error))
            return f"local sandboxes get no network here: {error}"
        return None

    async def _first_that_works(self, ways: list[Bubblewrap]) -> LocalContext:
        for context in (LocalContext(bubblewrap, self._sandboxes) for bubblewrap in ways):
            try:
                await (await self._open_on_machine(context, Environment(), None, {}, False)).close()
            except (ImageUnavailable, SandboxLost) as error:
                cause = str(error).rpartition("bwrap: ")[2]
            else:
                return context
        raise BadInput(f"bubblewrap cannot make a sandbox ({cause}): allow user namespaces, or use Docker")


def _started(start: Callable[[], S]) -> S:
    try:
        return start()
    except OSError as error:
        raise SandboxLost(f"bubblewrap did not start: {error}") from error


def _ways_to_call(path: str, usage: str, namespace: UserNamespace | None) -> list[Bubblewrap]:
    """The safest first."""
    found = Cgroups.find()
    starts = [(namespace, False)] * bool(namespace) + [(None, True)] * (os.geteuid() == 0) + [(None, False)]
    return [
        Bubblewrap(path, start_in, as_nobody, "--size" in usage, can_disable_userns, cgroups)
        for start_in, as_nobody in starts
        for can_disable_userns in ([True, False] if "--disable-userns" in usage else [False])
        for cgroups in ([found, Cgroups()] if found.parents else [found])
    ]


def _network_files(environment: Environment) -> dict[str, str]:
    files = {"/etc/hosts": f"127.0.0.1 localhost {' '.join(host_names(environment))}\n::1 localhost\n"}
    return files | ({"/etc/resolv.conf": slirp.resolv_conf()} if environment.network else {})


def _ulimits(bubblewrap: Bubblewrap, environment: Environment) -> str:
    limits = bubblewrap.limits(environment.memory_mb, environment.processes)
    return "; ".join(f"ulimit -{_ULIMITS[kind][0]} {most // _ULIMITS[kind][1]}" for kind, most in limits.items())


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
