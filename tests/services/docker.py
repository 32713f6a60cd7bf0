"""A real Docker engine with a Debian base image, for tests and benchmarks."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import docker
import pytest

from megaflow.infra.images.cache_index import folder_for
from tests.services import CACHE, installing, needed, unavailable

IMAGE = "megaflow-tests:bookworm"
ROOT_FILES = CACHE / "bookworm-python3-git.tar"
LEFT_OUT = [
    "var/cache/apt/archives/*.deb",
    "var/lib/apt/lists/*_*",
    "usr/share/doc",
    "usr/share/locale",
    "usr/share/man",
]

# Standard input ends when the test process does, however it ends. The engine then stops its containers and exits.
KEEPER = 'dockerd "$@" </dev/null & read -r; kill -CONT $!; kill $!; wait'


class DockerEngine:
    """Root gets an engine of its own, whose containers have loopback only. Anyone else borrows theirs."""

    image = IMAGE

    def __init__(self, folder, has_image=True):
        needed("docker")
        self.folder, self._has_image = Path(folder), has_image
        self.is_own = os.geteuid() == 0 and bool(shutil.which("dockerd"))
        self.host = None
        self.client = None
        self._keeper = None
        self._sockets = None
        self._record = None

    def __enter__(self):
        try:
            if self.is_own:
                self._sockets = Path(tempfile.mkdtemp(prefix="docker-"))  # A socket's path has to be short.
                self.host = f"unix://{self._sockets}/docker.sock"
                self.start()
                self._record = folder_for(self.client.info())
            else:
                self._borrow()
            if self._has_image:
                self._add_image()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.client:
            self.client.close()
        if self.is_own:
            self.stop()
            shutil.rmtree(self._sockets, ignore_errors=True)
            shutil.rmtree(self.folder / "data", ignore_errors=True)
        if self._record:
            shutil.rmtree(self._record, ignore_errors=True)

    @property
    def pid(self):
        """dockerd's process id on this machine. The ids that the engine itself reports are its namespace's."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.host.removeprefix("unix://"))
            return connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)

    def restart(self):
        self.stop()
        self.start()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "daemon.json").write_text("{}")
        for stale in ("pid", "exec/containerd/containerd.pid"):
            (self._sockets / stale).unlink(missing_ok=True)
        options = [
            *("--config-file", self.folder / "daemon.json", "--data-root", self.folder / "data"),
            *("--exec-root", self._sockets / "exec", "--pidfile", self._sockets / "pid", "--host", self.host),
            *("--containerd-namespace", self._sockets.name.replace("_", "0")),
            *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
        ]
        with (self.folder / "dockerd.log").open("wb") as log:
            # In namespaces of its own, no mount or process of the engine's outlives it, even after kill -9.
            command = ["unshare", "--mount-proc", "--pid", "--fork", "bash", "-c", KEEPER, "keeper", *options]
            self._keeper = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        self._wait_for_an_answer()

    def stop(self):
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.stdin.close()
            try:
                keeper.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(keeper.pid, signal.SIGKILL)
                keeper.wait()

    def containers(self, deployment):
        return self.client.api.containers(all=True, filters={"label": f"megaflow.deployment={deployment}"})

    def _wait_for_an_answer(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and not self._has_failed():
            with contextlib.suppress(docker.errors.DockerException):
                self.client = docker.DockerClient(self.host, timeout=300)
                return
            time.sleep(0.05)
        unavailable(f"dockerd did not start: {(self.folder / 'dockerd.log').read_text()[-500:]}")

    def _has_failed(self):
        log = (self.folder / "dockerd.log").read_text()[-2000:]
        return self._keeper.poll() is not None or "failed to start daemon" in log

    def _borrow(self):
        try:
            self.client = docker.from_env(timeout=300)
        except docker.errors.DockerException:
            unavailable("no Docker engine answers, and starting one needs root and dockerd")
        path = getattr(self.client.api.get_adapter(self.client.api.base_url), "socket_path", None)
        self.host = f"unix://{path}" if path else os.environ.get("DOCKER_HOST", self.client.api.base_url)

    def _add_image(self):
        if self.client.images.list(IMAGE):
            return
        repository, tag = IMAGE.split(":")
        if self.is_own or ROOT_FILES.exists():
            self.client.api.import_image(str(root_files()), repository, tag)
            return
        try:  # debootstrap needs root, and a user's engine can pull.
            self.client.images.pull("python", "3.11-bookworm").tag(repository, tag)
        except docker.errors.APIError as error:
            unavailable(f"the Docker engine cannot pull a base image: {error.explanation}")


def root_files():
    if not ROOT_FILES.exists():
        with installing("image"):
            ROOT_FILES.exists() or _bootstrap()
    return ROOT_FILES


def _bootstrap():
    if not shutil.which("debootstrap"):
        unavailable("making a base image needs debootstrap")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        root, tar = Path(scratch, "root"), Path(scratch, "root.tar")
        command = ["unshare", "--mount", "debootstrap", "--variant=minbase", "--include=python3,git", "bookworm", root]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            unavailable(f"debootstrap failed: {(done.stdout + done.stderr)[-500:]}")
        subprocess.run(["tar", "-C", root, *(f"--exclude=./{path}" for path in LEFT_OUT), "-cf", tar, "."], check=True)
        tar.rename(ROOT_FILES)


@pytest.fixture(scope="session")
def docker_engine(tmp_path_factory):
    with DockerEngine(tmp_path_factory.mktemp("docker")) as engine:
        yield engine
