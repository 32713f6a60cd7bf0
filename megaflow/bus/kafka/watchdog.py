"""Ends the wait for a frozen broker as soon as the cluster has dropped it.

Left alone, a client learns of that one request time-out at a time, and each client at another moment. A worker that is
back early would then take those that are still waiting for dead.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from megaflow.bus.kafka.address import Address
from megaflow.bus.kafka.connection_check import discover
from megaflow.schemas.errors import MegaFlowError

STALLED_SECONDS = 1.5
"""Longer than a reader's empty poll, so that a sound cluster is asked nothing."""
CHECK_SECONDS = 0.5


class BrokerWait(NamedTuple):
    began: float
    brokers: set[int]
    """Those that its client believed to be alive."""


class BrokerWatchdog:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._waits: dict[asyncio.Timeout, BrokerWait] = {}

    @asynccontextmanager
    async def watching(self, client: Any) -> AsyncIterator[None]:
        """Raise `TimeoutError` if calls are stalled and one of this client's brokers has left the cluster."""
        brokers = {broker.nodeId for broker in client.cluster.brokers()}
        async with asyncio.timeout(None) as deadline:
            self._waits[deadline] = BrokerWait(asyncio.get_running_loop().time(), brokers)
            try:
                yield
            finally:
                del self._waits[deadline]

    async def run(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            oldest = next(iter(self._waits.values()), None)
            if oldest and clock() - oldest.began > STALLED_SECONDS:
                with suppress(MegaFlowError):
                    await self._check_brokers()

    async def _check_brokers(self) -> None:
        alive = {broker for broker, *_ in (await discover(self._address)).brokers}
        for deadline, wait in self._waits.items():
            if alive and wait.brokers - alive and not deadline.expired():
                deadline.reschedule(0)
