"""Which groups a run was given and which of them it has yielded, and the cursor that says so."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence

from pydantic import Field

from megaflow.bus.backoff import persist
from megaflow.infra.blobs import Blobs
from megaflow.schemas import topics
from megaflow.schemas.base import Data, Name
from megaflow.schemas.errors import BadInput, as_bad_input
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
    lots: dict[Name, str] = Field(description="By submission, the groups that are still to be yielded, packed.")

    @classmethod
    def parse(cls, text: str) -> "RunCursor":
        with as_bad_input("the cursor is not one that `run.cursor` gave"):
            return cls.model_validate_json(text)


class RunProgress:
    def __init__(self, blobs: Blobs, run: str) -> None:
        self._blobs, self._run = blobs, run
        self._pending: dict[str, set[int]] = {}
        """By submission, the places of the groups that have not been yielded."""
        self._last: tuple[str, dict[str, int]] | None = None
        """The sizes of one key's groups, which spares a caller who adds task by task from reading them all again."""

    @property
    def cursor(self) -> str:
        return RunCursor(
            run=self._run, lots={name: _pack(places) for name, places in self._pending.items()}
        ).model_dump_json()

    async def restore(self, cursor: RunCursor) -> list[tuple[SubmittedGroups, list[int]]]:
        """Return the groups that are still to be yielded."""
        unfinished = []
        for name, packed in cursor.lots.items():
            self._pending[name] = set()
            if packed:
                submitted = await self._load(name)
                self._pending[name] = _unpack(packed, len(submitted.tasks))
                unfinished.append((submitted, sorted(self._pending[name])))
        return unfinished

    async def prepare(self, key: str, samples: int, tasks: Sequence[str]) -> SubmittedGroups | None:
        """Store the groups of those tasks that have none under this key yet."""
        known = await self._sizes(key)
        for task in tasks:
            if known.get(task, samples) != samples:
                raise BadInput(f"the group {key!r} of {task!r} has {known[task]} samples, and cannot have {samples}")
        submitted = SubmittedGroups(key=key, samples=samples, tasks=[task for task in tasks if task not in known])
        if not submitted.tasks:
            return None
        await persist(self._blobs.put, self._blob(submitted.id), submitted.model_dump_json().encode())
        return submitted

    def mark_sent(self, submitted: SubmittedGroups) -> None:
        """Only once its requests are sent, since a restore waits for them without sending them."""
        self._pending[submitted.id] = set(range(len(submitted.tasks)))
        if self._last and self._last[0] == submitted.key:
            self._last[1].update(dict.fromkeys(submitted.tasks, submitted.samples))

    def mark_yielded(self, name: str, place: int) -> None:
        self._pending[name].discard(place)
        if not self._pending[name]:
            self._pending[name] = set()  # An emptied set keeps its table.

    async def _sizes(self, key: str) -> dict[str, int]:
        if not self._last or self._last[0] != key:
            prefix = _prefix(key)
            stored = [await self._load(name) for name in list(self._pending) if name.startswith(prefix)]
            self._last = key, {task: it.samples for it in stored if it.key == key for task in it.tasks}
        return self._last[1]

    async def _load(self, name: str) -> SubmittedGroups:
        stored = await persist(self._blobs.get, self._blob(name))
        if stored is None:
            raise BadInput(f"the cursor is from another deployment: {self._blobs.locate(self._blob(name))} is missing")
        return SubmittedGroups.model_validate_json(stored)

    def _blob(self, name: str) -> str:
        return topics.client_key(self._run, f"lot-{name}")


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
