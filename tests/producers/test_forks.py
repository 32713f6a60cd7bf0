import pytest

from megaflow.client.regrades import Regrade
from megaflow.domain.rollout.checkpoints import adopt_history
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.producers.forks import forks, is_regradable, retry, stopped
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import Cause
from tests.builders import reply, task
from tests.domain.rollout.story import Story


def going_on(request):
    return Story(**dict(e.RolloutRequested.model_validate_json(request.model_dump_json())))


def replayed(story):
    commands = []
    while executes := story.wants(e.Execute):
        commands.append(executes[0].command)
        story.executed()
    return commands


def parent(**request):
    return Story(**request).opened().stepped("one").replied(reply("two", "three")).executed().executed().stepped("four")


def test_a_fork_replays_the_kept_steps_and_asks_only_for_the_next():
    (request,) = forks(parent().rollout, 2, 1, "fork", {"model": "other"})
    story = going_on(request).opened()

    assert replayed(story) == ["one", "two", "three"]
    assert story.plan().ask.step == 3
    turns = trajectory_of(story.stepped("five").rollout).steps[1:]
    assert [(it.is_copied_context, it.model_name) for it in turns] == [(True, "scripted")] * 2 + [(None, None)]


def test_a_fork_keeps_its_parents_sampling_but_for_what_is_changed():
    rollout = parent(sampling={"temperature": 1, "top_p": 0.5}).rollout

    first, second = forks(rollout, 0, 2, "fork", {"sampling": {"temperature": 0}})

    assert (first.sampling.temperature, first.sampling.top_p) == (0, 0.5)
    assert first.rollout_id != second.rollout_id


def test_a_fork_inherits_the_time_that_its_steps_took():
    (request,) = forks(parent(task=task(agent_timeout=10)).rollout, 1, 1, "fork", {})

    assert going_on(request).rollout.clock == pytest.approx(1.1)


def test_a_forks_new_attempt_starts_from_the_kept_steps_again():
    (request,) = forks(parent().rollout, 1, 1, "fork", {})
    story = going_on(request).opened().executed().stepped("flaky").lost(Cause.SANDBOX_LOST).opened()

    story.executed().executed(exit_code=1).opened()

    assert (story.rollout.attempt, replayed(story), story.plan().ask.step) == (2, ["one"], 2)


@pytest.mark.parametrize("step", [-1, 4, 5])
def test_a_fork_needs_a_step_that_acted_and_finished(step):
    for story in (parent().finished(), parent().replied(reply("unanswered"))):
        with pytest.raises(BadInput, match="from 0 to 3"):
            forks(story.rollout, step, 1, "fork", {})


def failed(story, cause):
    story.hear(e.RolloutFailed(cause=cause))
    return retry(story.rollout.request, story.rollout)


def test_a_retry_asks_for_no_answer_that_the_failure_had():
    story = going_on(failed(parent().replied(reply("five", "six")).executed(), Cause.SANDBOX_LOST)).opened()

    assert story.plan().ask is None
    assert replayed(story) == ["one", "two", "three", "four", "five", "six"]
    assert (story.plan().ask.step, story.rollout.request.retry) == (5, 1)


def test_a_retry_of_an_oracle_that_never_ran_runs_it():
    story = going_on(failed(Story(agent="oracle").opened(), Cause.SANDBOX_LOST)).opened()

    assert replayed(story) == ["bash /solution/solve.sh"]


def test_a_retry_starts_over_when_the_steps_cannot_be_replayed():
    assert going_on(failed(parent(), Cause.REPLAY_DIVERGED)).opened().plan().ask.step == 1

    story = going_on(failed(parent(), Cause.MODEL_UNAVAILABLE)).opened().executed(exit_code=1).opened()
    assert story.plan().ask == e.ModelRequested(attempt=2, step=1)


def regrading(story):
    assert story.ending
    assert is_regradable(story.rollout)
    request = story.rollout.request
    return going_on(request.model_copy(update={"run": "again", "origin": stopped(story.rollout, request.task)}))


def test_a_regrade_of_wrecked_tests_has_the_reason_that_the_agent_stopped_for():
    story = regrading(parent(max_steps=3).verified(None).opened().verified(0)).opened()

    assert replayed(story) == ["one", "two", "three", "four"]
    assert story.verified(1).ending == e.RolloutGraded(reward=1, stop_reason="max_steps")


def test_a_regrade_does_not_forgive_a_wrecked_sandbox():
    story = Story().opened().stepped("solve").replied(reply("wreck")).lost(Cause.SANDBOX_UNUSABLE).opened().executed()
    wrecked = story.lost(Cause.SANDBOX_UNUSABLE).opened().verified(0)

    assert regrading(regrading(wrecked)).ending == e.RolloutGraded(reward=0, stop_reason="sandbox_wrecked")


async def test_a_task_with_several_steps_is_left_out_of_a_regrade():
    stage = {"name": "second", "instruction": "More.", "verifier": task().verifier}
    story, plan = Story(task=task(stages=[stage])), Regrade("again", None, None, None)
    story.hear(e.RolloutGraded(reward=1, stop_reason="finished"))

    plan.add_rollout(story.rollout, None)

    assert plan.requests == []
    assert [names for what, names in plan.left_out.items() if "several steps" in what] == [[story.rollout.id]]


def test_a_regrade_whose_replay_keeps_differing_fails_and_asks_no_model():
    story = regrading(parent().finished().verified(1))

    for _ in range(3):
        assert story.opened().plan().ask is None
        story.executed(exit_code=1)

    assert story.ending.cause == Cause.REPLAY_DIVERGED


def checkpointed(**request):
    story = Story(**request).opened_with_checkpoints().stepped("one").saved("a").stepped("ls").saved()
    return story.stepped("fill").skipped("too large").stepped("four").saved("d")


@pytest.mark.parametrize(
    ("step", "restored"), [(0, (None, [])), (1, ("a", [])), (2, ("a", [])), (3, ("a", ["fill"])), (4, ("d", []))]
)
def test_a_fork_restores_the_last_checkpoint_within_its_steps(step, restored):
    story = going_on(forks(checkpointed().rollout, step, 1, "fork", {})[0])

    assert story.restored() == restored
    assert [it.reason for it in story.rollout.recovery.rebuilds if it.replayed] == ["too large"] * (step == 3)


def test_a_fork_of_a_fork_finds_the_checkpoints_of_the_steps_that_both_took_over():
    first = checkpointed().rollout
    second = going_on(forks(first, 4, 1, "fork", {})[0]).rollout

    adopt_history(second, first)

    assert going_on(forks(second, 2, 1, "again", {})[0]).restored() == ("a", [])


def test_a_fork_takes_no_checkpoint_of_an_attempt_that_its_parent_began_later():
    fork = going_on(forks(parent().rollout, 2, 1, "fork", {})[0]).rollout

    adopt_history(fork, checkpointed().rollout)

    assert fork.checkpoints.history == {}


def test_a_retry_restores_its_failures_checkpoint_and_a_new_attempt_that_of_the_fork():
    fork = going_on(forks(checkpointed().rollout, 1, 1, "fork", {})[0]).opened_with_checkpoints()
    story = going_on(failed(fork.stepped("own").saved("e"), Cause.NO_HOST))

    assert story.restored() == ("e", [])
    story.lost(Cause.HOST_SILENT).opened().executed(exit_code=1)
    assert (story.rollout.attempt, story.restored()) == (2, ("a", []))


def test_a_retry_does_not_skip_the_replay_that_was_to_judge_a_wreck():
    story = going_on(failed(checkpointed().lost(Cause.SANDBOX_UNUSABLE), Cause.NO_HOST))

    assert story.restored() == (None, ["one", "ls", "fill", "four"])


def test_a_regrade_restores_unless_the_tasks_environment_was_mended():
    rollout = checkpointed().finished().verified(1).rollout

    assert [it.checkpoint.base for it in stopped(rollout, task()).checkpoints] == ["d"]
    assert stopped(rollout, task(environment={"setup": "mend"})).checkpoints == []
