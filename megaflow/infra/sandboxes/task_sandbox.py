"""What both runtimes' sandboxes add to the shell for grading: a place for the tests, and a watch on the network."""

import json
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager

from megaflow.infra.sandboxes import SandboxLost, SandboxWrecked, Shell, VerifierDisturbed
from megaflow.infra.sandboxes.accounts import Account
from megaflow.infra.sandboxes.checkpoints import CheckpointingSandbox
from megaflow.infra.sandboxes.enter import ENDED
from megaflow.infra.sandboxes.seccomp import system_call_filter
from megaflow.infra.sandboxes.shell import ShellSandbox
from megaflow.infra.sandboxes.supervisor import COMMAND, Enclosure, OutputChannel, Streams, assignments, quote
from megaflow.infra.spool import Content
from megaflow.schemas.tasks import Environment

TESTS = "/tests"

_ALONE, _SHELL_KEPT = 0, 1


class TaskSandbox(CheckpointingSandbox):
    _has_disk = _ignores_chown = False

    def __init__(
        self, enclosure: Enclosure, siblings: set[ShellSandbox], environment: Environment, cpus: float
    ) -> None:
        super().__init__(enclosure, siblings, cpus)
        self.network_limit: str | None = None
        self._environment = environment
        if environment.sidecars:
            self._no_checkpoints = "the task has sidecars, whose memory and files no checkpoint holds"
        self._has_mounted_folders = False

    @asynccontextmanager
    async def for_verifier(self, tests: Content | None, user: str | None) -> AsyncIterator[Shell]:
        is_alone = not self._has_mounted_folders and await self._end_shell_if_alone()
        if tests is None or is_alone:
            if tests is not None:
                await self.upload(tests, TESTS)
            yield self
            return

        self._has_mounted_folders = True
        shell = await self._start_verifier_shell(len(tests), user)
        try:
            await shell.set_up(self, tests, await self._identity(user))
            yield shell
        except (SandboxLost, SandboxWrecked) as error:
            await self._confirm_alive()
            raise (VerifierDisturbed(str(error)) if isinstance(error, SandboxWrecked) else error) from None
        finally:
            await shell.close()

    async def count_unreachable(self) -> int:
        if not self.network_limit:
            return 0
        rows = [row.split() for row in (await self._read("/proc/net/snmp")).splitlines()]
        counts = {
            (names[0], name): value
            for names, values in zip(rows[::2], rows[1::2], strict=False)
            for name, value in zip(names, values, strict=False)
        }
        no_route, refused, closed_port = (
            int(counts.get(key, 0))
            for key in [("Ip:", "OutNoRoutes"), ("Icmp:", "InDestUnreachs"), ("Udp:", "NoPorts")]
        )
        return no_route + refused - closed_port  # A closed port of its own answers with ICMP too.

    async def has_route(self) -> bool:
        routes = (await self._read("/proc/net/route")).splitlines()[1:] + (
            await self._read("/proc/net/ipv6_route")
        ).splitlines()
        return any("lo" not in route.split() for route in routes if route)

    def write_files(self, texts: Mapping[str, str]) -> None:
        for path, text in texts.items():
            self._supervisor.evaluate(f"[[ -L {path} ]] && rm {path}; printf %s {quote(text)} >{path}")

    async def _end_shell_if_alone(self) -> bool:
        """With none of the agent's processes left, there is nobody to hide the tests from."""
        answer = (await self._supervisor.ask("mf_end_shell_if_alone")).exit_code
        if answer != _SHELL_KEPT:
            self._has_shell, self._is_shell_missed, self._description = False, False, None
        return answer == _ALONE

    async def _start_verifier_shell(self, tar_bytes: int, user: str | None) -> "_VerifierShell":
        account = await self._account(user)
        request = {
            "pid": await self._first_pid(),
            "uid": account.uid,
            "gid": account.gid,
            "groups": account.groups,
            "filter": system_call_filter(self._machine(), ignores_chown=self._ignores_chown).hex(),
            "tar_bytes": tar_bytes,
            "space_mb": self._environment.memory_mb,
            "has_disk": self._has_disk,
            "command": COMMAND,
        }
        return _VerifierShell(_Entered(await self._enter(json.dumps(request))), self._cpus)

    @abstractmethod
    async def _account(self, user: str | None) -> Account: ...

    async def _identity(self, user: str | None) -> dict[str, str]:
        """The variables that go with that user."""
        return {}

    @abstractmethod
    def _machine(self) -> str:
        """Its kernel's architecture, as `uname -m` names it."""

    @abstractmethod
    async def _first_pid(self) -> int:
        """Of its first process, as `_enter` knows it."""

    @abstractmethod
    async def _enter(self, request: str) -> Streams:
        """Start the program `enter`."""


class _VerifierShell(ShellSandbox):
    """A second supervisor in the sandbox. It is the verifier's user, so its commands name none."""

    def __init__(self, enclosure: Enclosure, cpus: float) -> None:
        super().__init__(enclosure, set(), cpus, is_greeted=False)

    async def set_up(self, sandbox: ShellSandbox, tests: Content, identity: dict[str, str]) -> None:
        await self._supervisor.stream(tests)
        self._supervisor.greet()
        self._configure(sandbox.workdir, sandbox._variables, sandbox._limits)
        self._supervisor.set_list("mf_identity", assignments(identity))

    async def _become(self, user: str | None, *, apart: bool) -> None:
        pass


class _Entered:
    """The enclosure of a supervisor that `enter` started. The sandbox's processes can kill it, and that is a wreck."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._last_output = b""
        self._has_ended = False

    def write(self, data: bytes) -> None:
        self._streams.write(data)

    @property
    def unsent(self) -> int:
        return self._streams.unsent

    async def read(self) -> AsyncGenerator[tuple[OutputChannel, bytes], None]:
        """It ends at the last words, since what the tests left running may hold the pipes open."""
        async with aclosing(self._streams.read()) as frames:
            async for channel, data in frames:
                yield channel, data
                if channel is OutputChannel.CONTROL:
                    self._has_ended = ENDED in self._last_output + data
                    self._last_output = (self._last_output + data)[-300:]
                    if self._has_ended:
                        return

    async def blame(self, symptom: str, *, ended: bool) -> SandboxLost | SandboxWrecked:
        if not ended:
            return SandboxWrecked(symptom)
        if self._has_ended:
            return SandboxWrecked("its shell was killed, or could not start")
        return SandboxLost(
            f"the verifier cannot enter the sandbox: {self._last_output.decode(errors='replace').strip()}"
        )

    async def remove(self) -> None:
        await self._streams.remove()
