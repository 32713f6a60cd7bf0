"""The time from starting rootless Podman or Apptainer to a command's first output, with the image present.

Each is as fast as its options make it: no network and no events, native overlayfs, and for Apptainer an unpacked
image, which spares it the mounting of a SIF file. Podman is the machine's, and Apptainer comes from conda-forge.
"""

import shutil
import subprocess
import time
from pathlib import Path

from tests.services import CACHE, installing
from tests.services.docker import root_files
from tests.services.plain_user import plain_user

PODMAN = "podman --log-level error --runtime runc --storage-driver overlay --events-backend none"
PODMAN += " --cgroup-manager cgroupfs"

# The shell says when each starts, so that becoming the user is not on the clock.
TIMED = "cd; {before} >&2; for _ in $(seq {count}); do echo start; {run} echo first || exit; done; {after} >&2"


def podman(count: int) -> list[float]:
    run = f"{PODMAN} run --rm --pull=never --network none localhost/image"
    return _times(count, f"{PODMAN} import -q {root_files()} localhost/image", run, f"{PODMAN} system migrate")


def apptainer(count: int) -> list[float]:
    unpack = f"mkdir image; tar -C image --exclude='./dev/*' -xf {root_files()}; PATH={_installed()}/bin:$PATH"
    return _times(count, unpack, "apptainer -s exec --userns --containall --writable-tmpfs image", ":")


def has_podman() -> bool:
    return all(map(shutil.which, ("podman", "runc", "newuidmap")))


def _times(count: int, before: str, run: str, after: str) -> list[float]:
    script = TIMED.format(before=f"{{ {before}; }}", count=count + 1, run=run, after=after)
    with (
        plain_user() as (_, as_user),
        subprocess.Popen([*as_user, "bash", "-c", script], stdout=subprocess.PIPE) as peer,
    ):
        assert peer.stdout
        moments = [time.perf_counter() for _ in peer.stdout]
    assert len(moments) == 2 * (count + 1), f"{run} failed"
    return [first - start for start, first in zip(moments[2::2], moments[3::2], strict=True)]


@installing("conda")
def _installed() -> Path:
    folder = CACHE / "apptainer"
    if not (folder / "bin/apptainer").exists():
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", "apptainer"], check=True)
    return folder
