"""Dockerfiles are built with no daemon and no root, once for a deployment."""

import asyncio
import re
import socket
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from megaflow.infra.images.store import lookup
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, slirp
from megaflow.infra.sandboxes.cgroups import Cgroups
from megaflow.infra.sandboxes.firewall import Firewall, addresses_in
from megaflow.schemas.files import Files
from megaflow.schemas.networks import Destination
from tests.infra.images.rig import layer, member, use
from tests.infra.sandboxes.registry import shell_files
from tests.infra.sandboxes.rig import eventually, processes_named, tar_of, unique
from tests.services import unavailable


def dockerfile(*lines, **files):
    return Files(text={"Dockerfile": "\n".join(lines), **files})


@pytest.fixture
async def base(deployment):
    return await deployment.add("base", tar_of(shell_files(), shell_files()), Env=["PATH=/bin", "VERSION=1"])


async def test_one_host_builds_for_all_on_the_layers_of_the_base(deployment, base):
    recipe = dockerfile(
        "\ufeffARG BASE=base\r",
        "FROM $BASE AS first",
        "COPY note /",
        "RUN echo $(cat /note) $VERSION > /made",
        "FROM base",
        "COPY --from=first /made /srv/",
        "RUN rm /bin/chown && : > /dev/shm/needed-by-multiprocessing",
        "WORKDIR /srv",
        note="from the context",
    )
    hosts = [await deployment.host(), await deployment.host(may_stub=False)]

    images = await asyncio.gather(*(use(host, recipe) for host in hosts))

    assert sorted("RUN rm" in image.build_log for image in images) == [False, True]
    assert images[0].id == images[1].id and images[0].config["WorkingDir"] == "/srv"
    assert images[0].record.layers[:-1] == (await use(hosts[0], base)).record.layers
    for host in hosts:
        assert await deployment.look(host, recipe, "cat srv/made; echo bin/ch*") == "from the context 1\nbin/chmod"
    assert not list(images[0].folder.glob("drafts/*"))


async def test_a_build_sees_and_changes_a_base_of_many_layers_as_docker_would(deployment, host):
    shell, removal = tar_of(shell_files(), shell_files()), layer(member(".wh.gone"), member("hidden/.wh..wh..opq"))
    files = layer(*(member(name, b"old\n") for name in ("gone", "hidden/old", "remade/old", "added_to", "private")))
    await deployment.add("base", shell, files, layer(), removal, layer(), Env=["PATH=/bin"])
    steps = (
        "echo go* hidden/* > seen; rm -r remade; mkdir remade; : > remade/new; echo new >> added_to; chmod 600 private"
    )
    recipe = dockerfile("FROM base", f"RUN {steps}", "COPY --from=base /remade/old /copied")

    found = await deployment.look(host, recipe, "cat seen added_to copied private; ls remade; stat -c %a private")

    assert found.split() == ["go*", "hidden/*", "old", "new", "old", "old", "new", "600"]
    assert await deployment.look(host, "base", "cat added_to; ls remade") == "old\nold"


async def test_a_build_goes_without_a_network_that_cannot_be_had_and_says_so_if_it_fails(deployment, base, monkeypatch):
    monkeypatch.setattr(slirp.Slirp, "connect", AsyncMock(side_effect=SandboxLost("no /dev/net/tun")))
    host = await deployment.host()

    await use(host, dockerfile("FROM base", "RUN true"))
    with pytest.raises(ImageUnavailable, match="it had no network: "):
        await use(host, dockerfile("FROM base", "RUN false"))


async def test_a_changed_base_means_a_new_build(deployment, base, monkeypatch):
    monkeypatch.setattr(lookup, "CATALOG_SECONDS", 0)
    recipe, host = dockerfile("FROM base", "RUN echo $VERSION > /built"), await deployment.host()
    assert [bool((await use(host, recipe)).build_log) for _ in range(2)] == [True, False]

    await deployment.add(base, tar_of(shell_files(), shell_files()), Env=["PATH=/bin", "VERSION=2"])

    assert await deployment.look(host, recipe, "cat built") == "2"


async def test_a_base_is_asked_for_again_in_its_registry_unless_it_has_a_digest(deployment, gate):
    name = gate.image("base")
    pinned = (await use(await deployment.host(gate=gate), name)).name
    ids = []
    for _ in range(2):
        host = await deployment.host("store", gate=gate)
        ids.append([(await use(host, dockerfile(f"FROM {it}", "ENV BUILT=1"))).id for it in (name, pinned)])
        gate.image("base", mb=1)

    assert ids[0][0] != ids[1][0] and ids[0][1] == ids[1][1]


async def test_a_base_that_only_the_host_holds_is_shared_with_the_build(deployment, base):
    await use(await deployment.host("store"), base)
    deployment.blobs = deployment.folder / "another deployment"
    recipe = dockerfile("FROM base", "RUN echo yes > /built")

    await use(await deployment.host("store"), recipe)

    assert await deployment.look(await deployment.host(), recipe, "cat built; ls bin/bash") == "yes\nbin/bash"


async def test_a_failed_build_shows_the_end_of_its_log(deployment, base):
    recipe = dockerfile("FROM base", "RUN for n in {1..9000}; do echo $n; done; echo it is $((6 * 7)); exit 3")

    with pytest.raises(ImageUnavailable, match=r"cannot build the task's Dockerfile: .*status 3.*it is 42") as raised:
        await use(await deployment.host(), recipe)

    assert "8000\n8001\n" in raised.value.build_log and len(raised.value.build_log) == 16_000


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_build_that_is_stopped_leaves_nothing(deployment, base, is_cancelled):
    name, host = unique(), await deployment.host()
    recipe = dockerfile("FROM base", f"RUN echo begun; (exec -a {name} bash -c 'cat <(while :; do read -t 1; done)')")

    building = asyncio.create_task(use(host, recipe, timeout=120 if is_cancelled else 3))
    if is_cancelled:
        await eventually(lambda: processes_named(name))
        await host.__aexit__()
    with pytest.raises(asyncio.CancelledError if is_cancelled else ImageUnavailable):
        await building

    await eventually(lambda: not processes_named(name))
    assert not list(deployment.folder.glob("*/*/*/files/drafts/*"))


async def test_a_build_reaches_neither_the_hosts_files_nor_its_network_and_is_not_its_root(deployment, base):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"(: < /dev/tcp/127.0.0.1/{server.getsockname()[1]}) 2> /refused"
        recipe = dockerfile(
            "FROM base", f"RUN {connect}; cat /proc/net/dev > /devices; cat /proc/[0-9]*/cmdline > /seen"
        )
        host = await deployment.host()
        refused, devices, seen = (await deployment.look(host, recipe, "tail -n9 refused devices seen")).split("==>")[1:]
        owner = next((await use(host, recipe)).folder.glob("l/*/seen")).stat().st_uid

    assert "refused" in refused.partition("<==")[2] and "pytest" not in seen and owner != 0
    assert set(re.findall(r"(\w+):", devices)) - {"eth0"} == {"lo"}
    with pytest.raises(ImageUnavailable, match="is no image's name"):
        await use(host, dockerfile(f"FROM dir:{deployment.folder}"))
    with pytest.raises(ImageUnavailable, match="cannot build"):
        await use(host, dockerfile("FROM base", f"COPY ../../..{__file__} /"))


async def test_a_build_reaches_an_address_of_the_host_only_if_the_firewall_opens_it(deployment, base):
    own = [it for it in addresses_in(Path("/proc/net/fib_trie").read_text()) if not it.startswith("127.")]
    if not own or slirp.missing_programs(Firewall()):
        unavailable("this needs an address beside loopback, slirp4netns and nft")
    with socket.create_server((own[0], 0)) as server:
        port = server.getsockname()[1]
        recipe = dockerfile("FROM base", f"RUN : < /dev/tcp/{own[0]}/{port}")
        with pytest.raises(ImageUnavailable, match="No route to host"):
            await use(await deployment.host(), recipe)

        await use(await deployment.host(firewall=Firewall([Destination.parse(f"{own[0]}:{port}")])), recipe)


@pytest.mark.parametrize("has_cgroups", [True, False])
async def test_a_builds_memory_is_capped(deployment, base, monkeypatch, has_cgroups):
    if not has_cgroups:
        monkeypatch.setattr(Cgroups, "find", Cgroups)
    host = await deployment.host(build_memory_mb=128)

    await use(host, dockerfile("FROM base", "RUN printf -v text %10000000s"))
    with pytest.raises(ImageUnavailable, match=r"build_memory_mb|cannot allocate|Cannot allocate|out of memory"):
        await use(host, dockerfile("FROM base", "RUN printf -v text %400000000s"))
