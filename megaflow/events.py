"""Typed events for stream tools of your own: a FastStream router, and an application that reads it from Kafka."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from faststream import FastStream
from faststream.kafka import KafkaBroker, KafkaMessage, KafkaRouter
from pydantic import BaseModel

from megaflow.bus.kafka.address import Address
from megaflow.schemas import topics
from megaflow.schemas.catalog import CHANNELS, REQUESTS, is_stable
from megaflow.schemas.envelope import Envelope
from megaflow.schemas.errors import BadInput
from megaflow.schemas.events import *  # noqa: F403
from megaflow.schemas.events import Payload
from megaflow.wiring.deployment import open_blobs
from megaflow.wiring.settings import load_settings

DataT = TypeVar("DataT", bound=Payload)
HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])


class TypedEvent(BaseModel, Generic[DataT]):
    id: str
    """Delivery is at least once, so an id may come again."""
    subject: str
    """The rollout, or else the run, queue, worker, model or instance that it concerns."""
    time: str
    data: DataT


class EventRouter(KafkaRouter):
    def on(
        self, kind: type[Payload], *, queue: str = topics.DEFAULT_QUEUE, **options: Any
    ) -> Callable[[HandlerT], HandlerT]:
        """Hand each event of that kind to the function, as a `TypedEvent`. `options` are those of `subscriber`."""
        carriers = [name for name, channel in CHANNELS.items() if kind in channel.payloads]
        topic = max(carriers, key=lambda name: is_stable(name, kind))
        topic = topics.requests(queue) if topic == REQUESTS else topic

        def register(handler: HandlerT) -> HandlerT:
            subscriber = self.subscriber(topic, **{"auto_offset_reset": "earliest", **options})
            wrapped: HandlerT = subscriber(filter=lambda message: _type_of(message) == kind.type)(handler)
            subscriber(decoder=_nothing)(_pass_over)
            return wrapped

        return register


def application(router: EventRouter, **settings: Any) -> FastStream:
    """`settings` win over the MEGAFLOW_* variables and megaflow.toml, and together they must name a Kafka `bus`."""
    loaded = load_settings(settings)
    if not loaded.bus:
        raise BadInput("a stream application reads Kafka: set MEGAFLOW_BUS, or give bus='kafka://host:port'")

    async def decode(message: KafkaMessage) -> dict[str, Any]:
        envelope, stored = Envelope.parse(message.body), None
        if envelope.dataref:
            async with open_blobs(loaded) as blobs:
                stored = await blobs.get(envelope.dataref)
            if stored is None:
                raise BadInput(f"the event's data, {envelope.dataref}, is not in this blob store: set MEGAFLOW_BLOBS")
        event = envelope.open(stored)
        return {name: getattr(event, name) for name in TypedEvent.model_fields}

    address = Address(loaded.bus, loaded.kafka)
    broker = KafkaBroker(address.servers.split(","), security=address.security, decoder=decode, logger=None)
    broker.include_router(router, prefix=address.prefix)
    return FastStream(broker, logger=None)


def _type_of(message: KafkaMessage) -> str | None:
    with suppress(BadInput):
        return Envelope.parse(message.body).type
    return None


async def _nothing(message: KafkaMessage) -> None:
    return None


async def _pass_over() -> None:
    """FastStream takes a message that no handler wants for an error."""
