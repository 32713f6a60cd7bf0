"""Sandboxes in bubblewrap: one that is made of the machine's own programs, and one that is an overlay on an image."""

import asyncio
import os
import platform
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from megaflow.infra.checkpoints import NoCheckpoint, operations, uploads
from megaflow.infra.images.local import LocalImages, StoredImage
from megaflow.infra.namespace.client import Descriptor, opened
from megaflow.infra.namespace.disk_usage import disk_usage
from megaflow.infra.namespace.launch import Launch
from megaflow.infra.sandboxes import ImageUnavailable, Mounts, SandboxLost, enter
from megaflow.infra.sandboxes.accounts import ROOT, Account
from megaflow.infra.sandboxes.bubblewrap import Bubblewrap, Namespaces
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.infra.sandboxes.image_sandbox import ImageSandbox, variables_of
from megaflow.infra.sandboxes.local_sidecars import LocalSidecar
from megaflow.infra.sandboxes.overlays import Overlays
from megaflow.infra.sandboxes.pipes import Pipes, spawn
from megaflow.infra.sandboxes.shell import ShellSandbox, require_root
from megaflow.infra.sandboxes.supervisor import Streams
from megaflow.infra.sandboxes.task_sandbox import TaskSandbox
from megaflow.infra.spool import CHUNK_BYTES, Content, Spool, chunks
from megaflow.schemas.containers import Sidecar
from megaflow.schemas.tasks import Environment

T = TypeVar("T")

OPERATIONS_AT_ONCE = 16
ONLY_ROOT = "root is the only user of local sandboxes here: give this user a range in /etc/subuid, and install uidmap"
APT_SETTINGS = "/etc/apt/apt.conf.d/00megaflow"
NOT_PUSHED = ("/etc/hosts", "/etc/resolv.conf", APT_SETTINGS)

_LOG_FOLDERS = {"/logs/agent": 0o777, "/logs/artifacts": 0o777, "/logs/verifier": None}
_SUDOERS = "type -P sudo >&9 && cat /etc/sudoers /etc/sudoers.d/* 2>&9"
_NO_SETUID = "and no program can raise its privileges in a local sandbox: use --sandbox docker"


@dataclass(frozen=True)
class LocalContext:
    """What all local sandboxes of a host share."""

    bubblewrap: Bubblewrap
    sandboxes: set[ShellSandbox]
    operations: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(OPERATIONS_AT_ONCE))


class LocalSandbox(TaskSandbox):
    """What the two have in common."""

    _namespaces: Namespaces
    _context: LocalContext
    _upper: Path | None = None
    _root: Descriptor | None = None
    """Held open, since its first process's number may pass to another."""

    async def connect(self, firewall: Firewall) -> None:
        await self._namespaces.connect(firewall)

    async def hold_root(self) -> None:
        await self._confirm_alive()
        try:
            self._root = Descriptor(os.open(f"/proc/{self._namespaces.first_pid}/root", os.O_PATH))
        except OSError as error:
            raise SandboxLost(f"the sandbox has ended: {error.strerror}") from error

    async def _release(self) -> None:
        root, self._root = self._root, None
        if root is not None:
            os.close(root)
        await super()._release()

    async def _make_folders(self) -> None:
        if not await self._is_done_outside(uploads.make_folders, [{**_LOG_FOLDERS, self.workdir: None}]):
            await super()._make_folders()

    async def _empty(self, folder: str) -> None:
        if not await self._is_done_outside(uploads.empty, [folder.rstrip("/")]):
            await super()._empty(folder)

    async def _unpack(self, tar: Content, folder: str) -> None:
        if not await self._is_done_outside(uploads.put, [folder, False], tar):
            await super()._unpack(tar, folder)

    async def _is_done_outside(
        self, operation: Callable[..., None], arguments: Sequence[Any], tar: Content = b""
    ) -> bool:
        """That is quicker. If it fails, trying from inside shows whose fault that is."""
        self._supervisor.raise_failure()
        with suppress(NoCheckpoint, OSError, RecursionError, tarfile.TarError):
            await self._from_outside(operation, arguments, tar)
            return True
        return False

    def _machine(self) -> str:
        return platform.machine()

    async def _first_pid(self) -> int:
        return self._namespaces.first_pid

    async def _enter(self, request: str) -> Streams:
        command = [sys.executable, *enter.PYTHON_OPTIONS, enter.__file__, request]
        try:
            return Pipes(partial(spawn, command), self._context.bubblewrap.user)
        except OSError as error:
            raise SandboxLost(f"the verifier cannot enter the sandbox: {error}") from error

    async def _from_outside(
        self, operation: Callable[..., T], arguments: Sequence[Any], given: Content
    ) -> tuple[T, Spool]:
        if not (namespace := self._context.bubblewrap.namespace):
            raise NoCheckpoint("its host may make no user namespace")
        async with self._context.operations:
            with ExitStack() as stack:
                file = stack.enter_context(tempfile.TemporaryFile())
                if len(given) > CHUNK_BYTES:
                    await asyncio.to_thread(file.writelines, chunks(given))
                else:
                    file.writelines(chunks(given))
                file.seek(0)
                upper = stack.enter_context(opened(self._upper)) if self._upper else None
                if (root := self._root) is None:
                    raise SandboxLost("the sandbox was closed")
                place = operations.Place(root, upper or root, "user.overlay." if upper else None)
                result = await namespace.call(
                    operations.on_file, operation, place, Descriptor(file.fileno()), arguments
                )
                return result, Spool() if given else _spooled(file)


class MachineSandbox(LocalSandbox):
    checkpoint_base = "local, with no image"

    def __init__(self, context: LocalContext, environment: Environment, mounts: Mounts) -> None:
        bubblewrap = context.bubblewrap
        self._context = context
        self._namespaces = Namespaces(bubblewrap, environment, Launch(bubblewrap.on_machine(environment, mounts)))
        super().__init__(self._namespaces, context.sandboxes, environment, _cpus(environment))

    async def _account(self, user: str | None) -> Account:
        require_root(user)
        return ROOT


class OverlaySandbox(LocalSandbox, ImageSandbox):
    def __init__(
        self,
        context: LocalContext,
        environment: Environment,
        mounts: Mounts,
        overlays: Overlays,
        images: LocalImages,
        image: StoredImage,
    ) -> None:
        bubblewrap, folder = context.bubblewrap, overlays.new_folder()
        variables = {"HOME": "/root", "HOSTNAME": "sandbox"} | variables_of(image.config)
        options = ["--unshare-pid", "--unshare-net"]
        options += bubblewrap.on_image(str(folder), variables, environment.memory_mb, mounts)
        with overlays.overlay(folder, image.folder, image.lowerdir, list(mounts)) as overlay:
            self._namespaces = Namespaces(bubblewrap, environment, Launch(options, overlay=overlay))
        super().__init__(
            self._namespaces, context.sandboxes, environment, _cpus(environment), image.config, overlays.disk
        )
        self.image, self.build_log, self.checkpoint_base = image.name, image.build_log, f"local {image.id}"
        self._context, self._overlays, self._images, self._origin = context, overlays, images, image
        self._folders, self._upper, self._mounts = [folder], folder / "upper", mounts
        self._ignores_chown = not bubblewrap.has_users
        self._sidecars: list[LocalSidecar] = []

    async def meet_image(self, user: str | None) -> None:
        await super().meet_image(user)
        if not self._agent.is_root:
            sudoers = await self._supervisor.ask("mf_do", _SUDOERS, kept=2**16)
            if self._accounts.may_sudo(self._agent, str(sudoers.text)):
                raise ImageUnavailable(f"the task's user {self._agent.name} may use sudo, {_NO_SETUID}")

    async def start_sidecar(self, wanted: Sidecar, image: StoredImage, files: dict[str, str]) -> None:
        await self._confirm_alive()
        self._folders.append(self._overlays.new_folder())
        sidecar = LocalSidecar(self._context.bubblewrap, wanted, image, self._folders[-1], self._namespaces.first_pid)
        self._sidecars.append(sidecar)
        await sidecar.start(self._overlays, files, self._environment.processes, self._environment.build_timeout)

    async def push(self, name: str) -> str:
        await self._confirm_alive()
        assert self._upper
        with opened(self._upper, os.O_RDONLY) as upper:
            return await self._images.push(self._origin, upper, [*NOT_PUSHED, *self._mounts, "/sys"], name)

    async def _release(self) -> None:
        await asyncio.gather(*(sidecar.remove() for sidecar in self._sidecars))
        await super()._release()
        await asyncio.gather(*map(self._overlays.remove, self._folders))

    async def _account(self, user: str | None) -> Account:
        account = await super()._account(user)
        if not self._context.bubblewrap.has_users:
            require_root(None if account.is_root else account.name, ONLY_ROOT)
        return account

    async def _unpack_from_outside(self, tar: Content, folder: str) -> None:
        try:
            await self._from_outside(uploads.put, [folder, True], tar)
        except ConnectionError as error:
            raise SandboxLost(str(error)) from error
        except OSError as error:
            raise await self._blame(f"files cannot be put in {folder} ({error.strerror})") from error

    async def _disk_usage(self) -> int:
        assert self._context.bubblewrap.namespace
        try:
            return await self._context.bubblewrap.namespace.call(disk_usage, list(map(str, self._folders)), self._root)
        except OSError as error:
            raise SandboxLost(f"its files cannot be measured: {error}") from error


def _spooled(file: IO[bytes]) -> Spool:
    """A small one keeps no descriptor."""
    if (size := os.fstat(file.fileno()).st_size) > CHUNK_BYTES:
        return Spool.of_file(os.fdopen(os.dup(file.fileno()), "rb"))
    spool = Spool()
    spool.write(os.pread(file.fileno(), size, 0))
    return spool


def _cpus(environment: Environment) -> float:
    return min(environment.cpus, len(os.sched_getaffinity(0)))
