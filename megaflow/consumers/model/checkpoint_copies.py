"""A gateway's own copies of one model's checkpoints, since trainers overwrite and delete theirs."""

import asyncio
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from megaflow.infra import weight_files
from megaflow.infra.tensors import CONFIG, digest_of
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import digest
from megaflow.schemas.weights import INITIAL, Checkpoint

LINKS = "links"


class Copy(NamedTuple):
    folder: Path
    digest: str


def folder_of(root: Path, deployment: str, model: str) -> Path:
    return root / digest([deployment, model])


class Copies:
    """Each is at OFFSET/DIGEST. Since its content names it, no gateway can put other weights in its place."""

    def __init__(self, folder: Path, remote: weight_files.Remote) -> None:
        self._folder, self._remote = folder, remote
        self._made: dict[int, Copy] = {}

    def links_for(self, replica: str) -> Path:
        return self._folder / LINKS / digest(replica)

    async def of_update(self, offset: int, update: Checkpoint, live: e.WeightsLive | None, initial: str) -> Copy:
        """`initial` is the folder or name that the engine was started with."""
        if offset not in self._made or not self._made[offset].folder.exists():
            like = self._place(live) if live else await weight_files.original(initial)
            is_comparable = like and (like / CONFIG).exists() and update.path != INITIAL
            self._made[offset] = await self._make(offset, update.path, initial, like if is_comparable else None)
        return self._made[offset]

    async def of_live(self, live: e.WeightsLive, initial: str) -> Copy:
        folder = self._place(live)
        if (folder / CONFIG).exists():
            return Copy(folder, live.digest or await asyncio.to_thread(digest_of, folder))
        copy = await self._make(live.update, live.path, initial, None)
        if live.digest not in (None, copy.digest):
            await asyncio.to_thread(shutil.rmtree, copy.folder, ignore_errors=True)
            raise BadInput(f"the copy of version {live.version} is gone, and {live.path} now holds other weights")
        return copy

    async def of_initial(self, initial: str) -> Copy:
        return await self._make(-1, INITIAL, initial, None)

    async def remove_old(self, kept: Collection[int], position: int) -> None:
        """Those of updates from `position` on may be a later leader's."""

        def remove() -> None:
            for folder in self._folder.glob("*"):
                is_needed = folder.name.isdecimal() and (int(folder.name) in kept or int(folder.name) >= position)
                if not is_needed and folder.name != LINKS:
                    shutil.rmtree(folder, ignore_errors=True)

        self._made = {offset: copy for offset, copy in self._made.items() if offset in kept}
        await asyncio.to_thread(remove)

    def _place(self, live: e.WeightsLive) -> Path:
        return self._folder / str(live.update) / (live.digest or "")

    async def _make(self, offset: int, path: str, initial: str, like: Path | None) -> Copy:
        source = str(await weight_files.fetch_original(initial)) if path == INITIAL else path
        draft = self._folder / str(offset) / f"draft-{secrets.token_hex(8)}"
        await weight_files.stage(source, draft, self._remote, like)
        try:
            return await asyncio.to_thread(_name_by_content, draft)
        except OSError as error:
            raise BadInput(f"cannot keep a copy of the checkpoint {source}: {error}") from None


def _name_by_content(draft: Path) -> Copy:
    folder = draft.with_name(digest_of(draft))
    if folder.exists():
        shutil.rmtree(draft)
    else:
        draft.rename(folder)
    return Copy(folder, folder.name)
