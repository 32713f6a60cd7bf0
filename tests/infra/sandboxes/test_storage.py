"""How much a sandbox may write, when that is measured, and whose fault a full disk is."""

import asyncio
from types import SimpleNamespace

import pytest

from megaflow.infra.sandboxes import storage
from megaflow.schemas.tasks import Environment

GIB = 2**30


async def test_a_large_limit_is_checked_when_the_disk_has_grown_by_what_is_left_of_it(monkeypatch, tmp_path):
    disk, own, measured, stopped = SimpleNamespace(used=50 * GIB, free=GIB, total=99 * GIB), [6 * GIB, 11 * GIB], [], []
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(storage, "_FASTEST_WRITE", float("inf"))

    async def measure():
        measured.append(disk.used // GIB)
        return own.pop(0)

    async def give_up(failure):
        stopped.append(str(failure))

    watch = storage.StorageWatch(10 * GIB, measure, give_up, storage.Disk(tmp_path))
    watch.stop()
    for gib in (58, 40, 43, 46, 48):
        disk.used = gib * GIB
        await watch.check()
    assert (measured, stopped) == ([43, 48], ["the sandbox wrote 11264 MB, and its storage_mb is 10240"])


@pytest.mark.parametrize(("own", "failure"), [(GIB, "SandboxLost"), (11 * GIB, "SandboxWrecked")])
async def test_a_full_disk_is_the_fault_only_of_a_sandbox_that_is_over_its_limit(monkeypatch, tmp_path, own, failure):
    usage, stopped = SimpleNamespace(used=0, free=0, total=99 * GIB), []
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda _: usage)

    async def give_up(error):
        stopped.append(type(error).__name__)

    watch = storage.StorageWatch(10 * GIB, lambda: asyncio.sleep(0, own), give_up, storage.Disk(tmp_path))
    watch.stop()
    usage.free = 50 * GIB
    await watch.check()
    assert stopped == [failure]


@pytest.mark.parametrize(("stated", "limit"), [({}, 10240), ({"storage_mb": 1024}, 1024), ({"storage_mb": 9}, 9)])
def test_a_stated_limit_holds_and_travels(stated, limit):
    environment = Environment(**stated)
    travelled = Environment.model_validate_json(environment.model_dump_json())
    assert (environment.storage_limit_mb, travelled.storage_limit_mb) == (limit, limit)


def test_a_task_that_was_stored_with_1024_keeps_10_gib_and_is_the_same_task():
    stored = Environment.model_validate_json(Environment().model_dump_json(exclude={"is_1024_stated"}))
    assert stored.storage_limit_mb == 10240
    assert stored == Environment() == Environment(storage_mb=1024) != Environment(storage_mb=1025)
