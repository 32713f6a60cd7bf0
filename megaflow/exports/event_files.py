"""A run's events as a JSON Lines file, which can be replayed with no bus and no blob store."""

from collections.abc import AsyncIterable, AsyncIterator, Collection
from functools import partial
from pathlib import Path

from megaflow.schemas.envelope import Envelope, Event
from megaflow.schemas.errors import BadInput

MAX_LINE_BYTES = 256 * 2**20


class EventLine(Envelope):
    topic: str | None = None
    """`env.placed` is on two topics. A dump of one topic by another tool does not say which."""


async def write(path: Path, topics: dict[str, AsyncIterable[Event]]) -> int:
    count = 0
    try:
        with path.open("wb") as file:
            for topic, events in topics.items():
                async for event in events:
                    file.write(event.encode(topic=topic) + b"\n")
                    count += 1
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    return count


async def read(path: Path, topic: str, ids: Collection[str] | None = None) -> AsyncIterator[Event]:
    try:
        with path.open("rb") as file:
            for number, text in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
                event = _parse(text, topic, f"{path}:{number}") if text.strip() else None
                if event and (ids is None or event.subject in ids):
                    yield event
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error


def _parse(text: bytes, topic: str, place: str) -> Event | None:
    try:
        line = EventLine.parse(text, MAX_LINE_BYTES)
        if line.dataref:
            raise BadInput("its data is in a blob store: save the events with megaflow replay --save")
        return line.open() if line.topic in (topic, None) else None
    except BadInput as problem:
        raise BadInput(f"{place}: {problem}") from None
