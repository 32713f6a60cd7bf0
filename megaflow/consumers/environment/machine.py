"""What a host says of its machine, and how it watches that machine's memory."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megaflow.schemas.fleet_settings import HostSettings
from megaflow.schemas.machines import MOST_SANDBOXES, Size


def available_memory_mb() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) // 1024 for line in lines if line.startswith("MemAvailable:"))


@dataclass(frozen=True)
class Machine:
    capacity: int
    room: Size | None = None
    settings: HostSettings = HostSettings()  # noqa: RUF009 (it is frozen)
    available_mb: Callable[[], int] = available_memory_mb
    warm_sandboxes: int = 0
    """The most that it keeps, beside `capacity` and within `room`."""

    @classmethod
    def measured(cls, settings: HostSettings, capacity: int | None) -> "Machine":
        cpus = settings.cpus or len(os.sched_getaffinity(0))
        memory_mb = settings.memory_mb or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
        return cls(capacity or MOST_SANDBOXES, settings.room(cpus, memory_mb, settings.disk_mb), settings)

    @property
    def is_short_of_memory(self) -> bool:
        return self.available_mb() < 2 * self.settings.reserved_memory_mb

    @property
    def may_run_short(self) -> bool:
        return self.room is not None and self.settings.memory_overcommit > 1
