"""Calls to a Docker engine that never block the event loop."""

import asyncio
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import docker
import urllib3
from docker.errors import APIError, DockerException

from megaflow.schemas.errors import BadInput

T = TypeVar("T")

ENGINE_ERRORS = (DockerException, OSError, urllib3.exceptions.HTTPError)
"""All that a call may raise when the engine refuses it, is down or is too slow."""

_CALLS_AT_ONCE = 16
_CALL_SECONDS = 120
_PROBE_SECONDS = 5


def cause(error: BaseException) -> str:
    """The engine's own words, or else the innermost error's, on one line."""
    if isinstance(error, APIError):
        return " ".join(str(error.explanation).split())
    while error.__context__ and not isinstance(error, TimeoutError):
        error = error.__context__
    return str(error) or "no answer in time"


class DockerApi:
    """Each call has a client of its own: the SDK pools connections by URL, so a shared one would reuse none."""

    def __init__(self, client: docker.APIClient) -> None:
        self._socket_path: str | None = getattr(client.get_adapter(client.base_url), "socket_path", None)
        self._template = client
        self._threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "docker")

    @classmethod
    async def from_environment(cls) -> "DockerApi":
        try:
            client = await in_own_thread(lambda: docker.from_env(timeout=_PROBE_SECONDS).api)
        except ENGINE_ERRORS as error:
            advice = "start one, set DOCKER_HOST, or use --sandbox local"
            raise BadInput(f"no Docker engine answers ({cause(error)}): {advice}") from error
        client.close()
        if client.base_url.endswith("//ssh"):
            raise BadInput("DOCKER_HOST over ssh:// is not supported: forward the engine's socket with ssh -L")
        return cls(client)

    def client(self, timeout: float) -> docker.APIClient:
        address = f"unix://{self._socket_path}" if self._socket_path else self._template.base_url
        is_secure = address.startswith("https://")
        client = docker.APIClient(address, self._template.api_version, max(1, round(timeout)), tls=is_secure)
        client.verify, client.cert = self._template.verify, self._template.cert
        return client

    async def call(self, request: Callable[[docker.APIClient], T]) -> T:
        """Wait for a turn among a fixed number of threads."""
        work = partial(self._with_client, request, _CALL_SECONDS)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def probe(self, request: Callable[[docker.APIClient], T]) -> T:
        """Ask a quick question, ahead of the calls that wait for their turn."""
        async with asyncio.timeout(4 * _PROBE_SECONDS):
            return await asyncio.to_thread(self._with_client, request, _PROBE_SECONDS)

    def _with_client(self, request: Callable[[docker.APIClient], T], timeout: float) -> T:
        with self.client(timeout) as client:
            return request(client)

    async def attach(self, container: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """The SDK's attached socket blocks, and under TLS cannot be handed to asyncio, so this dials its own."""
        path = f"/v{self._template.api_version}/containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1"
        return await self._upgrade(path, b"")

    async def start_execution(self, execution: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return await self._upgrade(f"/v{self._template.api_version}/exec/{execution}/start", b"{}")

    async def _upgrade(self, path: str, body: bytes) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with asyncio.timeout(_CALL_SECONDS):
            reader, writer = await self._dial()
            try:
                writer.write(f"POST {path} HTTP/1.1\r\nHost: docker\r\nContent-Type: application/json\r\n".encode())
                writer.write(b"Connection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
                status = await reader.readline()
                while (await reader.readline()).strip():
                    pass
                if b" 101 " not in status:
                    raise ConnectionError(f"the engine refused to attach: {status.decode(errors='replace').strip()}")
            except BaseException:
                writer.close()
                raise
        return reader, writer

    async def _dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._socket_path:
            return await asyncio.open_unix_connection(self._socket_path)
        url = urlsplit(self._template.base_url)
        tls = _tls_context(self._template.verify, self._template.cert) if url.scheme == "https" else None
        return await asyncio.open_connection(url.hostname, url.port, ssl=tls)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _tls_context(verify: Any, certificate: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(*certificate)
    return context


async def in_own_thread(work: Callable[[], T]) -> T:
    """For work that may take minutes: it holds up no other call, nor the end of the process."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
