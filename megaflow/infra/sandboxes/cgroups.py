"""Control groups, of version 1 or 2, that limit the memory and CPU of a local sandbox as a whole."""

import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_PERIOD = 100_000
"""Microseconds, and the kernel's default."""
_PREFIX = "megaflow-"
_STALE_SECONDS = 60


@dataclass(frozen=True)
class Cgroups:
    parents: dict[str, Path] = field(default_factory=dict)
    """For each of `memory` and `cpu` that this user may limit, the group in which sandboxes' groups are made."""

    @classmethod
    def find(cls, root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> "Cgroups":
        lines = membership.read_text().splitlines() if membership.exists() else []
        own = {name: path for _, names, path in (it.split(":", 2) for it in lines) for name in names.split(",")}
        found = {controller: _parent(root, own, controller) for controller in ("memory", "cpu")}
        return cls({controller: parent for controller, parent in found.items() if parent})

    def remove_stale(self) -> None:
        """Those of hosts that were killed. The kernel refuses to remove a group that holds a process."""
        for parent in set(self.parents.values()):
            for group in parent.glob(f"{_PREFIX}*-*"):
                with suppress(OSError, ValueError):
                    if time.time() - int(group.name.split("-")[1]) > _STALE_SECONDS:
                        group.rmdir()


def _parent(root: Path, own: dict[str, str], controller: str) -> Path | None:
    if controller in own:
        group = root / controller / own[controller].lstrip("/")
        return group if os.access(group, os.W_OK) else None

    # In version 2 a group that holds processes cannot limit its children, so this looks upwards for one that can.
    # A process is in one group for all controllers, so memory decides.
    path = Path(own.get("", "/").lstrip("/"))
    for group in (root / each for each in (path, *path.parents)):
        with suppress(OSError):
            if "memory" in (offered := (group / "cgroup.subtree_control").read_text().split()):
                return group if controller in offered and os.access(group / "cgroup.procs", os.W_OK) else None
    return None


class Cgroup:
    """One sandbox's. In version 1 it is a folder for each controller."""

    def __init__(self, cgroups: Cgroups) -> None:
        name = f"{_PREFIX}{int(time.time())}-{secrets.token_hex(6)}"
        self._folders = {controller: parent / name for controller, parent in cgroups.parents.items()}
        self.entrances: list[Path] = []
        """The files to which a process writes 0 in order to join, once it is created."""

    def create(self, memory_mb: int, cpus: float) -> None:
        size, quota = memory_mb * 2**20, round(cpus * _PERIOD)
        entrances = {}
        for controller, folder in self._folders.items():
            folder.mkdir(exist_ok=True)
            is_v2 = (folder.parent / "cgroup.subtree_control").exists()
            entrances[folder] = folder / ("cgroup.procs" if is_v2 else "tasks")  # One thread moves without a wait.
            if controller == "memory":
                (folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text(str(size))
                name, value = ("memory.swap.max", 0) if is_v2 else ("memory.memsw.limit_in_bytes", size)
            else:
                name, value = ("cpu.max" if is_v2 else "cpu.cfs_quota_us"), quota
            with suppress(OSError):  # The kernel does not count swap, or the parent's own quota is lower.
                (folder / name).write_text(str(value))
        self.entrances = list(entrances.values())

    @property
    def has_run_out_of_memory(self) -> bool:
        for name in ("memory.events", "memory.oom_control"):
            with suppress(OSError, KeyError):
                return bool(re.search(r"(?m)^oom_kill [1-9]", (self._folders["memory"] / name).read_text()))
        return False

    def remove(self, within: float) -> None:
        """Blocks while its last processes end."""
        deadline = time.monotonic() + within
        for folder in self._folders.values():
            while folder.exists():
                with suppress(OSError):
                    folder.rmdir()
                    break
                if time.monotonic() > deadline:
                    return
                time.sleep(0.002)
