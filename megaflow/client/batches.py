"""The requests that one command asks for, and how they must agree with what their run already holds."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from megaflow import tasksets
from megaflow.client.agent_programs import program_of
from megaflow.domain.rollout import agents
from megaflow.infra.spool import Content
from megaflow.producers.forks import regraded
from megaflow.schemas import events as e
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.rollouts import Recipe, Request
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Task
from megaflow.tasksets.bundles import Bundler

MAX_ROLLOUTS = 5_000_000

Archives = Mapping[str, Callable[[], Content]]


@dataclass
class RequestBatch:
    run: str
    requests: list[e.RolloutRequested]
    is_new: bool
    """We made the name up, so there is no earlier start to look for."""
    archives: Mapping[str, Archives] = field(default_factory=dict)
    """For each task, the blobs that it needs and how to make them."""

    def refuse_images(self) -> None:
        for request in self.requests:
            refuse_image(request.task)


@dataclass(frozen=True)
class TaskOrder:
    """All that is asked of one task."""

    request: e.RolloutRequested
    """For its first sample."""
    samples: int
    source: str
    archives: Archives

    def sample(self, number: int) -> e.RolloutRequested:
        return e.RolloutRequested(**vars(self.request) | {"sample": number}) if number else self.request


def new_name(prefix: str = "run") -> str:
    return f"{prefix}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def check_size(rollouts: int) -> None:
    if rollouts > MAX_ROLLOUTS:
        raise BadInput(f"{rollouts} rollouts are more than the {MAX_ROLLOUTS} of one command")


def refuse_nameless_retry(retry_failed: bool, is_new: bool) -> None:
    if retry_failed and is_new:
        raise BadInput("--retry-failed needs the --name of an earlier run")


def orders_of(
    sources: Sequence[str], run: str, settings: Settings, sandbox: SandboxKind | None, push: bool
) -> Iterator[TaskOrder]:
    """Read and check tasks only as far as asked: `BadInput` may come after some good ones."""
    if push and settings.sandbox == "local":
        raise BadInput("--push needs Docker: a local sandbox is no image")
    tasks = tasksets.load(sources, settings.filters, settings.slice)
    for count, loaded in enumerate(tasks, 1):
        check_size(count * settings.samples)
        task = runnable(loaded, settings)
        if count == 1:  # Only now, so that a mistyped path is the first thing that a user hears of.
            recipe, archives = recipe_of(settings)
        task = task.model_copy(update={"pushes_image": True}) if push else task
        request = request_of(recipe, run=run, task=task, sandbox=sandbox)
        try:
            _refuse_unfit(request, settings)
        except BadInput as error:  # What the first task meets may be wrong with the command. Later it is the task.
            raise BadInput(f"{loaded.source}: {error}") if count > 1 else error from None
        yield TaskOrder(request, settings.samples, loaded.source, {**loaded.archives, **archives})


def from_tasks(
    sources: Sequence[str], name: str | None, settings: Settings, sandbox: SandboxKind | None, push: bool = False
) -> RequestBatch:
    """A task's samples are neighbours, so that they share its image and the model's prefix cache."""
    run = new_name() if name is None else name
    orders = list(orders_of(sources, run, settings, sandbox, push))
    requests = [order.sample(number) for order in orders for number in range(order.samples)]
    return RequestBatch(run, requests, name is None, {order.request.task.name: order.archives for order in orders})


def _refuse_unfit(request: Request, settings: Settings) -> None:
    if objection := agents.objection(request):
        raise BadInput(objection)
    if settings.sandbox == "local":
        refuse_image(request.task)


def recipe_of(settings: Settings) -> tuple[Recipe, Archives]:
    """With the blobs that its agent needs."""
    agent = settings.agent or ("bash" if settings.model else None)
    if agent is None:
        raise BadInput("name a model with --model, or check the tasks with --agent oracle")

    bundler = Bundler(agent)
    fields = settings.model_dump(include=set(Recipe.model_fields))
    fields |= {"agent": agent, "program": program_of(agent, settings, bundler)}
    if agent in ("oracle", "nop"):
        fields |= {"model": None, "sampling": {}, "token_in": False, "max_cost": None}
    try:
        return Recipe(**fields), bundler.archives
    except ValidationError as error:
        raise BadInput(explain(error)) from None


def request_of(recipe: Recipe, **fields: Any) -> e.RolloutRequested:
    try:
        return e.RolloutRequested(**vars(recipe), **fields)
    except ValidationError as error:
        raise BadInput(explain(error)) from None


def runnable(loaded: tasksets.Loaded, settings: Settings) -> Task:
    task = loaded.task
    if task.lacks_lists:
        raise BadInput(
            f"{loaded.source}: the task {task.name!r} lacks FAIL_TO_PASS or PASS_TO_PASS: "
            "derive them with `megaflow tasks check`"
        )
    if settings.network:
        return task.model_copy(update={"environment": task.environment.model_copy(update={"network": True})})
    return task


def refuse_image(task: Task) -> None:
    if task.environment.needs_image or task.pushes_image or (task.grader and task.grader.needs_image):
        need = task.environment.image or "built from its Dockerfile"
        raise BadInput(f"the task {task.name!r} needs Docker: the local sandbox cannot run an image ({need})")


def refuse_difference(earlier: Request, now: Request) -> None:
    recipe = {*Recipe.model_fields, "group"} - (set() if earlier.task.repository else {"grading"})
    found = list(differences(earlier.model_dump(include=recipe), now.model_dump(include=recipe)))
    if earlier.task.name == now.task.name and earlier.task != now.task:
        changes = differences(earlier.task.model_dump(), now.task.model_dump())
        found += [f"in task {now.task.name!r}, {change}" for change in changes]
    if found:
        listed = "; ".join(found[:3])
        raise BadInput(f"the run {now.run!r} was started otherwise ({listed}): repeat that, or give another --name")


def refuse_other_work(earlier: Request, now: Request) -> None:
    if regraded(earlier) != regraded(now):
        what = f"other work on the task {earlier.task.name!r}"
        raise BadInput(f"the run {now.run!r} was started to grade {what}: give another --name")


def differences(earlier: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in earlier | now:
            yield from differences(earlier.get(key), now.get(key), f"{path}.{key}" if path else key)
    elif earlier != now:
        is_short = len(repr(earlier)) + len(repr(now)) < 100
        yield f"{path} was {earlier!r} and is now {now!r}" if is_short else f"{path} has changed"
