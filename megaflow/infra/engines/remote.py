"""The gateway in other processes, as interchangeable replicas behind one token."""

import asyncio
import io
import itertools
from collections.abc import Sequence
from typing import Self

import aiohttp
from pydantic_core import to_json

from megaflow.infra.apis.calls import read_answer
from megaflow.infra.engines import ModelError, Unreachable
from megaflow.infra.engines.http_client import MAX_REPLY_BYTES
from megaflow.infra.engines.redaction import public_url, redact
from megaflow.schemas.errors import BadInput
from megaflow.schemas.models import Answer, Call
from megaflow.schemas.rollouts import Cause

SILENCE = 35.0
"""A gateway writes something every 10 seconds, however long a call waits."""


class RemoteGateway:
    def __init__(self, urls: Sequence[str], token: str) -> None:
        if not urls:
            raise BadInput("a remote gateway needs at least one URL")
        if not token.isprintable():
            raise BadInput("the gateway's token must be one line of printable characters")
        self._urls = [url.rstrip("/").removesuffix("/v1") + "/v1/calls" for url in urls]
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._turns = itertools.cycle(range(len(urls)))
        self._failed_at: dict[str, float] = {}

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def answer(self, call: Call) -> Answer:
        body, turn = to_json(call), next(self._turns)
        reasons = []
        clock = asyncio.get_running_loop().time
        failed = {url for url, at in self._failed_at.items() if clock() - at < SILENCE}
        for url in sorted(self._urls[turn:] + self._urls[:turn], key=failed.__contains__):
            try:
                return await self._ask(url, body)
            except Unreachable as error:
                self._failed_at[url] = clock()
                reasons.append(redact(f"{url}: {error}", _root(url)))
        raise Unreachable(f"no gateway answered: {'; '.join(reasons[:3])}")

    async def _ask(self, url: str, body: bytes) -> Answer:
        try:
            status, content = await self._post(url, body)
        except TimeoutError:
            raise Unreachable(f"silent for {SILENCE:g} s") from None
        except aiohttp.ClientError as error:
            # The text of a ClientResponseError may hold the request's headers.
            raise Unreachable(str(error) if isinstance(error, OSError) else type(error).__name__) from None

        if status in (401, 403):
            detail = f"{public_url(_root(url))} refused the gateway's token; give workers the same one"
            raise ModelError(Cause.MODEL_UNAUTHORIZED, detail)
        try:
            return read_answer(content)
        except ValueError:
            raise Unreachable(f"status {status}, with no whole answer of a gateway") from None

    async def _post(self, url: str, body: bytes) -> tuple[int, bytearray]:
        content = bytearray()
        # aiohttp's own read time-out starts after the upload, which a frozen replica never lets finish.
        async with (
            asyncio.timeout(SILENCE) as silence,
            self._session.post(url, data=io.BytesIO(body), headers=self._headers, allow_redirects=False) as response,
        ):
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    raise ModelError(Cause.MODEL_REJECTED, f"a gateway answered with more than {MAX_REPLY_BYTES} bytes")
                silence.reschedule(asyncio.get_running_loop().time() + SILENCE)
        return response.status, content


def _root(url: str) -> str:
    return url.removesuffix("/v1/calls")
