import subprocess
import sys

import pytest
from typer.testing import CliRunner

from megaflow.cli import COMMANDS, IMAGE_COMMANDS, TASK_COMMANDS, app


def test_listing_the_commands_imports_none_of_them():
    program = "import sys; from megaflow.cli import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()

    assert "dead-letters" in words
    assert [it for it in words if it.startswith(("megaflow.cli.", "pydantic"))] == []


@pytest.mark.parametrize("target", [*COMMANDS, *TASK_COMMANDS, *IMAGE_COMMANDS])
def test_each_command_loads_and_lists_its_flags(target):
    words = ["tasks"] * (target in TASK_COMMANDS) + ["images"] * (target in IMAGE_COMMANDS)
    words.append(target.partition(".")[2].rstrip("_").replace("_", "-"))

    result = CliRunner().invoke(app, [*words, "-h"], prog_name="megaflow", catch_exceptions=False)

    assert result.output.startswith(f"Usage: megaflow {' '.join(words)} [OPTIONS]")
    assert "--verbose" in result.output
