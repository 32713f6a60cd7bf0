import asyncio
import random
from contextlib import AsyncExitStack

from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor

from megaflow.bus import Topic
from megaflow.bus.kafka import KafkaBus, group
from megaflow.bus.kafka.assignor import MemberAssignment, StickyAssignor, assign_partitions
from megaflow.schemas.settings import KafkaSettings


def test_shares_stay_even_and_a_partition_moves_only_to_a_newcomer_or_from_one_who_left():
    chance = random.Random(0)
    for partitions in (1, 3, 8, 50):
        assignments = assign_partitions(range(partitions), {"first": MemberAssignment()})
        for turn in range(200):
            before = dict(assignments)
            if len(assignments) > 1 and chance.random() < 0.5:
                del assignments[chance.choice(list(assignments))]
            else:
                assignments[f"member-{turn}"] = MemberAssignment()
            assignments = assign_partitions(range(partitions), assignments)

            sizes = [len(it.partitions) for it in assignments.values()]
            assert sorted(n for it in assignments.values() for n in it.partitions) == list(range(partitions))
            assert max(sizes) - min(sizes) <= 1
            for member in assignments.keys() & before.keys():
                old, new = set(before[member].partitions), set(assignments[member].partitions)
                assert old <= new if len(assignments) < len(before) else new <= old


def test_a_member_that_missed_a_round_does_not_take_its_partition_back():
    assigned = assign_partitions(
        [0],
        {"a-woken": MemberAssignment(round=1, partitions=[0]), "b-owner": MemberAssignment(round=2, partitions=[0])},
    )

    assert assigned == {"a-woken": MemberAssignment(round=3), "b-owner": MemberAssignment(round=3, partitions=[0])}


async def test_on_kafka_those_who_stay_keep_their_partitions(kafka_url):
    shares, changed = {}, asyncio.Event()

    async def take_part(name):
        async with bus.join("crew", "spread") as membership:
            async for shares[name] in membership.assignments():
                changed.set()

    async def assigned(names, each):
        while [len(shares.get(it, ())) for it in names] != [each] * len(names):
            changed.clear()
            await changed.wait()
        return [shares[it] for it in names]

    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(KafkaBus(kafka_url, KafkaSettings(partitions=6)))
        await bus.create([Topic("spread", keyed=True)])
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        members = {name: tasks.create_task(take_part(name)) for name in "abc"}
        _, *before = await assigned("abc", 2)

        members["a"].cancel()
        after = await assigned("bc", 3)
        for member in members.values():
            member.cancel()

    assert [old < new for old, new in zip(before, after, strict=True)] == [True, True]


async def test_on_kafka_it_shares_a_group_with_a_worker_that_has_the_default_assignor(kafka_url, monkeypatch):
    """The first to join leads, so each kind assigns once while workers are replaced one by one."""
    shares, changed = {}, asyncio.Event()

    async def take_part(name, assignor):
        monkeypatch.setattr(group, "StickyAssignor", assignor)
        async with bus.join("crew", "spread") as membership:
            async for shares[name] in membership.assignments():
                changed.set()

    async def assigned(*names):
        while sorted(n for it in names for n in shares.get(it, ())) != [*range(6)] or not all(map(shares.get, names)):
            changed.clear()
            await changed.wait()

    async with KafkaBus(kafka_url, KafkaSettings(partitions=6)) as bus, asyncio.TaskGroup() as tasks:
        await bus.create([Topic("spread", keyed=True)])
        first = tasks.create_task(take_part("first", lambda _: RoundRobinPartitionAssignor))
        await assigned("first")
        ours = tasks.create_task(take_part("ours", StickyAssignor))
        await assigned("first", "ours")

        first.cancel()
        await assigned("ours")
        last = tasks.create_task(take_part("last", lambda _: RoundRobinPartitionAssignor))
        await assigned("ours", "last")
        ours.cancel()
        last.cancel()

    assert [len(shares["ours"]), len(shares["last"])] == [3, 3]
