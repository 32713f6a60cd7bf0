import pytest

from megaflow.domain.rollout.fold import FIRST_RESEND, GRACE, MAX_ATTEMPTS, OTHER_TRIES
from megaflow.domain.rollout.trajectory import result_of, trajectory_of
from megaflow.schemas import events as e
from megaflow.schemas.events import MAX_STRETCH, PUSH_SECONDS
from megaflow.schemas.rollouts import Cause
from tests.builders import outcome, reply, task
from tests.domain.rollout.story import Story


def graded(reward, stop_reason):
    return e.RolloutGraded(reward=reward, stop_reason=stop_reason)


def test_a_rollout_goes_from_admission_to_its_grade():
    story = Story()
    assert story.wants(e.EnvRequested) == [e.EnvRequested(sandbox=1, size=story.rollout.environment.size)]
    assert story.plan().ask is None

    story.opened().stepped("ls").finished().verified(1)

    assert story.ending == graded(1, "finished")
    assert story.plan().finish
    assert story.wants(e.Close) == [e.Close(sandbox=1)]


def test_a_command_goes_to_the_host_only_after_its_request_is_read_back():
    story = Story().opened()
    story.hear(e.ModelResponded(attempt=1, step=1, reply=reply("ls"), seconds=1))

    assert story.wants(e.ActionRequested)
    assert not story.wants(e.Execute)


def test_only_the_first_answer_to_a_step_counts():
    story = Story().opened().replied(reply("first"))

    assert not story.hear(e.ModelResponded(attempt=1, step=1, reply=reply("second"), seconds=1))
    assert not story.hear(e.ModelFailed(attempt=1, step=1, cause=Cause.MODEL_UNAVAILABLE))
    assert story.wants(e.Execute)[0].command == "first"


def test_a_repeated_outcome_is_not_taken_for_the_next_action():
    story = Story().opened().replied(reply("one", "two")).executed(output="one")

    assert not story.hear(e.ActionExecuted(sandbox=1, step=1, action=0, outcome=outcome("again")))
    assert story.wants(e.Execute)[0].command == "two"


def test_only_the_first_ending_counts():
    story = Story().opened()
    story.hear(e.RolloutCancelled())

    assert not story.hear(graded(1, "finished"))
    assert result_of(story.rollout, "", b"").status == "cancelled"
    assert result_of(story.rollout, "", b"").reward is None


def test_a_second_admission_is_not_closed_by_the_first_ones_ending():
    story = Story(agent="nop").opened().verified(0)
    story.hear(e.RolloutAdmitted(slot=7, request=story.rollout.request))

    assert not story.hear(e.RolloutClosed(slot=0))
    assert story.hear(e.RolloutClosed(slot=7))


def test_lost_host_does_not_ask_the_model_again():
    story = Story().opened().stepped("one").replied(reply("two"))
    story.echo(absence=Cause.HOST_SILENT).opened()

    assert story.plan().ask is None
    assert [story.wants(e.Execute)[0].command, story.executed().wants(e.Execute)[0].command] == ["one", "two"]
    assert story.executed().plan().ask.step == 3
    assert story.wants(e.Close) == [e.Close(sandbox=1)]


def test_a_model_call_goes_on_while_its_sandbox_is_rebuilt():
    story = Story().opened().stepped("one")
    asked = story.plan().ask

    assert story.lost(Cause.SANDBOX_LOST).plan().ask == asked


@pytest.mark.parametrize("cause", [Cause.HOST_CROWDED, Cause.HOST_STOPPED])
def test_the_scheduler_is_told_when_a_sandbox_was_crowded_out(cause):
    (wanted,) = Story().opened().stepped("one").lost(cause).wants(e.EnvRequested)

    assert wanted.is_crowded_out == (cause == Cause.HOST_CROWDED)


@pytest.mark.parametrize(
    ("source", "is_lost"), [({"image": "pulled"}, True), ({"build": {"text": {"Dockerfile": "FROM x"}}}, False)]
)
def test_a_built_image_has_time_for_the_wait_for_another_host_and_the_push(source, is_lost):
    story = Story(task=task(environment={**source, "build_timeout": 1000})).placed()

    assert bool(story.wants(e.EnvLost, waited=3000 + GRACE)) == is_lost
    assert story.wants(e.EnvLost, waited=5000 + GRACE)


@pytest.mark.parametrize(("pushes_image", "is_lost"), [(True, False), (False, True)])
def test_a_sandbox_has_the_whole_time_that_its_push_may_take(pushes_image, is_lost):
    story = Story(task=task(artifacts=["/app"], pushes_image=pushes_image)).opened().finished()
    assert story.wants(e.Collect)

    assert bool(story.wants(e.EnvLost, waited=PUSH_SECONDS + GRACE)) == is_lost
    assert story.wants(e.EnvLost, waited=2 * PUSH_SECONDS + GRACE)


def test_a_host_that_comes_back_late_is_not_heard():
    story = Story().opened().replied(reply("one")).lost(Cause.HOST_SILENT)

    assert not story.hear(e.ActionExecuted(sandbox=1, step=1, action=0, outcome=outcome("late")))
    assert not story.hear(e.EnvLost(sandbox=1, cause=Cause.SANDBOX_LOST))
    assert story.sandbox == 2


def test_a_rebuild_keeps_what_the_model_saw_and_notes_what_differed():
    story = (
        Story().opened().stepped("date", output="monday").lost(Cause.SANDBOX_LOST).opened().executed(output="tuesday")
    )

    trajectory = trajectory_of(story.rollout)
    assert trajectory.steps[1].observation.results[0].content == "monday"
    assert [it["kind"] for it in trajectory.extra["incidents"]] == ["sandbox_lost", "replay_differed"]
    assert trajectory.extra["incidents"][1]["outcome"]["output"] == "tuesday"


def test_another_exit_code_starts_a_new_attempt_and_attempts_are_bounded():
    story = Story()
    for attempt in range(1, MAX_ATTEMPTS + 1):
        assert story.opened().plan().ask == e.ModelRequested(attempt=attempt, step=1)
        story.stepped("flaky").lost(Cause.SANDBOX_LOST).opened().executed(exit_code=1)

    assert story.ending.cause == Cause.REPLAY_DIVERGED


@pytest.mark.parametrize(("cause", "tries"), [(Cause.IMAGE_UNAVAILABLE, 3), (Cause.HOST_SILENT, OTHER_TRIES)])
def test_our_fault_is_tried_again_and_then_fails_with_no_reward(cause, tries):
    story = Story()
    for _ in range(tries):
        assert story.ending is None
        story.placed().lost(cause)

    result = result_of(story.rollout, "", b"")
    assert (result.status, result.reward, result.cause) == ("failed", None, cause)


def test_repeated_losses_back_off():
    story = Story().placed().lost(Cause.IMAGE_UNAVAILABLE)
    assert story.wants(e.EnvRequested)

    story.placed().lost(Cause.IMAGE_UNAVAILABLE)
    assert not story.wants(e.EnvRequested)
    assert story.wants(e.EnvRequested, waited=story.plan().deadline)


def test_stopping_a_host_on_purpose_uses_up_no_tries():
    story = Story()
    for _ in range(3 * OTHER_TRIES):
        story.placed().lost(Cause.HOST_STOPPED)

    assert story.wants(e.EnvRequested)


def test_an_unanswered_command_is_sent_again_and_at_last_expires():
    story = Story(action_timeout=5).opened().replied(reply("ls"))

    assert story.plan().deadline == FIRST_RESEND
    assert story.wants(e.Execute, waited=FIRST_RESEND)
    assert not story.wants(e.EnvLost, waited=5 * MAX_STRETCH + GRACE - 1)
    assert story.wants(e.EnvLost, waited=5 * MAX_STRETCH + GRACE)


def test_a_reward_that_was_withheld_for_lack_of_a_network_counts_only_if_the_control_run_gives_one():
    def after_control(reward, **more):
        story = Story().opened().stepped("curl example.test &").finished().verified(None, withheld=0.5)
        return story.opened().verified(reward, **more).ending

    assert after_control(0) == after_control(1) == graded(0.5, "finished")
    assert after_control(None, withheld=0).cause == Cause.VERIFIER_BROKEN


def test_wrecking_the_sandbox_twice_over_earns_zero():
    story = Story().opened().replied(reply("wreck")).lost(Cause.SANDBOX_UNUSABLE)
    assert story.ending is None

    assert story.opened().lost(Cause.SANDBOX_UNUSABLE).opened().verified(1).ending == graded(0, "sandbox_wrecked")


def test_a_wreck_is_our_fault_if_an_untouched_sandbox_is_no_better():
    story = Story().opened().replied(reply("ls"))
    story.lost(Cause.SANDBOX_UNUSABLE)
    for _ in range(4):
        story.opened().lost(Cause.SANDBOX_UNUSABLE)

    assert story.ending.cause == Cause.SANDBOX_UNUSABLE


def test_a_wreck_cannot_be_traded_for_a_new_attempt():
    story = Story().opened().stepped("coin").replied(reply("wreck")).lost(Cause.SANDBOX_UNUSABLE)

    assert story.opened().executed(exit_code=1).opened().verified(0).ending == graded(0, "sandbox_wrecked")


def test_a_sandbox_that_is_unusable_before_any_action_is_our_fault():
    story = Story(agent="nop")
    for _ in range(3):
        story.opened().lost(Cause.SANDBOX_UNUSABLE)

    assert story.ending.cause == Cause.SANDBOX_UNUSABLE


@pytest.mark.parametrize("untouched_reward", [0, 1])
def test_no_reward_is_zero_if_the_verifier_works_on_an_untouched_sandbox(untouched_reward):
    story = Story().opened().stepped("break").finished().verified(None).opened()

    assert not story.wants(e.Execute)
    assert story.verified(untouched_reward).ending == graded(0, "tests_wrecked")


def test_no_reward_on_an_untouched_sandbox_is_a_failure():
    story = Story().opened().stepped("ls").finished().verified(None).opened().verified(None)

    assert story.ending.cause == Cause.VERIFIER_BROKEN


def test_running_out_of_steps_is_graded():
    assert Story(max_steps=1).opened().stepped("ls").verified(0.5).ending == graded(0.5, "max_steps")


def test_running_out_of_context_is_graded():
    story = Story().opened()
    story.hear(e.ModelFailed(attempt=1, step=1, cause="context_overflow"))

    assert story.verified(0).ending == graded(0, "context_overflow")


def test_a_token_limit_that_overflows_the_first_call_is_no_reward():
    story = Story(sampling={"max_tokens": 32768}).opened()
    story.hear(e.ModelFailed(attempt=1, step=1, cause="context_overflow"))

    assert story.ending.cause == Cause.MODEL_REJECTED


def test_the_agents_clock_counts_its_calls_and_actions_but_not_a_rebuild():
    story = Story(task=task(agent_timeout=10)).opened().stepped("one", seconds=3)
    story.lost(Cause.SANDBOX_LOST).opened().executed(seconds=100).replied(reply("two"), seconds=2)

    assert story.wants(e.Execute)[0].timeout == 4
    assert story.executed(exit_code=None, seconds=4).verified(0).ending == graded(0, "timeout")


@pytest.mark.parametrize("request_fields", [{"model": None}, {"agent": "oracle", "task": task(solution=None)}])
def test_a_request_that_no_agent_can_take_fails_without_a_sandbox(request_fields):
    story = Story(**request_fields)

    assert not story.wants(e.EnvRequested)
    assert story.ending.cause == Cause.BAD_REQUEST
    assert trajectory_of(story.rollout).extra["reward"] is None


@pytest.mark.parametrize(("grading", "is_online"), [("official", True), ("hardened", False)])
def test_only_official_grading_has_the_network_that_a_sets_harness_has(grading, is_online):
    verifier = {"files": {"text": {"test.sh": ""}}, "suite": {"parser": "any", "network": True}}
    story = Story(agent="nop", grading=grading, task=task(repository={"path": "/testbed"}, verifier=verifier)).placed()
    assert not story.wants(e.Open)[0].environment.network

    story.hear(e.EnvReady(sandbox=1, seconds=1))
    story.hear(e.WorkCollected(sandbox=1, work={}))
    assert story.placed().wants(e.Open)[0].environment.network == is_online


def test_a_hardened_grader_has_the_reference_to_compare_skips_with():
    story = Story(agent="nop", grading="hardened", task=task(repository={"path": "/testbed"})).opened()
    story.hear(e.WorkCollected(sandbox=1, work={}))

    (grade,) = story.opened().wants(e.Grade)
    assert grade.work and grade.solution == task().solution


@pytest.mark.parametrize(("with_the_fix", "status"), [(1, "graded"), (None, "failed")])
def test_a_repositorys_silent_tests_are_tried_with_the_reference_solution(with_the_fix, status):
    story = Story(agent="nop", task=task(repository={"path": "/testbed"})).opened()
    story.hear(e.WorkCollected(sandbox=1, work={}))
    assert not story.opened().wants(e.Grade)[0].is_control

    assert story.verified(None).opened().wants(e.Grade)[0].solution == task().solution
    result = result_of(story.verified(with_the_fix).rollout, "", b"")
    assert (result.status, result.reward) == (status, with_the_fix and 0)
