"""A rollout from the outside: the request that starts it, and the result that ends it."""

import hashlib
import json
from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property
from typing import Literal, Self

from pydantic import Field

from megaflow.schemas.actions import Outcome
from megaflow.schemas.base import Data, Name, SandboxKind, Seconds
from megaflow.schemas.checkpoints import Checkpoint
from megaflow.schemas.files import Files, Stored
from megaflow.schemas.machines import Mode
from megaflow.schemas.models import Reply, Sampling
from megaflow.schemas.programs import Exit, Program, Query
from megaflow.schemas.repositories import Grading
from megaflow.schemas.tasks import Task, Verifier
from megaflow.schemas.weights import Weights

Status = Literal["graded", "failed", "cancelled"]


class StopReason(StrEnum):
    """Why a graded rollout stopped. Each is the agent's own doing."""

    FINISHED = "finished"
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_COST = "max_cost"
    TIMEOUT = "timeout"
    CONTEXT_OVERFLOW = "context_overflow"
    SANDBOX_WRECKED = "sandbox_wrecked"
    TESTS_WRECKED = "tests_wrecked"
    GAVE_UP = "gave_up"
    CRASHED = "crashed"
    CALL_REFUSED = "call_refused"

    @classmethod
    def after(cls, last: Reply) -> "StopReason":
        """For an agent that stops after this reply. One that was cut off or held back is no submission."""
        if last.finish_reason == "length":
            return cls.MAX_TOKENS
        return cls.GAVE_UP if last.finish_reason in ("content_filter", "malformed_call") else cls.FINISHED


class Cause(StrEnum):
    """What went wrong on our side. None of these is ever a reward."""

    BAD_REQUEST = "bad_request"
    DEAD_LETTER = "dead_letter"
    EVENTS_LOST = "events_lost"
    NO_HOST = "no_host"
    HOST_SILENT = "host_silent"
    HOST_STOPPED = "host_stopped"
    HOST_CROWDED = "host_crowded"
    IMAGE_UNAVAILABLE = "image_unavailable"
    SANDBOX_LOST = "sandbox_lost"
    SANDBOX_UNUSABLE = "sandbox_unusable"
    RESTORE_FAILED = "restore_failed"
    REPLAY_DIVERGED = "replay_diverged"
    VERIFIER_BROKEN = "verifier_broken"
    WORK_TOO_LARGE = "work_too_large"
    MODEL_UNAVAILABLE = "model_unavailable"
    MODEL_UNAUTHORIZED = "model_unauthorized"
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_REJECTED = "model_rejected"
    AGENT_UNAVAILABLE = "agent_unavailable"
    AGENT_CRASHED = "agent_crashed"


MISCONFIGURED = frozenset({Cause.MODEL_UNAUTHORIZED, Cause.MODEL_NOT_FOUND})
"""Causes that every rollout of a run would meet, so the first one pauses the run."""


OF_ONE_TASK = frozenset({Cause.BAD_REQUEST, Cause.IMAGE_UNAVAILABLE, Cause.NO_HOST, Cause.VERIFIER_BROKEN})
"""Causes that all samples of one bad task would meet, while the rest of its run is well."""


def digest(value: object) -> str:
    """A short hash of JSON data that does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def rollout_id(run: str, group: str, task: str, sample: int, retry: int) -> str:
    return digest([run, group, task, sample, retry])


class Recipe(Data):
    """How a task is to be attempted. All rollouts of a run share one."""

    agent: str = Field(min_length=1, max_length=100)
    model: str | None = Field(default=None, min_length=1, max_length=300)
    """A name, which the gateway looks up in its own settings."""
    sampling: Sampling = Sampling()
    max_steps: int = Field(default=100, ge=1, le=100_000)
    action_timeout: Seconds = 120
    token_in: bool = False
    """Append new messages to the ids that were sampled, so that a rollout is one training sample."""
    max_cost: float | None = Field(default=None, gt=0)
    """Dollars, after which the model is not asked again."""
    program: Program | None = None
    """Settings for a scaffold, or a user's own agent."""
    grading: Grading = "hardened"
    mode: Mode = "persistent"


class PastAction(Data):
    command: str
    timeout: float
    with_solution: bool = False
    outcome: Outcome


class PastStep(Data):
    time: str
    model: str | None = None
    reply: Reply | None = None
    seconds: float = 0
    actions: dict[int, PastAction] = {}
    """By tool call."""
    query: Query | None = None


class Work(Data):
    """What an agent leaves, taken from its sandbox before any test enters it."""

    patch: Stored | None = None
    artifacts: Stored | None = None
    """A tar file, whose paths start at the sandbox's root."""
    image: str | None = None
    problem: str | None = None
    """Why some of it could not be taken, such as its size."""


PREDICTION = "prediction-"
"""With the hash of its patch, this stands for the rollout that a prediction came from."""


class RestorePoint(Data):
    units: int = Field(ge=1)
    """How many units of work (actions, a program's runs between two calls, changes of stage) the checkpoint holds."""
    checkpoint: Checkpoint


class Origin(Data):
    """The steps of another rollout that this one starts from. No model is asked for them."""

    rollout: str
    steps: list[PastStep]
    forked: int = Field(default=0, ge=0)
    """How many of them a fork copied. The rest are a failed try's own, and a new attempt drops those."""
    stop_reason: str | None = None
    """The agent had stopped there, so all that is left is to grade."""
    submitted: bool = False
    work: Work | None = None
    """With this, a task that is graded in a fresh sandbox needs no replay."""
    is_forfeit: bool = False
    """The agent left nothing that can be graded, so it gets 0 with no sandbox."""
    onward: Query | Exit | None = None
    """What a program did with the last step's reply, if a checkpoint holds that: its next call, or its exit."""
    checkpoints: list[RestorePoint] = []
    """Oldest first. The actions after the one that is restored are replayed."""
    replay_reason: str | None = None
    """Why the last of the steps has no checkpoint, if that is known."""


class Identity(Data):
    """With its run, this is enough to fail a rollout whose request is gone."""

    task: str
    group: str
    sample: int
    retry: int
    agent: str

    def stand_in(self, run: str) -> "Request":
        return Request(**dict(self) | {"task": _empty_task(self.task)}, run=run, is_stand_in=True)


def _empty_task(name: str) -> Task:
    return Task(name=name, instruction="-", verifier=Verifier(files=Files(text={"test.sh": ""})))


class Request(Recipe):
    run: Name
    task: Task
    group: str = Field(default="", max_length=200)
    """The caller's key. The same task under another group is sampled afresh."""
    sample: int = Field(default=0, ge=0, le=10**9)
    retry: int = Field(default=0, ge=0, le=10**9)
    sandbox: SandboxKind | None = None
    """The kind of host that it must run on, if it matters."""

    origin: Origin | None = None
    is_stand_in: bool = False
    """It has only enough of a request to fail it under the right id."""

    def stand_in(self) -> Self:
        kept = self.model_dump(include={"run", "group", "sample", "retry", "agent", "model"})
        return type(self)(**kept, task=_empty_task(self.task.name), is_stand_in=True)

    @property
    def identity(self) -> Identity:
        return Identity(task=self.task.name, group=self.group, sample=self.sample, retry=self.retry, agent=self.agent)

    @property
    def place(self) -> tuple[str, str, int]:
        """What a retry has in common with the rollout that it replaces, within their run."""
        return self.group, self.task.name, self.sample

    @cached_property
    def rollout_id(self) -> str:
        return rollout_id(self.run, self.group, self.task.name, self.sample, self.retry)


def total(costs: Iterable[float | None]) -> float | None:
    """None is an unknown price, which makes the sum unknown."""
    listed = list(costs)
    return None if None in listed else round(sum(filter(None, listed)), 9)


class Stay(Data):
    """The time that a rollout's sandboxes held on one instance, and the dollars for their share of it."""

    seconds: float
    cost: float | None


class Spent(Data):
    """What a rollout itself used. A cost is in dollars, and None if a price was unknown."""

    token_cost: float | None
    """With the calls of discarded attempts, and without the steps that it took over from another rollout."""
    sandbox_seconds: float
    sandbox_cost: float | None
    instances: dict[str, Stay] = {}
    """The part of that which was on rented instances."""


class Result(Data):
    rollout_id: str
    task: str
    status: Status
    stop_reason: str | None
    """A `StopReason` if it was graded."""
    reward: float | None
    steps: int
    error: str | None
    trajectory: str
    cause: str | None
    """A `Cause` if it failed."""
    run: str
    group: str
    sample: int
    retry: int
    trajectory_sha256: str
    token_exact: bool = False
    """Each of its model calls has the engine's own ids, so it can be trained on."""
    training_samples: int = 0
    weights: list[Weights] = []
    """Those that sampled it, in the order of their first calls."""
    cost: float | None = None
    """Dollars for the tokens of its steps, whoever paid for them."""
    spent: Spent | None = None
    submitted: bool | None = None
    """Whether the agent ended the rollout itself, in its own way of submitting. None if it was not graded."""
    grading: Grading | None = None
    """How its patch is graded, in a task that has a repository."""
    patch: str | None = None
    artifacts: str | None = None
    image: str | None = None
