import logging

import pytest
import structlog

from tests.simulation.bugs import BUGS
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


@pytest.mark.parametrize("bug", BUGS, ids=lambda it: it.fault.__name__)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    bug.plant(monkeypatch)

    assert any(bug.check in complaints(World(seed).play()) for seed in range(200))
