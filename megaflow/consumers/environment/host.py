"""The sandbox host: it carries out the commands that name it, each once, and answers on the rollout's partition."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

import structlog

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Stream
from megaflow.consumers.cancelling import cancel_and_forget
from megaflow.consumers.environment.endpoint import remove_dead
from megaflow.consumers.environment.hosted_sandbox import HostContext, HostedSandbox, open_sandbox
from megaflow.consumers.environment.machine import Machine
from megaflow.consumers.environment.recording import Recording
from megaflow.consumers.environment.warm_pool import WarmPool
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.infra.scaffolds.kits import KitUnavailable
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.topics import HEARTBEATS, HOSTS, ROLLOUTS

REMEMBERED_CLOSES = 50_000
SWEEP_INTERVAL = 10.0
SICK_INTERVAL = 1.0
IMAGES_INTERVAL = 1.0
IMAGES_REPEAT = 30.0
MEMORY_INTERVAL = 0.1
CROWDED_SECONDS = 30.0
FLUSH_SECONDS = 120.0
"""How long the answer to a collecting or a grading waits for the sandbox's checkpoints to be stored."""
LOSS_FLUSH_SECONDS = 5.0
"""How long the report of a loss waits for them."""

CAUSES: dict[type[Exception], Cause] = {
    ImageUnavailable: Cause.IMAGE_UNAVAILABLE,
    SandboxWrecked: Cause.SANDBOX_UNUSABLE,
    SandboxLost: Cause.SANDBOX_LOST,
    NoCheckpoint: Cause.RESTORE_FAILED,
    KitUnavailable: Cause.AGENT_UNAVAILABLE,
    BadInput: Cause.BAD_REQUEST,
}

Key = tuple[str, int]
"""A rollout and its sandbox's number."""

log = structlog.get_logger()


@dataclass
class HeldSandbox:
    """A sandbox from its `open` to its `close`, which it awaits even when it is lost."""

    task: asyncio.Task[None]
    commands: asyncio.Queue[e.Command] = field(default_factory=asyncio.Queue)
    notice: asyncio.Timeout | None = None
    """While the sandbox is open. Making it expire ends the sandbox."""
    eviction: e.EnvLost | None = None
    recording: Recording | None = None


class Host:
    """It joins no group, so hosts come and go without a rebalance. Its id is new at each start."""

    def __init__(
        self, stream: Stream, context: HostContext, host: str, machine: Machine, is_gone: Callable[[str], bool]
    ) -> None:
        self.kind = context.runtime.kind
        self.positions: dict[int, int] = {}
        """The next offset that it will read, in its one partition."""
        self._machine = machine
        self._stream, self._context, self._id = stream, context, host
        self._is_gone = is_gone
        self._is_sick = self._is_draining = False
        self._is_crowded = self._is_vacated = False
        self._check_wanted = asyncio.Event()
        self._places = asyncio.Semaphore(machine.capacity)
        self._footprint = asyncio.Semaphore(2 * machine.capacity)
        """A sandbox leaves its place before it is removed. This keeps a slow engine from piling such ones up."""
        self._held: dict[Key, HeldSandbox] = {}
        self._closed: OrderedDict[Key, None] = OrderedDict()
        self._tasks = asyncio.TaskGroup()
        self._warm_pool = WarmPool(context, machine, self._tasks)

    def describe(self, roles: list[str]) -> e.Heartbeat:
        machine = self._machine
        states = {"draining": self._is_draining, "sick": self._is_sick, "crowded": self._is_crowded, "up": True}
        return e.Heartbeat(
            roles=roles,
            state=next(state for state, holds in states.items() if holds),
            kind=self.kind.name,
            capabilities=sorted(self.kind.capabilities),
            capacity=machine.capacity,
            free=max(0, machine.capacity - len(self._held)),
            room=machine.room,
            **machine.settings.model_dump(include={"instance", "mode", "price"}),
        )

    async def drain(self, timeout: float) -> None:
        """Take no more sandboxes, and give ours a while to finish. Those that do not are rebuilt elsewhere."""
        self._is_draining = True
        self._warm_pool.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._held:
                    await asyncio.wait([held.task for held in self._held.values()])

    async def find_place(self) -> tuple[int, int]:
        """The partition and offset to read from. It must be known before a heartbeat invites commands."""
        partition = await persist(self._stream.bus.partition, HOSTS, self._id)
        return partition, (await self._stream.spans(HOSTS))[partition].end

    async def run(self, partition: int, offset: int) -> None:
        remove_dead(self._context.sockets)
        self.positions[partition] = offset
        batches = self._stream.follow(HOSTS, partition, offset, self._is_ours)
        async with self._tasks, aclosing(batches):
            self._tasks.create_task(self._keep_sweeping())
            self._tasks.create_task(self._announce_images())
            self._tasks.create_task(self._warm_pool.keep_reviewing())
            if self._machine.may_run_short:
                self._tasks.create_task(self._watch_memory())
            async for batch in batches:
                for record, event, problem in batch:
                    if problem:
                        await self._stream.reject(record, problem)
                    elif event and record.key:
                        self._obey(event.subject, event.data)
                self.positions[partition] = batch[-1].record.offset + 1

    def _obey(self, subject: str, data: e.Payload) -> None:
        match data:
            case e.Command():
                self._dispatch((subject, data.sandbox), data)
            case e.Prefetch():
                self._tasks.create_task(self._context.runtime.prefetch(data.environment, self._context.pack))
            case e.Warm() if not (self._is_draining or (subject, 1) in self._held or (subject, 1) in self._closed):
                self._warm_pool.warm(subject, data)
            case e.Drain():
                self._tasks.create_task(self._vacate(data.seconds))

    async def _vacate(self, seconds: float) -> None:
        await self.drain(seconds)
        self._is_vacated = True
        for key in self._held:
            self._evict(key, Cause.HOST_STOPPED, "its instance is being taken back")

    async def _announce_images(self) -> None:
        """It is repeated for a scheduler that has started since."""
        clock = asyncio.get_running_loop().time
        told: dict[str, list[str]] = {}
        when = clock()
        while True:
            await asyncio.sleep(IMAGES_INTERVAL)
            images = {image: list(layers) for image, layers in self._context.runtime.held_images().items()}
            if images != told or (images and clock() - when > IMAGES_REPEAT):
                await self._stream.post(HEARTBEATS, self._id, e.HostStocked(images=images))
                told, when = images, clock()

    async def _watch_memory(self) -> None:
        """The kernel would kill some process of any sandbox, which would look like that agent's doing.

        So the host stops taking sandboxes at twice its reserve, and at the reserve gives up the one with least to lose.
        """
        clock, reserve = asyncio.get_running_loop().time, self._machine.settings.reserved_memory_mb
        calm_from = clock()
        while True:
            available = self._machine.available_mb()
            living = [key for key, held in self._held.items() if held.notice]
            if available < 2 * reserve:
                self._warm_pool.clear()
            is_one_leaving = any(self._held[key].eviction for key in living)
            if available < reserve and len(living) > 1 and not is_one_leaving:
                self._evict(living[-1], Cause.HOST_CROWDED, f"its host had {available} MB of memory left")
                calm_from = clock() + CROWDED_SECONDS
            self._is_crowded = bool(living) and (available < 2 * reserve or clock() < calm_from)
            await asyncio.sleep(MEMORY_INTERVAL)

    def _evict(self, key: Key, cause: Cause, detail: str) -> None:
        held = self._held[key]
        if held.notice and not held.eviction:
            held.eviction = e.EnvLost(sandbox=key[1], cause=cause, detail=detail)
            held.notice.reschedule(0)

    async def _keep_sweeping(self) -> None:
        """It is the engine's health check too: a host with a dead engine has the most room, and must get no work."""
        while True:
            self._check_wanted.clear()
            try:
                if swept := await self._context.runtime.sweep(self._is_gone):
                    log.info("removed sandboxes that had no live host", count=swept)
                self._is_sick = False
            except SandboxLost as error:
                if not self._is_sick:
                    log.warning("taking no sandboxes until the engine answers", cause=str(error))
                self._is_sick = True
            await asyncio.sleep(SICK_INTERVAL)
            if not self._is_sick:
                with suppress(TimeoutError):
                    async with asyncio.timeout(SWEEP_INTERVAL):
                        await self._check_wanted.wait()

    def _is_ours(self, record: Record) -> bool:
        """A message with no key is for no host, and is read only to see whether it is junk."""
        return record.key in (self._id, "")

    def _dispatch(self, key: Key, command: e.Command) -> None:
        if isinstance(command, e.Close):
            self._close(key)
        elif key in self._held:
            self._held[key].commands.put_nowait(command)
        elif isinstance(command, e.Open) and key not in self._closed and not self._is_vacated:
            self._held[key] = HeldSandbox(self._tasks.create_task(self._hold(key, command)))
        else:
            cause = Cause.HOST_STOPPED if self._is_vacated else Cause.SANDBOX_LOST
            loss = e.EnvLost(sandbox=command.sandbox, cause=cause, detail="the host has no such sandbox")
            self._tasks.create_task(self._stream.post(ROLLOUTS, key[0], loss))

    def _close(self, key: Key) -> None:
        """Remember it, so that a late `open` from a stalled worker leaves no sandbox that nobody will close."""
        self._closed[key] = None
        self._warm_pool.drop(key[0])
        if len(self._closed) > REMEMBERED_CLOSES:
            self._closed.popitem(last=False)
        if held := self._held.pop(key, None):
            cancel_and_forget(held.task)

    async def _hold(self, key: Key, opening: e.Open) -> None:
        """A sandbox's life. It ends by cancellation, or by a fault, which is then the answer to every command."""
        rollout, number = key
        structlog.contextvars.bind_contextvars(rollout=rollout, sandbox=number)
        held = self._held[key]
        try:
            async with (
                asyncio.timeout(None) as held.notice,
                self._footprint,
                AsyncExitStack() as stack,
                self._places,
            ):
                opening_sandbox = open_sandbox(self._context, opening, partial(self._warm_pool.open, rollout))
                hosted, ready = await stack.enter_async_context(opening_sandbox)
                post = partial(self._stream.post, ROLLOUTS, rollout)
                await post(ready)
                if hosted.recorder and ready.is_recorded:
                    done = opening.restore.units if opening.restore else 0
                    held.recording = Recording(hosted.recorder, number, done, post)
                    await held.recording.begin(hosted.notes)
                await _serve(held, hosted, post, ready, _rank(opening))
        except Exception as error:
            loss, held.notice = held.eviction or self._loss_by(error, number), None
            if held.recording:
                await held.recording.flush(LOSS_FLUSH_SECONDS)
        finally:
            if held.recording:
                held.recording.stop()
        while True:
            await self._stream.post(ROLLOUTS, rollout, loss)
            await held.commands.get()

    def _loss_by(self, error: Exception, sandbox: int) -> e.EnvLost:
        self._check_wanted.set()
        cause = CAUSES.get(type(error))
        log.warning("lost a sandbox", cause=str(error), exc_info=cause is None)
        return e.EnvLost(
            sandbox=sandbox,
            cause=cause or Cause.SANDBOX_LOST,
            detail=str(error) or repr(error),
            build_log=error.build_log if isinstance(error, ImageUnavailable) else "",
        )


async def _serve(
    held: HeldSandbox,
    hosted: HostedSandbox,
    post: Callable[[e.Payload], Awaitable[object]],
    answer: e.Payload,
    last: tuple[int, ...],
) -> None:
    """A step is answered before its checkpoint is taken. What may end the sandbox is answered after all are stored."""
    while True:
        while _rank(command := await held.commands.get()) < last:
            pass
        if not _is_new(command, last):
            await post(answer)
            continue

        last, answer = _rank(command), await hosted.perform(command)
        is_unit = not isinstance(command, e.Collect | e.Grade)
        if held.recording and not is_unit:
            await held.recording.flush(FLUSH_SECONDS)
        await post(answer)
        if held.recording and is_unit:
            await held.recording.capture()


def _is_new(command: e.Command, last: tuple[int, ...]) -> bool:
    """Otherwise it repeats the last command, and gets the same answer."""
    return _rank(command) > last


def _rank(command: e.Command) -> tuple[int, ...]:
    """A sandbox's commands come in one order, so an equal one is a repeat and an earlier one is stale."""
    match command:
        case e.Execute():
            return command.stage, 1, command.step, command.action
        case e.Launch() | e.Respond():
            return command.stage, 1, command.step, isinstance(command, e.Respond)
        case e.Collect():
            return command.stage, 2
        case e.Grade():
            return command.stage, 3
    return command.stage, 0
