"""A sandbox in a container, whose first process is root's and runs each command as the user that it is meant for."""

import asyncio
import tarfile
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import PurePosixPath

from docker.errors import APIError

from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost
from megaflow.infra.sandboxes.accounts import ROOT, Account, Accounts
from megaflow.infra.sandboxes.container import SandboxContainer
from megaflow.infra.sandboxes.docker_api import ENGINE_ERRORS, cause
from megaflow.infra.sandboxes.fetch import Image
from megaflow.infra.sandboxes.images import Images
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.sandboxes.supervisor import assignments
from megaflow.infra.spool import Content, Spool, reader

TESTS = "/tests"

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


class DockerSandbox(ShellSandbox):
    def __init__(self, container: SandboxContainer, images: Images, image: Image, siblings: set[ShellSandbox]) -> None:
        super().__init__(container, siblings)
        self.image, self.build_log = image.name, image.build_log
        self._container, self._images, self._origin = container, images, image
        self.loans = AsyncExitStack()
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

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self.loans.aclose()

    async def push(self, name: str) -> str:
        await self._confirm_alive()
        try:
            return await self._images.push(self._container.name, self._origin, name)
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
        identity = {} if user is None and account.is_root else {"HOME": account.home, "USER": account.name}
        if account.uid == (await self._account(None)).uid:
            from_image = {entry.partition("=")[0] for entry in self._origin.config.get("Env") or []}
            identity = {name: value for name, value in identity.items() if name not in from_image}
        self._supervisor.set_list("mf_switch", await self._switch_to(account))
        self._supervisor.set_list("mf_identity", assignments(identity))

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
