"""The folder in which a host keeps what its local sandboxes write on top of their images."""

import asyncio
import fcntl
import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from megaflow.infra.namespace.client import UserNamespace, opened
from megaflow.infra.namespace.launch import Launch, Overlay
from megaflow.infra.sandboxes.bubblewrap import MOUNT_POINTS, file_of
from megaflow.infra.sandboxes.pipes import start_in
from megaflow.infra.sandboxes.storage import Disk

_PREFIX = "megaflow-sandboxes-"
_STALE_SECONDS = 10
"""A new folder is not locked yet."""


class NoOverlays(Exception):
    """Why this machine mounts none."""


class Overlays:
    """Its folder is locked for as long as its host lives, so that the next host can tell which to remove."""

    def __init__(self, namespace: UserNamespace, parent: Path) -> None:
        self._namespace, self._numbers = namespace, itertools.count()
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = namespace.own(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)))
        self._lock = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.disk = Disk(self._folder)

    @classmethod
    async def in_first_of(cls, parents: Sequence[Path], namespace: UserNamespace) -> "Overlays":
        """Raises `NoOverlays`."""
        causes = []
        for parent in parents:
            try:
                overlays = cls(namespace, parent)
            except OSError as error:
                causes.append(f"{parent}: {error.strerror}")
                continue
            if not (cause := await overlays._try()):
                return overlays
            causes.append(f"{parent}: {cause}")
            await overlays.close()
        raise NoOverlays("; ".join(causes))

    def new_folder(self) -> Path:
        """It is made when its overlay is mounted."""
        return self._folder / str(next(self._numbers))

    @contextmanager
    def overlay(self, folder: Path, store: Path, lowerdir: str, mounts: Sequence[str] = ()) -> Iterator[Overlay]:
        with opened(store) as descriptor:
            yield Overlay(descriptor, lowerdir, str(folder), [*MOUNT_POINTS, *mounts])

    async def remove(self, folder: Path) -> None:
        with suppress(OSError):  # It goes with the others, or with the next sweep.
            await self._namespace.call(subprocess.call, ["rm", "-rf", "--", str(folder)])

    async def sweep(self) -> int:
        """Remove the folders of hosts that were killed, and count their sandboxes."""
        count = 0
        for folder in self._folder.parent.glob(f"{_PREFIX}*"):
            with suppress(OSError), opened(folder, os.O_RDONLY | os.O_NOFOLLOW) as descriptor:
                found = os.fstat(descriptor)
                if (
                    found.st_uid == self._namespace.ids.root_outside[0]
                    and time.time() - found.st_ctime > _STALE_SECONDS
                ):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    count += sum(path.name.isdigit() for path in folder.iterdir())
                    await self._remove_whole(folder)
        return count

    async def close(self) -> None:
        await self._remove_whole(self._folder)
        os.close(self._lock)

    async def _remove_whole(self, folder: Path) -> None:
        for path in list(folder.glob("*")):
            await self.remove(path)
        with suppress(OSError):
            folder.rmdir()

    async def _try(self) -> str | None:
        self._namespace.own(self._folder / "empty")
        with ExitStack() as stack:
            output = stack.enter_context(file_of(b""))
            overlay = stack.enter_context(self.overlay(self._folder / "trial", self._folder, "empty"))
            wanted = Launch(["/bin/sh", "-c", ":"], overlay=overlay)
            status = await asyncio.to_thread(start_in(self._namespace, wanted, [output.fileno()] * 3).wait, 60)
            return os.pread(output.fileno(), 300, 0).decode().removeprefix("bwrap: ").strip() if status else None
