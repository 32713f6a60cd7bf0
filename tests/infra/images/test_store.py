"""Images cost their distinct files, in the blob store and on a host that keeps within its budget."""

import asyncio
import os
import signal
import subprocess
import sys
from random import Random

import pytest

from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.images.store import catalog
from megaflow.infra.namespace.client import opened
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.errors import Outage
from tests.infra.images.rig import layer, lease, member, object_bytes, use
from tests.infra.sandboxes.registry import MB, sha256
from tests.infra.sandboxes.rig import eventually

SHARED = os.urandom(MB)

FETCH_AND_HANG = """
import asyncio, sys
from contextlib import AsyncExitStack
from pathlib import Path
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.trees import add
from megaflow.infra.namespace.client import UserNamespace
from tests.infra.images.rig import Deployment, use

async def call(self, function, *arguments, call=HostStore.call):
    if function is add:
        async with self.scratch():
            print("its objects are stored", flush=True)
            await asyncio.Event().wait()
    return await call(self, function, *arguments)

async def main():
    async with UserNamespace() as namespace, AsyncExitStack() as stack:
        await use(await Deployment(namespace, Path(sys.argv[1]), stack).host("store"), "image")

HostStore.call = call
asyncio.run(main())
"""


async def add_images(deployment, *names):
    """Each has one layer, with 1 MB that all share and 1 MB of its own."""
    for name in names:
        await deployment.add(name, layer(member("usr/lib/shared", SHARED), member("usr/lib/own", os.urandom(MB))))


async def test_the_next_image_costs_its_new_files_and_a_few_requests(deployment, monkeypatch):
    old = {f"app/{number}": os.urandom(20_000) for number in range(200)}
    new = old | {name: os.urandom(20_000) for name in list(old)[::20]}
    some = dict(list(old.items())[::2])
    host, reads, read = await deployment.host(), [], FolderBlobs.read
    for name, files in (("old", old), ("new", new), ("some", some)):
        await deployment.add(name, layer(*(member(*file) for file in files.items())))
    assert deployment.packed_bytes() < 211 * 20_000
    monkeypatch.setattr(FolderBlobs, "read", lambda blobs, key, *span: reads.append(key) or read(blobs, key, *span))

    await use(host, "old")
    before = host.catalog.bytes_read
    assert object_bytes(await use(host, "new")) == 210 * 20_000
    assert host.catalog.bytes_read - before < 11 * 20_000

    reads.clear()
    assert await deployment.look(await deployment.host(), "some", "cat app/* | wc -c") == str(100 * 20_000)
    assert sum("/packs/" in key for key in reads) == catalog.RANGES_PER_PACK


async def test_a_git_pack_costs_what_the_hosts_other_git_packs_lack(deployment):
    random = Random(0)
    parts, new = [random.randbytes(MB) for _ in range(5)], random.randbytes(50_000)
    orders = {"old": parts, "next": [parts[0], new, *parts[2:]], "again": [new, parts[1], parts[1], parts[4][::2]]}
    packs = {name: b"PACK\0\0\0\2" + b"".join(order) for name, order in orders.items()}
    host, costs = await deployment.host(disk_budget_mb=16), []
    for name, pack in packs.items():
        await deployment.add(name, layer(member("pack", pack)))
        before = host.catalog.bytes_read
        assert await deployment.look(host, name, "sha256sum < pack") == f"{sha256(pack)[7:]}  -"
        costs.append(host.catalog.bytes_read - before)

    assert costs[1] < 80_000 and costs[2] < 0.6 * MB and deployment.packed_bytes() < 5.7 * MB
    assert await deployment.look(await deployment.host(), "again", "wc -c < pack") == str(len(packs["again"]))


async def test_images_that_are_fetched_side_by_side_bring_a_shared_file_once(deployment):
    await add_images(deployment, *"abcd")
    host = await deployment.host()

    await asyncio.gather(*(use(host, name) for name in "abcd"))

    assert host.catalog.bytes_read < 5.1 * MB


async def test_a_held_image_is_lent_while_the_blob_store_is_away(deployment, monkeypatch):
    async def away(*_):
        raise Outage("away")

    await add_images(deployment, "held", "other")
    await use(await deployment.host("store"), "held")
    monkeypatch.setattr(FolderBlobs, "get", away)
    restarted = await deployment.host("store")

    await use(restarted, "held")
    with pytest.raises(Outage):
        await use(restarted, "other")


@pytest.mark.parametrize("damage", [lambda data: data[:-9] + bytes(9), lambda data: data[:-9]])
async def test_a_damaged_pack_gives_no_image(deployment, damage):
    await add_images(deployment, "image")
    [pack] = deployment.blobs.glob("images/1/packs/*")
    pack.write_bytes(damage(pack.read_bytes()))

    with pytest.raises(ImageUnavailable, match=f"cannot get the image image: .*{pack.name}"):
        await use(await deployment.host(), "image")


async def test_the_least_recently_used_go_and_the_files_that_they_shared_stay(deployment, host_options):
    await add_images(deployment, *"abcde")
    host = await deployment.host(disk_budget_mb=4, **host_options)

    for name in "abac":
        await use(host, name)
    assert set(host.held) == {"a", "c"}
    for name in "de":
        image = await use(host, name)

    assert set(host.held) == {"d", "e"} and object_bytes(image) == 3 * MB
    assert 3 * MB < (await host.inventory()).disk_bytes < 3.1 * MB
    assert await deployment.look(host, "d", "cat usr/lib/* | wc -c") == str(2 * MB)


async def test_no_process_evicts_an_image_that_another_has_leased(deployment):
    await add_images(deployment, *"ab")
    one, two = await deployment.host("store"), await deployment.host("store", disk_budget_mb=1)

    async with lease(one, "a") as image:
        await use(two, "b")
        await two.tidy()
        assert two.is_full and set(two.held) == {"a"}
        assert await deployment.look_into(image, "cat usr/lib/* | wc -c") == str(2 * MB)
    await two.tidy()

    assert not two.is_full and object_bytes(image) == 0


async def test_a_prefetch_pushes_out_idle_images_but_no_earlier_prefetch(deployment):
    await add_images(deployment, *"abc")
    host = await deployment.host(disk_budget_mb=3)

    await use(host, "a")
    for name in "bc":
        await use(host, name, is_needed=False)
        await host.tidy()

    assert set(host.held) == {"b"}


async def test_a_restarted_host_tells_of_the_images_that_it_holds(deployment):
    base = layer(member("base", b"x"))
    for name in "ab":
        await use(await deployment.host("store"), await deployment.add(name, base, layer(member(name, b"x"))))

    restarted = await deployment.host("store")
    await eventually(lambda: restarted.held)

    assert restarted.held["a"][0] == restarted.held["b"][0] and restarted.held["a"][1] != restarted.held["b"][1]


@pytest.mark.parametrize("is_wanted", [True, False])
async def test_what_a_killed_process_left_is_finished_or_removed(deployment, is_wanted):
    await add_images(deployment, "image")
    command = [sys.executable, "-c", FETCH_AND_HANG, deployment.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as other:
        try:
            assert await asyncio.to_thread(other.stdout.readline) == "its objects are stored\n"
            host = await deployment.host("store")
            await host.tidy()
            assert len(list(deployment.folder.glob("store/*/*/files/o/*/*"))) == 2 and not host.held
            waiting = asyncio.create_task(deployment.look(host, "image", "ls usr/lib")) if is_wanted else None
        finally:
            other.send_signal(signal.SIGKILL)

    if waiting:
        assert (await waiting).split() == ["own", "shared"] and host.catalog.bytes_read < MB
    await host.tidy()
    assert len(list(deployment.folder.glob("store/*/*/files/o/*/*"))) == 2 * is_wanted
    assert not list(deployment.folder.glob("store/*/*/scratch/*"))


async def test_a_pushed_image_has_the_changes_and_the_settings_of_its_origin(deployment, gate, host_options):
    files = [member(name, b"old", uid=5, mtime=9) for name in ("kept", "gone", "emptied/old", "etc/hosts", "earlier")]
    await deployment.add("origin", layer(*files), layer(member(".wh.earlier")), Env=["A=b"])
    host, upper = (
        await deployment.host("store", gate, **host_options),
        deployment.namespace.own(deployment.folder / "upper"),
    )
    for folder in ("emptied", "etc"):
        deployment.namespace.own(upper / folder).joinpath("hosts").write_text("new")
    os.setxattr(upper / "emptied", "user.overlay.opaque", b"y")
    os.mknod(upper / "gone", 0o20000)
    name = f"{gate.address}/{gate.repository}:pushed"

    async with lease(host, "origin") as image:
        with opened(upper) as descriptor:
            pushed = await host.push(image, descriptor, ["/etc/hosts"], name)
            with pytest.raises(ImageUnavailable, match=f"cannot push {name}: .*auth"):
                await (await deployment.host("store", **host_options)).push(image, descriptor, [], name)

    deployment.blobs = deployment.folder / "another deployment"
    other = await deployment.host(gate=gate)
    assert pushed.startswith(f"{name}@sha256:") and (await use(other, pushed)).config == {"Env": ["A=b"]}
    found = await deployment.look(other, pushed, "grep -r . | sort; stat -c %Y kept")
    assert found.split() == ["emptied/hosts:new", "etc/hosts:old", "kept:old", "9"]
