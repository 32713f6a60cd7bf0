"""Images come from registries, engines and archives, and each is converted once for a deployment."""

import asyncio
import gzip
import json
import subprocess

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from megaflow.infra.images.store import lookup
from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.errors import BadInput
from tests.infra.images.rig import docker_archive, layer, member, use
from tests.infra.sandboxes.registry import ACCOUNT, basic
from tests.infra.sandboxes.rig import unique


async def test_hosts_share_one_download_of_each_layer(deployment, gate):
    one, two = gate.image("one"), gate.image("two")
    first, second = await deployment.host(gate=gate), await deployment.host(gate=gate)

    images = await asyncio.gather(use(first, one), use(first, one), use(second, one))
    assert await deployment.look(second, two, "cat tag; bin/sh -c 'echo !'") == "two!"

    assert images[0].name.startswith(f"{one}@sha256:") and images[0].config == {"Env": ["PATH=/bin"]}
    layers = gate.layers["one"] | gate.layers["two"]
    assert [count for path, count in gate.downloads.items() if path.rpartition("/")[2] in layers] == [1, 1, 1]
    assert (await use(first, images[0].name)).id == images[0].id

    gate.refusal = lambda request: web.Response(status=404)
    assert await deployment.look(await deployment.host(), two, "cat tag") == "two"


async def test_a_mirror_gives_the_image_under_the_tasks_name(deployment, gate):
    gate.image("one")
    host = await deployment.host(gate=gate, mirrors={"127.0.0.1:1/away": f"{gate.address}/{gate.repository}"})

    assert (await use(host, "127.0.0.1:1/away:one")).name.startswith("127.0.0.1:1/away:one@sha256:")


async def test_dockers_own_login_serves_when_the_settings_have_none(deployment, gate, tmp_path):
    name, host = gate.image("one"), await deployment.host()
    with pytest.raises(ImageUnavailable, match=f"cannot pull {name}: .*unauthorized"):
        await use(host, name)

    (tmp_path / "config.json").write_text(json.dumps({"auths": {gate.address: {"auth": basic(*ACCOUNT)[6:]}}}))
    await use(host, name)


async def test_a_busy_registry_is_tried_again_and_no_password_is_repeated(deployment, gate):
    name, host, statuses = gate.image("one"), await deployment.host(gate=gate), [503, 502]

    def refusal(request):
        if "/manifests/" in request.path and statuses:
            errors = [{"code": "DENIED", "message": f"{ACCOUNT[1]} {request.headers['Authorization']}"}]
            return web.json_response({"errors": errors}, status=statuses.pop())
        return None

    gate.refusal = refusal
    with capture_logs() as logs:
        await use(host, name)
    statuses.append(403)
    with pytest.raises(ImageUnavailable, match=r"denied: \*\*\* Basic \*\*\*"):
        await use(host, gate.image("two"))

    assert [line["event"] for line in logs].count("trying again") == 2


@pytest.mark.parametrize("name", ["--help", "oci:/etc", "/etc/passwd", "../images", "a b"])
async def test_a_task_cannot_name_a_path_or_an_option(deployment, name):
    with pytest.raises(ImageUnavailable, match="is no image's name"):
        await use(await deployment.host(), name)


async def test_an_image_that_is_rebuilt_in_the_engine_is_not_served_stale(deployment, docker_engine, monkeypatch):
    def load(content):
        docker_engine.client.images.load(docker_archive([layer(member("file", content))], [name], Env=["A=b"]))

    monkeypatch.setattr(lookup, "ENGINE_SECONDS", 0)
    name, host = f"127.0.0.1:1/{unique()}:latest", await deployment.host()
    with monkeypatch.context() as with_engine:
        with_engine.setenv("DOCKER_HOST", docker_engine.host)
        for content in ("first", "second"):
            load(content.encode())
            assert await deployment.look(host, name, "cat file") == content
        assert (await use(host, name)).config["Env"] == ["A=b"]
    docker_engine.client.images.remove(name)

    assert await deployment.look(await deployment.host(), name, "cat file") == "second"


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive", "oci", "gzip"])
async def test_each_form_of_archive_is_imported(deployment, tmp_path, form):
    saved, path = tmp_path / "saved", tmp_path / "archive"
    saved.write_bytes(docker_archive([layer(member("file", b"content"))] * 2, ["own:1"], WorkingDir="/app"))
    if form == "gzip":
        path.write_bytes(gzip.compress(saved.read_bytes()))
    else:
        command = ["skopeo", "--insecure-policy", "copy", f"docker-archive:{saved}", f"{form}:{path}:own:1"]
        subprocess.run(command, check=True, capture_output=True)
    host = await deployment.host()

    name, _ = await host.import_archive(path, None)

    assert name.endswith("own:1") and (await use(host, "own:1")).config["WorkingDir"] == "/app"
    assert await deployment.look(host, "own:1", "cat file") == "content"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"words", "it is no Docker or OCI image"),
        (layer(member("file")), "'index.json' is missing"),
        (docker_archive([layer()]), "has no name: give one"),
        (docker_archive([layer()], ["x"], diff_ids=["sha256:../x"]), r"layers\.0: String should match"),
    ],
    ids=["text", "another tar file", "nameless", "a wrong digest"],
)
async def test_a_wrong_archive_gets_a_clear_error(deployment, tmp_path, content, cause):
    (tmp_path / "archive").write_bytes(content)

    with pytest.raises(BadInput, match=f"{tmp_path}/archive: .*{cause}"):
        await (await deployment.host()).import_archive(tmp_path / "archive", None)
