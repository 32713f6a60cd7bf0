"""Pulls from a real registry: logins, back-off, turns and prefetch."""

import asyncio
import json
import os
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from megaflow.infra.images import logins, retries
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.infra.sandboxes.task_images import PREFETCHES
from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files
from megaflow.schemas.image_settings import ImageSettings
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.registry import ACCOUNT, basic, tags_of
from tests.infra.sandboxes.rig import eventually, pack, unique, use
from tests.services import free_port
from tests.services.fakes.alibaba import KEY, NO_PROXY, SECRET
from tests.services.fakes.ram_services import ACR_INSTANCE, FakeServices


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.01)


@pytest.fixture
def acr(gate, monkeypatch):
    """The registry takes only the latest token."""
    keys = {"ALIBABA_CLOUD_ACCESS_KEY_ID": KEY, "ALIBABA_CLOUD_ACCESS_KEY_SECRET": SECRET}
    for name, value in (NO_PROXY | keys | {"ALIBABA_CLOUD_ECS_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    with FakeServices() as fake:
        gate.login = {"acr_instance": ACR_INSTANCE, "acr_region": "cn-hangzhou", "acr_endpoint": fake.url}
        gate.admits = lambda given: any(
            given == basic(login["TempUsername"], login["AuthorizationToken"]) for login in fake.logins[-1:]
        )
        yield fake


def built_on(base):
    return Files(text={"Dockerfile": f"FROM {base}\nENV NEW={unique()}"})


def refusing(gate, status, code, message, tries=float("inf")):
    def refusal(request):
        if "/manifests/" in request.path and gate.pulls.total() <= tries:
            return web.json_response({"errors": [{"code": code, "message": message}]}, status=status)
        return None

    gate.refusal = refusal


def prefetching(runtime, name):
    return asyncio.create_task(runtime.prefetch(Environment(image=name), pack))


async def test_sixteen_sandboxes_cause_one_pull(gate):
    name = gate.image("shared")
    async with gate.runtime() as runtime:
        await asyncio.gather(*(use(runtime, image=name) for _ in range(16)))
    assert gate.pulls == {"shared": 1}
    assert list(gate.downloads.values()) == [1, 1, 1]


async def test_a_login_serves_bases_and_pushes_and_wins_over_dockers_own(gate, tmp_path):
    stale = {"auths": {gate.address: {"auth": basic("tester", "stale").split()[1]}}}
    (tmp_path / "config.json").write_text(json.dumps(stale))
    async with gate.runtime() as runtime:
        sandbox = await runtime.open(Environment(build=built_on(gate.image("base"))), pack)
        assert "@sha256:" in await sandbox.push(f"{gate.address}/{gate.repository}:pushed")


async def test_a_credential_helper_serves_the_registries_that_settings_do_not(gate, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-tests"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps(dict(zip(['Username', 'Secret'], ACCOUNT, strict=True)))}'")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {gate.address: "tests"}}))
    async with gate.runtime(registries={"127.0.0.1:1": {"username": "other", "password": "other"}}) as runtime:
        await use(runtime, image=gate.image("pulled"))
        await use(runtime, build=built_on(gate.image("base")))
    assert gate.pulls == {"pulled": 1, "base": 1}


async def test_a_missing_image_and_a_wrong_password_are_not_tried_again(gate):
    async with gate.runtime() as runtime:
        with pytest.raises(ImageUnavailable, match="not found"):
            await use(runtime, image=f"{gate.address}/{gate.repository}:503")
    gate.login["password"] = "wrong"
    async with gate.runtime() as runtime:
        with pytest.raises(ImageUnavailable, match="unauthorized"):
            await use(runtime, image=gate.image("locked"))
    assert gate.pulls == {"503": 1, "locked": 1}


async def test_a_password_that_the_registry_repeats_is_in_no_error_or_log(gate):
    refusing(gate, 429, "TOOMANYREQUESTS", f"slow down, {ACCOUNT[1]}")
    async with gate.runtime() as runtime:
        with capture_logs() as logs, pytest.raises(ImageUnavailable) as raised:
            await use(runtime, image=gate.image("busy"), build_timeout=3)
    assert "slow down, ***" in str(logs)
    assert ACCOUNT[1] not in f"{raised.value} {logs}"


@pytest.mark.parametrize(("status", "code"), [(429, "TOOMANYREQUESTS"), (429, ""), (503, "UNAVAILABLE"), (502, "")])
async def test_a_busy_registry_is_asked_again_after_ever_longer_pauses(gate, status, code):
    refusing(gate, status, code, "later", tries=3)
    if not code:
        as_json = gate.refusal
        gate.refusal = lambda request: None if as_json(request) is None else web.Response(status=status, text="<html>")
    async with gate.runtime() as runtime:
        with capture_logs() as logs:
            await use(runtime, image=gate.image("busy"))
    pauses = [line["seconds"] for line in logs if line["event"] == "trying again"]
    assert len(pauses) == 3
    assert pauses == sorted(pauses)


async def test_a_build_outlasts_a_busy_registry_but_does_not_repeat_its_own_failure(gate):
    refusing(gate, 429, "TOOMANYREQUESTS", "later", tries=2)
    recipe = f"FROM {gate.image('base')}\nRUN echo status 503, too many requests; exit 1"
    async with gate.runtime() as runtime:
        with capture_logs() as logs, pytest.raises(ImageUnavailable, match="code: 1"):
            await use(runtime, build=Files(text={"Dockerfile": recipe}))
    assert [line["event"] for line in logs].count("trying again") == 2


async def test_a_registry_that_is_out_of_reach_gets_a_few_tries(gate):
    async with gate.runtime() as runtime:
        with capture_logs() as logs, pytest.raises(ImageUnavailable, match="connection refused"):
            await use(runtime, image=f"127.0.0.1:{free_port()}/away:1")
    assert [line["event"] for line in logs].count("trying again") == retries.UNREACHABLE_TRIES - 1


async def test_a_token_is_kept_then_renewed_before_it_expires(gate, acr, monkeypatch):
    async with gate.runtime() as runtime:
        await asyncio.gather(*(use(runtime, image=gate.image(tag)) for tag in "ab"))
        assert len(acr.logins) == 1
        monkeypatch.setattr(logins, "time", SimpleNamespace(time=lambda: time.time() + 1900))
        await use(runtime, image=gate.image("c"))
    assert len(acr.logins) == 2
    assert gate.pulls == dict.fromkeys("abc", 1)


async def test_a_refused_token_is_renewed_once(gate, acr):
    async with gate.runtime() as runtime:
        await use(runtime, image=gate.image("first"))
        for environment in ({"image": gate.image("pulled")}, {"build": built_on(gate.image("base"))}):
            acr.logins[-1]["AuthorizationToken"] = "expired"
            await use(runtime, **environment)
        gate.admits = lambda given: False
        with pytest.raises(ImageUnavailable, match="unauthorized"):
            await use(runtime, image=gate.image("locked"))
    assert gate.pulls == {"first": 1, "pulled": 2, "base": 2, "locked": 2}
    assert len(acr.logins) == 4


async def test_a_throttled_token_is_waited_for_and_a_forbidden_one_is_not(gate, acr):
    acr.refuse("GetAuthorizationToken", "Forbidden.RAM", 403)
    name = gate.image("a")
    async with gate.runtime() as runtime:
        with pytest.raises(ImageUnavailable, match=r"Forbidden\.RAM"):
            await use(runtime, image=name)
        acr.throttle("GetAuthorizationToken")
        await use(runtime, image=name)


@pytest.mark.parametrize(
    ("login", "cause"),
    [({"username": "a", "password_variable": "NOT_SET"}, "is not set"), ({"acr_instance": "a"}, "needs acr_region")],
)
async def test_a_login_that_cannot_work_is_refused_at_the_start(login, cause):
    with pytest.raises(BadInput, match=cause):
        logins.Logins(ImageSettings(registries={"example.com": login}).registries)


async def test_prefetches_wait_behind_sandboxes_until_one_is_needed(gate):
    names = {tag: gate.image(tag) for tag in ["first", "ahead", "promoted", "needed"]}
    gate.holds["first"] = asyncio.Event()
    async with gate.runtime(concurrent_pulls=1) as runtime:
        waiting = runtime._images._host.pulls._waiting
        calls = [asyncio.create_task(use(runtime, image=names["first"]))]
        await eventually(lambda: gate.pulls)
        calls += [prefetching(runtime, names[tag]) for tag in ("ahead", "promoted")]
        await eventually(lambda: len(waiting) == 2)
        calls += [asyncio.create_task(use(runtime, image=names[tag])) for tag in ("promoted", "needed")]
        await eventually(lambda: len(waiting) == 3)
        assert list(gate.pulls) == ["first"]
        gate.holds["first"].set()
        await asyncio.gather(*calls)
    assert list(gate.pulls.items()) == [("first", 1), ("promoted", 1), ("needed", 1), ("ahead", 1)]


async def test_prefetches_are_bounded_never_raise_and_leave_room_for_a_sandbox(gate):
    missing, go = [f"missing{number}" for number in range(PREFETCHES + 5)], asyncio.Event()
    gate.holds = dict.fromkeys(missing, go)
    async with gate.runtime(concurrent_pulls=2) as runtime:
        calls = [prefetching(runtime, f"{gate.address}/{gate.repository}:{tag}") for tag in missing]
        await eventually(lambda: gate.pulls)
        await use(runtime, image=gate.image("needed"))
        assert len(gate.pulls) == 2
        go.set()
        await asyncio.gather(*calls)
    assert set(gate.pulls) == {"needed", *missing[:PREFETCHES]}


async def test_a_prefetch_evicts_an_idle_image_but_no_earlier_prefetch(docker_engine, gate):
    names = {tag: gate.image(tag, 4) for tag in ["idle", "next", "then", "late"]}
    async with gate.runtime(disk_budget_mb=gate.base_mb + 9) as runtime:
        await use(runtime, image=names["idle"])
        for tag in ("next", "then"):
            await prefetching(runtime, names[tag])
        await eventually(lambda: tags_of(docker_engine, gate) == {"next", "then"})
        await prefetching(runtime, names["late"])
    assert tags_of(docker_engine, gate) == {"next", "then"}


async def test_the_stock_has_shared_layers_and_what_earlier_starts_fetched(docker_engine, gate):
    environments = [Environment(image=gate.image("a")), Environment(build=built_on(gate.image("b")))]
    removed = Environment(image=gate.image("removed"))
    async with gate.runtime() as runtime:
        for environment in [*environments, removed]:
            await runtime.prefetch(environment, pack)
    docker_engine.client.images.remove(removed.image)

    async with gate.runtime() as runtime:
        await eventually(runtime.held_images)
        assert set(runtime.held_images()) == {environment.image_keys[0] for environment in environments}
        (base, own), (same, other) = runtime.held_images().values()
    assert base == same
    assert own != other
