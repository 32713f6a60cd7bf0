"""A real registry with a password, small images in it, and a proxy before it that counts, holds and refuses."""

import asyncio
import base64
import functools
import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import urllib.request
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from megaflow.infra.sandboxes.docker import DockerRuntime
from megaflow.schemas.image_settings import ImageSettings
from tests.infra.sandboxes.rig import tar_of, unique
from tests.services import free_port, unavailable
from tests.services.cli import wait_until

ACCOUNT = ("tester", "secret")
HASHED_ACCOUNT = "tester:$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW"
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
MB = 2**20


def basic(user, password):
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@functools.cache
def shell_files():
    """This machine's bash and the few tools that a sandbox needs."""
    programs = [shutil.which(name) for name in ("bash", "cat", "mkdir", "chmod", "chown", "rm")]
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    files = {f"bin/{Path(path).name}": Path(path).read_bytes() for path in programs}
    files["bin/sh"] = files["bin/bash"]
    return files | {path[1:]: Path(path).read_bytes() for path in libraries}


class Registry:
    def __init__(self, folder):
        self.address, self.log = f"127.0.0.1:{free_port()}", folder / "registry.log"

    def add_layer(self, repository, files):
        tar = tar_of(files, executable=files)
        return sha256(tar), self._add_blob(repository, gzip.compress(tar, 0), "rootfs.diff.tar.gzip")

    def add_image(self, repository, tag, layers):
        settings = {"os": "linux", "config": {"Env": ["PATH=/bin"]}, "history": [{"created_by": "add"}] * len(layers)}
        settings["architecture"] = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
        settings["rootfs"] = {"type": "layers", "diff_ids": [content for content, _ in layers]}
        config = self._add_blob(repository, json.dumps(settings).encode(), "")
        config["mediaType"] = "application/vnd.docker.container.image.v1+json"
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [it for _, it in layers]}
        self._send("PUT", f"http://{self.address}/v2/{repository}/manifests/{tag}", json.dumps(manifest).encode())

    def manifest(self, repository, tag):
        return json.loads(self._send("GET", f"http://{self.address}/v2/{repository}/manifests/{tag}", None)[1])

    def _add_blob(self, repository, data, kind):
        place = self._send("POST", f"http://{self.address}/v2/{repository}/blobs/uploads/", b"")[0]["Location"]
        self._send("PUT", f"{place}&digest={sha256(data)}", data)
        return {"mediaType": f"application/vnd.docker.image.{kind}", "size": len(data), "digest": sha256(data)}

    def _send(self, method, url, data):
        headers = {"Authorization": basic(*ACCOUNT), "Content-Type": MANIFEST, "Accept": MANIFEST}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers, method=method)) as reply:
            return reply.headers, reply.read()


@pytest.fixture(scope="session")
def real_registry(tmp_path_factory):
    if not shutil.which("docker-registry"):
        unavailable("docker-registry is not installed")
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@contextmanager
def running_registry(folder):
    registry = Registry(folder)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": registry.address},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "accounts")}},
    }
    (folder / "registry.yml").write_text(json.dumps(settings))
    (folder / "accounts").write_text(HASHED_ACCOUNT)
    command = ["docker-registry", "serve", folder / "registry.yml"]
    with registry.log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_until(lambda: "listening on" in registry.log.read_text())
            yield registry
        finally:
            server.kill()


class Gate:
    """One test's repository, whose images share a base layer, and the proxy that engines reach it through."""

    def __init__(self, registry, client):
        self.address, self.repository = f"127.0.0.1:{free_port()}", unique()
        self.login = {"username": ACCOUNT[0], "password": ACCOUNT[1]}
        self.pulls = Counter()
        """By tag, in the order of their start."""
        self.downloads = Counter()
        self.layers = {}
        """By tag, the digests of their blobs."""
        self.holds = {}
        """Events that the pulls of these tags wait for."""
        self.refusal = lambda request: None
        self.admits = lambda authorization: False
        """Logins that it takes in place of the registry's own."""
        self._registry, self._client = registry, client
        self._base = registry.add_layer(self.repository, shell_files() | {self.repository: b""})
        self.base_mb = -(-self._base[1]["size"] // MB)

    def image(self, tag, mb=0):
        own = self._registry.add_layer(self.repository, {"own": os.urandom(mb * MB), "tag": tag})
        self._registry.add_image(self.repository, tag, [self._base, own])
        self.layers[tag] = {self._base[1]["digest"], own[1]["digest"]}
        return f"{self.address}/{self.repository}:{tag}"

    def runtime(self, open_blobs=None, **settings):
        settings = ImageSettings(**{"registries": {self.address: self.login}} | settings)
        return DockerRuntime(unique(), "one", "unused", None, settings, open_blobs)

    async def serve(self, request):
        if request.method == "HEAD" and "/manifests/" in request.path:
            tag = request.path.rpartition("/")[2]
            self.pulls[tag] += 1
            if tag in self.holds:
                await self.holds[tag].wait()
        if (refusal := self.refusal(request)) is not None:
            return refusal
        if request.method == "GET" and "/blobs/" in request.path:
            self.downloads[request.path] += 1

        headers = request.headers.copy()
        headers.popall("Transfer-Encoding", None)
        if self.admits(headers.get("Authorization")):
            headers["Authorization"] = basic(*ACCOUNT)
        url, data = f"http://{self._registry.address}{request.raw_path}", await request.read()
        async with self._client.request(request.method, url, headers=headers, data=data or None) as reply:
            passed = {name: value for name, value in reply.headers.items() if name != "Transfer-Encoding"}
            return web.Response(status=reply.status, headers=passed, body=await reply.read() or None)


@pytest.fixture
async def gate_without_engine(real_registry, tmp_path, monkeypatch):
    """The test has a record of images of its own, and no login of Docker's."""
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    async with aiohttp.ClientSession(auto_decompress=False) as client:
        gate, app = Gate(real_registry, client), web.Application(client_max_size=64 * MB)
        app.router.add_route("*", "/{path:.*}", gate.serve)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", int(gate.address.partition(":")[2])).start()
        yield gate
        await runner.cleanup()


@pytest.fixture
async def gate(gate_without_engine, docker_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker_engine.host)
    yield (gate := gate_without_engine)
    for tag in await asyncio.to_thread(tags_of, docker_engine, gate):
        docker_engine.client.api.remove_image(f"{gate.address}/{gate.repository}:{tag}", force=True)


def tags_of(engine, gate):
    names = [name for image in engine.client.api.images() for name in image["RepoTags"] or []]
    return {name.rpartition(":")[2] for name in names if name.startswith(f"{gate.address}/{gate.repository}:")}
