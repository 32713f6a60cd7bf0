"""What a rollout is charged for: its sandboxes' time, and the model calls that it made itself."""

from dataclasses import replace

import pytest

from megaflow.domain.rollout.fold import apply
from megaflow.domain.rollout.spending import charge, spent_by
from megaflow.domain.rollout.steps import with_new_ids
from megaflow.domain.rollout.trajectory import result_of
from megaflow.producers import forks
from megaflow.schemas import events as e
from megaflow.schemas.models import ToolCall, Usage
from megaflow.schemas.rollouts import Cause, Spent, Stay
from tests import builders
from tests.domain.rollout.story import Story


def at(story, minute, data):
    time = minute if isinstance(minute, str) else f"2030-01-01T00:{minute:02}:00.000000Z"
    assert apply(story.rollout, replace(builders.event(data), time=time))


def place(story, minute, instance=None, price=None):
    at(story, minute, e.EnvPlaced(sandbox=story.sandbox, host="host", instance=instance, price=price))


def paid(cost, *commands):
    return builders.reply(*commands, usage=Usage(cost=cost))


def test_each_sandbox_counts_from_its_placement_to_its_loss_or_the_end():
    story = Story()
    place(story, 0, "i-1", 6)
    at(story, 10, e.EnvLost(sandbox=1, cause=Cause.HOST_STOPPED))
    place(story, 20, None, 12)
    at(story, 25, e.EnvLost(sandbox=2, cause=Cause.HOST_STOPPED))
    at(story, 28, e.EnvLost(sandbox=3, cause=Cause.HOST_STOPPED))
    place(story, 30, "i-1", 3)
    at(story, 40, e.RolloutCancelled())
    at(story, 50, e.RolloutClosed(slot=0))

    instances = {"i-1": Stay(seconds=1200, cost=1.5)}
    assert spent_by(story.rollout) == Spent(token_cost=0, sandbox_seconds=1500, sandbox_cost=2.5, instances=instances)
    assert charge(story.rollout) == 2.5


@pytest.mark.parametrize("end", [5, "", "2030-01-01T00:30:00"], ids=["behind", "missing", "with no zone"])
def test_a_clock_that_disagrees_gives_no_negative_time(end):
    story = Story()
    place(story, 10, price=6)
    at(story, end, e.RolloutCancelled())

    assert spent_by(story.rollout) == Spent(token_cost=0, sandbox_seconds=0, sandbox_cost=0)


def test_an_unknown_price_is_not_0_and_the_queue_is_charged_what_is_known():
    story = Story().opened().replied(paid(0.25, "true")).executed().replied(paid(None, "true"))

    spent = spent_by(story.rollout)
    assert (spent.token_cost, spent.sandbox_cost, charge(story.rollout)) == (None, None, 0.25)


def test_a_discarded_attempt_and_its_late_answer_are_paid_for_once():
    story = Story().opened().replied(paid(1, "true")).executed()
    story.lost(Cause.HOST_SILENT).opened().executed(exit_code=1)
    late = builders.event(e.ModelResponded(attempt=1, step=2, reply=paid(2), seconds=1))
    assert not apply(story.rollout, late) and not apply(story.rollout, late)
    story.opened().replied(paid(4)).verified(1)

    result = result_of(story.rollout, "", b"")
    assert (story.rollout.attempt, result.cost, result.spent.token_cost, charge(story.rollout)) == (2, 4, 7, 7)


def test_steps_that_a_fork_a_retry_or_a_regrade_copied_are_not_paid_for_again():
    parent = Story().opened().replied(paid(1, "true")).executed()
    fork = forks.forks(parent.rollout, 1, 1, "fork", {})[0]
    parent.hear(e.RolloutFailed(cause=Cause.MODEL_UNAVAILABLE))
    retry = forks.retry(builders.request(), parent.rollout)

    for request in (fork, retry):
        child = Story(origin=request.origin).opened().executed().replied(paid(2)).verified(1)
        result = result_of(child.rollout, "", b"")
        assert (result.cost, result.spent.token_cost, charge(child.rollout)) == (3, 2, 2)

    regrade = Story(origin=forks.stopped(child.rollout, builders.task())).opened().executed().verified(1)
    assert (result_of(regrade.rollout, "", b"").cost, charge(regrade.rollout)) == (3, 0)


def test_a_second_slot_that_only_announces_the_result_again_is_charged_nothing():
    story = Story().opened().replied(paid(1)).verified(1)
    assert not story.hear(e.RolloutAdmitted(slot=0, request=builders.request()))
    assert charge(story.rollout) == 1

    assert story.hear(e.RolloutAdmitted(slot=1, request=builders.request()))
    assert (charge(story.rollout), spent_by(story.rollout).token_cost) == (0, 1)


def test_only_a_call_whose_id_is_taken_gets_a_new_one():
    reply = builders.reply(tool_calls=[ToolCall(id=it, name="bash", arguments="{}") for it in "abb"])

    assert [call.id for call in with_new_ids(reply, {"a"}, 3).tool_calls] == ["a_3_0", "b", "b_3_2"]
