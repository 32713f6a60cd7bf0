"""A sandbox with a large limit is measured only when its disk has grown enough."""

import asyncio
from types import SimpleNamespace

from megaflow.infra.sandboxes import storage

GIB = 2**30


async def test_a_large_limit_is_checked_when_the_disk_has_grown_by_what_is_left_of_it(monkeypatch, tmp_path):
    disk, own, measured, stopped = SimpleNamespace(used=50 * GIB), [6 * GIB, 11 * GIB], [], []
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(storage, "_FASTEST_WRITE", float("inf"))

    async def measure():
        measured.append(disk.used // GIB)
        return own.pop(0)

    watch = storage.StorageWatch(10 * GIB, measure, lambda used: asyncio.sleep(0, stopped.append(used)), tmp_path)
    watch.stop()
    for gib in (58, 40, 43, 46, 48):
        disk.used = gib * GIB
        await watch.check()
    assert (measured, stopped) == ([43, 48], [11 * GIB])
