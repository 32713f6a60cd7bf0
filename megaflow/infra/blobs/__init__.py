"""The Blobs protocol: bytes under keys such as `runs/demo/results/1f.json`.

A store that is away or full raises `Outage`. A key that is absolute, or has an empty or `..` part, raises `BadInput`.
"""

from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Protocol

from megaflow.infra.spool import Content, Spool
from megaflow.schemas.errors import BadInput


class Blobs(Protocol):
    async def put(self, key: str, data: Content) -> None:
        """Store durably and atomically: a reader gets all of it or none."""

    async def put_if_absent(self, key: str, data: bytes) -> bool:
        """As `put`, unless the key has a blob. Of many that try at once, one gets True."""

    async def get(self, key: str) -> bytes | None:
        """None when there is no such blob."""

    async def open(self, key: str) -> Spool | None:
        """As `get`, for a blob of any size."""

    async def read(self, key: str, start: int, stop: int) -> bytes | None:
        """As `get`, for those bytes alone. There must be some, and the blob must reach `start`."""

    async def download(self, key: str, target: Path) -> bool:
        """Copy a blob of any size to a file, in bounded memory. False, and no file, when there is no such blob."""

    async def delete(self, key: str) -> None:
        """Deleting a blob that is not there is no error."""

    async def discard(self, keys: Sequence[str]) -> None:
        """Delete many at once, with the folders that they alone were in. Nobody may be putting blobs beside them."""

    def keys(self, folder: str) -> AsyncIterator[str]:
        """Every key below `folder`, which has no final slash, in any order."""

    def locate(self, key: str) -> str:
        """An absolute path or a URL that a person can open."""


def checked(key: str) -> str:
    """Keys arrive in events, so one must not be able to name anything outside the store."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise BadInput(f"{key!r} is not a blob key: it must be a relative path with no empty, '.' or '..' part")
    return key
