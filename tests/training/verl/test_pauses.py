"""Which of a call's seconds were verl's training, on a clock that the tests set."""

import pytest

from megaflow.training.verl.pauses import Pauses


@pytest.fixture
def pauses():
    pauses = Pauses()
    pauses.waited(began=0, now=1, step=0)
    return pauses


def test_a_slow_answer_is_the_agents_time(pauses):
    assert pauses.waited(began=2, now=500, step=0) == 0


def test_every_call_that_met_a_pause_is_spared_its_part_of_it(pauses):
    assert pauses.waited(began=5, now=10, step=0) == 0

    assert pauses.waited(began=8, now=610, step=1) == 600
    assert pauses.waited(began=3, now=640, step=1) == 600
    assert pauses.waited(began=400, now=650, step=1) == 210
    assert pauses.waited(began=620, now=700, step=1) == 0


def test_a_long_call_is_spared_each_pause_and_not_the_sampling_between(pauses):
    pauses.waited(began=1, now=101, step=1)
    pauses.waited(began=101, now=130, step=1)
    pauses.waited(began=130, now=330, step=2)

    assert pauses.waited(began=1, now=340, step=2) == 100 + 200


def test_a_late_answer_of_an_earlier_step_makes_no_pause(pauses):
    pauses.waited(began=1, now=101, step=1)
    pauses.waited(began=1, now=102, step=0)

    assert pauses.waited(began=102, now=200, step=1) == 0


def test_a_job_that_trains_before_its_first_answer_spares_that_wait():
    assert Pauses().waited(began=50, now=350, step=40) == 300
