"""An agent's program in its sandbox. Each command lets it run until it calls the model or exits."""

import asyncio
import shlex
from pathlib import Path

from megaflow.consumers.environment.endpoint import DETACH, SOCKET, Pending, SandboxEndpoint
from megaflow.consumers.environment.queries import Queries
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.sandboxes import Mounts, Pack, Sandbox, SandboxWrecked
from megaflow.infra.scaffolds import Assignment, Kit, Scaffold, Start
from megaflow.infra.scaffolds.kits import Kits
from megaflow.infra.stopwatch import Stopwatch
from megaflow.schemas import events as e
from megaflow.schemas.actions import Outcome
from megaflow.schemas.events import MAX_STRETCH
from megaflow.schemas.files import Files
from megaflow.schemas.models import Reply
from megaflow.schemas.programs import FOLDER as FOLDER
from megaflow.schemas.programs import Conversation, Exit, Program
from megaflow.schemas.rollouts import StopReason

BRIDGE = Kit("bridge", "1.8", conda=("socat=1.8",))
SOCKETS = "/opt/megaflow/sockets"
OWN_FILES = "/agent"
PORT = 18700
FOR_EVER = 10**9
START_SECONDS = 480
REPORT_SECONDS = 120
DETACH_SECONDS = 10
MAX_REPORT_BYTES = 32 * 2**20
KILLED = {128 + signal for signal in (1, 2, 9, 15)}

# The sandbox cannot reach its host by the network, so a bridge joins a port there to the host's socket.
LAUNCH = f"""
mf_pause() {{ read -t 0.05 <> <(:); }}
mf_end_children() {{
    local file stat parent=$1
    for file in /proc/[0-9]*/stat; do
        stat=; read -r -d '' stat <$file; set -- ${{stat%% *}} ${{stat##*) }}
        [[ $3 == "$parent" && $1 != "$BASHPID" ]] && {{ kill -STOP $1; mf_end_children $1; kill -KILL $1; }}
    done
}}
set -m
while :; do
    {BRIDGE.root}/bin/socat -t 0 TCP4-LISTEN:$mf_port,bind=127.0.0.1,fork,reuseaddr UNIX-CONNECT:{SOCKETS}/{SOCKET}
    mf_pause
done >/dev/null 2>&1 &
mf_bridge=$!; disown
{{ read <{SOCKETS}/{DETACH} && {{ [[ $REPLY ]] && mf_end_children $$; kill -KILL $$; }}; }} >/dev/null 2>&1 &
mf_watcher=$!; disown; set +m
trap 'kill -KILL -- -$mf_bridge -$mf_watcher 2>/dev/null' EXIT
until {{ true <>/dev/tcp/127.0.0.1/$mf_port; }} 2>/dev/null; do
    ((++mf_tries < 1200)) && {BRIDGE.root}/bin/socat -V >/dev/null || {{ echo "The bridge did not start."; exit 1; }}
    mf_pause
done
[[ $http_proxy$HTTP_PROXY$all_proxy$ALL_PROXY ]] && export {{no_proxy,NO_PROXY}}=127.0.0.1,${{no_proxy:-$NO_PROXY}}
(eval "$mf_command")
"""


def kits_of(scaffold: Scaffold) -> list[Kit]:
    return [BRIDGE, scaffold.kit] if scaffold.kit else [BRIDGE]


async def mounts_for(scaffold: Scaffold, kits: Kits, sockets: Path) -> Mounts:
    return {kit.root: await kits.installed(kit) for kit in kits_of(scaffold)} | {SOCKETS: sockets}


def _started(first: e.ModelRequested | e.ProgramExited) -> e.Payload:
    """The policy has no part in a scaffold's start-up, so that is not on its clock, and an end there is no reward."""
    if isinstance(first, e.ProgramExited):
        ending = first.exit
        crash = f"it stopped before its first model call ({ending.stop_reason}): {ending.outcome.output[-1000:]}"
        return first.model_copy(update={"exit": Exit(outcome=ending.outcome, crash=ending.crash or crash.strip())})
    return first.model_copy(update={"query": first.query and first.query.model_copy(update={"seconds": 0})})


def _blamed_on_policy(ending: Exit, last: Reply | None) -> Exit:
    """Once the policy has replied, a crash is graded, or it could erase a bad episode by causing or faking one."""
    if not ending.crash and ending.stop_reason != StopReason.FINISHED:
        return ending
    reason = StopReason.after(last) if last else StopReason.FINISHED
    if reason == StopReason.FINISHED and not ending.crash:
        return ending
    reason = StopReason.CRASHED if reason == StopReason.FINISHED else reason
    return ending.model_copy(update={"submitted": False, "stop_reason": reason})


class Runner:
    def __init__(self, sandbox: Sandbox, opening: e.Open, scaffold: Scaffold, endpoint: SandboxEndpoint) -> None:
        self._sandbox, self._opening, self._scaffold, self._endpoint = sandbox, opening, scaffold, endpoint
        self._user = opening.environment.user
        self._running: asyncio.Task[Outcome] | None = None
        self._asking: Pending | None = None
        self._launch: e.Launch
        self._start: Start
        self._queries: Queries

    async def launch(self, command: e.Launch, pack: Pack) -> e.Payload:
        await self._run(command, pack)
        if self._scaffold.kit and command.step == 1:
            return _started(await self._next(command.step, START_SECONDS))
        first = await self._next(command.step, command.timeout)
        if isinstance(first, e.ProgramExited) and command.step > 1:  # In an earlier stage, the policy had its say.
            return first.model_copy(update={"exit": _blamed_on_policy(first.exit, None)})
        return first

    async def resume(self, resumption: e.Resumption, pack: Pack) -> None:
        """The conversation comes from the log, and the program's files from the host, so the policy can alter neither.

        It may have broken the sandbox in other ways. That is `NoCheckpoint`, and a replay shows what it did.
        """
        launch, conversation = resumption.launch, resumption.conversation
        try:
            await self._run(launch, pack, conversation)
            first = await self._next(launch.step, START_SECONDS)
        except SandboxWrecked as error:
            raise NoCheckpoint(f"the agent's program did not start again: {error}") from error
        if not (isinstance(first, e.ModelRequested) and first.query and first.query.messages == conversation.messages):
            raise NoCheckpoint("the agent's program did not come back to its last call")

    async def _run(self, command: e.Launch, pack: Pack, conversation: Conversation | None = None) -> None:
        sandbox, repository = self._sandbox, self._opening.repository
        program = self._opening.program or Program()
        assignment = Assignment(
            instruction=command.instruction,
            model=command.model,
            url=f"http://127.0.0.1:{PORT}",
            key=self._endpoint.key,
            workdir=sandbox.workdir,
            repository=repository.path if repository else None,
            folder=FOLDER,
            program=program,
            conversation=conversation,
        )
        start = self._start = self._scaffold.start(assignment)
        self._endpoint.forget()
        self._launch, self._queries = command, Queries(self._scaffold.exit_code, is_resumable=start.is_resumable)

        await sandbox.upload(await pack(Files(text={".keep": "", **start.files})), FOLDER)
        if program.files:
            await sandbox.upload(await pack(program.files), OWN_FILES)
        script = f"mf_port={PORT} mf_command={shlex.quote(start.command)}{LAUNCH}"
        variables = {**sandbox.bashrc_variables, **start.variables, **program.variables}
        self._running = asyncio.create_task(sandbox.run_apart(script, FOR_EVER, variables, self._user))

    async def respond(self, command: e.Respond) -> e.Payload:
        assert self._asking and self._running
        is_waiting = self._asking.is_wanted and not self._running.done()
        self._asking.reply.set_result(command.reply)
        after = await self._next(command.step + 1, command.timeout)
        if not isinstance(after, e.ProgramExited):
            return after
        if after.exit.crash and not is_waiting:
            if command.step == 1:
                return after
            # Its client may have timed out on us. A replay has each answer at once, and shows whose fault it was.
            raise SandboxWrecked("the agent's program crashed while it waited for the model")
        return after.model_copy(update={"exit": _blamed_on_policy(after.exit, command.reply)})

    async def release(self) -> None:
        """Free the sandbox for other commands.

        A program that a limit left with no answer goes on waiting, because the tests may need a server that it started.
        Before another stage it has to end, or it could call the model there.
        """
        if self._running:
            await self._detach(ends_program=not self._launch.is_last_stage)

    async def _detach(self, *, ends_program: bool) -> None:
        """The program ends with the commands that it is running. What its finished commands left behind lives on."""
        if self._running and not self._running.done() and self._endpoint.ask_to_detach(ends_program=ends_program):
            await asyncio.wait([self._running], timeout=DETACH_SECONDS)
        await self.stop()

    async def stop(self) -> None:
        if running := self._running:
            self._running = None
            running.cancel()
            await asyncio.wait([running])
            if not running.cancelled():
                running.exception()  # The sandbox's next user meets the same fault.

    async def _next(self, step: int, timeout: float) -> e.ModelRequested | e.ProgramExited:
        assert self._running
        running = self._running
        place = {"sandbox": self._opening.sandbox, "stage": self._launch.stage, "step": step}
        waited = self._sandbox.cpu_wait

        def spent() -> float:
            return round(max(stopwatch.seconds - (self._sandbox.cpu_wait - waited), stopwatch.seconds / MAX_STRETCH), 6)

        with Stopwatch() as stopwatch:
            while not running.done() and (left := timeout - spent()) > 0:
                if asking := self._endpoint.take():
                    self._asking, call = asking, asking.call
                    query = self._queries.next(step, call.prompt, call.asked, spent())
                    return e.ModelRequested(**place, attempt=self._launch.attempt, query=query)
                arrival = asyncio.create_task(self._endpoint.arrival())
                try:
                    await asyncio.wait([running, arrival], timeout=left, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    arrival.cancel()

        seconds = spent()
        if running.done():
            ending = await self._read_exit(running.result().model_copy(update={"seconds": seconds}))
        else:
            await self._detach(ends_program=True)
            ending = Exit(outcome=Outcome(output="", exit_code=None, seconds=seconds), stop_reason=StopReason.TIMEOUT)
        return e.ProgramExited(**place, exit=ending)

    async def _read_exit(self, outcome: Outcome) -> Exit:
        # As a crash, this would let a policy erase a bad episode. A replay shows whether the agent's commands did it.
        if outcome.exit_code in KILLED:
            raise SandboxWrecked(f"the agent's program was killed by signal {outcome.exit_code - 128}")
        report = b""
        if self._start.report:
            report = (
                await self._sandbox.capture(self._start.report, REPORT_SECONDS, MAX_REPORT_BYTES, self._user)
            ).data
        try:
            return self._scaffold.exit(outcome, report.decode(errors="replace"))
        except Exception:  # The report comes from the sandbox, and may trip a plug-in in any way.
            return Exit(
                outcome=outcome, crash=f"it exited with {outcome.exit_code} and left no report that can be read"
            )
