"""The fold of a rollout whose agent is a program in the sandbox."""

from dataclasses import replace

from megaflow.domain.rollout.fold import decide
from megaflow.domain.rollout.prompts import next_prompt
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.infra import scaffolds
from megaflow.schemas import events as e
from megaflow.schemas.programs import Conversation, Exit, Query
from megaflow.schemas.rollouts import Cause
from tests import builders
from tests.builders import outcome, reply, task
from tests.domain.rollout.story import Story

TASK = {"role": "user", "content": "The task"}


def turn(output):
    call = {"id": "call-0", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [said, {"role": "tool", "tool_call_id": "call-0", "content": output}]


class ProgramStory(Story):
    def __init__(self, **request):
        super().__init__(**{"agent": "mine", "program": {"command": "mine"}} | request)

    @property
    def place(self):
        (command,) = self.wants(e.Launch | e.Respond)
        return {"sandbox": command.sandbox, "step": command.step + isinstance(command, e.Respond)}

    def called(self, messages, **query):
        query = Query(messages=messages, **query)
        assert self.hear(e.ModelRequested(**self.place, attempt=self.rollout.attempt, query=query))
        return self.echo()

    def saw(self, output, exit_code="0", **query):
        return self.called(turn(output), parent=1, kept=1, exit_codes=[exit_code], **query)

    def exited(self, **ending):
        assert self.hear(e.ProgramExited(**self.place, exit=Exit(outcome=outcome(), **ending)))
        return self.echo()

    def began(self):
        return self.opened().called([TASK]).replied(reply("ls"))


def test_the_model_is_asked_only_once_the_program_has_called():
    story = ProgramStory().opened()
    assert story.plan().ask is None

    assert story.called([TASK]).plan().ask.step == 1


def test_the_same_events_give_the_same_state_with_and_without_the_scaffolds_plug_in(monkeypatch):
    event = builders.event
    monkeypatch.setattr(builders, "event", lambda data: replace(event(data), id=data.type, time=""))

    def folded():
        return ProgramStory(agent="plugged-in", program=None).began().exited(submitted=True).verified(1).rollout

    without = folded()
    monkeypatch.setitem(scaffolds.NAMES, "plugged-in", "megaflow.infra.scaffolds.command:Command")

    assert without == folded()
    assert (without.ending.reward, len(without.steps)) == (1, 1)


def test_a_rollout_that_failed_for_an_unknown_agent_has_the_trajectory_that_was_stored_for_it():
    story = Story(agent="hal")
    assert story.hear(e.RolloutFailed(cause=Cause.BAD_REQUEST, detail="unknown agent 'hal'"))

    assert trajectory_of(story.rollout) == trajectory_of(story.rollout, told_by="nop")


def test_a_scaffolds_memory_is_added_to_the_sandbox_that_is_requested():
    (send,) = decide(ProgramStory().rollout, 0, None, scaffold_memory_mb=500).sends

    assert send.data.size.memory_mb == task().environment.memory_mb + 500


def test_a_rebuild_serves_recorded_answers_and_the_model_keeps_seeing_recorded_outputs():
    story = ProgramStory().began().saw("monday").lost(Cause.SANDBOX_LOST).opened().called([TASK])

    assert story.wants(e.Respond)[0].reply == reply("ls")
    assert next_prompt(story.saw("tuesday").rollout).prompt.messages == [TASK, *turn("monday")]
    assert story.rollout.attempt == 1


def test_a_replay_with_another_exit_code_starts_a_new_attempt():
    story = ProgramStory().began().saw("ok").lost(Cause.SANDBOX_LOST).opened().called([TASK]).saw("no", exit_code="1")

    assert (story.rollout.attempt, story.rollout.steps) == (2, [])
    assert story.opened().wants(e.Launch)[0].attempt == 2


def test_a_call_from_a_lost_sandbox_is_not_heard():
    story = ProgramStory().began()
    late = e.ModelRequested(**story.place, attempt=1, query=Query(messages=[TASK]))

    assert not story.lost(Cause.HOST_SILENT).opened().hear(late)


def test_the_programs_own_time_counts_once_however_often_it_is_replayed():
    story = ProgramStory(task=task(agent_timeout=100)).began().saw("slow", seconds=60)
    story.lost(Cause.SANDBOX_LOST).opened().called([TASK]).saw("slow", seconds=60).replied(reply("ls"))

    assert story.wants(e.Respond)[0].timeout == 100 - 60 - 2


def test_running_out_of_context_is_graded_unless_the_scaffolds_own_prompt_does_not_fit():
    first, later = ProgramStory().opened().called([TASK]), ProgramStory().began().saw("long")
    for step, story in enumerate((first, later), 1):
        story.hear(e.ModelFailed(attempt=1, step=step, cause="context_overflow", detail="It is too long."))

    assert first.ending.cause == Cause.MODEL_REJECTED
    assert later.verified(0).ending.stop_reason == "context_overflow"
    assert trajectory_of(later.rollout).extra["overflow"] == "It is too long."


def test_a_crash_fails_the_rollout_unless_its_host_puts_it_down_to_the_policy():
    assert ProgramStory().began().exited(crash="KeyError").ending.cause == Cause.AGENT_CRASHED

    story = ProgramStory().began().exited(crash="At 10:00", stop_reason="crashed")
    story.lost(Cause.SANDBOX_LOST).opened().called([TASK]).exited(crash="At 10:01", stop_reason="crashed")

    assert story.verified(1).ending == e.RolloutGraded(reward=1, stop_reason="crashed")


def test_a_scaffolds_own_patch_is_taken_only_by_official_grading():
    def submission(grading):
        story = ProgramStory(task=task(repository={"path": "/testbed"}), grading=grading)
        return story.began().exited(submitted=True, submission="diff").wants(e.Collect)[0].submission

    assert (submission("official"), submission("hardened")) == ("diff", None)


def test_a_sub_agents_call_leaves_the_main_conversation_one_chain():
    story = ProgramStory().began().called([{"role": "user", "content": "Look around"}], parent=1)
    assert next_prompt(story.rollout).follows is None

    asked = next_prompt(story.replied(reply(content="Nothing.")).saw("Nothing.").rollout)
    assert (asked.follows, asked.followed, asked.prompt.messages[0]) == (1, 2, TASK)


def test_an_image_that_a_policy_has_its_scaffold_read_cannot_fail_a_training_rollout():
    parts = [{"type": "text", "text": "A plot"}, {"type": "image_url", "image_url": {"url": "data:,"}}]

    def last(token_in):
        return next_prompt(ProgramStory(token_in=token_in).began().saw(parts).rollout).prompt.messages[-1]["content"]

    assert (last(token_in=True), last(token_in=False)) == ("A plot\n[image_url]", parts)


def test_a_program_is_never_given_one_call_id_twice():
    story = ProgramStory().began().saw("ok").replied(reply("ls", "pwd"))

    assert [call.id for call in story.wants(e.Respond)[0].reply.tool_calls] == ["call-0_2_0", "call-1"]


def waiting_at_its_third_call(*, is_resumable, **request):
    story = ProgramStory(**request).opened_with_checkpoints()
    story.called([TASK], is_resumable=is_resumable).saved("a").replied(reply("ls"), seconds=2)
    story.saw("one", is_resumable=is_resumable, seconds=3).saved("b").replied(reply("ls"), seconds=4)
    return story.called(turn("two"), parent=2, kept=3, is_resumable=is_resumable).saved()


def test_a_program_that_can_resume_is_given_its_conversation_and_then_the_next_reply():
    story = waiting_at_its_third_call(is_resumable=True).replied(reply("pwd")).lost(Cause.HOST_SILENT)

    (opening,) = story.placed().wants(e.Open)
    story.hear(e.EnvReady(sandbox=2, seconds=1, is_restored=True, is_recorded=True))

    assert (opening.restore.checkpoint.base, opening.resume.launch.step) == ("b", 3)
    assert opening.resume.conversation == Conversation(
        messages=[TASK, *turn("one"), *turn("two")], answered=2, seconds=9
    )
    assert [it.step for it in story.wants(e.Respond)] == [3]


def test_a_program_that_cannot_resume_is_replayed_and_the_trajectory_says_so():
    story = waiting_at_its_third_call(is_resumable=False).lost(Cause.HOST_SILENT).opened_with_checkpoints()

    (rebuild,) = trajectory_of(story.rollout).extra["rebuilds"]

    assert [it.step for it in story.wants(e.Launch)] == [1]
    assert (rebuild["replayed"], rebuild["reason"]) == (
        3,
        "mine has to run its commands again to get back its own state",
    )


def test_a_program_that_has_exited_is_not_run_again():
    story = waiting_at_its_third_call(is_resumable=False).replied(reply()).exited(submitted=True).saved("c")

    assert story.lost(Cause.HOST_SILENT).opened_with_checkpoints().verified(1).ending.reward == 1


def test_a_program_that_does_not_come_back_is_replayed_in_the_same_attempt():
    story = waiting_at_its_third_call(is_resumable=True).lost(Cause.HOST_SILENT).placed().lost(Cause.RESTORE_FAILED)

    assert [(it.step, it.attempt) for it in story.opened_with_checkpoints().wants(e.Launch)] == [(1, 1)]
