"""An event on the wire: one JSON object with CloudEvents' attribute names."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal, Self
from uuid import uuid4

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema, to_json

from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.events import PAYLOADS, Payload, RolloutRequested

FORMAT = 1
"""Raised only when an older reader would misread an event. New fields and types do not raise it."""

MAX_EVENT_BYTES = 512 * 2**10

_OUR_OPENING = re.compile(rb'\{"specversion":"1.0","id":"[^"]*","type":"([a-z.]+)"')


@dataclass(frozen=True, slots=True)
class Event:
    id: str
    source: str
    subject: str
    time: str
    data: Payload

    @classmethod
    def new(cls, source: str, subject: str, data: Payload) -> "Event":
        return cls(uuid4().hex, source, subject, timestamp(), data)

    def encode(self, dataref: str | None = None, **extensions: str | int) -> bytes:
        """With `dataref`, name the blob that holds the data in place of the data."""
        attributes = {"specversion": "1.0", "id": self.id, "type": self.data.type, "source": self.source}
        body = {"dataref": dataref, "abridged": self.data.abridged()} if dataref else {"data": self.data}
        attributes |= {"subject": self.subject, "time": self.time}
        return to_json({**attributes, "format": FORMAT, **extensions, **body})


class Envelope(BaseModel):
    """An event as it is read. A client of someone else's needs to give only `type` and `data`."""

    type: str
    """Readers ignore types and fields that they do not know, but a request with an unknown field is refused."""
    id: str = ""
    """Delivery is at least once, so an id may come again."""
    source: str = ""
    """The process that wrote it."""
    subject: str | None = None
    """The rollout, or else the run, queue, worker, model or instance that it concerns."""
    time: str | None = None
    """By its writer's clock, in RFC 3339. MegaFlow writes UTC."""
    format: int = Field(default=FORMAT, le=FORMAT)
    """Raised only when an older reader would misread the event."""
    data: Any = None
    dataref: str | None = Field(default=None, pattern=r"^events/")
    """In place of `data`, in an event over 256 KiB: the key, in the blob store, of the same JSON."""
    abridged: Any = None
    """With `dataref`, if the data holds a request: enough for a worker that cannot fetch it to fail the rollout."""

    @classmethod
    def parse(cls, value: bytes, limit: int = MAX_EVENT_BYTES) -> Self:
        if len(value) > limit:
            raise BadInput(f"it is longer than the {limit} bytes that an event may have")
        try:
            return cls.model_validate_json(value.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise BadInput(f"not an event: {explain(error)}") from None

    def open(self, stored: bytes | None = None, extra: Literal["forbid"] | None = None) -> Event | None:
        """`stored` is the blob that `dataref` names, if it could be had. An event of an unknown type gives None."""
        payload = PAYLOADS.get(self.type)
        if payload is None:
            return None
        try:
            data = (
                payload.model_validate(self.abridged or self.data, extra=extra)
                if stored is None
                else payload.model_validate_json(stored, extra=extra)
            )
        except ValidationError as error:
            raise BadInput(f"bad {self.type}: {explain(error)}") from None
        subject = data.rollout_id if isinstance(data, RolloutRequested) else self.subject
        return Event(self.id, self.source, subject or "", self.time or "", data)


def read_own(value: bytes) -> Event | None:
    """An event as `encode` writes it, in one pass where `Envelope` takes two. None leaves all else to `Envelope`."""
    opening = _OUR_OPENING.match(value) if len(value) <= MAX_EVENT_BYTES else None
    if opening and (kind := opening[1].decode()) in PAYLOADS:
        with suppress(ValidationError):
            fields = _validator_of(kind).validate_json(value, extra="forbid" if kind == RolloutRequested.type else None)
            data = fields["data"]
            subject = data.rollout_id if kind == RolloutRequested.type else fields["subject"]
            return Event(fields["id"], fields["source"], subject, fields["time"], data)
    return None


@cache
def _validator_of(kind: str) -> SchemaValidator:
    fields: dict[str, core_schema.CoreSchema] = {
        **dict.fromkeys(["specversion", "id", "source", "subject", "time"], core_schema.str_schema()),
        "type": core_schema.literal_schema([kind]),
        "format": core_schema.literal_schema([FORMAT]),
    }
    schema = TypeAdapter(PAYLOADS[kind]).core_schema
    typed = {name: core_schema.typed_dict_field(it) for name, it in {**fields, "data": schema}.items()}
    return SchemaValidator(core_schema.typed_dict_schema(typed, extra_behavior="forbid"))


def timestamp() -> str:
    """Now, in RFC 3339 at a fixed width, so that times sort as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
