"""A kind of sandbox that is installed as a plug-in, used through the command line."""

import shutil
from pathlib import Path

import pytest

from tests.builders import write_task

ENTRY_POINTS = """
[megaflow.sandboxes]
imageless = imageless:open_runtime
broken = no_such_module:open_runtime
"""


@pytest.fixture(autouse=True)
def installed(megaflow, tmp_path):
    """As pip leaves a package: its module, and its entry points beside it."""
    metadata = tmp_path / "site" / "imageless-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: imageless\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    shutil.copy(Path(__file__).parent / "plug_in" / "imageless.py", metadata.parent)
    megaflow.variables["PYTHONPATH"] = str(metadata.parent)
    write_task(tmp_path / "imaged", toml='[environment]\ndocker_image = "some:image"')


def test_a_plug_in_kind_that_supports_images_is_given_a_task_that_has_one(megaflow):
    done = megaflow("run", "imaged", "--agent", "oracle", "--sandbox", "imageless", "--json")

    assert [line["reward"] for line in done.lines] == [1], done.err


def test_a_task_that_needs_more_than_the_plug_in_can_do_is_refused_at_once(megaflow):
    megaflow.settings["image_repository"] = "some/repository"
    done = megaflow("run", "imaged", "--agent", "oracle", "--sandbox", "imageless", "--push")

    assert (done.returncode, done.out) == (2, "")
    assert "the imageless sandbox cannot be pushed as an image" in done.err


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("dokcer", "choose from docker, local, broken, imageless"), ("broken", "No module named 'no_such_module'")],
)
def test_a_kind_that_is_missing_or_does_not_load_is_refused_in_one_line(megaflow, kind, cause):
    done = megaflow("run", "imaged", "--agent", "oracle", "--sandbox", kind)

    assert (done.returncode, len(done.err.splitlines())) == (2, 1), done.err
    assert cause in done.err
