"""Connecting to a deployment: its bus and its blob store."""

import fcntl
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from megaflow.bus import Bus, Topic
from megaflow.bus.stream import STANDING_TOPICS, Stream
from megaflow.infra.blobs import Blobs
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.schemas.folders import expand
from megaflow.schemas.settings import Settings

LOG_FILE = "log.sqlite"


@dataclass(frozen=True)
class Deployment:
    stream: Stream
    blobs: Blobs
    worker: str
    """This process's id, new at each start."""
    alone: bool = False
    """No other worker can be on this bus."""


def shared_log(settings: Settings) -> Path:
    return settings.home / LOG_FILE


def run_log(settings: Settings, run: str) -> Path:
    return settings.home / "runs" / run / LOG_FILE


def delete_log(log: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        log.with_name(log.name + suffix).unlink(missing_ok=True)


def every_log(settings: Settings) -> Sequence[Path | None]:
    """What to pass to `connect` to see all that these settings reach: Kafka, or each log in the home, oldest first."""
    if settings.bus:
        return [None]
    found: list[Path] = [*settings.home.glob(LOG_FILE), *settings.home.glob(f"runs/*/{LOG_FILE}")]
    return sorted(found, key=lambda path: path.stat().st_mtime)


@asynccontextmanager
async def connect(
    settings: Settings, log: Path | None = None, *, queues: Iterable[str] = (), alone: bool = False
) -> AsyncIterator[Deployment]:
    """On the embedded bus, `log` is the file, and `alone` locks other workers out of it. Topics are created."""
    worker = secrets.token_hex(6)
    alone = alone and not settings.bus
    log = log or shared_log(settings)
    async with AsyncExitStack() as stack:
        if not settings.bus:
            make_folder(log.parent)
        if alone:
            stack.enter_context(_lock(log.parent))
        bus = await stack.enter_async_context(open_bus(await _with_password(settings), log, alone))
        blobs = await stack.enter_async_context(open_blobs(settings))
        await bus.create([*STANDING_TOPICS, *(Topic(topics.requests(queue)) for queue in queues)])
        yield Deployment(Stream(bus, blobs, source=f"/megaflow/{worker}"), blobs, worker, alone)


def open_bus(settings: Settings, log: Path, alone: bool = False) -> AbstractAsyncContextManager[Bus]:
    if not settings.bus:
        from megaflow.bus.sqlite import SqliteBus

        return SqliteBus(log, exclusive=alone)
    if not settings.bus.startswith("kafka://"):
        raise BadInput("the bus must look like kafka://host:port; leave it out to use the embedded log")

    from megaflow.bus.kafka import KafkaBus

    return KafkaBus(settings.bus, settings.kafka)


def open_blobs(settings: Settings) -> AbstractAsyncContextManager[Blobs]:
    if settings.blobs and settings.blobs.startswith("s3://"):
        from megaflow.infra.blobs.s3 import S3Blobs

        return S3Blobs(settings.blobs, settings.s3)
    if settings.blobs and "://" in settings.blobs:
        raise BadInput("blobs must be a folder or s3://bucket/prefix")

    from megaflow.infra.blobs.folder import FolderBlobs

    return FolderBlobs(make_folder(expand(Path(settings.blobs)) if settings.blobs else settings.home))


async def _with_password(settings: Settings) -> Settings:
    kafka = settings.kafka
    if not settings.bus or kafka.password or not kafka.password_secret:
        return settings

    from megaflow.infra.clouds.alibaba import read_secret

    kafka = kafka.model_copy(update={"password": await read_secret(kafka.password_secret)})
    return settings.model_copy(update={"kafka": kafka})


def make_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot use the folder {path}: {error.strerror}") from error
    return path


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """The system lets go of it when the process ends, however it ends."""
    with (folder / "lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"the run {folder.name!r} is going on in another process") from None
        yield
