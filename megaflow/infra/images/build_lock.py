"""Lets one host of many build an image, by claims in the blob store.

The store has no compare-and-set. So a host writes a bid and then looks: of two that bid, at least one sees the other.
"""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress

import structlog

from megaflow.infra.blobs import Blobs
from megaflow.schemas.errors import MegaFlowError

log = structlog.get_logger()

OpenBlobs = Callable[[], AbstractAsyncContextManager[Blobs]]

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0
_BID = b"bid"


@asynccontextmanager
async def claiming(open_blobs: OpenBlobs, name: str, patience: float) -> AsyncIterator[None]:
    """Enter as the only builder, or once another has finished, well or not, or when there is no use in waiting."""
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(patience):
                claim = _Claim(await stack.enter_async_context(open_blobs()), f"builds/{name}")
                stack.push_async_callback(claim.withdraw)
                await claim.wait()
        except (MegaFlowError, TimeoutError) as error:
            log.warning("building without a claim", image=name, cause=str(error) or "another host takes too long")
        yield


class _Claim:
    def __init__(self, blobs: Blobs, folder: str) -> None:
        self._blobs, self._folder = blobs, folder
        self._key = f"{folder}/{secrets.token_hex(8)}"
        self._seen: dict[str, tuple[bytes, float]] = {}
        """Each rival's last word, and since when by this machine's clock."""
        self._beating: asyncio.Task[None] | None = None

    async def wait(self) -> None:
        while True:
            rivals = await self._rivals()
            if any(word != _BID and key not in rivals for key, (word, _) in self._seen.items()):
                return
            await self._listen(rivals)
            if rivals <= self._dead() and await self._bid():
                self._beating = asyncio.create_task(self._beat())
                return
            await asyncio.sleep(BEAT_SECONDS * random.random())

    async def withdraw(self) -> None:
        """Dead claims go only now, since those who wait take a claim's end for the end of a build."""
        keys = {self._key}
        if self._beating:
            self._beating.cancel()
            await asyncio.wait([self._beating])
            keys |= self._dead()
        with suppress(MegaFlowError, TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(self._blobs.delete, keys)), SILENCE_SECONDS)

    async def _rivals(self) -> set[str]:
        return {key async for key in self._blobs.keys(self._folder)} - {self._key}

    async def _listen(self, rivals: set[str]) -> None:
        for key in rivals:
            word = await self._blobs.get(key)
            if word and (key not in self._seen or self._seen[key][0] != word):
                self._seen[key] = word, time.monotonic()
        self._seen = {key: seen for key, seen in self._seen.items() if key in rivals}

    def _dead(self) -> set[str]:
        return {key for key, (_, since) in self._seen.items() if time.monotonic() - since > SILENCE_SECONDS}

    async def _bid(self) -> bool:
        await self._blobs.put(self._key, _BID)
        if await self._rivals() <= self._dead():
            return True
        await self._blobs.delete(self._key)
        return False

    async def _beat(self) -> None:
        for beat in itertools.count():
            with suppress(MegaFlowError):
                await self._blobs.put(self._key, f"building {beat}".encode())
            await asyncio.sleep(BEAT_SECONDS)
