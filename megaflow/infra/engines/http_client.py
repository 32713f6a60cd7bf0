"""HTTP to one replica, with each failure turned into its cause and no secret in any error."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from megaflow.infra.engines import ModelError, Unreachable
from megaflow.infra.engines.failures import cause_of
from megaflow.infra.engines.redaction import public_url, redact
from megaflow.infra.json_bodies import Shape, as_utf8
from megaflow.schemas.errors import explain
from megaflow.schemas.rollouts import Cause

MAX_REPLY_BYTES = 256 * 2**20
"""Routed experts take about 1 KB a token."""
MAX_ERROR_BYTES = 20_000


class Acknowledgement(BaseModel):
    """What a control route of vLLM or SGLang answers."""

    success: bool
    message: str = ""


class HttpClient:
    def __init__(self, session: aiohttp.ClientSession, base_url: str, key: str = "") -> None:
        self.base_url = base_url
        self.root = base_url.removesuffix("/v1")
        self.name = public_url(self.root)
        """For errors, which must not hold `root`."""
        self.key = key
        self._session = session

    async def get(self, url: str) -> bytes:
        async with self.open("GET", url) as response:
            return await read(response)

    async def post(self, url: str, body: Any = None) -> bytes:
        async with self.open("POST", url, body) as response:
            return await read(response)

    @asynccontextmanager
    async def open(
        self, method: str, url: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A response that is not an error. Without `headers`, the key goes as a bearer token."""
        bearer = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        headers = {"Content-Type": "application/json", **(bearer if headers is None else headers)}
        data = None
        if body is not None:
            size, data = _payload(body)
            headers["Content-Length"] = str(size)
        try:
            # A redirect would take a key in any other header than Authorization along to the new host.
            async with self._session.request(
                method, url, data=data, headers=headers, allow_redirects=False
            ) as response:
                if response.status >= 300:
                    text = await _error_text(response)
                    raise self.refusal(url, response.status, text, response.headers.get("Retry-After", ""))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            # The text of a ClientResponseError may hold the request's headers.
            reason = error if isinstance(error, OSError) and str(error) else type(error).__name__
            raise Unreachable(redact(f"no answer from {url}: {reason}", self.base_url, self.key)) from None

    def refusal(self, url: str, status: int, text: str, retry_after: str = "") -> ModelError:
        cause = cause_of(status, text[:MAX_ERROR_BYTES])
        told = " ".join(redact(text[:MAX_ERROR_BYTES], self.base_url, self.key).split())[:500]
        if cause == Cause.MODEL_UNAUTHORIZED and not self.key:
            told += " (no key was sent: set api_key, or MEGAFLOW_API_KEY)"
        wait = float(retry_after) if retry_after.isdecimal() else 0
        return ModelError(cause, f"{redact(url, self.base_url)} answered {status}: {told}", wait, status in (429, 529))


class HttpEngine:
    """One model on one replica. Routes start at the server's root, without `/v1`."""

    def __init__(self, http: HttpClient, model: str) -> None:
        self._http = http
        self._model = model

    async def _get(self, route: str) -> bytes:
        return await self._http.get(self._http.root + route)

    async def _get_if_there(self, route: str) -> bytes | None:
        try:
            return await self._get(route)
        except ModelError as error:
            if error.cause != Cause.MODEL_NOT_FOUND:
                raise
            return None

    async def _post(self, route: str, body: Any = None) -> bytes:
        return await self._http.post(self._http.root + route, body)


async def _error_text(response: aiohttp.ClientResponse) -> str:
    """One read gives only what has arrived, which may end in the middle of a key or of the words that matter."""
    try:
        content = await response.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        content = short.partial
    return content.decode(errors="replace")


def _payload(body: Any) -> tuple[int, AsyncIterator[bytes]]:
    """As a stream, which is freed once sent. aiohttp would keep bytes, a copy of the prompt, until the answer came."""
    content = to_json(body)

    async def once(content: bytes) -> AsyncIterator[bytes]:
        yield content

    return len(content), once(content)


async def read(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in _chunks(response)])


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each whole server-sent event. aiohttp's own reader refuses lines as long as these can be."""
    rest = bytearray()
    data: list[bytes] = []
    async for chunk in _chunks(response):
        rest += chunk
        if b"\n" not in chunk:
            continue
        *lines, rest = rest.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(bytes(line[5:].strip()))
            elif data and not line.strip():
                yield b"\n".join(data)
                data = []


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.content.iter_any():
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise ModelError(Cause.MODEL_REJECTED, f"the endpoint's answer is longer than {MAX_REPLY_BYTES} bytes")
        yield chunk


def parse(content: bytes | str, shape: type[Shape]) -> Shape:
    try:
        try:
            return shape.model_validate_json(content)
        except ValidationError:
            return shape.model_validate_json(as_utf8(content))
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        raise ModelError(Cause.MODEL_UNAVAILABLE, f"the endpoint's answer is no {shape.__name__}: {reason}") from None
