"""A feed's decisions, against a run that is a few dictionaries."""

import json
import random
from collections import Counter

import pytest
from pydantic import ValidationError

from megaflow import FeedStats
from megaflow.client.feed_cursor import FeedCursor, GroupOrder
from megaflow.client.feed_plan import FeedOptions, FeedPlan
from megaflow.client.groups import Rollout, TrainingSample
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.weights import Weights

TASKS = [f"task-{number}" for number in range(7)]


class World:
    """As in a real run, a try that has a result is not run again, and cancelling it changes nothing."""

    def __init__(self, **options):
        self.options = FeedOptions(**{"samples": 2, "groups": 2} | options)
        self.order = GroupOrder(TASKS, self.options.seed)
        self._numbers = {self.order[number]: number for number in range(70)}
        self.history = WeightHistory()
        self.running, self.results = {}, {}
        self.publish(0)
        self.restart(FeedCursor.first("run", self.order).model_dump_json())

    def restart(self, cursor):
        known = {*self.running, *self.results}
        self.plan = FeedPlan(self.options, self.order, FeedCursor.parse(cursor), self.history, known, self.running)

    def publish(self, version, goes_back=False):
        before = self.history.live
        generation = (before.generation if before else 0) + goes_back
        branches = (before.branches if before else {}) | ({generation: version} if goes_back else {})
        self.live = Weights(generation=generation, version=version)
        live = e.WeightsLive(**dict(self.live), model="m", path="/w", update=0, replicas=[], branches=branches)
        self.history.apply(live, 0)

    def obey(self):
        while any(orders := self.plan.orders()):
            starts, cancels = orders
            for it in starts:
                if it in self.results:
                    self.plan.ended(it, self.results[it])
                else:
                    self.running.setdefault(it, [])
            for it in cancels:
                if it in self.running:
                    self.end(it, None, "cancelled", obey=False)

    def ask(self):
        self.plan.ask()
        self.obey()

    def step(self, it):
        self.running[it].append(self.live)
        self.plan.sampled(it, self.live)
        self.obey()

    def end(self, it, reward, status="graded", obey=True, version=None, cause=None):
        weights = [*self.running.pop(it), self.live]
        tokens = TrainingSample([1, 2], [0, 1], [0, -1], [-1, self.live.version if version is None else version])
        error = "the host died" if status == "failed" else None
        self.results[it] = Rollout(
            str(it), status, reward, error=error, steps=1, weights=weights, training_samples=[tokens]
        )
        self.plan.ended(it, self.results[it], cause)
        if obey:
            self.obey()

    def tries(self, number):
        return [it for it in self.running if it.place == self.order[number]]

    def finish(self, *numbers, reward=lambda it: it.sample % 2):
        for number in numbers:
            while tries := self.tries(number):
                self.end(tries[0], reward(tries[0]))

    def take(self):
        batch = self.plan.take()
        self.obey()
        return batch

    def numbers(self, groups):
        return [self._numbers[it.task, it.key] for it in groups]

    @property
    def in_flight(self):
        return sorted(set(self.numbers(it.place for it in self.running)))

    @property
    def cursor(self):
        return self.plan.cursor.model_dump_json()


def random_options(chance):
    ahead = chance.randint(0, 2)
    return {
        "samples": chance.randint(2, 3),
        "groups": chance.randint(1, 4),
        "ahead": ahead,
        "max_staleness": chance.choice([ahead, ahead + 1, None]),
        "drop_flat": chance.random() < 0.5,
        "extra_samples": chance.choice([0, 0, 1]),
        "extra_groups": chance.choice([0, 0, 2]),
        "on_failure": chance.choice(["replace", "omit"]),
        "epochs": 5,
        "seed": chance.randrange(100),
    }


def wait_for_a_batch(world, chance):
    """None if the trainer was killed first."""
    world.ask()
    options = world.options
    while (batch := world.plan.take()) is None:
        assert len(world.in_flight) <= (options.ahead + 1) * (options.groups + options.extra_groups)
        if chance.random() < 0.01:
            return None
        work(world, chance)
    return batch


def work(world, chance):
    it, luck = chance.choice(sorted(world.running)), chance.random()
    if luck < 0.4:
        world.step(it)
    elif luck < 0.5:
        world.end(it, None, "failed", obey=False)
    else:
        world.end(it, chance.choice([0, 1, 0.5]), obey=False)
    world.obey()


def check_batch(world, batch):
    options = world.options
    for group in batch:
        assert 2 <= len(group.rewards) == len(group.rollouts) <= options.samples
        assert group.has_spread or not options.drop_flat
        for weights in (it for rollout in group.rollouts for it in rollout.weights):
            assert not world.history.is_abandoned(weights)
            assert options.max_staleness is None or world.live.version - weights.version <= options.max_staleness


@pytest.mark.parametrize("seed", range(150))
def test_through_kills_and_restores_each_group_is_trained_on_once_or_counted_as_dropped(seed):
    chance = random.Random(seed)
    world = World(**random_options(chance))
    trained, dropped, sizes = [], 0, []
    checkpoint = (world.cursor, 0, [], 0, [])

    while (batch := wait_for_a_batch(world, chance)) != []:
        if batch:
            check_batch(world, batch)
            stats = world.plan.stats
            trained, sizes = trained + world.numbers(batch), [*sizes, len(batch)]
            dropped += stats.flat + stats.failed_groups + stats.cancelled_groups
            cursor = world.plan.cursor
            assert all(map(cursor.covers, trained)) and cursor.end - len(cursor.owed) == len(trained) + dropped
        if batch and chance.random() < 0.9:
            world.obey()
            while world.running and chance.random() < 0.8:
                work(world, chance)
            assert world.plan.cursor == cursor
            world.publish(world.live.version + 1)
            world.plan.recheck()
            if chance.random() < 0.5:
                checkpoint = (world.cursor, world.live.version, trained, dropped, sizes)
            continue

        if chance.random() < 0.3:
            world.plan.leave()
            world.obey()
        saved, version, trained, dropped, sizes = checkpoint
        world.publish(version, goes_back=version < world.live.version)
        world.restart(saved)

    world.obey()
    stats = world.plan.stats
    assert max(Counter(trained).values()) == 1
    assert len(trained) + dropped + stats.flat + stats.failed_groups == 5 * len(TASKS)
    assert set(sizes[:-1]) <= {world.options.groups}
    assert not world.running


def test_each_epoch_has_every_task_once_in_an_order_of_its_own_that_follows_the_seed():
    def epoch(number, seed=0, tasks=TASKS):
        return [GroupOrder(tasks, seed)[number * 7 + index] for index in range(7)]

    first, second = ([place.task for place in epoch(number)] for number in (0, 1))

    assert sorted(first) == sorted(second) == TASKS and first != second
    assert {place.key for place in epoch(1)} == {"epoch-1"}
    assert epoch(0) == epoch(0, tasks=TASKS[::-1]) != epoch(0, seed=1)


@pytest.mark.parametrize(("ahead", "waiting", "training"), [(0, [0, 1], []), (1, [0, 1, 2, 3], [2, 3])])
def test_nothing_starts_until_the_trainer_asks_and_then_only_ahead_batches_more(ahead, waiting, training):
    world = World(ahead=ahead)
    world.obey()
    assert world.in_flight == []

    world.ask()
    assert world.in_flight == waiting

    world.finish(0, 1)
    assert world.numbers(world.take()) == [0, 1]
    assert world.in_flight == training
    world.finish(*training)
    assert world.in_flight == []


def test_a_slow_group_holds_no_batch_up_and_stays_owed():
    world = World()
    world.ask()
    world.finish(1, 3)

    assert world.numbers(world.take()) == [1, 3]
    assert json.loads(world.cursor)["owed"] == [0, 2]


def test_a_flat_group_is_made_up_for_and_counts_in_the_mean_reward():
    world = World(ahead=0)
    world.ask()
    world.finish(0, reward=lambda _: 2)
    world.finish(1, 2)

    assert world.numbers(world.take()) == [1, 2]
    assert world.plan.stats == FeedStats(flat=1, mean_reward=1)


@pytest.mark.parametrize(("on_failure", "tries"), [("replace", 3), ("omit", 1)])
def test_a_sample_that_keeps_failing_is_left_out_and_one_rollout_is_no_group(on_failure, tries):
    world = World(samples=3, groups=1, ahead=0, drop_flat=False, on_failure=on_failure)
    world.ask()
    for number, failing in [(0, {1, 2}), (1, {2})]:
        while doomed := [it for it in world.tries(number) if it.sample in failing]:
            world.end(doomed[0], None, "failed")
        world.finish(number)

    (group,) = world.take()

    assert (world.numbers([group]), group.rewards) == ([1], [0, 1])
    assert (world.plan.stats.failed, world.plan.stats.failed_groups) == (3 * tries, 1)


def test_over_sampling_cancels_stragglers_but_not_the_next_batch():
    world = World(extra_samples=1, extra_groups=1)
    world.ask()
    world.finish(0, 2)

    assert [len(group.rollouts) for group in world.take()] == [2, 2]
    assert world.in_flight == [3, 4, 5]
    assert (world.plan.stats.cancelled, world.plan.stats.cancelled_groups) == (5, 1)


def test_staleness_counts_from_the_oldest_weights_and_the_same_group_is_sampled_again():
    world = World(groups=1)
    world.ask()
    old, fresh = world.tries(0)
    world.step(old)
    world.publish(1)
    world.end(old, 0)
    world.end(fresh, 1)

    world.publish(2)
    world.ask()

    assert world.take() is None
    assert world.tries(0) == [old._replace(retry=1)]
    world.finish(0)
    assert world.numbers(world.take()) == [0]
    assert (world.plan.stats.stale, world.plan.stats.staleness) == (1, 1)


def test_a_running_rollout_is_replaced_once_it_is_too_stale_and_a_queued_one_is_not():
    world = World()
    world.ask()
    begun, queued = world.tries(0)
    world.step(begun)

    world.publish(2)
    world.plan.recheck()
    world.obey()

    assert world.tries(0) == [queued, begun._replace(retry=1)]


@pytest.mark.parametrize(("max_staleness", "passes"), [(5, False), (None, True)])
def test_an_unknown_version_passes_no_bound(max_staleness, passes):
    world = World(groups=1, ahead=0, max_staleness=max_staleness)
    world.ask()
    for it in world.tries(0):
        world.end(it, it.sample, version=-1)

    assert bool(world.take()) == passes


def test_a_restore_reuses_what_is_valid_keeps_what_runs_and_cancels_what_is_too_far_ahead():
    world = World(groups=1)
    saved = world.cursor
    world.ask()
    world.end(world.tries(1)[0], 0)
    batches = []
    for number in (0, 2):
        world.finish(number)
        batches.append(world.take())
        world.ask()
    running = world.tries(1)
    assert world.in_flight == [1, 3]

    world.restart(saved)
    world.ask()

    assert world.take() == batches[0]
    assert list(world.running) == running


def test_after_going_back_nothing_of_the_abandoned_weights_is_used_or_waited_for():
    world = World(groups=1, max_staleness=None)
    saved = world.cursor
    world.ask()
    world.publish(1)
    world.finish(0)

    world.publish(0, goes_back=True)
    world.restart(saved)
    world.ask()

    assert world.take() is None
    assert (world.in_flight, {it.retry for it in world.running}) == ([0, 1], {1})


def test_a_graded_rollout_without_token_ids_is_refused():
    world = World()
    world.ask()

    with pytest.raises(BadInput, match="no token ids"):
        world.plan.ended(world.tries(0)[0], Rollout("text-only", "graded", 1, steps=1))


@pytest.mark.parametrize(("status", "reward", "cause"), [("graded", 1, "no spread"), ("failed", None, "the host died")])
def test_when_nothing_is_of_use_the_wait_ends_with_the_cause(status, reward, cause):
    world = World()
    world.ask()

    with pytest.raises(MegaFlowError, match=cause):
        while world.take() is None:
            world.end(next(iter(world.running)), reward, status)


def test_failures_that_ended_one_start_do_not_end_the_next():
    world = World()
    world.ask()
    while world.running:
        world.end(next(iter(world.running)), None, "failed")

    world.restart(world.cursor)
    world.ask()
    world.finish(0, 1)

    assert world.numbers(world.take()) == [0, 1]


def test_weights_that_change_faster_than_a_rollout_runs_end_the_wait():
    world = World()
    world.ask()

    with pytest.raises(MegaFlowError, match="went stale"):
        while world.take() is None:
            for it in list(world.running):
                world.step(it)
            world.publish(world.live.version + 2)
            world.ask()


def test_epochs_that_give_no_batch_at_all_are_an_error():
    world = World(epochs=1)
    world.ask()
    world.finish(*range(7), reward=lambda _: 0)

    with pytest.raises(MegaFlowError, match="7 groups had no spread"):
        world.take()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"ahead": 2}, "max_staleness=1"), ({"samples": 1}, "drop_flat"), ({"groups": 10**6}, "rollouts in flight")],
)
def test_options_that_can_never_be_served_are_refused(options, cause):
    with pytest.raises(ValidationError, match=cause):
        FeedOptions(**options)


@pytest.mark.parametrize(
    ("run", "order", "cause"),
    [
        ("other", GroupOrder(TASKS, 0), "of the run 'run'"),
        ("run", GroupOrder(TASKS, 1), "of seed 0"),
    ],
)
def test_a_cursor_from_elsewhere_is_refused(run, order, cause):
    with pytest.raises(BadInput, match=cause):
        FeedCursor.first("run", GroupOrder(TASKS, 0)).refuse_other(run, order)


@pytest.mark.parametrize("change", [{"end": -1}, {"owed": [0]}, {"end": 5, "owed": [1, 1]}, {"run": None}])
def test_a_damaged_cursor_is_refused(change):
    with pytest.raises(BadInput, match="cursor is not"):
        FeedCursor.parse(json.dumps(json.loads(World().cursor) | change))


def test_a_task_whose_rollouts_all_fail_is_set_aside_and_never_started_again():
    world, broken = World(epochs=4), TASKS[3]
    handed = []
    world.ask()
    while (batch := world.take()) != []:
        handed += [group.task for group in batch or ()]
        world.ask()
        for it in list(world.running)[:1]:
            if it.place.task == broken:
                world.end(it, None, "failed", cause="verifier_broken")
            else:
                world.end(it, it.sample)

    assert world.plan.set_aside == {broken: "the host died"}
    assert Counter(handed) == dict.fromkeys(set(TASKS) - {broken}, 4)
    assert {it.place.key for it in world.results if it.place.task == broken} <= {"epoch-0", "epoch-1"}


def test_a_task_with_one_graded_rollout_stays_however_soon_the_others_fail():
    world = World(samples=8, groups=1, ahead=0)
    world.ask()
    while doomed := [it for it in world.tries(0) if it.sample]:
        world.end(doomed[0], None, "failed", cause="agent_crashed")
    world.finish(0)

    assert world.plan.set_aside == {}


def test_when_every_task_is_set_aside_the_wait_ends_and_names_them():
    world = World()
    world.ask()

    with pytest.raises(MegaFlowError, match=r"the host died.*set aside: task-"):
        while world.take() is None:
            world.end(next(iter(world.running)), None, "failed", cause="image_unavailable")
    assert len(world.results) < 100


def test_weights_that_another_deployment_left_in_the_engine_are_not_trained_on():
    world = World()
    world.history.live, world.live = None, Weights(version=9)
    world.ask()
    world.finish(0, 1)

    with pytest.raises(BadInput, match="version 9 of another deployment"):
        world.take()


@pytest.mark.parametrize("seed", range(60))
def test_among_other_tasks_a_cursor_covers_the_same_groups_and_new_tasks_join_the_epoch_under_way(seed):
    chance = random.Random(seed)
    before, now = (
        GroupOrder(TASKS, seed),
        GroupOrder(chance.sample([*TASKS, "new-1", "new-2"], chance.randint(1, 9)), seed),
    )
    cursor = FeedCursor.first("run", before).past(chance.sample(range(21), chance.randint(0, 21)))
    under_way = max(cursor.end - 1, 0) // len(TASKS)
    covered = {before[number] for number in range(cursor.end) if cursor.covers(number)}

    moved = FeedCursor.parse(cursor.moved(before, now).model_dump_json())

    for number in range(4 * len(now.tasks)):
        is_past = now[number].task not in TASKS and number // len(now.tasks) < under_way
        assert moved.covers(number) == (now[number] in covered or is_past)
