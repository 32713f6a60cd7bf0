"""How much of a disk a sandbox takes."""

import stat
import subprocess
from contextlib import suppress
from pathlib import Path


def disk_usage(folders: list[str], root: int | None) -> int:
    """The bytes in these folders, and in deleted files that are open in the sandbox whose root that descriptor is."""
    total = subprocess.run(["du", "-sxkc", *folders], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    return 1024 * int(total.split()[-2]) + (0 if root is None else _deleted_but_open(Path(f"/proc/self/fd/{root}")))


def _deleted_but_open(root: Path) -> int:
    sizes = {}
    in_memory = {(root / folder).stat().st_dev for folder in ("dev", "dev/shm")}
    for process in (root / "proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    found = link.stat()
                    is_on_disk = found.st_dev not in in_memory and not str(link.readlink()).startswith("/memfd:")
                    if stat.S_ISREG(found.st_mode) and not found.st_nlink and is_on_disk:
                        sizes[found.st_dev, found.st_ino] = 512 * found.st_blocks
    return sum(sizes.values())
