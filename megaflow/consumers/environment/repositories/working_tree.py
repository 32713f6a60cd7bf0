"""Calls the functions of trees.bash and history.bash in a sandbox's repository, and hands them files."""

import asyncio
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

from megaflow.infra.sandboxes import Capture, Download, Sandbox
from megaflow.infra.spool import Content, Spool, reader
from megaflow.schemas.repositories import Repository

MAX_OUTPUT_BYTES = 256 * 2**20
TIMEOUT = 600
INBOX = "/tmp/.grading"

_FUNCTIONS = "".join(files(__package__).joinpath(name).read_text() for name in ("trees.bash", "history.bash"))


@dataclass(frozen=True)
class WorkingTree:
    sandbox: Sandbox
    repository: Repository
    user: str | None

    async def run(self, script: str, *arguments: str) -> Capture:
        return await self.sandbox.capture(self._command(script, arguments), TIMEOUT, MAX_OUTPUT_BYTES, self.user)

    async def download(self, script: str, arguments: Sequence[str], limit: int) -> Download:
        return await self.sandbox.download(self._command(script, arguments), TIMEOUT, limit, self.user)

    async def send(self, contents: Mapping[str, Content], folder: str = INBOX, *, replace: bool = False) -> None:
        await self.sandbox.upload(await asyncio.to_thread(_tar, contents), folder, replace=replace)

    def _command(self, script: str, arguments: Sequence[str]) -> str:
        return "\n".join(
            [_FUNCTIONS, f"cd {shlex.quote(self.repository.path)}", f"set -- {shlex.join(arguments)}", script]
        )


def _tar(contents: Mapping[str, Content]) -> Spool:
    spool = Spool()
    with tarfile.open(fileobj=spool.as_file(), mode="w") as tar:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, reader(data))
    return spool


def complaint(done: Capture) -> str:
    return done.data[-400:].decode(errors="replace").strip() if done.exit_code is not None else "it timed out"
