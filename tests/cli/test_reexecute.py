import pytest

from megaflow.cli.reexecute import reexecute
from megaflow.schemas.settings import Settings
from tests.builders import task
from tests.consumers.environment.sandboxes import IDENTITY
from tests.domain.rollout.story import Story

SETUP = f"""{IDENTITY}
git init -q -b main /repo; cd /repo; echo bug > code; git add .; git commit -qm first
git commit -q --allow-empty -m second
"""


@pytest.mark.parametrize(("grading", "seen"), [("official", "2\n"), ("hardened", "1\n")])
async def test_actions_run_again_in_the_repository_as_the_rollouts_grading_left_it(tmp_path, grading, seen):
    story = Story(task=task(repository={"path": "/repo"}, environment={"setup": SETUP}), grading=grading)
    story.opened().stepped("git -C /repo rev-list --count HEAD", output=seen)

    assert await reexecute(story.rollout, Settings(home=tmp_path, sandbox="local"), as_json=True) == 0
