"""A feed's decisions, with no I/O: what to start, what to cancel, and what to hand over."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain, count, islice, takewhile
from statistics import fmean
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from megaflow.client.feed_cursor import FeedCursor, GroupOrder, GroupPlace
from megaflow.client.feed_weights import CHOICES, StartFrom
from megaflow.client.groups import Group, Rollout
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.schemas.base import Count, Section
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.rollouts import OF_ONE_TASK, Cause
from megaflow.schemas.weights import Weights

REPLACEMENTS = 2
MAX_IN_FLIGHT = 200_000
TASK_CAUSES = OF_ONE_TASK | {Cause.SANDBOX_UNUSABLE, Cause.MODEL_REJECTED, Cause.AGENT_CRASHED}
"""Those with which every rollout of one task may fail while the other tasks are well."""
TASK_FAILURES = 6
"""A task is set aside when a whole group of it has failed, and at least so many of its rollouts in a row."""
TASKS_IN_A_ROW = 10
"""So many tasks set aside, with nothing graded between, show a fault that is not theirs."""


class FeedOptions(Section):
    samples: Count = 16
    groups: Count = 64
    """In a batch."""
    ahead: int = Field(default=1, ge=0)
    """Batches in flight beyond the one that is waited for."""
    max_staleness: int | None = Field(default=1, ge=0)
    """Versions from the oldest weights that sampled a rollout to the live ones."""
    drop_flat: bool = True
    extra_samples: int = Field(default=0, ge=0)
    extra_groups: int = Field(default=0, ge=0)
    on_failure: Literal["replace", "omit"] = "replace"
    epochs: Count | None = None
    seed: int = 0
    start_from: StartFrom | None = None

    @property
    def width(self) -> int:
        return self.samples + self.extra_samples

    @property
    def patience(self) -> int:
        """How many groups may go to waste between two batches."""
        return 100 + 30 * self.groups

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        if self.max_staleness is not None and self.ahead > self.max_staleness:
            raise ValueError(
                f"ahead={self.ahead} samples batches that max_staleness={self.max_staleness} would turn down: "
                "lower ahead or raise max_staleness"
            )
        if self.drop_flat and self.samples == 1:
            raise ValueError("drop_flat would drop every group of samples=1: give drop_flat=False or more samples")
        if (most := (self.ahead + 1) * (self.groups + self.extra_groups) * self.width) > MAX_IN_FLIGHT:
            raise ValueError(f"ahead, groups and samples put {most} rollouts in flight, and {MAX_IN_FLIGHT} may be")
        return self


@dataclass(frozen=True)
class FeedStats:
    """What happened between the last batch and the one before it."""

    flat: int = 0
    """Groups dropped for having no spread."""
    failed_groups: int = 0
    """Groups dropped for having too few graded rollouts."""
    cancelled_groups: int = 0
    """Groups dropped as stragglers."""
    stale: int = 0
    """Rollouts that had to be sampled again."""
    failed: int = 0
    cancelled: int = 0
    """Rollouts cancelled as stragglers."""
    mean_reward: float | None = None
    """Over the rollouts of the batch and of the flat groups."""
    staleness: int = 0
    """The highest in the batch."""


class Try(NamedTuple):
    """What a rollout's id follows from, within its run."""

    place: GroupPlace
    sample: int
    retry: int


@dataclass
class _Open:
    """A group that has been taken up. Each of its samples is running, graded, lost or yet to be started."""

    number: int
    place: GroupPlace
    running: dict[int, Try] = field(default_factory=dict)
    graded: dict[int, Rollout] = field(default_factory=dict)
    tries: Counter[int] = field(default_factory=Counter)
    failures: Counter[int] = field(default_factory=Counter)
    is_ready: bool = False

    @property
    def group(self) -> Group:
        return Group(*self.place, [self.graded[sample] for sample in sorted(self.graded)])


class FeedPlan:
    """Tell it what happened, and then carry out `orders()`.

    It needs no memory but the cursor: a restored one asks for the same tries in the same order, and so is given the
    results that the run holds. `earlier` are the tries that the run knows, and `unfinished` those with no result yet.
    `outdated` are those of a task that has changed since.
    """

    def __init__(
        self,
        options: FeedOptions,
        order: GroupOrder,
        cursor: FeedCursor,
        history: WeightHistory,
        earlier: Collection[Try] = (),
        unfinished: Iterable[Try] = (),
        outdated: Collection[Try] = (),
    ) -> None:
        self.cursor = cursor
        self.stats = FeedStats()
        self.set_aside: dict[str, str] = {}
        """The last error of each task that is no longer sampled."""
        self._options = options
        self._order = order
        self._history = history
        self._earlier = earlier
        self._outdated = outdated
        self._strays = set(unfinished)
        self._task_failures: Counter[str] = Counter()
        self._aside_in_a_row = 0
        numbers, epochs = chain(cursor.owed, count(cursor.end)), options.epochs
        self._numbers = takewhile(lambda number: not epochs or number < epochs * len(order.tasks), numbers)
        self._open: dict[GroupPlace, _Open] = {}
        self._batches = 0
        """How many may be in flight now."""
        self._sampled_by: dict[Try, Weights] = {}
        self._starts: dict[Try, None] = {}
        self._cancels: list[Try] = []
        self._closed: list[int] = []
        self._counts: Counter[str] = Counter()
        self._rewards: list[float] = []
        self._last_error = ""

    @property
    def has_answer(self) -> bool:
        """Whether `take` would end the wait."""
        ready = sum(group.is_ready for group in self._open.values())
        return ready >= min(self._options.groups, len(self._open)) or self._has_given_up()

    def ask(self) -> None:
        """The trainer waits for a batch."""
        self._batches = self._options.ahead + 1
        self.recheck()

    def recheck(self) -> None:
        """The live weights may have changed."""
        for group in list(self._open.values()):
            for sample, rollout in list(group.graded.items()):
                if self._is_stale(rollout.weights):
                    del group.graded[sample]
                    self._counts["stale"] += 1
            for running in list(group.running.values()):
                if running in self._sampled_by and self._is_stale([self._sampled_by[running]]):
                    self._stop(group, [running], "stale")
            self._settle(group)
        self._fill()

    def sampled(self, running: Try, weights: Weights) -> None:
        """These weights answered a call of a rollout that is under way."""
        if group := self._waiting_for(running):
            self._sampled_by.setdefault(running, weights)
            if self._is_stale([weights]):
                self._stop(group, [running], "stale")
                self._settle(group)

    def ended(self, ended: Try, rollout: Rollout, cause: str | None = None) -> None:
        self._strays.discard(ended)
        if not (group := self._waiting_for(ended)):
            return
        del group.running[ended.sample]
        self._sampled_by.pop(ended, None)
        fault, task = self._fault(rollout), ended.place.task
        if rollout.reward is not None:
            self._task_failures.pop(task, None)
            self._aside_in_a_row = 0
        if not fault and not self._is_stale(rollout.weights):
            group.graded[ended.sample] = rollout
        elif ended not in self._earlier:  # Or a restart could never get past the trouble that ended the last start.
            self._counts["failed" if fault else "stale"] += 1
            group.failures[ended.sample] += bool(fault)
            self._last_error = fault or self._last_error
            self._task_failures.update([task] if cause in TASK_CAUSES else [])
        self._settle(group)
        if group.is_ready and not group.graded and self._task_failures[task] >= max(TASK_FAILURES, self._options.width):
            self._set_aside(task)
        self._fill()

    def take(self) -> list[Group] | None:
        """The batch that was asked for, None if it is not ready, or an empty one once the epochs are over."""
        if not self.has_answer:
            return None
        ready = [group for group in self._open.values() if group.is_ready]
        is_barren = not ready and self._closed and not self.cursor.end
        if is_barren or (len(ready) < self._options.groups and self._has_given_up()):
            raise self._too_much_waste()
        self._refuse_foreign_weights(ready)

        batch = sorted(ready, key=lambda it: (-self._staleness(it), it.number))[: self._options.groups]
        self._cancel_stragglers()
        for group in batch:
            self._close(group)
            self._rewards += group.group.rewards
        mean = fmean(self._rewards) if self._rewards else None
        self.stats = FeedStats(**self._counts, mean_reward=mean, staleness=max(map(self._staleness, batch), default=0))
        self.cursor = self.cursor.past(self._closed)
        self._closed, self._counts, self._rewards = [], Counter(), []
        self._batches = self._options.ahead
        return [group.group for group in sorted(batch, key=lambda it: it.number)]

    def leave(self) -> None:
        """A restored plan tries again whatever was cancelled, so this loses only unfinished work."""
        self._batches = 0
        for group in self._open.values():
            self._stop(group, group.running.values(), "cancelled")
        self._cancels += self._strays
        self._strays = set()

    def orders(self) -> tuple[list[Try], list[Try]]:
        """What to start, and what to cancel."""
        useless = {it for it in self._strays if not self._may_reach(it)} if self._batches or self._closed else set()
        self._strays -= useless
        orders = list(self._starts), list({*self._cancels, *useless})
        self._starts, self._cancels = {}, []
        return orders

    def _fill(self) -> None:
        most = self._batches * (self._options.groups + self._options.extra_groups)
        while len(self._open) < most and not self._has_given_up() and (number := next(self._numbers, None)) is not None:
            group = self._open[self._order[number]] = _Open(number, self._order[number])
            if group.place.task in self.set_aside:
                self._close(group, "failed_groups")
            else:
                self._settle(group)

    def _set_aside(self, task: str) -> None:
        self.set_aside[task] = self._last_error
        self._aside_in_a_row += 1
        for group in [it for it in self._open.values() if it.place.task == task]:
            self._stop(group, group.running.values(), "cancelled")
            self._close(group, "failed_groups")

    def _has_given_up(self) -> bool:
        is_not_the_tasks = self._aside_in_a_row >= TASKS_IN_A_ROW or len(self.set_aside) == len(self._order.tasks)
        return is_not_the_tasks or self._wasted() >= self._options.patience

    def _refuse_foreign_weights(self, groups: Iterable[_Open]) -> None:
        """An engine keeps what another deployment published to it, until this one publishes."""
        if self._history.newest or self._options.start_from == "live":
            return
        for weights in (it for group in groups for rollout in group.graded.values() for it in rollout.weights):
            if weights.rank != (0, 0):
                raise BadInput(f"the engine serves version {weights.version} of another deployment: {CHOICES}")

    def _settle(self, group: _Open) -> None:
        options = self._options
        allowed = REPLACEMENTS if options.on_failure == "replace" else 0
        missing = [it for it in range(options.width) if it not in group.graded and group.failures[it] <= allowed]
        group.is_ready = len(group.graded) >= options.samples or not missing
        if not group.is_ready:
            self._start(group, [sample for sample in missing if sample not in group.running])
            return

        self._stop(group, group.running.values(), "cancelled")
        if len(group.graded) < min(2, options.samples):
            self._close(group, "failed_groups")
        elif options.drop_flat and not group.group.has_spread:
            self._close(group, "flat")
            self._rewards += group.group.rewards

    def _start(self, group: _Open, samples: list[int]) -> None:
        for sample in samples if self._batches else ():
            while self._is_useless(Try(group.place, sample, group.tries[sample])):
                group.tries[sample] += 1
            group.running[sample] = Try(group.place, sample, group.tries[sample])
            group.tries[sample] += 1
            self._starts[group.running[sample]] = None

    def _stop(self, group: _Open, tries: Iterable[Try], why: str) -> None:
        for running in list(tries):
            del group.running[running.sample]
            self._sampled_by.pop(running, None)
            self._counts[why] += 1
            if running in self._starts:
                del self._starts[running]
            else:
                self._cancels.append(running)

    def _close(self, group: _Open, why: str | None = None) -> None:
        del self._open[group.place]
        self._closed.append(group.number)
        self._counts.update([why] if why else [])

    def _cancel_stragglers(self) -> None:
        """Only of those that were started for this batch. The others have not had their time yet."""
        extra = self._options.extra_groups
        candidates = islice(self._open.values(), self._options.groups + extra)
        for group in [it for it in candidates if not it.is_ready][:extra]:
            self._stop(group, group.running.values(), "cancelled")
            self._close(group, "cancelled_groups")

    def _waiting_for(self, running: Try) -> _Open | None:
        group = self._open.get(running.place)
        return group if group and group.running.get(running.sample) == running else None

    def _is_useless(self, earlier: Try) -> bool:
        return earlier in self._outdated or (earlier in self._strays and self._has_just_gone_back())

    def _may_reach(self, stray: Try) -> bool:
        group = self._open.get(stray.place)
        return group is not None and stray.sample in group.running and group.running[stray.sample] <= stray

    def _has_just_gone_back(self) -> bool:
        """Then what an earlier start left running has met abandoned weights, or else has barely begun."""
        live = self._history.live
        return live is not None and live.branches.get(live.generation) == live.version

    def _fault(self, rollout: Rollout) -> str | None:
        if rollout.reward is None:
            return rollout.error or f"it was {rollout.status}"
        if rollout.steps and not rollout.training_samples:
            raise BadInput(
                f"the rollout {rollout.rollout_id} has no token ids: use a model on vllm, sglang or transformers"
            )
        if self._options.max_staleness is not None and not _has_versions(rollout):
            return "its engine did not say which weights sampled it, and max_staleness needs that"
        return None

    def _is_stale(self, sampled_by: Iterable[Weights]) -> bool:
        bound = self._options.max_staleness
        return any(self._history.is_abandoned(it) or (bound is not None and self._age(it) > bound) for it in sampled_by)

    def _age(self, weights: Weights) -> int:
        return max(0, (self._history.live.version if self._history.live else 0) - weights.version)

    def _staleness(self, group: _Open) -> int:
        return max((self._age(it) for rollout in group.graded.values() for it in rollout.weights), default=0)

    def _wasted(self) -> int:
        """In groups. One publication may spoil all that is in flight, which is no sign of trouble."""
        options, counts = self._options, self._counts
        in_flight = (options.ahead + 1) * (options.groups + options.extra_groups)
        return counts["flat"] + counts["failed_groups"] + max(0, counts["stale"] // options.width - in_flight)

    def _too_much_waste(self) -> MegaFlowError:
        counts = self._counts
        causes = {
            f"{counts['flat']} groups had no spread in reward (pick other tasks, or give drop_flat=False)": "flat",
            f"{counts['failed_groups']} groups failed (the last cause: {self._last_error})": "failed_groups",
            f"{counts['stale']} rollouts went stale (publish less often, or raise max_staleness)": "stale",
        }
        listed = "; ".join(cause for cause, name in causes.items() if counts[name])
        listed += f"; set aside: {', '.join(islice(self.set_aside, TASKS_IN_A_ROW))}" if self.set_aside else ""
        return MegaFlowError(f"the feed cannot fill a batch of {self._options.groups}: {listed}")


def _has_versions(rollout: Rollout) -> bool:
    pairs = (zip(it.loss_mask, it.versions, strict=True) for it in rollout.training_samples)
    return (1, -1) not in chain.from_iterable(pairs)
