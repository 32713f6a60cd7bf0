"""Builds the requests of a client's run, and refuses those that the deployment or the run's record rules out."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from megaflow.bus.backoff import persist
from megaflow.client import batches, limits
from megaflow.client.tasks import Tasks, as_loaded
from megaflow.client.tracking import Tracker
from megaflow.client.workers import AvailableWorkers
from megaflow.domain.rollout import agents
from megaflow.domain.rollout.differences import differences, refuse_changes
from megaflow.producers.submitter import Submitter
from megaflow.projections.deployment_state import DeploymentState
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import Recipe, digest
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Task
from megaflow.tasksets import Loaded

REMEDY = "use another name"
KEPT_FROM_THE_START = {"token_in", "grading"}
"""Their defaults depend on the release and on the caller, so a resumed run keeps its own unless they are given."""

_NOT_COMPARED: dict[str, Any] = {"environment": {"is_1024_stated"}, "verifier": {"environment": {"is_1024_stated"}}}
"""Runs were stored without it, and they must resume."""


class Requester:
    """A `Run` and a `Feed` each have one, and decide what it asks for and when."""

    def __init__(
        self, submitter: Submitter, workers: AvailableWorkers, tracker: Tracker, settings: Settings, is_feed: bool
    ) -> None:
        self.run, self.submitter = submitter.run, submitter
        self.tracker = tracker
        self.settings = settings
        self.recipe, self._agents_archives = batches.recipe_of(settings)
        if is_feed and self.recipe.model and "token_in" not in settings.model_fields_set:
            self.recipe = self.recipe.model_copy(update={"token_in": True})
        self._deployment, self._workers, self._is_feed = submitter.deployment, workers, is_feed
        self._stored: dict[str, Task] = {}
        self._storing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def load(self, tasks: Tasks) -> list[Loaded]:
        if isinstance(tasks, Loaded):
            return [tasks]
        return await asyncio.to_thread(as_loaded, tasks, self.settings.filters, self.settings.slice)

    async def refuse_unservable(self, tasks: Sequence[Loaded], samples: int, needs_tokens: bool = False) -> None:
        """Raise `BadInput` if groups of this size could never finish, or would lack the token ids that are needed."""
        limits.refuse_size(samples)
        await self._workers.check_model(self.recipe, needs_tokens)
        ledger = await DeploymentState(self._deployment.stream, self._deployment.blobs).ledger()
        limits.refuse_quota(ledger, self.settings.queue)
        await self.refuse_tasks(tasks)

    async def refuse_tasks(self, tasks: Sequence[Loaded]) -> None:
        requests = [self.draft(task) for task in tasks]
        for request in requests:
            if objection := agents.objection(request):
                raise BadInput(objection)
        await self._workers.check(partial(limits.refuse_tasks, requests))

    async def check_recipe(self, is_new: bool) -> None:
        """Record the recipe, or refuse one that is not the run's. A command leaves its own only in its requests."""
        blobs, key = self._deployment.blobs, topics.client_key(self.run, "recipe")
        stored = await persist(blobs.get, key)
        earlier = Recipe.model_validate_json(stored) if stored else None
        if not (earlier or is_new):
            earlier = await anext(self.submitter.queued(), None)
        if earlier:
            unset = KEPT_FROM_THE_START - self.settings.model_fields_set
            self.recipe = self.recipe.model_copy(update={name: getattr(earlier, name) for name in unset})
            before, now = (it.model_dump(include=set(Recipe.model_fields)) for it in (earlier, self.recipe))
            refuse_changes(self.run, differences(before, now), REMEDY)
        if not stored:
            await persist(blobs.put, key, self.recipe.model_dump_json().encode())
        await self.submitter.store(self._agents_archives)

    async def queued_if_any_are_gone(self) -> set[str] | None:
        """The rollouts whose requests the queue still holds, or None if it holds all since the run began."""
        stream, topic = self._deployment.stream, topics.requests(self.settings.queue)
        if (await stream.spans(topic))[0].start <= self.submitter.began.get((topic, 0), 0):
            return None
        return {it.rollout_id async for it in self.submitter.queued()}

    async def request(self, task: Loaded, group: str, sample: int, retry: int = 0) -> e.RolloutRequested:
        """With the task's archives stored, so it is ready for `tracker.start`."""
        request = self.draft(task, group=group, sample=sample, retry=retry)
        async with self._storing[task.name]:
            if self._stored.get(task.name) != task.task:
                await self._store_task(task, request.task)
        return request

    def draft(self, task: Loaded, **place: object) -> e.RolloutRequested:
        """It may be sent only once `request` has stored its task."""
        settings = self.settings
        fields = {"run": self.run, "task": batches.runnable(task, settings), "sandbox": settings.sandbox}
        return batches.request_of(self.recipe, **fields, **place)

    async def _store_task(self, loaded: Loaded, task: Task) -> None:
        """A rollout's id holds only its task's name, so another task of that name would get this one's results.

        A feed may take one, since it gives that task's rollouts retry numbers that were never used.
        """
        blobs, key = self._deployment.blobs, topics.client_key(self.run, f"task-{digest(task.name)}")
        content = digest(task.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_COMPARED)).encode()
        earlier = await persist(blobs.get, key)
        if earlier is None or (earlier != content and self._is_feed):
            await self.submitter.store(loaded.archives)
            await persist(blobs.put, key, content)
        elif earlier != content:
            refuse_changes(self.run, [f"the task {task.name!r} has changed"], REMEDY)
        self._stored[task.name] = loaded.task
