"""Batches of groups for a trainer, at its pace: the I/O around a `FeedPlan`."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from functools import cache
from typing import Any, Self

import structlog

from megaflow.bus import Record
from megaflow.bus.backoff import persist
from megaflow.client.background_tasks import BackgroundTasks
from megaflow.client.batches import runnable
from megaflow.client.connection import Connection
from megaflow.client.feed_cursor import KEY_PREFIX, FeedCursor, GroupOrder, GroupPlace
from megaflow.client.feed_plan import TASK_CAUSES, FeedOptions, FeedPlan, FeedStats, Try
from megaflow.client.feed_weights import OpenFeed, reset_for
from megaflow.client.groups import Group
from megaflow.client.tasks import Tasks
from megaflow.client.waiting import Pending
from megaflow.projections.stored_rollouts import onwards
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput, MegaFlowError, as_bad_input
from megaflow.schemas.rollouts import rollout_id

LEAVE_SECONDS = 10.0

log = structlog.get_logger()


class Feed:
    """From `Flow.feed`. Enter it with `async with`, and iterate over it."""

    def __init__(
        self, connection: Connection, tasks: Tasks, name: str | None, cursor: str | None, keywords: Mapping[str, Any]
    ) -> None:
        """Keywords are its `FeedOptions`, or else settings of its run."""
        settings = dict(keywords)
        with as_bad_input():
            self._options = FeedOptions(**{it: settings.pop(it) for it in FeedOptions.model_fields if it in settings})
        self._saved = None if cursor is None else FeedCursor.parse(cursor)
        self._name = self._saved.run if self._saved and name is None else name
        self._connection, self._stream = connection, connection.deployment.stream
        self._blobs = connection.deployment.blobs
        self._given, self._settings = tasks, settings
        self._is_open = False
        self._unheard: dict[str, Try] = {}
        """Rollouts under way whose first weights are not known."""
        self._sending, self._progress = asyncio.Lock(), asyncio.Event()

    @property
    def cursor(self) -> str:
        """JSON that covers the batches handed over so far, and the groups that were dropped on the way to them."""
        return self._plan.cursor.model_dump_json()

    @property
    def stats(self) -> FeedStats:
        """About the time from the batch before to the latest one."""
        return self._plan.stats

    @property
    def set_aside(self) -> dict[str, str]:
        """The tasks that this feed has stopped sampling because all of their rollouts fail, each with its error."""
        return dict(self._plan.set_aside)

    async def __aenter__(self) -> Self:
        options = self._options
        requester = self._requester = self._connection.draft_run(self._name, self._settings, is_feed=True)
        loaded = await requester.load(self._given)
        if not loaded:
            raise BadInput("a feed needs at least one task")
        self._tasks = {it.name: it for it in loaded}
        order = GroupOrder(self._tasks, options.seed)
        cursor = self._saved or FeedCursor.first(requester.run, order)
        cursor.refuse_other(requester.run, order)
        cursor = await self._among(order, cursor)
        await requester.refuse_unservable(loaded, options.width, needs_tokens=True)
        await self._connection.open_run(requester)

        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._connection.feed_names.hold(requester.run))
            await persist(self._blobs.put, self._tasks_key(order.digest), json.dumps(order.tasks).encode())
            await self._open(order, cursor)
            self._holding = stack.pop_all()
        return self

    async def _open(self, order: GroupOrder, cursor: FeedCursor) -> None:
        connection, options, run = self._connection, self._options, self._requester.run
        self._model = self._requester.recipe.model or ""
        control, slots, rollouts = [
            await self._stream.spans(it) for it in (topics.CONTROL, topics.SLOTS, topics.ROLLOUTS)
        ]
        earlier, unfinished, outdated = await self._earlier_tries()
        self._plan = FeedPlan(
            options, order, cursor, await connection.weight_history(self._model), earlier, unfinished, outdated
        )
        self._first_weights: tuple[int, int] | None = None

        self._entry, self._work, self._is_open = OpenFeed(run, self._model, bool(earlier)), BackgroundTasks(), True
        connection.feeds.append(self._entry)
        connection.waiting.despite[run] = TASK_CAUSES
        self._work.spawn(self._watch_weights(control[0].end))
        self._work.spawn(self._watch_for_a_cancellation(slots[0].end))
        if options.ahead and options.max_staleness is not None:
            for partition, span in rollouts.items():
                self._work.spawn(self._watch_calls(partition, span.end))

    async def __aexit__(self, *_: object) -> None:
        """What cannot be cancelled now, as when the bus is down, is cancelled by a restore or runs to its end."""
        self._is_open, self._saved, self._name = False, self._plan.cursor, self._requester.run
        self._entry.is_open = False
        self._connection.feeds.remove(self._entry)
        del self._connection.waiting.despite[self._name]
        self._plan.leave()
        async with self._holding:
            try:
                with suppress(TimeoutError, MegaFlowError):
                    await asyncio.wait_for(self._send(), LEAVE_SECONDS)
            finally:
                await self._work.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        """Nothing is awaited after the batch is taken, so a wait that is cancelled loses none."""
        if not self._is_open:
            raise MegaFlowError("a feed gives batches only inside its `with` block")
        self._work.check()
        await self._work.guard(self._choose_weights())
        batch = None
        while batch is None:
            self._plan.ask()
            await self._work.guard(self._readiness())
            self._work.check()
            self._plan.ask()
            batch = self._plan.take()
        self._act()
        if not batch:
            raise StopAsyncIteration
        return batch

    async def _readiness(self) -> None:
        """Requests go out before a batch does, in case the trainer then blocks the event loop."""
        self._act()
        while not self._plan.has_answer:
            self._progress.clear()
            await self._progress.wait()
        sent = asyncio.Event()
        self._work.spawn(self._send(sent))
        await sent.wait()
        await self._refuse_a_takeover()
        await self._refuse_other_weights()

    async def _choose_weights(self) -> None:
        """At the first request for a batch, since a trainer may publish its own once the feed is open."""
        connection, history = self._connection, await self._connection.weight_history(self._model)
        if self._first_weights is not None:
            await self._refuse_other_weights()
            return
        own, is_resuming = connection.published.get(self._model), self._plan.cursor.end > 0
        if reset := reset_for(self._entry, history, own, self._options.start_from, is_resuming):
            other = history.newest and history.newest.run
            if other and other != self._entry.run and await connection.feed_names.is_in_use(other):
                raise BadInput(f"the run {other!r} is training {self._model!r}: stop it, or use another model")
            await connection.publish(reset, self._entry)
            await connection.weight_history(self._model)
        self._first_weights = history.newest.rank if history.newest else (0, -1)

    async def _refuse_other_weights(self) -> None:
        newest = (await self._connection.weight_history(self._model)).newest
        if self._options.start_from == "live" or not newest or newest.rank == self._first_weights:
            return
        if newest.run not in (None, *(it.run for it in self._connection.feeds)):
            raise MegaFlowError(
                f"the run {newest.run!r} has published its weights as {self._model!r}: "
                "give each experiment a model of its own, or give start_from='live' to sample from another's"
            )

    async def _refuse_a_takeover(self) -> None:
        if await self._connection.feed_names.is_taken_over(run := self._requester.run):
            raise MegaFlowError(f"another feed took the name {run!r} while this one was not heard from")

    def _act(self) -> None:
        self._work.spawn(self._send())
        self._progress.set()

    async def _send(self, sent: asyncio.Event | None = None) -> None:
        """One at a time, since a cancellation covers only the requests that were sent before it."""
        requester, tracker = self._requester, self._requester.tracker
        async with self._sending:
            starts, cancels = self._plan.orders()
            if starts or cancels:
                await self._refuse_a_takeover()
            await tracker.cancel(map(self._id, cancels))
            requests = [
                await requester.request(self._tasks[task], key, sample, retry) for (task, key), sample, retry in starts
            ]
            self._entry.has_rollouts |= bool(starts)
            self._unheard |= {self._id(it): it for it in starts}
            for started, result in zip(starts, await tracker.start(requests) if starts else [], strict=True):
                self._work.spawn(self._receive(started, result))
        if sent:
            sent.set()

    async def _receive(self, started: Try, result: Pending) -> None:
        stored = await result
        rollout = await self._requester.tracker.rollout(stored)
        self._unheard.pop(rollout.rollout_id, None)
        was_aside = stored.task in self._plan.set_aside
        self._plan.ended(started, rollout, stored.cause)
        if stored.task in self._plan.set_aside and not was_aside:
            log.warning("a task is set aside, since all of its rollouts fail", task=stored.task, error=stored.error)
        self._act()

    async def _watch_for_a_cancellation(self, offset: int) -> None:
        wanted, run = e.CancelRequested.type.encode(), self._requester.run
        async with aclosing(self._stream.follow(topics.SLOTS, 0, offset, lambda it: wanted in it.value)) as batches:
            async for batch in batches:
                if any(it.data == e.CancelRequested(run=run) for it in batch):
                    self._plan.leave()
                    self._act()
                    raise MegaFlowError(
                        f"the run {run!r} was cancelled: open its feed again, with the cursor, to go on"
                    )

    async def _watch_weights(self, offset: int) -> None:
        async with aclosing(self._stream.follow(topics.CONTROL, 0, offset)) as batches:
            async for batch in batches:
                if any(isinstance(it.data, e.WeightsLive) for it in batch):
                    await self._connection.weight_history(self._model)
                    self._plan.recheck()
                    self._act()

    async def _watch_calls(self, partition: int, offset: int) -> None:
        """A result would tell too late that its rollout was not worth the wait."""

        def is_first_answer(record: Record) -> bool:
            return record.key in self._unheard and e.ModelResponded.type.encode() in record.value

        async with aclosing(self._stream.follow(topics.ROLLOUTS, partition, offset, is_first_answer)) as batches:
            async for batch in batches:
                for it in batch:
                    weights = it.data.reply.weights if isinstance(it.data, e.ModelResponded) else None
                    if weights and (running := self._unheard.pop(it.record.key, None)):
                        self._plan.sampled(running, weights)
                        self._act()

    async def _among(self, order: GroupOrder, cursor: FeedCursor) -> FeedCursor:
        """A cursor holds only a hash of its tasks' names, and the blob store has the names."""
        if cursor.tasks == order.digest:
            return cursor
        stored = await persist(self._blobs.get, self._tasks_key(cursor.tasks))
        if stored is None:
            raise BadInput(
                f"the cursor is of other tasks than these {len(order.tasks)}, "
                "and the run has no list of them: open it once with the same ones"
            )
        return cursor.moved(GroupOrder(json.loads(stored), order.seed), order)

    def _tasks_key(self, names: str) -> str:
        return topics.client_key(self._requester.run, f"tasks-{names}")

    async def _earlier_tries(self) -> tuple[set[Try], set[Try], set[Try]]:
        """All that a feed has sent in this run, those that have no result, and those whose task has changed."""
        if self._name is None:
            return set(), set(), set()
        submitter = self._requester.submitter
        tries, outdated = {}, set()
        current = cache(lambda name: runnable(self._tasks[name], self._requester.settings))
        async for it in submitter.queued():
            if it.group.startswith(KEY_PREFIX):
                tries[it.rollout_id] = Try(GroupPlace(it.task.name, it.group), it.sample, it.retry)
                if it.task.name in self._tasks and it.task != current(it.task.name):
                    outdated.add(tries[it.rollout_id])
        earlier = set(tries.values())
        for partition, span in (await self._stream.spans(topics.RESULTS)).items() if tries else ():
            unread = onwards(submitter.began, topics.RESULTS, partition, span)
            async for delivery in self._stream.read(topics.RESULTS, partition, unread, lambda _: False):
                tries.pop(delivery.record.key, None)
        return earlier, set(tries.values()), outdated

    def _id(self, it: Try) -> str:
        return rollout_id(self._requester.run, it.place.key, it.place.task, it.sample, it.retry)
