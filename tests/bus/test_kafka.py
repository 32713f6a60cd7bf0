"""Kafka's own concerns: signing in, outside clients, and brokers that go away."""

import asyncio
import gc
import socket
from contextlib import aclosing

import pytest
from aiokafka import AIOKafkaClient, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.consumer.group_coordinator import GroupCoordinator

from megaflow.bus import Commit, Message, Record, Topic
from megaflow.bus.kafka import KafkaBus
from megaflow.schemas.errors import BadInput, MegaFlowError, Outage
from megaflow.schemas.settings import KafkaSettings
from tests.services.kafka import KafkaCluster

HELLO = [Message("line", "key", b"hello")]


@pytest.fixture(autouse=True)
async def nothing_is_left_open():
    complaints = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: complaints.append(context))
    yield
    gc.collect()
    assert complaints == []
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.fixture
async def bus(kafka_url):
    async with KafkaBus(kafka_url, KafkaSettings()) as bus:
        await bus.create([Topic("line")])
        yield bus


@pytest.fixture
def prefix(kafka_url):
    return kafka_url.rpartition("/")[2]


@pytest.fixture
async def admin(kafka_cluster):
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka_cluster.bootstrap)
    await admin.start()
    yield admin
    await admin.close()


def signing_in(cluster, **changes):
    right = {"ca_file": cluster.ca_file, "username": cluster.username, "password": cluster.password}
    return KafkaSettings(**right | changes)


async def config_of(admin, topic):
    [reply] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    return {name: value for name, value, *_ in reply.resources[0][4]}


async def read_until(batches, offset):
    records = []
    while not records or records[-1].offset < offset:
        records += await anext(batches)
    return records


async def read_all(bus):
    async with aclosing(bus.follow("line", 0, 0)) as batches:
        return await read_until(batches, (await bus.spans("line"))[0].end - 1)


async def eventually(call):
    while True:
        try:
            return await call()
        except Outage:
            await asyncio.sleep(0)


@pytest.mark.parametrize(
    "url",
    [
        "kafka://me:hunter2@host:1",
        "kafka://host:1?password=hunter2",
        "kafka://host",
        "kafka://h:99999",
        "kafka://h:1/a.b",
    ],
)
def test_a_bad_url_is_refused_without_showing_a_secret(url):
    with pytest.raises(BadInput, match="bus URL") as refusal:
        KafkaBus(url, KafkaSettings())
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("setting", ["ca_file", "cert_file", "username"])
def test_a_missing_file_or_password_is_refused_by_name(setting, tmp_path):
    with pytest.raises(BadInput, match=f"kafka.{setting}"):
        KafkaBus("kafka://host:1", KafkaSettings(**{setting: str(tmp_path / "absent")}))


async def test_an_unreachable_bus_is_an_outage_unless_another_server_answers(kafka_cluster):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(Outage, match=f"{server} cannot be reached: Connection refused"):
            await KafkaBus(f"kafka://{server}", KafkaSettings()).__aenter__()
        async with KafkaBus(f"kafka://{server},{kafka_cluster.bootstrap}/unused", KafkaSettings()) as bus:
            assert await bus.topics() == {}


async def test_everything_works_with_scram_over_tls(kafka_cluster, bus, prefix):
    async with KafkaBus(f"{kafka_cluster.secure_url}/{prefix}", signing_in(kafka_cluster)) as secure:
        assert secure.identity == bus.identity
        await secure.publish(HELLO)
        assert await read_all(secure) == [Record("line", 0, 0, "key", b"hello")]
        async with secure.join("crew", "line") as member:
            await member.commit({0: Commit(1)})
    assert await bus.committed("crew", "line") == {0: Commit(1)}


@pytest.mark.parametrize(
    ("port", "changes", "cause"),
    [
        ("secure_url", {"password": "hunter2"}, "refused the user name or password"),
        ("secure_url", {"mechanism": "PLAIN"}, "kafka.mechanism"),
        ("secure_url", {"ca_file": None, "tls": True}, "certificate that is not trusted"),
        ("secure_url", {"ca_file": None}, "may need TLS"),
        ("secure_url", {"username": None, "password": None}, "or SASL"),
        ("url", {}, "check that this port uses TLS"),
        ("url", {"ca_file": None}, "does not use SASL"),
    ],
)
async def test_a_wrong_security_setting_is_named_on_one_line(kafka_cluster, port, changes, cause):
    with pytest.raises(MegaFlowError, match=cause) as refusal:
        await KafkaBus(getattr(kafka_cluster, port), signing_in(kafka_cluster, **changes)).__aenter__()
    assert not any(text in str(refusal.value) for text in ("\n", "hunter2", kafka_cluster.password))


async def test_with_no_prefix_a_topic_has_its_bare_name(kafka_cluster, admin, prefix):
    async with KafkaBus(kafka_cluster.url, KafkaSettings()) as bus:
        await bus.create([Topic(prefix)])
    assert prefix in await admin.list_topics()


async def test_only_topics_that_ask_for_it_expire_or_compact(bus, admin, prefix):
    await bus.create([Topic("brief", retention=60), Topic("latest", compacted=True)])
    configs = [await config_of(admin, f"{prefix}.{name}") for name in ("line", "brief", "latest")]
    assert [(config["retention.ms"], config["cleanup.policy"]) for config in configs] == [
        ("-1", "delete"),
        ("60000", "delete"),
        ("-1", "compact"),
    ]


async def test_a_topic_that_an_outside_client_caused_stops_expiring(kafka_cluster, bus, admin, prefix):
    async with AIOKafkaProducer(bootstrap_servers=kafka_cluster.bootstrap) as outsider:
        await outsider.send_and_wait(f"{prefix}.early", b"request")
    await bus.create([Topic("early")])
    while (await config_of(admin, f"{prefix}.early"))["retention.ms"] != "-1":
        await asyncio.sleep(0.01)


async def test_an_operator_s_other_settings_survive_the_correction(bus, admin, prefix):
    await admin.create_topics([NewTopic(f"{prefix}.tuned", 1, 1, topic_configs={"compression.type": "zstd"})])
    await bus.create([Topic("tuned")])
    while (config := await config_of(admin, f"{prefix}.tuned"))["retention.ms"] != "-1":
        await asyncio.sleep(0.01)
    assert config["compression.type"] == "zstd"


async def test_a_topic_that_cannot_keep_one_order_is_refused(bus, admin, prefix):
    await admin.create_topics([NewTopic(f"{prefix}.wide", 3, 1)])
    with pytest.raises(BadInput, match="has 3 partitions"):
        await bus.create([Topic("wide")])


async def test_more_copies_than_brokers_are_reported_with_the_broker_s_reason(kafka_url):
    async with KafkaBus(kafka_url, KafkaSettings(replication=3), patience=1) as bus:
        with pytest.raises(Outage, match="only 1 broker"):
            await bus.create([Topic("line")])


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_what_outside_clients_write_is_readable(kafka_cluster, bus, prefix, codec):
    async with AIOKafkaProducer(bootstrap_servers=kafka_cluster.bootstrap, compression_type=codec) as outsider:
        await outsider.send(f"{prefix}.line", b"text " * 1000)
        await outsider.send(f"{prefix}.line", None, key=b"\xffkey")
    assert [record[3:] for record in await read_all(bus)] == [("", b"text " * 1000), ("\ufffdkey", b"")]


async def test_a_reader_reaches_the_end_of_transactions_and_skips_the_aborted(kafka_cluster, bus, prefix):
    async with AIOKafkaProducer(bootstrap_servers=kafka_cluster.bootstrap, transactional_id=prefix) as outsider:
        for value, end in [(b"kept", outsider.commit_transaction), (b"dropped", outsider.abort_transaction)]:
            await outsider.begin_transaction()
            await outsider.send_and_wait(f"{prefix}.line", value)
            await end()
    async with aclosing(bus.follow("line", 0, 0)) as batches:
        assert [record.value for record in await read_until(batches, 3) if record.value] == [b"kept"]


async def test_a_commit_waits_for_the_next_join_when_a_rebalance_ends_as_the_member_leaves(bus, prefix, monkeypatch):
    close, rejoining = GroupCoordinator.close, asyncio.Event()

    def fail(_):
        raise errors.UnknownError

    async def close_after_a_rebalance(coordinator):
        monkeypatch.undo()
        member.on_partitions_assigned([TopicPartition(f"{prefix}line", 0)])
        await close(coordinator)
        monkeypatch.setattr(AIOKafkaClient, "bootstrap", announce_bootstrap)

    async def announce_bootstrap(client):
        monkeypatch.undo()
        rejoining.set()
        await client.bootstrap()

    async with bus.join("crew", "line") as member:
        await anext(member.assignments())
        monkeypatch.setattr(GroupCoordinator, "check_errors", fail)
        monkeypatch.setattr(GroupCoordinator, "close", close_after_a_rebalance)
        await rejoining.wait()

        await member.commit({0: Commit(1)})

    assert await bus.committed("crew", "line") == {0: Commit(1)}


@pytest.mark.kafka
async def test_calls_fail_while_the_broker_is_away_and_everything_resumes_after(tmp_path):
    with KafkaCluster(tmp_path) as cluster:
        async with KafkaBus(cluster.url, KafkaSettings(), patience=2) as bus:
            await eventually(lambda: bus.create([Topic("line")]))
            async with bus.join("crew", "line") as member, aclosing(bus.follow("line", 0, 0)) as batches:
                await anext(member.assignments())
                await eventually(lambda: bus.publish(HELLO))
                await anext(batches)
                reading = asyncio.create_task(anext(batches))

                cluster.kill(0)
                calls = [bus.publish(HELLO), bus.publish(HELLO), bus.spans("line"), member.commit({0: Commit(1)})]
                assert {type(outcome) for outcome in await asyncio.gather(*calls, return_exceptions=True)} == {Outage}

                await asyncio.to_thread(cluster.start, 0)
                await eventually(lambda: bus.publish([Message("line", "key", b"again")]))
                assert (await reading)[0].value == b"again"
                await eventually(lambda: member.commit({0: Commit(2)}))
                assert await bus.committed("crew", "line") == {0: Commit(2)}

                cluster.freeze(0)  # and leaving all these blocks must not wait for it
                with pytest.raises(Outage):
                    await bus.publish(HELLO)
