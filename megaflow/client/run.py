"""An open run: it takes tasks, and hands over their groups as they finish."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from megaflow.client import batches, limits
from megaflow.client.connection import Connection
from megaflow.client.groups import Group
from megaflow.client.requester import Requester
from megaflow.client.run_cursor import RunCursor, RunProgress, SubmittedGroups
from megaflow.client.tasks import Source, Tasks
from megaflow.client.waiting import Pending, abandon
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import rollout_id
from megaflow.tasksets import Loaded

TASKS_AT_ONCE = 16

Results = asyncio.Future[list[e.TrajectoryStored]]


class FinishedGroup(NamedTuple):
    """A group that has finished, and has yet to be handed over."""

    submission: str
    place: int
    task: str
    key: str
    results: Results


async def start_run(
    connection: Connection, tasks: Tasks, name: str | None, group: str, cursor: str | None, settings: Mapping[str, Any]
) -> "Run":
    """Tasks that are refused do not use up the run's name."""
    saved = None if cursor is None else RunCursor.parse(cursor)
    if saved and name not in (None, saved.run):
        raise BadInput(f"the cursor is of the run {saved.run!r}, and not of {name!r}")
    requester = connection.draft_run(saved.run if saved else name, settings)
    loaded, samples = await requester.load(tasks), requester.settings.samples
    await requester.refuse_unservable(loaded, samples)
    await connection.open_run(requester)

    run = Run(requester, RunProgress(connection.deployment.blobs, requester.run))
    if saved:
        await run._restore(saved, loaded)
    await run._add_groups(loaded, group, samples)
    return run


class Run:
    """From `Flow.submit`."""

    def __init__(self, requester: Requester, progress: RunProgress) -> None:
        self._requester, self._tracker, self._progress = requester, requester.tracker, progress
        self._adding = asyncio.Lock()
        self._unfinished = 0
        self._finished: deque[FinishedGroup] = deque()
        self._changed = asyncio.Event()

    @property
    def name(self) -> str:
        return self._requester.run

    @property
    def cursor(self) -> str:
        """JSON that says which groups were added and which of them `groups` has yielded."""
        return self._progress.cursor

    async def add(self, tasks: Tasks, *, group: str = "", samples: int | None = None) -> None:
        """One group for each task. A task that already has one under the key `group` is left alone."""
        loaded = await self._requester.load(tasks)
        samples = self._requester.settings.samples if samples is None else samples
        await self._requester.refuse_unservable(loaded, samples)
        await self._add_groups(loaded, group, samples)

    async def groups(self) -> AsyncGenerator[Group, None]:
        """Each added group once, whole, as it finishes. It ends when all have been handed over."""
        while self._finished or self._unfinished:
            if not self._finished:
                self._changed.clear()
                await self._changed.wait()
                continue
            finished = self._finished.popleft()
            try:
                group = await self._group(finished.task, finished.key, finished.results.result())
            except BaseException:
                self._finished.appendleft(finished)
                self._changed.set()
                raise
            self._progress.mark_yielded(finished.submission, finished.place)
            yield group

    async def sample(self, task: Source | Loaded, *, group: str = "", samples: int | None = None) -> Group:
        """Submit one group and wait for just it, apart from `groups` and the cursor. Cancelling this cancels it."""
        found = await self._requester.load(task)
        if len(found) != 1:
            raise BadInput(f"`sample` takes one task, and {task} holds {len(found)}")
        samples = self._requester.settings.samples if samples is None else samples
        limits.refuse_size(samples)
        await self._requester.refuse_tasks(found)

        starting = asyncio.create_task(self._start_group(found[0], group, samples))
        try:
            results = await asyncio.gather(*(await asyncio.shield(starting)).values())
        except asyncio.CancelledError:
            await self._tracker.withdraw(starting)
            raise
        return await self._group(found[0].name, group, results)

    async def cancel(self) -> None:
        """End every rollout that was sent so far. Their groups still come, with those rollouts `cancelled`."""
        await self._tracker.cancel_run()

    async def _restore(self, cursor: RunCursor, tasks: Sequence[Loaded]) -> None:
        """Its requests were sent, so they are sent again only if the broker has deleted them."""
        queued, by_name = await self._requester.queued_if_any_are_gone(), {it.name: it for it in tasks}
        for submitted, places in await self._progress.restore(cursor):
            wanted = list(product([submitted.tasks[place] for place in places], range(submitted.samples)))
            ids = [rollout_id(self.name, submitted.key, task, sample, 0) for task, sample in wanted]
            futures, again = await self._tracker.watch(ids), []
            for (task, sample), rollout, future in zip(wanted, ids, futures, strict=True):
                if queued is None or rollout in queued or future.done():
                    continue
                if task not in by_name:
                    raise BadInput(f"the broker deleted a request for {task!r}: give that task with the cursor")
                again.append(await self._requester.request(by_name[task], submitted.key, sample))
            abandon(await self._tracker.start(again))
            self._await_groups(submitted, places, futures)

    async def _add_groups(self, tasks: Sequence[Loaded], group: str, samples: int) -> None:
        batches.check_size(len(tasks) * samples)
        for start in range(0, len(tasks), TASKS_AT_ONCE):
            await asyncio.gather(
                *(self._requester.request(it, group, 0) for it in tasks[start : start + TASKS_AT_ONCE])
            )
        by_name = {it.name: it for it in tasks}
        async with self._adding:
            if submitted := await self._progress.prepare(group, samples, list(by_name)):
                places = product(submitted.tasks, range(samples))
                requests = [self._requester.draft(by_name[task], group=group, sample=it) for task, it in places]
                futures = await self._tracker.start(requests)
                self._progress.mark_sent(submitted)
                self._await_groups(submitted, range(len(submitted.tasks)), futures)

    def _await_groups(self, submitted: SubmittedGroups, places: Sequence[int], futures: list[Pending]) -> None:
        name = submitted.id
        for number, place in enumerate(places):
            results = asyncio.gather(*futures[number * submitted.samples : (number + 1) * submitted.samples])
            results.add_done_callback(partial(self._finish, name, place, submitted.tasks[place], submitted.key))
            self._unfinished += 1

    def _finish(self, submission: str, place: int, task: str, key: str, results: Results) -> None:
        results.exception()  # `groups` raises it, and asyncio need not log it for each group.
        self._unfinished -= 1
        self._finished.append(FinishedGroup(submission, place, task, key, results))
        self._changed.set()

    async def _group(self, task: str, key: str, results: Sequence[e.TrajectoryStored]) -> Group:
        return Group(task, key, list(await asyncio.gather(*map(self._tracker.rollout, results))))

    async def _start_group(self, task: Loaded, group: str, samples: int) -> dict[str, Pending]:
        """A cancellation is a rollout's final word, so one that an earlier call gave up on is replaced by a retry."""
        started: dict[int, tuple[str, Pending]] = {}
        wanted, retry = list(range(samples)), 0
        while wanted:
            requests = [await self._requester.request(task, group, sample, retry) for sample in wanted]
            futures = await self._tracker.start(requests)
            started |= {it.sample: (it.rollout_id, future) for it, future in zip(requests, futures, strict=True)}
            wanted = [it for it in wanted if started[it][1].done() and started[it][1].result().status == "cancelled"]
            retry += 1
        return dict(started.values())
