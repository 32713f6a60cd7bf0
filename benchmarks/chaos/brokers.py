"""A three-broker Kafka, and the wait for it to be whole again after a fault."""

import asyncio
from contextlib import suppress
from pathlib import Path

from benchmarks.chaos.plan import Plan
from megaflow.bus.kafka.address import Address
from megaflow.bus.kafka.cluster import Cluster
from megaflow.bus.kafka.watchdog import BrokerWatchdog
from megaflow.schemas.errors import Outage
from megaflow.schemas.settings import KafkaSettings
from tests.services.kafka import KafkaCluster

BROKERS = 3


def three_brokers(plan: Plan, folder: Path) -> KafkaCluster:
    return KafkaCluster(folder, BROKERS, config={"broker.session.timeout.ms": plan.broker_session * 1000})


async def until_whole(kafka: KafkaCluster) -> None:
    """A second fault before every copy is in step would be two at once, which three brokers cannot ride out."""
    address = Address(kafka.url, KafkaSettings())
    cluster = Cluster(address, BrokerWatchdog(address), patience=5)
    try:
        while True:
            with suppress(Outage):
                metadata = await cluster.retrying(lambda: cluster.metadata(None))
                in_step = [len(copies) for *_, partitions in metadata.topics for _, _, _, _, copies, *_ in partitions]
                if set(in_step) == {BROKERS}:
                    return
            await asyncio.sleep(0.5)
    finally:
        await cluster.close()
