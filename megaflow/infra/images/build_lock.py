"""Lets one host of many build an image, by a lock in the blob store."""

import asyncio
import itertools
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


@asynccontextmanager
async def build_lock(open_blobs: OpenBlobs, name: str, patience: float) -> AsyncIterator[None]:
    """Enter as the only builder, or once another has finished, well or not, or when there is no use in waiting."""
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(patience):
                blobs = await stack.enter_async_context(open_blobs())
                if keys := await _acquire(blobs, f"builds/{name}"):
                    stack.push_async_callback(_release, blobs, keys, asyncio.create_task(_beat(blobs, keys[-1])))
        except (MegaFlowError, TimeoutError) as error:
            log.warning("building without a lock", image=name, cause=str(error) or "another host takes too long")
        yield


async def _acquire(blobs: Blobs, folder: str) -> list[str]:
    """The keys of the holders that died, and then ours. Empty if a holder has finished."""
    keys = [f"{folder}/0"]
    while not await blobs.put_if_absent(keys[-1], b"taken"):
        if not await _falls_silent(blobs, keys[-1]):
            return []
        keys.append(f"{folder}/{len(keys)}")
    return keys


async def _falls_silent(blobs: Blobs, key: str) -> bool:
    last, since = None, 0.0
    while beat := await blobs.get(key):
        if beat != last:
            last, since = beat, time.monotonic()
        elif time.monotonic() - since > SILENCE_SECONDS:
            return True
        await asyncio.sleep(BEAT_SECONDS / 2)
    return False


async def _beat(blobs: Blobs, key: str) -> None:
    for beat in itertools.count():
        await asyncio.sleep(BEAT_SECONDS)
        with suppress(MegaFlowError):
            await blobs.put(key, b"building %d" % beat)


async def _release(blobs: Blobs, keys: list[str], beating: asyncio.Task[None]) -> None:
    beating.cancel()
    await asyncio.wait([beating])
    with suppress(MegaFlowError, TimeoutError):
        await asyncio.wait_for(asyncio.gather(*map(blobs.delete, keys)), SILENCE_SECONDS)
