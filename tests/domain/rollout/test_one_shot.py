import pytest

from megaflow.domain.rollout.agents import objection
from megaflow.domain.rollout.agents.one_shot import OneShot, script_of
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.schemas import events as e
from tests.builders import reply, request
from tests.domain.rollout.story import Story


@pytest.mark.parametrize(
    ("text", "script"),
    [
        ("```bash\nrm a\n```", "rm a"),
        ("Use `mv`:\n\n```\ncd x\nmv a b\n```\nor\n```sh\nrm a\n```", "cd x\nmv a b"),
        ("1. Run\n   ```sh\n   rm a\n   ```\n2. Done", "rm a"),
        ("```bash\r\nrm a\r\nrm b\r\n```\r\n", "rm a\nrm b"),
        ("````bash\ncat <<E\n```\nE\n````", "cat <<E\n```\nE"),
        ("```bash\nrm a", "rm a"),
        ("```bash\n```\nrm a", ""),
        ("Run `rm a`, or ```rm a```.", ""),
        ("rm a", ""),
        ("", ""),
    ],
)
def test_the_script_is_the_first_fenced_block(text, script):
    assert script_of(text) == script


def test_the_model_gets_the_task_alone():
    asked = request(agent="one-shot")
    prompt = OneShot().prompt(asked, [])

    assert prompt.messages == [{"role": "user", "content": asked.task.instruction}]
    assert not prompt.tools


def test_the_block_runs_once_and_the_model_is_not_asked_again():
    story = Story(agent="one-shot").opened().replied(reply(content="Try:\n```bash\nrm a\n```"))
    assert story.wants(e.Execute)[0].command == "rm a"

    story.executed(output="no such file", exit_code=1)
    assert story.plan().ask is None
    assert story.verified(0).ending == e.RolloutGraded(reward=0, stop_reason="finished")
    assert trajectory_of(story.rollout).steps[-1].tool_calls[0].arguments == {"command": "rm a"}


def test_a_reply_that_is_cut_off_before_any_block_is_graded_with_nothing_run():
    story = Story(agent="one-shot").opened().replied(reply(content="To remove", finish_reason="length"))

    assert not story.wants(e.Execute)
    assert story.verified(0).ending == e.RolloutGraded(reward=0, stop_reason="max_tokens")


def test_it_needs_a_model():
    assert "--model" in objection(request(agent="one-shot", model=None))
