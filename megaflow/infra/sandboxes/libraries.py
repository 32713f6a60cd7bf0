"""The shared libraries that this machine's programs need in order to run somewhere else."""

import re
import subprocess
from pathlib import Path


def libraries_of(*programs: str | Path) -> list[Path]:
    """With the dynamic loader."""
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return [Path(path) for path in re.findall(r"(/\S+) \(0x", listed)]
