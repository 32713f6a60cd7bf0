"""One build for many hosts, with real engines, a real registry and a blob store."""

import asyncio
from functools import partial

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.images import build_lock
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import pack, say, unique, use
from tests.services.docker import DockerEngine


@pytest.fixture
def blobs(tmp_path, monkeypatch):
    monkeypatch.setattr(build_lock, "BEAT_SECONDS", 0.1)
    return partial(FolderBlobs, tmp_path / "blobs")


@pytest.fixture
def host(gate, blobs):
    return partial(gate.runtime, blobs, build_repository=f"{gate.address}/{gate.repository}")


@pytest.fixture
def recipe(gate):
    return Files(text={"Dockerfile": f"FROM {gate.image('base')}\nRUN echo {unique()} $RANDOM$RANDOM >/built"})


async def test_two_engines_that_want_one_dockerfile_at_once_build_it_once(
    docker_engine, host, recipe, tmp_path, monkeypatch
):
    if not docker_engine.is_own:
        pytest.skip("NOT TESTED: a second engine needs root")
    with DockerEngine(tmp_path / "second", has_image=False) as second:
        async with host() as one:
            monkeypatch.setenv("DOCKER_HOST", second.host)
            async with host() as other:
                sandboxes = await asyncio.gather(*(it.open(Environment(build=recipe), pack) for it in (one, other)))
                assert len({await say(sandbox, "cat /built") for sandbox in sandboxes}) == 1
        assert second.client.images.get(sandboxes[0].image)
    assert sorted(bool(sandbox.build_log) for sandbox in sandboxes) == [False, True]
    assert not [path for path in (tmp_path / "blobs").rglob("*") if path.is_file()]


@pytest.mark.parametrize("status", [403, 503])
async def test_a_failed_push_does_not_fail_the_sandbox(gate, host, recipe, status, monkeypatch):
    monkeypatch.setattr("megaflow.infra.images.retries.FIRST_PAUSE", 0.01)
    refused = []

    def refusal(request):
        if request.method == "PUT" and "/manifests/" in request.path:
            refused.append(request)
            return web.Response(status=status)
        return None

    gate.refusal = refusal
    async with host() as runtime:
        assert (await use(runtime, build=recipe)).build_log
    assert refused


async def test_of_many_hosts_one_goes_first_and_the_rest_follow_its_end(blobs):
    order = []

    async def want():
        async with build_lock.build_lock(blobs, "image", 120):
            order.append("in")
            await asyncio.sleep(0.5)
            order.append("out")

    await asyncio.gather(*(want() for _ in range(20)))
    assert order[:2] == ["in", "out"]


async def test_one_host_takes_over_from_a_builder_that_died(blobs, monkeypatch):
    monkeypatch.setattr(build_lock, "SILENCE_SECONDS", 3)
    await blobs().put("builds/image/0", b"building 7")
    found = []

    async def want():
        async with build_lock.build_lock(blobs, "image", 120):
            found.append(await blobs().get("builds/image/0"))

    await asyncio.gather(*(want() for _ in range(4)))
    assert found == [b"building 7", None, None, None]


async def test_a_host_goes_on_alone_past_a_slow_builder_or_a_broken_store(blobs, tmp_path):
    (tmp_path / "file").touch()
    broken = partial(FolderBlobs, tmp_path / "file")
    with capture_logs() as logs:
        async with (
            build_lock.build_lock(blobs, "image", 120),
            build_lock.build_lock(blobs, "image", 0.3),
            build_lock.build_lock(broken, "image", 120),
        ):
            assert [line["event"] for line in logs] == ["building without a lock"] * 2
