"""Which groups a run was given and which of them it has handed over, and the cursor that says so."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence

from pydantic import Field, ValidationError

from megaflow.bus.backoff import persist
from megaflow.infra.blobs import Blobs
from megaflow.schemas import topics
from megaflow.schemas.base import Data, Name
from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.rollouts import digest

KEY_DIGITS = 8


class SubmittedGroups(Data):
    """The groups that one call added. It is kept in the blob store, so that a cursor needs only a bit for each."""

    key: str
    samples: int
    tasks: list[str]

    @property
    def id(self) -> str:
        return _prefix(self.key) + digest(self.model_dump())[:12]


class RunCursor(Data):
    run: Name
    lots: dict[Name, str] = Field(description="The groups that are still owed, packed.")

    @classmethod
    def parse(cls, text: str) -> "RunCursor":
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise BadInput(f"the cursor is not one that `run.cursor` gave: {explain(error)}") from None


class Submissions:
    def __init__(self, blobs: Blobs, run: str) -> None:
        self._blobs, self._run = blobs, run
        self._owed: dict[str, set[int]] = {}
        """By lot, the places of the groups that have not been handed over."""
        self._last: tuple[str, dict[str, int]] | None = None
        """The sizes of one key's groups, which spares a caller who adds task by task from reading every lot again."""

    @property
    def cursor(self) -> str:
        return RunCursor(run=self._run, lots={lot: _pack(owed) for lot, owed in self._owed.items()}).model_dump_json()

    async def restore(self, cursor: RunCursor) -> list[tuple[SubmittedGroups, list[int]]]:
        """Return what is still owed."""
        unfinished = []
        for name, packed in cursor.lots.items():
            self._owed[name] = set()
            if packed:
                lot = await self._load(name)
                self._owed[name] = _unpack(packed, len(lot.tasks))
                unfinished.append((lot, sorted(self._owed[name])))
        return unfinished

    async def draft(self, key: str, samples: int, tasks: Sequence[str]) -> SubmittedGroups | None:
        """A lot of those tasks that have no group under this key yet."""
        known = await self._sizes(key)
        for task in tasks:
            if known.get(task, samples) != samples:
                raise BadInput(f"the group {key!r} of {task!r} has {known[task]} samples, and cannot have {samples}")
        lot = SubmittedGroups(key=key, samples=samples, tasks=[task for task in tasks if task not in known])
        if not lot.tasks:
            return None
        await persist(self._blobs.put, self._blob(lot.id), lot.model_dump_json().encode())
        return lot

    def enter(self, lot: SubmittedGroups) -> None:
        """Only once its requests are sent, since a restore waits for them without sending them."""
        self._owed[lot.id] = set(range(len(lot.tasks)))
        if self._last and self._last[0] == lot.key:
            self._last[1].update(dict.fromkeys(lot.tasks, lot.samples))

    def hand_over(self, lot: str, place: int) -> None:
        self._owed[lot].discard(place)
        if not self._owed[lot]:
            self._owed[lot] = set()  # An emptied set keeps its table.

    async def _sizes(self, key: str) -> dict[str, int]:
        if not self._last or self._last[0] != key:
            prefix = _prefix(key)
            lots = [await self._load(name) for name in list(self._owed) if name.startswith(prefix)]
            self._last = key, {task: lot.samples for lot in lots if lot.key == key for task in lot.tasks}
        return self._last[1]

    async def _load(self, lot: str) -> SubmittedGroups:
        stored = await persist(self._blobs.get, self._blob(lot))
        if stored is None:
            raise BadInput(f"the cursor is from another deployment: {self._blobs.locate(self._blob(lot))} is missing")
        return SubmittedGroups.model_validate_json(stored)

    def _blob(self, lot: str) -> str:
        return topics.client_key(self._run, f"lot-{lot}")


def _prefix(key: str) -> str:
    return digest(key)[:KEY_DIGITS]


def _pack(places: Collection[int]) -> str:
    if not places:
        return ""
    bits = bytearray(max(places) // 8 + 1)
    for place in places:
        bits[place // 8] |= 1 << place % 8
    return b64encode(zlib.compress(bits)).decode()


def _unpack(packed: str, size: int) -> set[int]:
    try:
        inflater = zlib.decompressobj()
        bits = inflater.decompress(b64decode(packed, validate=True), size // 8 + 2)
    except (ValueError, zlib.error) as error:
        raise BadInput(f"the cursor is damaged: {error}") from None
    places = {place for place in range(8 * len(bits)) if bits[place // 8] >> place % 8 & 1}
    if not inflater.eof or max(places, default=0) >= size:
        raise BadInput("the cursor is damaged: it does not fit the groups that were added")
    return places
