"""Creates topics, and corrects the settings of those that a broker made by itself for an outside client."""

from collections.abc import Mapping

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.protocol.admin import AlterConfigsRequest, CreateTopicsRequest, DescribeConfigsRequest

from megaflow.bus import Topic
from megaflow.bus.kafka.address import REQUEST_SECONDS
from megaflow.bus.kafka.cluster import Cluster
from megaflow.bus.kafka.failures import check
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import KafkaSettings

SET_ON_THE_TOPIC = 1
SHORTEST_SEGMENT_MS = 600_000


async def ensure(cluster: Cluster, topics: Mapping[str, Topic], settings: KafkaSettings) -> None:
    """`topics` is keyed by full name. It is safe to repeat, and to run in several processes at once."""
    if missing := topics.keys() - (await cluster.layout()).keys():
        await _create(cluster, {name: topics[name] for name in missing}, settings)
        for broker in cluster.brokers():  # each hears of a new topic in its own time
            for name in missing:
                await cluster.leaders(name, broker)

    layout = await cluster.layout()
    for name, topic in topics.items():
        if name not in layout:
            raise errors.UnknownTopicOrPartitionError(name)
        if len(layout[name]) > 1 and not topic.keyed:
            raise BadInput(f"the Kafka topic {name} has {len(layout[name])} partitions: recreate it with one")
        await _correct(cluster, name, topic, copies=len(layout[name][0]))


async def _create(cluster: Cluster, topics: Mapping[str, Topic], settings: KafkaSettings) -> None:
    copies = settings.replication or min(3, len(cluster.brokers()))
    requests: list[tuple[object, ...]] = [
        (name, settings.partitions if topic.keyed else 1, copies, [], list(_config(topic, copies, {}).items()))
        for name, topic in topics.items()
    ]
    controller = (await cluster.metadata([])).controller_id
    reply = await cluster.send(CreateTopicsRequest(requests, REQUEST_SECONDS * 1000, False), controller)
    for name, code, reason in reply.topic_errors:
        if code != errors.TopicAlreadyExistsError.errno:
            check(code, f"{name}: {reason}")


async def _correct(cluster: Cluster, name: str, topic: Topic, copies: int) -> None:
    reply = await cluster.send(DescribeConfigsRequest([(ConfigResourceType.TOPIC, name, None)]))
    [(code, reason, _, _, entries)] = reply.resources
    check(code, f"{name}: {reason}")
    effective = {key: value for key, value, *_ in entries}
    theirs = {key: value for key, value, _, source, *_ in entries if source == SET_ON_THE_TOPIC}

    config = _config(topic, copies, theirs)
    if not config.items() <= effective.items():
        reply = await cluster.send(AlterConfigsRequest([(ConfigResourceType.TOPIC, name, list(config.items()))]))
        [(code, reason, _, _)] = reply.resources
        check(code, f"{name}: {reason}")


def _config(topic: Topic, copies: int, theirs: Mapping[str, str]) -> dict[str, str]:
    """An operator's settings stand, except those that would let Kafka drop work."""
    advised = {"min.insync.replicas": "2"} if copies >= 3 else {}
    required = {"cleanup.policy": "compact" if topic.compacted else "delete"}
    if topic.retention is None:
        required |= {"retention.ms": "-1", "retention.bytes": "-1"}
    else:
        retention = round(topic.retention * 1000)
        # Kafka drops only whole segments, and by default a segment lasts a week.
        advised |= {"retention.ms": str(retention), "segment.ms": str(max(retention, SHORTEST_SEGMENT_MS))}
    return {**advised, **theirs, **required}
