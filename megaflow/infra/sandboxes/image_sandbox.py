"""A sandbox on an image, whose first process is root's and runs each command as the user that it is meant for."""

import asyncio
import tarfile
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import PurePosixPath
from typing import Any

from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked, Shell
from megaflow.infra.sandboxes.accounts import ROOT, Account, Accounts
from megaflow.infra.sandboxes.replies import ShellReply
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.sandboxes.storage import Disk, StorageWatch
from megaflow.infra.sandboxes.supervisor import Enclosure, assignments
from megaflow.infra.sandboxes.task_sandbox import TESTS, TaskSandbox
from megaflow.infra.spool import Content, Spool, reader
from megaflow.schemas.tasks import Environment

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


def variables_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Those that an image's settings give."""
    return {name: value for name, _, value in (entry.partition("=") for entry in config.get("Env") or []) if name}


class ImageSandbox(TaskSandbox):
    _has_disk = True

    def __init__(
        self,
        enclosure: Enclosure,
        siblings: set[ShellSandbox],
        environment: Environment,
        cpus: float,
        config: Mapping[str, Any],
        disk: Disk,
    ) -> None:
        """`config` is the image's."""
        super().__init__(enclosure, siblings, environment, cpus)
        self._enclosure, self._config = enclosure, config
        self._storage = StorageWatch(environment.storage_limit_mb * 2**20, self._disk_usage, self._stop_writing, disk)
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

    @property
    def image_variables(self) -> Mapping[str, str]:
        return variables_of(self._config)

    async def meet_image(self, user: str | None) -> None:
        self._accounts, self._has_tar = await self._describe()
        self._user, self._agent = user, await self._account(user)
        if self._agent.is_root:
            self._holder = self._agent
        else:
            self._supervisor.send("mf_fence_shell")
            await self._hand_over(self._agent)

    async def restore(self, layers: Sequence[Content]) -> dict[str, str]:
        if not self._agent.is_root:
            self._holder = None  # The layers may give the verifier's folders to anyone.
        return await super().restore(layers)

    async def close(self) -> None:
        self._storage.stop()
        await super().close()

    async def _release(self) -> None:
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
            identity = {name: value for name, value in identity.items() if name not in self.image_variables}
        return identity

    async def _home(self) -> str:
        return {**self.image_variables, **await self._identity(self._user)}.get("HOME", self._agent.home)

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

    async def _stop_writing(self, failure: SandboxLost | SandboxWrecked) -> None:
        self._supervisor.give_up(failure)
        await self._enclosure.remove()

    async def _account(self, user: str | None) -> Account:
        user = user or self._config.get("User") or "0"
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
        owned = await asyncio.to_thread(_owned_by, tar, owner)
        await self._confirm_alive()
        await self._unpack_from_outside(owned, folder)

    @abstractmethod
    async def _unpack_from_outside(self, tar: Content, folder: str) -> None:
        """With the owners that it names, and none of the image's programs."""

    @abstractmethod
    async def _disk_usage(self) -> int:
        """The bytes that it and its sidecars have written."""


def _owned_by(tar: Content, owner: Account) -> Spool:
    owned = Spool()
    with tarfile.open(fileobj=reader(tar)) as source, tarfile.open(fileobj=owned.as_file(), mode="w") as target:
        members = source.getmembers()
        for member in [*_implied_folders(members), *members]:
            member.uid, member.gid, member.uname, member.gname = owner.uid, owner.gid, "", ""
            target.addfile(member, source.extractfile(member) if member.isreg() else None)
    return owned


def _implied_folders(members: list[tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
    """The folders that a tar file does not list would be root's."""
    paths = {PurePosixPath(member.name) for member in members}
    for implied in sorted({parent for path in paths for parent in path.parents[:-1]} - paths):
        folder = tarfile.TarInfo(str(implied))
        folder.type, folder.mode = tarfile.DIRTYPE, 0o755
        yield folder
