"""The requests that one command asks for, built from its tasks and settings."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from megaflow import tasksets
from megaflow.client.agent_programs import program_of
from megaflow.domain.rollout import agents
from megaflow.domain.scheduling.needs import unmet_need
from megaflow.producers.submissions import TaskOrder
from megaflow.producers.submitter import Archives
from megaflow.schemas import events as e
from megaflow.schemas.base import SandboxKind
from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.rollouts import Recipe, Request
from megaflow.schemas.sandbox_kinds import Kind
from megaflow.schemas.settings import Settings
from megaflow.schemas.tasks import Task
from megaflow.tasksets.bundles import Bundler

MAX_ROLLOUTS = 5_000_000
CHECK_REPEATS = 3


@dataclass
class RequestBatch:
    run: str
    requests: list[e.RolloutRequested]
    is_new: bool
    """We made the name up, so there is no earlier start to look for."""
    archives: Mapping[str, Archives] = field(default_factory=dict)
    """For each task, the blobs that it needs and how to make them."""

    def refuse_needs(self, kind: Kind) -> None:
        for request in self.requests:
            refuse_needs(request.task, [kind])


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


def for_checks(
    tasks: Sequence[tasksets.Loaded], name: str | None, settings: Settings, sandbox: SandboxKind | None
) -> RequestBatch:
    """Each agent has a group of its own, since a rollout's id does not depend on its agent."""
    repeats = settings.samples if "samples" in settings.model_fields_set else CHECK_REPEATS
    check_size(2 * repeats * len(tasks))
    run = new_name("check") if name is None else name
    fields = {"run": run, "sandbox": sandbox, **settings.model_dump(include={"grading", "action_timeout"})}
    with as_bad_input():
        requests = [
            e.RolloutRequested(**fields, task=task, agent=agent, group=agent, sample=sample)
            for task in (_showing_every_test(loaded.task) for loaded in tasks)
            for sample in range(repeats)
            for agent in (("oracle", "nop") if task.solution else ("nop",))
        ]
    return RequestBatch(run, requests, name is None, {loaded.name: loaded.archives for loaded in tasks})


def _showing_every_test(task: Task) -> Task:
    """A grader reports every test's status only for a suite that lists none."""
    if not (task.verifier.suite and task.lacks_lists):
        return task
    suite = task.verifier.suite.model_copy(update={"fail_to_pass": None, "pass_to_pass": None})
    return task.model_copy(update={"verifier": task.verifier.model_copy(update={"suite": suite})})


def _refuse_unfit(request: Request, settings: Settings) -> None:
    if objection := agents.objection(request):
        raise BadInput(objection)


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
    with as_bad_input():
        return Recipe(**fields), bundler.archives


def request_of(recipe: Recipe, **fields: Any) -> e.RolloutRequested:
    with as_bad_input():
        return e.RolloutRequested(**vars(recipe), **fields)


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


def refuse_needs(task: Task, kinds: Collection[Kind]) -> None:
    if problem := unmet_need(task, kinds):
        raise BadInput(problem)
