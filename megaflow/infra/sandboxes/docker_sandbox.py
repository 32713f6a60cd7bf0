"""A sandbox in a container, whose first process is root's and runs each command as the user that it is meant for."""

import asyncio
import tarfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from docker.errors import APIError

from megaflow.infra.docker_api import ENGINE_ERRORS, cause
from megaflow.infra.images.fetch import LocalImage
from megaflow.infra.images.provider import Images
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked, Shell
from megaflow.infra.sandboxes.accounts import ROOT, Account, Accounts
from megaflow.infra.sandboxes.container import Container, SandboxContainer
from megaflow.infra.sandboxes.firewall import Firewall, addresses_in
from megaflow.infra.sandboxes.helper import Helper
from megaflow.infra.sandboxes.replies import ShellReply
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.sandboxes.storage import Disk, StorageWatch
from megaflow.infra.sandboxes.supervisor import Streams, assignments
from megaflow.infra.sandboxes.task_sandbox import TESTS, TaskSandbox
from megaflow.infra.spool import Content, Spool, reader
from megaflow.schemas.tasks import Environment

RESOLV_CONF = "/etc/resolv.conf"

_DESCRIBE = r"""printf '%s\n\0%s\n\0' "$(</etc/passwd)" "$(</etc/group)" 2>&-; type -P tar head >&9"""
_TRY_SWITCH = 'path=$(type -P "$2") && "$path" "${@:3}" "$BASH" -p -c "((UID == $1))" 2>&9 && printf %s "$path"'
_OWN_FOLDER = '[[ -d $1 ]] || { mkdir -p -- "$1" && chown -h "$2" "$1"; }'

# Each folder is closed before what it holds is touched, since its last owner's processes may still run.
_HAND_OVER = """
mkdir -p /logs && chown 0:0 /logs && chmod 755 /logs || exit
for folder in "${@:2}"; do
    [[ -d $folder && ! -L $folder ]] || { rm -f "$folder" && mkdir "$folder"; } || exit
    chown "$1" "$folder" && chmod 755 "$folder" || exit
    chown -hR "$1" "$folder" 2>&9 || :
done
"""


@dataclass(frozen=True)
class DockerContext:
    """What all sandboxes on one Docker engine share."""

    images: Images
    helper: Helper
    architecture: str
    cores: int
    disk: Disk
    sandboxes: set[ShellSandbox]


class DockerSandbox(TaskSandbox):
    _has_disk = True

    def __init__(
        self, container: SandboxContainer, engine: DockerContext, image: LocalImage, environment: Environment
    ) -> None:
        super().__init__(container, engine.sandboxes, environment, min(environment.cpus, engine.cores))
        self.image, self.build_log = image.name, image.build_log
        self._container, self._engine, self._origin = container, engine, image
        self._storage = StorageWatch(
            environment.storage_limit_mb * 2**20, self._disk_usage, self._stop_writing, engine.disk
        )
        self.leases = AsyncExitStack()
        """Its images, which it gives back when it closes."""
        self._accounts = Accounts()
        """As the image had them, so that an agent cannot take the verifier's user away."""
        self._switches: dict[Account, list[str]] = {}
        self._agent = ROOT
        self._has_tar = True
        self._lent = {"/logs/verifier"}
        """The verifier's folders, which belong to the user of the latest command apart."""
        self._holder: Account | None = None

    async def meet_image(self, user: str | None) -> None:
        self._accounts, self._has_tar = await self._describe()
        self._user, self._agent = user, await self._account(user)
        if self._agent.is_root:
            self._holder = self._agent
        else:
            self._supervisor.send("mf_fence_shell")
            await self._hand_over(self._agent)

    async def raise_firewall(self, firewall: Firewall) -> None:
        """Before any of the task's commands and sidecars starts."""
        helper, record = self._engine.helper, await self._container.describe()
        links = record["NetworkSettings"]["Networks"].values()
        neighbours = [f"{link['IPAddress']}/{link['IPPrefixLen']}" for link in links if link["IPAddress"]]
        neighbours += addresses_in(await helper.call("addresses"))
        await helper.call(
            "load_rules", record["State"]["Pid"], firewall.rules(await self._read(RESOLV_CONF), neighbours)
        )

    async def close(self) -> None:
        self._storage.stop()
        try:
            await super().close()
        finally:
            await self.leases.aclose()

    @asynccontextmanager
    async def for_verifier(self, tests: Content | None, user: str | None) -> AsyncIterator[Shell]:
        try:
            async with super().for_verifier(tests, user) as shell:
                yield shell
        except Exception:
            await self._check_storage()
            raise
        await self._check_storage()

    async def push(self, name: str) -> str:
        await self._confirm_alive()
        try:
            return await self._engine.images.push(self._container.name, self._origin, name)
        except ImageUnavailable:
            await self._confirm_alive()
            raise

    async def upload(self, tar: Content, folder: str, *, replace: bool = True) -> None:
        owner = self._agent
        if folder == TESTS:
            owner = ROOT
            self._holder = self._holder if self._holder and self._holder.is_root else None
            self._lent.add(TESTS)
        if replace:
            await self._empty(folder)
            if not owner.is_root:
                await self._do(f"{folder} cannot be made", 'chown -h "$2" "$1"', folder, owner.owner)

        if not self._has_tar:
            await self._put(tar, folder, owner)
        # Root gives nothing away here: the agent may have planted links.
        elif owner.is_root or (await self._try_unpacking(tar, folder, await self._switch_to(owner))).exit_code != 0:
            await self._unpack(tar, folder)

    async def _furnish(self, tar: Content | None) -> None:
        if not self._agent.is_root:
            await self._do(f"{self.workdir} cannot be made", _OWN_FOLDER, self.workdir, self._agent.owner)
        is_plain = self._has_tar and self._agent.is_root
        await super()._furnish(tar if is_plain else None)
        if tar and not is_plain:
            await self._put(tar, self.workdir, self._agent)

    async def _become(self, user: str | None, *, apart: bool) -> None:
        account = await self._account(user)
        if apart and account != self._holder:
            await self._hand_over(account)
        self._supervisor.set_list("mf_switch", await self._switch_to(account))
        self._supervisor.set_list("mf_identity", assignments(await self._identity(user)))

    async def _identity(self, user: str | None) -> dict[str, str]:
        account = await self._account(user)
        identity = {} if user is None and account.is_root else {"HOME": account.home, "USER": account.name}
        if account.uid == (await self._account(None)).uid:
            identity = {name: value for name, value in identity.items() if name not in self._image_variables}
        return identity

    @property
    def _image_variables(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self._origin.config.get("Env") or [])

    async def _home(self) -> str:
        return (self._image_variables | await self._identity(self._user)).get("HOME", self._agent.home)

    def _machine(self) -> str:
        return self._engine.architecture

    async def _first_pid(self) -> int:
        return int((await self._container.describe())["State"]["Pid"])

    async def _enter(self, request: str) -> Streams:
        return await self._engine.helper.enter(request)

    async def _confirm_alive_if_killed(self, output: ShellReply) -> None:
        await self._check_storage()
        await super()._confirm_alive_if_killed(output)

    async def _confirm_alive(self) -> None:
        await self._check_storage()
        await super()._confirm_alive()

    async def _check_storage(self) -> None:
        """Before any result or fault is believed, since a full disk may be its cause."""
        await self._storage.check()
        self._supervisor.raise_failure()

    async def _disk_usage(self) -> int:
        containers = [self._container, *self._container.sidecars]
        return sum([await _disk_usage(container, self._engine.helper) for container in containers])

    async def _stop_writing(self, failure: SandboxLost | SandboxWrecked) -> None:
        self._supervisor.give_up(failure)
        await self._container.remove()

    async def _account(self, user: str | None) -> Account:
        user = user or self._origin.config.get("User") or "0"
        account = self._accounts.find(user) or (await self._describe())[0].find(user)
        if not account:
            raise ImageUnavailable(f"the task runs as {user}, and its image has no such user or group")
        return account

    async def _describe(self) -> tuple[Accounts, bool]:
        reply = await self._supervisor.ask("mf_do", _DESCRIBE, kept=2**20)
        return Accounts(*str(reply.text).split("\0")[:2]), reply.exit_code == 0

    async def _switch_to(self, account: Account) -> list[str]:
        if account.is_root:
            return []
        if account not in self._switches:
            self._switches[account] = await self._find_switch(account)
        return self._switches[account]

    async def _find_switch(self, account: Account) -> list[str]:
        for program, arguments in account.switches().items():
            reply = await self._supervisor.ask("mf_do", _TRY_SWITCH, account.uid, program, *arguments)
            if reply.exit_code == 0:
                return [str(reply.text), *arguments]
        raise await self._blame(f"none of {', '.join(account.switches())} can run a command as {account.name}")

    async def _hand_over(self, account: Account) -> None:
        self._holder = None  # In case this call is cancelled.
        await self._do(f"/logs cannot be given to {account.name}", _HAND_OVER, account.owner, *self._lent)
        self._holder = account

    async def _put(self, tar: Content, folder: str, owner: Account) -> None:
        """The engine unpacks it."""
        owned = await asyncio.to_thread(_owned_by, tar, owner)
        await self._confirm_alive()
        try:
            await self._container.put(owned, folder)
        except APIError as error:
            raise await self._blame(f"files cannot be put in {folder} ({cause(error)})") from error
        except ENGINE_ERRORS as error:
            raise SandboxLost(f"the Docker engine does not answer: {cause(error)}") from error


async def _disk_usage(container: Container, helper: Helper) -> int:
    """The engine's own figure leaves out volumes and deleted files that are open, and counts a file's holes."""
    record = await container.describe()
    if record["State"]["Running"]:
        volumes = [mount["Source"] for mount in record["Mounts"] if mount["Type"] == "volume"]
        with suppress(SandboxLost):
            return int(await helper.call("disk_usage", record["State"]["Pid"], volumes))
    return await container.layer_bytes()


def _owned_by(tar: Content, owner: Account) -> Spool:
    owned = Spool()
    with tarfile.open(fileobj=reader(tar)) as source, tarfile.open(fileobj=owned.as_file(), mode="w") as target:
        members = source.getmembers()
        for member in [*_implied_folders(members), *members]:
            member.uid, member.gid, member.uname, member.gname = owner.uid, owner.gid, "", ""
            target.addfile(member, source.extractfile(member) if member.isreg() else None)
    return owned


def _implied_folders(members: list[tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
    """The engine would give to root the folders that a tar file does not list."""
    paths = {PurePosixPath(member.name) for member in members}
    for implied in sorted({parent for path in paths for parent in path.parents[:-1]} - paths):
        folder = tarfile.TarInfo(str(implied))
        folder.type, folder.mode = tarfile.DIRTYPE, 0o755
        yield folder
