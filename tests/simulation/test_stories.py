import inspect
import logging
import textwrap

import pytest
import structlog

from megaflow.consumers.agent import worker
from megaflow.consumers.environment import host, scheduler
from megaflow.domain.rollout import fold
from megaflow.domain.scheduling import ledger
from tests.simulation.checks import complaints
from tests.simulation.world import World

SEEDS = range(50)


@pytest.fixture(autouse=True)
def quiet():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    yield
    structlog.reset_defaults()


def test_every_check_holds_in_every_story():
    assert {seed: found for seed in SEEDS if (found := complaints(World(seed).play()))} == {}


def test_a_seed_tells_the_same_story_again():
    def story():  # A trajectory holds the time of day, so its hash does not repeat, nor do sandboxes' seconds.
        varying = {"trajectory_sha256": True, "spent": {"sandbox_seconds"}}
        return [(it.subject, it.data.model_dump(exclude=varying)) for it in World(7).play().events]

    assert story() == story()


def plant(monkeypatch, function, sound, broken):
    """Change a line of the real code."""
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(sound) == 1
    changed = {}
    exec(source.replace(sound, broken), function.__globals__, changed)
    monkeypatch.setattr(function, "__code__", changed[function.__name__].__code__)


BUGS = {
    "a repeated request runs again": ("one_result", worker.OwnedPartition._check, "if stored else", "if False else"),
    "a bookmark leaves a live rollout out": (
        "everything_ends",
        worker.OwnedPartition._move_bookmark,
        "position, self._live",
        "position, [*self._live][1:]",
    ),
    "the newest request goes first": (
        "first_in_first_out",
        scheduler.SchedulerLeader._admissions,
        "queue.waiting.items()",
        "reversed(queue.waiting.items())",
    ),
    "a slot is freed when its sandbox is placed": (
        "within_the_limit",
        ledger.Ledger._place,
        "self._tally(slot, +1)",
        "self._tally(slot, +1); self.held[slot.queue] -= 1",
    ),
    "a new sandbox is taken for a rebuilt one": (
        "no_fault_as_a_reward",
        fold._replace_sandbox,
        "number + 1)",
        "number + 1, done=len(rollout.deeds))",
    ),
    "a host runs a repeated command again": (
        "no_fault_as_a_reward",
        host.Host._serve,
        "if _rank(command) > last:",
        "if _rank(command) > (0, 0):",
    ),
    "a new scheduler trusts the last to have told the workers": (
        "everything_ends",
        scheduler.SchedulerLeader.run,
        "dict.fromkeys(self._ledger.slots)",
        "{}",
    ),
}


@pytest.mark.parametrize(("check", "function", "sound", "broken"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(monkeypatch, check, function, sound, broken):
    plant(monkeypatch, function, sound, broken)

    assert any(check in complaints(World(seed).play()) for seed in range(200))
