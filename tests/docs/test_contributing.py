"""The examples in CONTRIBUTING.md work as they stand."""

import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.docs.guides import BLOCK, ROOT, Reader
from tests.services import unavailable

PAGE = ROOT / "CONTRIBUTING.md"


def block_with(text):
    (block,) = (block["text"] for block in BLOCK.finditer(PAGE.read_text()) if text in block["text"])
    return block


def install_entry_points(folder):
    """Leaves what pip would make of the page's pyproject.toml."""
    project = tomllib.loads(block_with("[project]"))["project"]
    groups = (
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in project["entry-points"].items()
    )
    metadata = folder / "my_plugins-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-plugins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("".join(groups))


@pytest.mark.workers
@pytest.mark.download
def test_the_plug_ins_work_together(megaflow, model):
    if not shutil.which("micromamba"):
        unavailable("micromamba is not installed")
    install_entry_points(megaflow.folder)
    Reader(megaflow, PYTHONPATH=str(megaflow.folder)).follow(PAGE)

    megaflow.variables["PYTHONPATH"] = str(megaflow.folder)
    megaflow.use_model(model)
    model.script = lambda body: {"content": "echo 42 > /app/answer"}
    done = megaflow.start("run", "quiz.jsonl", "--agent", "my-agent", "--sandbox", "offline", "--json").finished(280)

    assert [(line["reward"], line["steps"], line["submitted"]) for line in done.lines] == [(1, 1, True)], done.err


def test_the_new_event_is_registered():
    """In a process of its own, since an event cannot be unregistered."""
    check = "assert PAYLOADS['disk.filled'](free_mb=12).free_mb == 12"
    program = f"from megaflow.schemas.events.base import PAYLOADS, Payload\n{block_with('class DiskFilled')}\n{check}"

    subprocess.run([sys.executable, "-c", program], check=True)
