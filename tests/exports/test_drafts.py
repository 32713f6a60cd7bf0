"""What is left beside an output when its writer is killed."""

import os
import subprocess
import sys

import pytest

from megaflow.exports.drafts import PREFIX, draft_folder
from tests.services.cli import wait_until

KILLED = """
import os, sys
from pathlib import Path
from megaflow.exports.drafts import EARLIER
from megaflow.exports.destination import replacing

with replacing(sys.argv[1], is_folder=True) as draft:
    draft.mkdir()
    if sys.argv[2] == "between the renames":
        Path(sys.argv[1]).rename(draft.with_name(EARLIER))
    os.killpg(0, 9)
"""


@pytest.mark.parametrize("moment", ["while writing", "between the renames"])
def test_a_killed_export_leaves_the_earlier_one_and_nothing_else(tmp_path, moment):
    (output := tmp_path / "my $out").mkdir()

    assert subprocess.run([sys.executable, "-c", KILLED, output, moment], start_new_session=True).returncode == -9

    wait_until(lambda: list(tmp_path.iterdir()) == [output], 30)


def test_a_draft_that_outlived_a_power_cut_goes_with_the_next_and_one_in_use_stays(tmp_path):
    with draft_folder(tmp_path / "slow") as in_use:
        (abandoned := tmp_path / f"{PREFIX}old").mkdir()
        for folder in (in_use, abandoned):
            os.utime(folder, (0, 0))

        with draft_folder(tmp_path / "next"):
            pass

        assert list(tmp_path.iterdir()) == [in_use]
