"""Saved ledgers, which spare a new scheduler from reading `slots` from its start."""

from megaflow.bus import Commit
from megaflow.bus.backoff import persist
from megaflow.bus.stream import Stream
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.infra.blobs import Blobs
from megaflow.schemas.errors import BadInput
from megaflow.schemas.topics import SLOTS

KEPT = 3
"""A reader may have listed one just before the next was saved, so the last few stay."""


class Snapshots:
    def __init__(self, stream: Stream, blobs: Blobs) -> None:
        self._stream = stream
        self._blobs = blobs
        self._folder = f"ledgers/{stream.bus.identity}"

    async def load(self) -> Ledger:
        """The latest. It is not found through the group's commit, which Kafka forgets once the group is idle."""
        start, end = (await self._stream.spans(SLOTS))[0]
        for key in reversed(await persist(self._keys_up_to, end)):
            if stored := await persist(self._blobs.get, key):
                return Ledger.model_validate_json(stored)
        if start:
            folder = self._blobs.locate(self._folder)
            raise BadInput(
                f"slots has lost its oldest records, and {folder} holds no saved ledger: "
                "use the deployment's blob store"
            )
        return Ledger()

    async def drop_those_past_the_end(self) -> None:
        """They are of a topic that was made again or lost its tail, and would be taken for ours once it has grown."""
        keys = await persist(self._keys_up_to, 10**19)
        end = (await self._stream.spans(SLOTS))[0].end
        for key in keys:
            if key > self._key(end):
                await persist(self._blobs.delete, key)

    async def save(self, ledger: Ledger) -> Commit:
        commit = Commit(ledger.offset, self._key(ledger.offset))
        await persist(self._blobs.put, commit.note, ledger.model_dump_json().encode())
        for key in (await persist(self._keys_up_to, commit.offset))[:-KEPT]:
            await persist(self._blobs.delete, key)
        return commit

    def _key(self, offset: int) -> str:
        return f"{self._folder}/{offset:020}.json"

    async def _keys_up_to(self, offset: int) -> list[str]:
        return sorted([key async for key in self._blobs.keys(self._folder) if key <= self._key(offset)])
