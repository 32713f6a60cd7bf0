"""A host's warm sandboxes: each is opened ahead for one rollout, and gives way to real work."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

import structlog

from megaflow.consumers.cancelling import cancel_and_forget
from megaflow.consumers.environment.hosted_sandbox import HostContext, PreparedSandbox, prepare_sandbox, size_of
from megaflow.consumers.environment.machine import Machine
from megaflow.infra.scaffolds import scaffold
from megaflow.schemas import events as e
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.machines import Size

REVIEW_INTERVAL = 1.0
PROBE_SECONDS = 5.0

log = structlog.get_logger()


@dataclass(eq=False)
class WarmSandbox:
    until: float
    task: asyncio.Task[None] = field(init=False)
    opening: e.Open | None = None
    """Set when its turn to open has come."""
    size: Size = field(default_factory=Size)
    prepared: PreparedSandbox | None = None
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)

    def is_for(self, wanted: e.Open) -> bool:
        ours = self.opening and (self.opening.environment, self.opening.agent, self.opening.program)
        return ours == (wanted.environment, wanted.agent, wanted.program)

    async def close(self) -> None:
        cancel_and_forget(self.task)
        await asyncio.wait([self.task])


class WarmPool:
    """Every sandbox of the host is opened through it, so that it knows what real work takes."""

    def __init__(self, context: HostContext, machine: Machine, tasks: asyncio.TaskGroup) -> None:
        self._context, self._machine, self._tasks = context, machine, tasks
        self._sandboxes: dict[str, WarmSandbox] = {}
        self._used = Size()
        self._real_opens = 0
        self._is_quiet = asyncio.Event()
        self._is_quiet.set()
        self._turn = asyncio.Lock()

    def warm(self, rollout: str, hint: e.Warm) -> None:
        until = asyncio.get_running_loop().time() + hint.seconds
        if not hint.seconds:
            self.drop(rollout)
        elif rollout in self._sandboxes:
            self._sandboxes[rollout].until = until
        elif len(self._sandboxes) < self._machine.warm_sandboxes:
            entry = self._sandboxes[rollout] = WarmSandbox(until)
            entry.task = self._tasks.create_task(self._keep(rollout, entry, hint))

    def drop(self, rollout: str) -> None:
        if entry := self._sandboxes.pop(rollout, None):
            cancel_and_forget(entry.task)

    def clear(self) -> None:
        for rollout in list(self._sandboxes):
            self.drop(rollout)

    async def keep_reviewing(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(REVIEW_INTERVAL)
            for rollout, entry in list(self._sandboxes.items()):
                if entry.until <= clock() or self._machine.is_short_of_memory:
                    self.drop(rollout)

    async def open(self, rollout: str, stack: AsyncExitStack, context: HostContext, opening: e.Open) -> PreparedSandbox:
        """The rollout's warm sandbox if it has one that is right and well, and otherwise a new one."""
        size = size_of(opening)
        self._used += size
        stack.callback(self._give_back, size)
        self._real_opens += 1
        self._is_quiet.clear()
        try:
            if entry := self._sandboxes.pop(rollout, None):
                stack.push_async_callback(entry.close)
            self._make_way(opening)
            warm = await _adopt(entry, opening, opening.kind in context.kinds) if entry else None
            return warm or await prepare_sandbox(stack, context, opening)
        finally:
            self._real_opens -= 1
            if not self._real_opens:
                self._is_quiet.set()

    def _give_back(self, size: Size) -> None:
        self._used -= size

    def _make_way(self, opening: e.Open) -> None:
        """A warm sandbox keeps its image from being evicted, and a pull may need that part of the disk budget."""
        if self._sandboxes and not self._holds_images(opening):
            self.clear()
        while self._sandboxes and not self._has_room():
            self.drop(next(reversed(self._sandboxes)))

    def _holds_images(self, opening: e.Open) -> bool:
        images = self._context.runtime.held_images()
        return all(image in images for image in opening.environment.image_keys)

    def _has_room(self) -> bool:
        room = self._machine.room
        return room is None or Size.sum(entry.size for entry in self._sandboxes.values()).fits(room - self._used)

    async def _keep(self, rollout: str, entry: WarmSandbox, hint: e.Warm) -> None:
        """One that fails stays listed, so that it is not tried again. Its rollout meets the failure by itself."""
        try:
            async with AsyncExitStack() as stack:
                await self._prepare(stack, rollout, entry, hint)
                entry.is_settled.set()
                await asyncio.Event().wait()
        except Exception as error:
            log.info("a warm sandbox failed", rollout=rollout, cause=str(error))
        finally:
            entry.is_settled.set()

    async def _prepare(self, stack: AsyncExitStack, rollout: str, entry: WarmSandbox, hint: e.Warm) -> None:
        agent = hint.agent if scaffold(hint.agent, hint.program) else None
        opening = e.Open(sandbox=1, environment=hint.environment, agent=agent, program=hint.program)
        async with self._turn:
            await self._is_quiet.wait()
            entry.size = size_of(opening)
            if self._has_room() and self._holds_images(opening) and not self._machine.is_short_of_memory:
                entry.opening = opening
                entry.prepared = await prepare_sandbox(stack, self._context, opening)
            else:
                self.drop(rollout)


async def _adopt(entry: WarmSandbox, opening: e.Open, is_kind_chosen: bool) -> PreparedSandbox | None:
    """One that is still opening is waited for, since it is ahead of any new one. It may be of any kind."""
    if entry.is_for(opening) and not is_kind_chosen:
        await entry.is_settled.wait()
        if entry.prepared and await _answers(entry.prepared):
            return replace(entry.prepared, is_warm=True)
    cancel_and_forget(entry.task)
    return None


async def _answers(prepared: PreparedSandbox) -> bool:
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            outcome = await prepared.sandbox.run(":", PROBE_SECONDS)
    except (MegaFlowError, TimeoutError) as error:
        log.info("a warm sandbox did not answer", cause=str(error))
        return False
    return outcome.exit_code == 0 and not outcome.shell_restarted
