"""The pause, which waits for the calls under way and holds later ones."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Pause:
    def __init__(self) -> None:
        self.running = 0
        self.held = 0
        self._open = asyncio.Event()
        self._empty = asyncio.Event()
        self._open.set()
        self._empty.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    @asynccontextmanager
    async def enter(self) -> AsyncIterator[None]:
        self.held += 1
        try:
            while not self.is_open:
                await self._open.wait()
        finally:
            self.held -= 1

        self.running += 1
        self._empty.clear()
        try:
            yield
        finally:
            self.running -= 1
            if not self.running:
                self._empty.set()

    async def pause(self) -> None:
        self._open.clear()
        await self._empty.wait()

    def resume(self) -> None:
        self._open.set()
