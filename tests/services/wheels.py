"""Real wheels, for sandboxes that have no network."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.services import CACHE, installing, unavailable

OLD_PYTEST, NEW_PYTEST = "8.3.5", "8.4.2"
FOLDER = CACHE / f"wheels-pytest-{OLD_PYTEST}-{NEW_PYTEST}"


@installing("wheels")
def wheels():
    """A folder with pip, setuptools and two releases of pytest."""
    if not FOLDER.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            for wanted in ([f"pytest=={OLD_PYTEST}", "pip==25.2", "setuptools==80.9.0"], [f"pytest=={NEW_PYTEST}"]):
                download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary", ":all:", *wanted]
                done = subprocess.run([*download, "--dest", f"{scratch}/wheels"], capture_output=True, text=True)
                if done.returncode:
                    unavailable(f"wheels could not be fetched: {done.stderr[-500:]}")
            Path(scratch, "wheels").rename(FOLDER)
    return FOLDER
