"""One sandbox on a host, from its opening to its close, and what each command does in it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from megaflow.bus.backoff import persist
from megaflow.consumers.environment import programs, repositories
from megaflow.consumers.environment.artifacts import FROM_THE_IMAGE, ROOT, TooLarge, give_artifacts, take_artifacts
from megaflow.consumers.environment.endpoint import SandboxEndpoint, serving
from megaflow.consumers.environment.grading import grade
from megaflow.consumers.environment.hardened_grading import HardenedGrading, summary_of
from megaflow.consumers.environment.readiness import unreadiness
from megaflow.consumers.environment.repositories.suites import grade_patch
from megaflow.infra.archives import Packer
from megaflow.infra.blobs import Blobs
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.checkpoints.recorder import Recorder
from megaflow.infra.sandboxes import ImageUnavailable, Runtime, Sandbox, SandboxLost, SandboxWrecked
from megaflow.infra.scaffolds import Scaffold, scaffold
from megaflow.infra.scaffolds.kits import Kits, KitUnavailable
from megaflow.infra.spool import Content, sha256
from megaflow.schemas import events as e
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files, Stored
from megaflow.schemas.machines import Size
from megaflow.schemas.rollouts import Work
from megaflow.schemas.tasks import Solution

CLEAR_GRADING = "rm -rf /tests/* /tests/.[!.]* /solution/* /solution/.[!.]* /logs/verifier/* /logs/verifier/.[!.]*"
STARTING_TREE = "starting_tree"
"""The note that says where in the sandbox the repository's first state is recorded."""
RUNNER_FILES = "runner_files"
"""The note that says what the task itself has done to the programs that run its tests."""
PROBE_SECONDS = 30.0


@dataclass(frozen=True)
class HostContext:
    """What all sandboxes of a host share."""

    runtime: Runtime
    blobs: Blobs
    kits: Kits
    image_repository: str | None = None
    checkpoint_limit_mb: int | None = None
    """With none, its sandboxes neither take nor restore checkpoints."""
    kinds: Mapping[str, Runtime] = field(default_factory=dict)
    """Those that `runtime` chooses among, if it has several."""

    @property
    def sockets(self) -> Path:
        return self.kits.folder / "sockets"

    @cached_property
    def _packer(self) -> Packer:
        return Packer(self.blobs)

    async def pack(self, files: Files) -> Content:
        return await persist(self._packer.pack, files)

    async def store(self, folder: str, suffix: str, data: Content) -> Stored:
        key = f"{folder}/{(await asyncio.to_thread(sha256, data))[:20]}{suffix}"
        await persist(self.blobs.put, key, data)
        return Stored(key=key, location=self.blobs.locate(key))

    async def fetch(self, stored: Stored) -> Content:
        data = await persist(self.blobs.open, stored.key)
        if data is None:
            raise BadInput(f"{stored.key} is not in this host's blob store")
        return data


class HostedSandbox:
    def __init__(self, context: HostContext, opening: e.Open, sandbox: Sandbox) -> None:
        self.runner: programs.Runner | None = None
        self.notes: dict[str, str] = {}
        """What this object has to know again when the sandbox is restored. Each checkpoint keeps them."""
        folder, limit = opening.checkpoint_folder, context.checkpoint_limit_mb
        self.recorder = Recorder(sandbox, context.blobs, folder, limit) if folder and limit else None
        self._context, self._opening, self._sandbox = context, opening, sandbox
        self._user = opening.environment.user
        self._graded: int | None = None

    async def perform(self, command: e.Command) -> e.Payload:
        runner = self.runner
        match command:
            case e.Execute():
                return await self._execute(command)
            case e.Launch() if runner:
                return await runner.launch(command, self._context.pack)
            case e.Respond() if runner:
                return await runner.respond(command)

        if runner:
            await runner.release()
        match command:
            case e.Advance():
                return await self._advance(command)
            case e.Collect():
                return e.WorkCollected(sandbox=command.sandbox, work=await self._collect(command))
            case e.Grade():
                return await self._grade(command)
        raise BadInput(f"this sandbox cannot take {command.type}")

    async def _execute(self, command: e.Execute) -> e.ActionExecuted:
        if command.solution:
            await self._sandbox.upload(await self._context.pack(command.solution), "/solution")
        outcome = await self._sandbox.run(command.command, command.timeout)
        return e.ActionExecuted(sandbox=command.sandbox, step=command.step, action=command.action, outcome=outcome)

    async def _advance(self, command: e.Advance) -> e.StageStarted:
        sandbox, stage = self._sandbox, command.next
        if self._graded != command.stage - 1:
            alike = {"sandbox": command.sandbox, "grading": command.grading, "references": command.references}
            await self._grade(e.Grade(**alike, stage=command.stage - 1, verifier=command.previous))
        await sandbox.run_apart(CLEAR_GRADING, command.timeout, {}, ROOT)
        if stage.files:
            await sandbox.upload(await self._context.pack(stage.files), sandbox.workdir, replace=False)
        if problem := await unreadiness(sandbox, stage.setup, stage.healthcheck, command.timeout, self._user):
            raise SandboxWrecked(f"the stage {stage.name!r} cannot start: {problem}")
        if command.grading == "hardened":
            self.notes[RUNNER_FILES] = await summary_of(sandbox, self._opening.environment)
        return e.StageStarted(sandbox=command.sandbox, stage=command.stage)

    async def _collect(self, command: e.Collect) -> Work:
        sandbox, context, repository = self._sandbox, self._context, self._opening.repository
        patch = artifacts = image = problem = None
        limit = self._most_work
        try:
            if repository and command.submission is not None:
                patch = await context.store(command.folder, ".patch", command.submission.encode(errors="replace"))
            elif repository:
                taken = await repositories.take_patch(sandbox, repository, self.notes[STARTING_TREE], self._user, limit)
                patch = await context.store(command.folder, ".patch", taken)
            if command.artifacts:
                taken = await take_artifacts(sandbox, command.artifacts, limit, self._user)
                artifacts = await context.store(command.folder, ".tar", taken)
        except TooLarge as error:
            problem = str(error)

        if command.push_as:
            if not context.image_repository:
                raise BadInput("the task pushes its sandbox as an image, and this host has no image_repository")
            await sandbox.run_apart(f"rm -rf {programs.FOLDER}", programs.REPORT_SECONDS, {}, ROOT)
            image = await sandbox.push(f"{context.image_repository}:{command.push_as}")
        return Work(patch=patch, artifacts=artifacts, image=image, problem=problem)

    async def _grade(self, command: e.Grade) -> e.VerifierFinished:
        sandbox, context, work = self._sandbox, self._context, command.work or Work()
        self._graded = command.stage
        if work.artifacts and command.verifier.environment:
            await give_artifacts(sandbox, await context.fetch(work.artifacts))
        is_agents_own = not (command.repository or command.verifier.environment or command.is_control)
        if is_agents_own and command.grading == "hardened":
            hardened = HardenedGrading(sandbox, self._opening.environment, command, context.pack, self._untouched)
            return await hardened.run(self.notes.get(RUNNER_FILES, "{}"))
        if not command.repository:
            finished = await grade(sandbox, command, context.pack)
            if finished.reward is None and command.is_control and command.solution:
                await self._solve(command, command.solution)  # The task's bug may be what stops the tests.
                finished = await grade(sandbox, command, context.pack)
            return finished

        patch = await context.fetch(work.patch) if work.patch else b""
        finished, log = await grade_patch(sandbox, command, patch, context.pack)
        stored = await context.store(command.folder, ".log", log) if log is not None else None
        return finished.model_copy(update={"log": stored})

    @asynccontextmanager
    async def _untouched(self) -> AsyncIterator[Sandbox]:
        opening = e.Open(sandbox=self._opening.sandbox, environment=self._opening.environment, kind=self._opening.kind)
        async with open_sandbox(self._context, opening) as (apart, _):
            yield apart._sandbox

    async def _solve(self, command: e.Grade, solution: Solution) -> None:
        """Leave in this sandbox what the oracle would."""
        if command.workplace:
            opening = e.Open(sandbox=command.sandbox, environment=command.workplace, kind=self._opening.kind)
            async with open_sandbox(self._context, opening) as (apart, _):
                await apart._solve(command.model_copy(update={"workplace": None}), solution)
                taken = await take_artifacts(apart._sandbox, command.artifacts, apart._most_work, apart._user)
            await give_artifacts(self._sandbox, taken)
        else:
            await self._sandbox.upload(await self._context.pack(solution.files), "/solution")
            await self._sandbox.run(solution.command, e.SOLUTION_SECONDS)

    @property
    def _most_work(self) -> int:
        return self._opening.environment.storage_limit_mb * 2**20 + FROM_THE_IMAGE


@dataclass(frozen=True)
class PreparedSandbox:
    """A sandbox that holds the task's files, and in which none of the task's code has run."""

    sandbox: Sandbox
    endpoint: SandboxEndpoint | None
    """For an agent that is a program."""
    is_warm: bool = False


def size_of(opening: e.Open) -> Size:
    program = _program_of(opening)
    return opening.environment.size + Size(memory_mb=program.memory_mb if program else 0)


async def prepare_sandbox(stack: AsyncExitStack, context: HostContext, opening: e.Open) -> PreparedSandbox:
    """It lasts as long as the stack."""
    environment, endpoint, mounts = opening.environment, None, None
    if program := _program_of(opening):
        try:
            endpoint = await stack.enter_async_context(serving(context.sockets))
        except OSError as error:
            raise KitUnavailable(f"cannot make a socket in {context.kits.folder}: {error}") from error
        mounts = await programs.mounts_for(program, context.kits, endpoint.folder)
        environment = environment.model_copy(update={"memory_mb": environment.memory_mb + program.memory_mb})
    sandbox = await context.kinds.get(opening.kind or "", context.runtime).open(environment, context.pack, mounts)
    stack.push_async_callback(sandbox.close)
    return PreparedSandbox(sandbox, endpoint)


@asynccontextmanager
async def open_sandbox(
    context: HostContext,
    opening: e.Open,
    prepare: Callable[[AsyncExitStack, HostContext, e.Open], Awaitable[PreparedSandbox]] = prepare_sandbox,
) -> AsyncIterator[tuple[HostedSandbox, e.EnvReady]]:
    """The task's set-up is never run ahead of this, since it may read the clock or act on the world."""
    clock = asyncio.get_running_loop().time
    began, program = clock(), _program_of(opening)
    point = opening.restore if opening.checkpoint_folder and context.checkpoint_limit_mb else None
    async with AsyncExitStack() as stack:
        prepared = await prepare(stack, context, _without_files(opening) if point else opening)
        sandbox = prepared.sandbox
        hosted = HostedSandbox(context, opening, sandbox)
        if point and hosted.recorder:
            hosted.notes = await _restore(hosted.recorder, point.checkpoint, sandbox, opening)
        else:
            await _make_ready(hosted, sandbox, opening)
        if program and prepared.endpoint:
            hosted.runner = programs.Runner(sandbox, opening, program, prepared.endpoint)
            stack.push_async_callback(hosted.runner.stop)
            if point and opening.resume:
                await hosted.runner.resume(opening.resume, context.pack)

        facts = {"image": sandbox.image, "build_log": sandbox.build_log, "is_warm": prepared.is_warm}
        facts |= {"is_restored": bool(point), "is_recorded": bool(hosted.recorder)}
        facts["agent_version"] = program.kit.version if program and program.kit else None
        yield hosted, e.EnvReady(sandbox=opening.sandbox, seconds=round(clock() - began, 6), **facts)


def _program_of(opening: e.Open) -> Scaffold | None:
    program = scaffold(opening.agent, opening.program) if opening.agent else None
    if opening.agent and not program:
        raise KitUnavailable(f"this host knows no scaffold named {opening.agent!r}")
    return program


async def _make_ready(hosted: HostedSandbox, sandbox: Sandbox, opening: e.Open) -> None:
    wanted = opening.environment
    if problem := await unreadiness(sandbox, wanted.setup, wanted.healthcheck, wanted.build_timeout, wanted.user):
        raise ImageUnavailable(f"the task's environment did not get ready: {problem}", sandbox.build_log)
    if opening.repository:
        tree = await repositories.prepare(sandbox, opening.repository, opening.grading, wanted.user)
        hosted.notes[STARTING_TREE] = tree
    elif opening.grading == "hardened" and (wanted.files or wanted.setup or wanted.healthcheck):
        hosted.notes[RUNNER_FILES] = await summary_of(sandbox, wanted)


def _without_files(opening: e.Open) -> e.Open:
    return opening.model_copy(update={"environment": opening.environment.model_copy(update={"files": None})})


async def _restore(recorder: Recorder, checkpoint: Checkpoint, sandbox: Sandbox, opening: e.Open) -> dict[str, str]:
    """The agent wrote what it holds, so however that fails it is `NoCheckpoint`, which costs the rollout nothing."""
    wanted = opening.environment
    try:
        async with asyncio.timeout(e.RESTORE_SECONDS):
            notes = await persist(recorder.restore, checkpoint)
            for check in (wanted.healthcheck, opening.stage_healthcheck):
                if problem := await unreadiness(sandbox, None, check, wanted.build_timeout, wanted.user):
                    raise NoCheckpoint(problem)
            if (await sandbox.run(":", PROBE_SECONDS)).timed_out:
                raise NoCheckpoint("its shell does not answer")
            return notes
    except (NoCheckpoint, SandboxLost):
        raise
    except TimeoutError:
        raise NoCheckpoint(f"it took over {e.RESTORE_SECONDS} s") from None
    except Exception as error:
        raise NoCheckpoint(str(error) or repr(error)) from error
