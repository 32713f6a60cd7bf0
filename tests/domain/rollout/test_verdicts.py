"""What a rollout makes of a verifier's run that gave no reward."""

from megaflow.domain.rollout.fold import apply
from megaflow.schemas import events as e
from megaflow.schemas.repositories import Repository, Suite
from megaflow.schemas.tasks import Solution, Task, Verifier
from tests import builders
from tests.domain.rollout.story import Story

FILES = {"text": {"test.sh": ""}}
SOLUTION = Solution(files={"text": {"solve.sh": ""}})


def unrewarded(story, **fields):
    assert story.hear(e.VerifierFinished(sandbox=story.sandbox, reward=None, outcome=builders.outcome(), **fields))
    return story


def test_a_verdict_in_the_wrong_form_is_no_zero():
    story = Story().opened().stepped("ls").finished()

    ending = unrewarded(story, problem="it holds 'true'", cause="verifier_broken").ending

    assert ending == e.RolloutFailed(cause="verifier_broken", detail="it holds 'true'")


def test_doing_nothing_to_a_task_whose_bug_hangs_its_tests_earns_zero():
    task = Task(name="loop", instruction="-", verifier=Verifier(files=FILES), solution=SOLUTION)
    story = unrewarded(Story(agent="nop", task=task).opened()).opened()

    (control,) = story.wants(e.Grade)

    assert (control.is_control, control.solution) == (True, SOLUTION)
    assert story.verified(1).ending == e.RolloutGraded(reward=0, stop_reason="tests_wrecked")


def test_a_stored_rollout_that_failed_with_no_control_run_held_its_sandbox_to_its_end():
    story = Story(agent="nop").opened()
    own = story.rollout.sandbox
    unrewarded(story)
    failure = builders.event(e.RolloutFailed(cause="verifier_broken"))

    own.until = "earlier"

    assert apply(story.rollout, failure)
    assert own.until == failure.time


def test_tests_that_need_the_network_run_again_with_it():
    verifier = Verifier(files=FILES, suite=Suite(parser="swebench:pytest", network=True))
    task = Task(name="online", instruction="-", verifier=verifier, repository=Repository(path="/repo"))
    story = Story(agent="nop", task=task).opened()
    story.hear(e.WorkCollected(sandbox=story.sandbox, work={}))
    seen = []
    for _ in range(2):
        (opening,) = story.placed().wants(e.Open)
        story.hear(e.EnvReady(sandbox=story.sandbox, seconds=1))
        (command,) = story.wants(e.Grade)
        seen.append((command.grading, opening.environment.network, command.may_want_network))
        if command.may_want_network:
            unrewarded(story, wants_network=True)

    assert seen == [("hardened", False, True), ("hardened", True, False)]
    assert story.verified(1).ending.reward == 1
