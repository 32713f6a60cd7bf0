"""The sandbox that both runtimes hand out: a held-open shell, commands apart from it, and uploads."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.resources import files

from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.sandboxes import Capture, Download, ImageUnavailable, SandboxLost, SandboxWrecked, bashrc
from megaflow.infra.sandboxes.replies import KEPT_BYTES, Excerpt, ShellReply, Spooled
from megaflow.infra.sandboxes.shell_state import script_of
from megaflow.infra.sandboxes.supervisor import PATIENCE, Enclosure, OutputChannel, Supervisor, assignments, quote
from megaflow.infra.spool import Content
from megaflow.infra.stopwatch import Stopwatch
from megaflow.schemas.actions import Outcome

DEFAULT_WORKDIR = "/app"

_FUNCTIONS = files(__package__).joinpath("shell.bash").read_bytes()
_NO_TERMINAL = {
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_PROGRESS_BAR": "off",
    "PYTHONUNBUFFERED": "1",  # Or a script that times out shows nothing.
}
_FURNISH = """
{ mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/{agent,artifacts}; } 2>&9
[[ -d $1 ]] || mkdir -p -- "$1"
"""
# The last mkdir has no -p, so that it fails if something has taken the place meanwhile.
_EMPTY = """
rm -rf -- "$1" 2>&9 || { chmod -R u+rwx -- "$1" && rm -rf -- "$1"; } && mkdir -p -- "${1%/*}/" && mkdir -- "$1"
"""
_STATE_BYTES = 2**20
_SECONDS_TO_UNWIND = 2.0


class ShellSandbox:
    """Stays in `siblings` until it is closed, so that its runtime can close what callers leave open."""

    def __init__(
        self, enclosure: Enclosure, siblings: set["ShellSandbox"], cpus: float, *, is_greeted: bool = True
    ) -> None:
        self.image: str | None = None
        self.build_log = ""
        self.workdir = DEFAULT_WORKDIR
        self.bashrc_variables: Mapping[str, str] = {}
        self._supervisor = Supervisor(enclosure, cpus)
        self._cpus = cpus
        self._variables: Mapping[str, str] = {}
        self._limits = ""
        self._siblings = siblings
        self._state = b""
        """Bash code that brings back the shell's last known folder and exported variables."""
        self._description: bytes | None = b""
        """Bash code that brings back all of the shell. It is empty until a command has run, and None when outdated."""
        self._is_running_apart = False
        """Asking the shell for anything meanwhile would lose that command's reply."""
        self._bashrc = b""
        """Bash code that the first shell starts with."""
        self._user: str | None = None
        """The held-open shell's."""
        self._has_shell = False
        self._is_shell_missed = True
        """False if it was ended for the tests, after which no command expects to find it."""
        self._closing: asyncio.Task[None] | None = None
        siblings.add(self)
        if is_greeted:
            self._supervisor.greet()

    @property
    def cpu_wait(self) -> float:
        return self._supervisor.cpu_wait.seconds

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[None]:
        """Close the sandbox if setting it up fails. No agent has run yet, so a wreck is the image's fault."""
        try:
            yield
        except BaseException as error:
            await self.close()
            if isinstance(error, SandboxWrecked):
                raise ImageUnavailable(f"the task's environment cannot be set up: {error}", self.build_log) from error
            if isinstance(error, ImageUnavailable):
                error.build_log = error.build_log or self.build_log
            raise

    async def prepare(self, workdir: str, variables: Mapping[str, str], tar: Content | None, limits: str = "") -> None:
        """Have PID 1 run the line `limits`, then fill the working folder and start the shell."""
        self._configure(workdir, variables, limits)
        await self._furnish(tar)
        await self._read_bashrc()
        await self._start_shell()

    def _configure(self, workdir: str, variables: Mapping[str, str], limits: str) -> None:
        self.workdir, self._variables, self._limits = workdir, variables, limits
        self._supervisor.evaluate(limits)
        self._supervisor.evaluate(f"mf_workdir={quote(workdir)}")
        self._supervisor.set_list("mf_variables", assignments({**_NO_TERMINAL, **variables}))

    async def run(self, command: str, timeout: float) -> Outcome:
        waited = self.cpu_wait
        with Stopwatch() as stopwatch:
            output, restarted = await self._run(command, timeout)
        return await self._outcome(output, stopwatch.seconds - (self.cpu_wait - waited), restarted)

    async def _run(self, command: str, timeout: float) -> tuple[ShellReply, bool]:
        """Also says whether the shell had to be restarted."""
        self._description = None
        restarted, self._is_shell_missed = self._is_shell_missed and not self._has_shell, True
        if not self._has_shell:
            await self._start_shell()

        output = await self._run_in_shell(_encode(command), timeout)
        if not output.begun and output.ending.startswith("died"):  # A background job killed it between commands.
            restarted = True
            await self._start_shell()
            output = await self._run_in_shell(_encode(command), timeout)

        if not self._has_shell:
            restarted = True
            await self._start_shell()
        return output, restarted

    async def run_apart(
        self, command: str, timeout: float, variables: Mapping[str, str], user: str | None = None
    ) -> Outcome:
        waited = self.cpu_wait
        with Stopwatch() as stopwatch:
            output = await self._run_apart(command, timeout, variables, user, KEPT_BYTES)
        return await self._outcome(output, stopwatch.seconds - (self.cpu_wait - waited), restarted=False)

    async def capture(self, command: str, timeout: float, limit: int, user: str | None = None) -> Capture:
        output = await self._run_apart(command, timeout, {}, user, limit)
        await self._confirm_alive_if_killed(output)
        return Capture(bytes(output.text.head), output.exit_code, output.text.fits_in_head)

    async def download(self, command: str, timeout: float, limit: int, user: str | None = None) -> Download:
        kept = Spooled(limit)
        output = await self._run_apart(command, timeout, {}, user, kept)
        await self._confirm_alive_if_killed(output)
        if kept.failure:
            raise SandboxLost(f"its host {kept.failure}")
        return Download(kept.spool, output.exit_code, kept.fits_in_head)

    async def push(self, name: str) -> str:
        raise ImageUnavailable("a sandbox that has no image cannot be pushed as one: give the task an image")

    async def _run_apart(
        self, command: str, timeout: float, variables: Mapping[str, str], user: str | None, kept: int | Excerpt
    ) -> ShellReply:
        await self._become(user, apart=True)
        supervisor, script = self._supervisor, _encode(command)
        mark = supervisor.begin()
        output = supervisor.expect(OutputChannel.CONTROL, kept)
        loads = supervisor.expect(OutputChannel.SHELL, 0)
        supervisor.send("mf_apart", mark, len(script), *assignments(variables), payload=script)
        self._is_running_apart = True
        try:
            await supervisor.insist(lambda: output.is_heard, ("mf_check_apart", mark))
            await supervisor.wait(lambda: bool(output.ending), timeout, ("mf_check_apart", mark))
            if not output.ending:
                supervisor.send("mf_stop_apart", mark)
                await supervisor.insist(lambda: bool(output.ending), ("mf_end_apart", mark, "late"))
        finally:
            if not output.ending:
                supervisor.send("mf_kill_job")
            supervisor.send("mf_leave_apart")
            loads.ending, self._is_running_apart = "late", False

        if not output.begun:
            raise await self._blame("bash no longer starts in it")
        return output

    async def upload(self, tar: Content, folder: str, *, replace: bool = True) -> None:
        if replace:
            await self._empty(folder)
        await self._unpack(tar, folder)

    async def close(self) -> None:
        if not self._closing:
            self._closing = asyncio.create_task(self._close())
            self._closing.add_done_callback(lambda _: self._siblings.discard(self))
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await self._supervisor.close()
        finally:
            await self._release()

    async def _release(self) -> None:
        """Give back what it held beside its processes."""

    async def _become(self, user: str | None, *, apart: bool) -> None:
        """Tell PID 1 whose the next shell or command apart is."""
        require_root(user)

    async def _furnish(self, tar: Content | None) -> None:
        await self._make_folders()
        if tar:
            await self._unpack(tar, self.workdir)

    async def _make_folders(self) -> None:
        await self._do(f"{self.workdir} cannot be made", _FURNISH, self.workdir)

    async def _home(self) -> str:
        """That of the held-open shell's user."""
        return "/root"

    async def _read_bashrc(self) -> None:
        named = self._variables.get("BASH_ENV", "")
        path = named if named.endswith("/.bashrc") else f"{self._variables.get('HOME') or await self._home()}/.bashrc"
        if bashrc.needs_reading(await self._read(path), is_bash_env=path == named):
            command = bashrc.report_command(path)
            report = await self._run_apart(command, bashrc.SECONDS, {"BASH_ENV": ""}, self._user, bashrc.MAX_BYTES)
            found = bashrc.Bashrc.parse(bytes(report.text.head), left_alone=_NO_TERMINAL)
            self.bashrc_variables, self._bashrc = found.variables, found.script.encode()

    async def _read(self, path: str) -> str:
        """A small file's text, or nothing if there is none."""
        return str((await self._supervisor.ask("mf_print", path, kept=2**20)).text)

    async def _empty(self, folder: str) -> None:
        await self._do(f"files cannot be put in {folder}", _EMPTY, folder.rstrip("/"))

    async def _unpack(self, tar: Content, folder: str) -> None:
        await self._require(await self._try_unpacking(tar, folder, []), f"files cannot be put in {folder}")

    async def _try_unpacking(self, tar: Content, folder: str, switch: list[str]) -> ShellReply:
        return await self._supervisor.ask("mf_unpack", len(tar), folder, *switch, payload=tar)

    async def _do(self, symptom: str, script: str, *arguments: str) -> None:
        await self._require(await self._supervisor.ask("mf_do", script, *arguments), symptom)

    async def _require(self, reply: ShellReply, symptom: str) -> None:
        if reply.exit_code != 0:
            cause = re.sub(r"^\w+: line \d+: ", "", str(reply.text).partition("\n")[0])[:200]
            raise await self._blame(f"{symptom} ({cause})")

    async def _blame(self, symptom: str) -> SandboxLost | SandboxWrecked:
        await self._confirm_alive()
        return await self._supervisor.fail(symptom)

    async def _confirm_alive(self) -> None:
        """A kill from outside may reach a command a moment before PID 1, and must not pass for the command's doing."""
        await self._supervisor.ask("mf_ping")

    async def _confirm_alive_if_killed(self, output: ShellReply) -> None:
        if (output.exit_code or 0) > 128:
            await self._confirm_alive()

    async def _start_shell(self) -> None:
        await self._become(self._user, apart=False)
        self._supervisor.send("mf_start_shell", len(_FUNCTIONS), "-c" if self._state else "", payload=_FUNCTIONS)
        await self._run_in_shell(self._state or self._bashrc or b":", PATIENCE)
        if not self._has_shell:
            raise await self._blame("bash no longer starts in it")

    async def _describe_shell(self) -> bytes:
        if self._description is None and self._has_shell and not self._is_running_apart:
            supervisor, request = self._supervisor, b"__mf_describe"
            mark = supervisor.begin()
            reply = supervisor.expect(OutputChannel.CONTROL, _STATE_BYTES)
            supervisor.send("mf_run", mark, len(request), payload=request)
            await supervisor.wait(lambda: bool(reply.ending), PATIENCE, ("mf_check_run", mark))
            if not (reply.ending and reply.text.fits_in_head):
                raise NoCheckpoint(f"its shell does not answer, or holds over {_STATE_BYTES >> 20} MB")
            if reply.ending == "1":
                raise NoCheckpoint("its shell is in a folder that was removed or moved")
            self._description = script_of(bytes(reply.text.head)) if reply.ending == "ready" else None
        return self._state if self._description is None else self._description

    async def _resume_shell(self, description: bytes) -> None:
        self._state = self._description = description
        await self._start_shell()

    async def _run_in_shell(self, script: bytes, timeout: float) -> ShellReply:
        supervisor = self._supervisor
        mark = supervisor.begin()
        output = supervisor.expect(OutputChannel.SHELL)
        state = supervisor.expect(OutputChannel.CONTROL, _STATE_BYTES)
        check = ("mf_check_run", mark)

        def is_done() -> bool:
            return bool(output.ending and state.ending)

        self._has_shell = False
        supervisor.send("mf_run", mark, len(script), payload=script)
        try:
            if await supervisor.wait(lambda: output.is_heard, PATIENCE, check):
                await supervisor.wait(is_done, timeout, check)
        finally:
            if not is_done():
                supervisor.send("mf_stop_run", mark)

        await supervisor.insist(lambda: bool(output.ending))
        if not await supervisor.wait(is_done, _SECONDS_TO_UNWIND, check):
            supervisor.send("mf_kill_shell")
            await supervisor.insist(is_done, check)

        if state.ending in ("ready", "exiting") and state.text.fits_in_head:
            self._state = bytes(state.text.head).replace(b"\0", b"")
        self._has_shell = state.ending == "ready"
        return output

    async def _outcome(self, output: ShellReply, seconds: float, restarted: bool) -> Outcome:
        await self._confirm_alive_if_killed(output)
        return Outcome(
            output=str(output.text),
            exit_code=output.exit_code,
            seconds=max(seconds, 0),
            shell_restarted=restarted,
        )


def require_root(user: str | None, why: str = "a sandbox with no image has only root") -> None:
    if user and not set(user.split(":")) <= {"root", "0"}:
        raise ImageUnavailable(f"the task runs as {user}, and {why}")


def _encode(command: str) -> bytes:
    """Bash cannot hold a NUL, and drops it from a script too. The blank keeps an empty command from being no bytes."""
    return command.encode(errors="replace").replace(b"\0", b"") or b" "
