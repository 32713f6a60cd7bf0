import pytest

from megaflow.domain.rollout.fold import CHECKPOINT_PATIENCE, OTHER_TRIES, apply, start
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.schemas import events as e
from megaflow.schemas.rollouts import Cause, StopReason
from tests.builders import checkpoint, event, reply, request, task
from tests.domain.rollout.story import Story


def two_steps(**fields):
    return Story(**fields).opened_with_checkpoints().stepped("one").saved("a").stepped("two").saved("b")


def rebuilds(story):
    found = trajectory_of(story.rollout).extra["rebuilds"]
    return [(it["restored_step"], it["processes"], it["replayed"], it["reason"]) for it in found]


def test_a_rebuild_runs_no_action_that_a_checkpoint_holds_or_that_changed_nothing():
    story = two_steps().stepped("ls").stepped("cat").saved().lost(Cause.HOST_SILENT)

    assert story.restored() == ("b", [])
    assert rebuilds(story) == [(4, [], 0, None)]


def test_a_rebuild_replays_the_actions_after_the_last_checkpoint():
    story = two_steps().stepped("three").lost(Cause.HOST_SILENT)

    assert story.restored() == ("b", ["three"])
    assert rebuilds(story) == [(2, [], 1, "no checkpoint of them had been stored")]


def test_steps_that_cannot_be_restored_are_replayed_and_the_trajectory_says_why():
    story = two_steps().stepped("fill").skipped("over the limit").stepped("ls").skipped("far over the limit")

    assert story.lost(Cause.HOST_SILENT).restored() == ("b", ["fill", "ls"])
    assert rebuilds(story) == [(2, [], 2, "far over the limit")]
    assert trajectory_of(story.rollout).extra["skipped_checkpoints"] == [{"step": 3, "reason": "over the limit"}]


def test_a_checkpoint_with_an_obstacle_is_not_restored_however_long_it_holds():
    story = two_steps().stepped("loop &").saved("c", obstacle="a subshell runs").stepped("ls").saved()

    assert story.lost(Cause.HOST_SILENT).restored() == ("b", ["loop &", "ls"])


def test_a_report_that_is_late_repeated_early_or_from_a_lost_sandbox_does_not_count():
    story = two_steps().stepped("three").stepped("four")

    for first, last in [(1, 1), (2, 2), (4, 4), (3, 5)]:
        assert not story.hear(e.CheckpointStored(sandbox=1, first=first, last=last, checkpoint=checkpoint("x")))
    story.lost(Cause.HOST_SILENT)
    assert not story.hear(e.CheckpointStored(sandbox=1, first=3, last=4, checkpoint=checkpoint("x")))
    assert story.restored() == ("b", ["three", "four"])


def test_a_host_that_does_not_restore_is_sent_every_action():
    story = two_steps().lost(Cause.HOST_SILENT).opened()

    assert [it.command for it in story.wants(e.Execute)] == ["one"]
    assert rebuilds(story) == [(None, [], 2, "its host takes no checkpoints")]


def test_a_failed_restore_goes_back_to_before_the_processes_and_then_to_replay_at_no_cost():
    story = two_steps().stepped("serve &").saved("c", processes=["serve"]).stepped("4").saved("d", processes=["serve"])
    for _ in range(OTHER_TRIES - 1):
        story.lost(Cause.HOST_SILENT)

    tried = []
    while point := story.placed().wants(e.Open)[0].restore:
        tried.append(point.checkpoint.base)
        story.lost(Cause.RESTORE_FAILED)

    assert tried == ["d", "b"]
    assert (story.ending, story.rollout.attempt, len(story.rollout.recovery.losses)) == (None, 1, OTHER_TRIES - 1)


def test_a_replay_that_differs_after_a_restore_costs_no_attempt():
    story = two_steps().stepped("three").lost(Cause.HOST_SILENT).opened_with_checkpoints().executed(exit_code=1)

    assert story.restored() == (None, ["one", "two", "three"])
    assert story.rollout.attempt == 1


def test_a_restored_sandbox_that_breaks_in_its_replay_puts_no_blame_on_the_agent():
    story = two_steps().stepped("three").lost(Cause.HOST_SILENT).opened_with_checkpoints()

    story.lost(Cause.SANDBOX_UNUSABLE).opened_with_checkpoints().executed(exit_code=1)

    assert (story.rollout.recovery.suspected_wreck, story.rollout.attempt) == (None, 2)


def test_a_restored_sandbox_that_breaks_as_it_is_graded_puts_no_blame_on_the_agent():
    story = two_steps().finished().lost(Cause.HOST_SILENT).opened_with_checkpoints()

    story.lost(Cause.SANDBOX_UNUSABLE).opened_with_checkpoints().executed(exit_code=1)

    assert (story.rollout.recovery.suspected_wreck, story.rollout.attempt) == (None, 2)


def test_tests_that_give_no_reward_beside_a_restarted_process_run_again_after_a_replay():
    story = two_steps().stepped("serve &").saved("c", processes=["serve"]).finished().lost(Cause.HOST_SILENT)

    assert story.opened_with_checkpoints().verified(None).restored() == ("b", ["serve &"])
    assert story.verified(1).ending.reward == 1


@pytest.mark.parametrize("reward", [None, "unusable"])
def test_what_the_agent_does_in_a_restored_sandbox_is_its_own_doing(reward):
    story = two_steps().stepped("serve &").saved("c", processes=["serve"]).lost(Cause.HOST_SILENT)
    story.opened_with_checkpoints().stepped("wreck").saved("d", processes=["serve"]).finished()

    if reward is None:
        story.verified(None)
    else:
        story.lost(Cause.SANDBOX_UNUSABLE).opened_with_checkpoints().executed(exit_code=1)

    assert story.rollout.recovery.suspected_wreck
    assert story.rollout.attempt == 1


def test_a_checkpoint_that_takes_each_of_its_sandboxes_down_cannot_fail_the_rollout():
    story = two_steps().lost(Cause.HOST_SILENT)
    for _ in range(OTHER_TRIES - 1):
        story.opened_with_checkpoints().lost(Cause.HOST_CROWDED)
    story.opened_with_checkpoints().lost(Cause.HOST_CROWDED)

    assert story.restored() == (None, ["one", "two"])
    assert story.stepped("three").saved("c").lost(Cause.HOST_SILENT).restored() == ("c", [])


def test_sandboxes_that_are_lost_by_replay_too_still_fail_the_rollout():
    story = two_steps()
    for _ in range(2 * OTHER_TRIES - 1):
        story.lost(Cause.SANDBOX_LOST).opened_with_checkpoints()
        if story.wants(e.Execute):
            story.executed().saved("again")

    assert story.lost(Cause.SANDBOX_LOST).ending.cause == Cause.SANDBOX_LOST


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_wreck_is_judged_by_a_whole_replay_and_a_control_run_with_no_checkpoint(is_restored):
    story = two_steps()
    if is_restored:
        story.lost(Cause.HOST_SILENT).restored()

    story.replied(reply("wreck")).lost(Cause.SANDBOX_UNUSABLE).opened_with_checkpoints()
    assert story.rollout.sandbox.done == 0
    story.executed().saved("a2").executed().saved("b2").lost(Cause.SANDBOX_UNUSABLE)

    (control,) = story.placed().wants(e.Open)
    assert (control.restore, control.checkpoint_folder) == (None, None)
    story.hear(e.EnvReady(sandbox=story.sandbox, seconds=1))
    assert story.verified(1).ending == e.RolloutGraded(reward=0, stop_reason=StopReason.SANDBOX_WRECKED)


def test_a_new_attempt_has_none_of_the_last_ones_checkpoints():
    story = Story().opened_with_checkpoints().stepped("one").stepped("two").lost(Cause.HOST_SILENT)
    story.opened_with_checkpoints().executed().saved("a").executed(exit_code=1)

    assert story.rollout.attempt == 2
    assert story.restored() == (None, [])
    assert story.stepped("other").lost(Cause.HOST_SILENT).restored() == (None, ["other"])


def test_a_later_stage_is_restored_with_its_own_health_check():
    stage = {"name": "second", "instruction": "More.", "verifier": task().verifier, "healthcheck": {"command": "up"}}
    story = two_steps(task=task(stages=[stage])).finished().verified(1)
    story.hear(e.StageStarted(sandbox=1, stage=1))

    (opening,) = story.saved("c").lost(Cause.HOST_SILENT).placed().wants(e.Open)

    assert (opening.restore.units, opening.stage_healthcheck.command) == (3, "up")


def test_a_failure_waits_a_while_for_the_checkpoint_that_its_retry_needs():
    story = two_steps().stepped("three")
    story.hear(e.ModelFailed(attempt=1, step=4, cause=Cause.MODEL_REJECTED))

    assert story.ending is None
    assert story.wants(e.RolloutFailed, waited=CHECKPOINT_PATIENCE)
    assert story.wants(e.RolloutFailed, absence=Cause.HOST_SILENT)
    assert story.saved("c").ending.cause == Cause.MODEL_REJECTED


def test_a_worker_keeps_only_the_checkpoints_that_it_may_restore():
    story, admitted = Story(), event(e.RolloutAdmitted(slot=0, request=request()))
    story.rollout = start(admitted, keeps_history=False)
    apply(story.rollout, admitted)

    story.opened_with_checkpoints()
    for step in range(20):
        story.stepped("write").saved(str(step), processes=["serve"] * (step > 9))

    assert story.rollout.checkpoints.history is None
    assert [point.checkpoint.base for point in story.rollout.checkpoints.points] == ["9", "19"]
