"""What is known of the images of one engine or store, in files that all of a user's processes share."""

import fcntl
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ValidationError

from megaflow.infra.images.eviction import Held
from megaflow.infra.images.layers import Layers
from megaflow.schemas.rollouts import digest

AWAITED_SECONDS = 1800
LISTED_IMAGES = 200
LISTED_LAYERS = 24


class CachedImage(BaseModel):
    copy_id: str
    """It changes when the image is removed and fetched again, perhaps by the user."""
    layers: Layers
    is_ours: bool = False
    tags: set[str] = set()
    """Those that we gave it."""
    keys: set[str] = set()
    """What tasks call it."""
    prefetched: float | None = None
    """When, if no sandbox has used it since."""


def short(image_id: str) -> str:
    """As a build's log writes it."""
    return image_id.removeprefix("sha256:")[:12]


def folder_for(engine: dict[str, Any]) -> Path:
    """It is not in the deployment's home, since deployments share engines. Two engines of a machine share an `ID`."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's own may raise)
    return Path(cache, "megaflow", "images", digest([engine["ID"], engine["Name"], engine["DockerRootDir"]])[:16])


def disk_of(engine: dict[str, Any]) -> Path | None:
    """Where the engine keeps its images, if that is on this machine."""
    root = Path(engine["DockerRootDir"])
    return root if engine["Name"] == socket.gethostname() and os.access(root, os.F_OK) else None


def budget_for(budget_mb: int | None, disk: Path | None, taken: int) -> int | None:
    """In bytes. With no setting, images may take as much as is still free."""
    if budget_mb:
        return budget_mb * 2**20
    return (shutil.disk_usage(disk).free + taken) // 2 if disk else None


class Lease:
    """No process evicts the image while this is open. The kernel ends it if its holder dies."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._touch()

    def close(self) -> None:
        with self._file:
            self._touch()

    def _touch(self) -> None:
        os.utime(self._file.fileno(), ns=(time.time_ns(),) * 2)


class CacheIndex:
    """Each image has an entry, and a lock file whose time is that of its last use. Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with self.exclusively("writing"):
            pass

    @contextmanager
    def exclusively(self, job: str) -> Iterator[None]:
        with self._locked(job, fcntl.LOCK_EX):
            yield

    @contextmanager
    def shared(self, job: str) -> Iterator[None]:
        """Many may be in it at once, while nobody does that job."""
        with self._locked(job, fcntl.LOCK_SH):
            yield

    def entries(self) -> dict[str, CachedImage]:
        found = {path.stem: self.get(path.stem) for path in self._folder.glob("*.json")}
        return {image: entry for image, entry in found.items() if entry}

    def get(self, image: str) -> CachedImage | None:
        """An image whose entry is damaged is taken for the user's."""
        with suppress(FileNotFoundError, ValidationError):
            return CachedImage.model_validate_json((self._folder / f"{image}.json").read_bytes())
        return None

    def put(self, image: str, entry: CachedImage) -> None:
        draft = self._folder / "draft"
        draft.write_text(entry.model_dump_json())
        draft.replace(self._folder / f"{image}.json")

    def forget(self, image: str) -> None:
        for name in (f"{image}.json", image):
            (self._folder / name).unlink(missing_ok=True)

    def last_use(self, image: str) -> int:
        with suppress(FileNotFoundError):
            return (self._folder / image).stat().st_mtime_ns
        return 0

    def expect(self, image: str, *, is_awaited: bool) -> None:
        with self.exclusively("writing"):
            if (entry := self.get(image)) and (is_awaited or entry.prefetched):
                self.put(image, entry.model_copy(update={"prefetched": time.time() if is_awaited else None}))

    def listing(self, entries: dict[str, CachedImage]) -> dict[str, list[str]]:
        """What a host tells the scheduler: the images used last, by their keys, each with its lowest layers."""
        latest_first = sorted(entries, key=self.last_use, reverse=True)
        keyed = [(key, entries[image]) for image in latest_first for key in sorted(entries[image].keys)]
        return {key: list(entry.layers)[:LISTED_LAYERS] for key, entry in reversed(keyed[:LISTED_IMAGES])}

    def as_held(self, image: str, entry: CachedImage, parent: str = "", *, is_busy: bool = False) -> Held:
        with self.seizing(image) as is_seized:
            is_busy = is_busy or not is_seized
        is_awaited = time.time() - (entry.prefetched or 0) < AWAITED_SECONDS
        return Held(entry.layers, self.last_use(image), parent, is_busy, is_awaited)

    def lease(self, image: str) -> Lease:
        """It waits for an eviction that is under way, so the image may be gone by then."""
        while True:
            file = self._locked(image, fcntl.LOCK_SH)
            if os.fstat(file.fileno()).st_nlink:
                return Lease(file)
            file.close()

    @contextmanager
    def seizing(self, image: str) -> Iterator[bool]:
        """Whether nobody has a lease. If so, nobody gets one meanwhile."""
        try:
            file = self._locked(image, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        with file:
            yield bool(os.fstat(file.fileno()).st_nlink)

    def _locked(self, name: str, how: int) -> IO[bytes]:
        self._folder.mkdir(parents=True, exist_ok=True)  # A cache may be cleared at any time.
        file = (self._folder / name).open("a+b")  # NFS gives a shared lock only to a reader.
        try:
            fcntl.flock(file, how)
        except OSError:
            file.close()
            raise
        return file
