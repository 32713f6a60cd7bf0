"""Folders that settings name."""

import os
from pathlib import Path


def expand(path: Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's own raises for an unknown ~user)


def machine_cache(name: str) -> Path:
    """Root's local sandboxes belong to another user, who cannot enter root's home."""
    return expand(Path("/var/cache" if os.geteuid() == 0 else "~/.cache", "megaflow", name))
