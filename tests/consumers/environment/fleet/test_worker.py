"""Real fleet workers, schedulers, agent workers and hosts, on a virtual clock and a bus that repeats and drops."""

import asyncio
import functools
import random
from itertools import count, pairwise

import pytest
from structlog.testing import capture_logs

from megaflow.bus.stream import STANDING_TOPICS, Stream
from megaflow.consumers.environment.fleet.worker import Fleet
from megaflow.infra.clouds import OutOfStock, Throttled
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.envelope import Envelope
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.machines import Instance
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import Deployment
from megaflow.wiring.workers import assemble
from tests.builders import request, task
from tests.consumers.environment.fleet.bench import HOST, SMALL
from tests.simulation.clock import VirtualLoop
from tests.simulation.network import Link, Log
from tests.simulation.outside import Model, Runtime

BOOT_SECONDS = 5


def now():
    return asyncio.get_running_loop().time()


def virtually(test):
    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(**arguments))

    return run


class Cloud:
    def __init__(self, site):
        self.site = site
        self.rented, self.answers, self.figures = {}, {}, []
        self.calls, self.peak = [], 0
        self.faults = {"launch": [], "release": [], "extend": []}
        """What the next calls raise. An `Outage` comes after the call took effect."""
        self.is_silent = False
        self._ids = count()

    def _call(self, name):
        self.calls.append((name, now()))
        fault = self.faults[name].pop(0) if self.faults[name] else None
        if fault and not isinstance(fault, Outage):
            raise fault
        return fault

    def times(self, name):
        return [at for called, at in self.calls if called == name]

    async def launch(self, order):
        assert order.token in {it.token for it in self.site.written(topics.INSTANCES, e.LaunchOrdered)}
        fault = self._call("launch")
        if order.token not in self.answers:
            self.answers[order.token] = order, [self._create(order) for _ in range(order.amount)]
        assert self.answers[order.token][0] == order
        if self.is_silent:
            await asyncio.Event().wait()
        if fault:
            raise fault
        return self.answers[order.token][1]

    def _create(self, order):
        instance = f"i-{next(self._ids)}"
        self.rented[instance] = Instance(
            instance, order.token, order.offer, order.mode, "running", now(), order.release_at
        )
        self.peak = max(self.peak, len(self.rented))
        self.site.boot(instance, order.mode)
        return instance

    async def instances(self):
        return [it for it in self.rented.values() if it.created < now() - 10]

    async def extend(self, instances, release_at):
        self._call("extend")
        self.rented |= {it: self.rented[it]._replace(release_at=release_at) for it in instances if it in self.rented}

    async def release(self, instances):
        self._call("release")
        for instance in instances:
            self.destroy(instance)

    def destroy(self, instance):
        if self.rented.pop(instance, None):
            self.site.kill(instance)

    async def report(self, figures):
        self.figures.append(figures)


class Site:
    def __init__(self, seed=0, sandbox=None, **fleet):
        random.seed(seed)
        self.log, self.cloud = Log(random.Random(seed)), Cloud(self)
        fleet = {"cloud": "local", "types": {"small": SMALL}, "idle_seconds": 10, "reconcile_seconds": 20} | fleet
        self.settings = Settings(concurrency=8, host=HOST, fleet=fleet, sandbox=sandbox)
        self.links, self.tasks, self.submitted = {}, {}, 0

    async def __aenter__(self):
        link = Link(self.log)
        await link.create(STANDING_TOPICS)
        self.client = Stream(link, link, "/client")
        self.start("main", ["scheduler", "agent"])
        self.start("fleet", ["fleet"])
        return self

    async def __aexit__(self, *_):
        for name in list(self.tasks):
            self.kill(name)

    def start(self, name, roles, settings=None, delay=0):
        link = self.links[name] = Link(self.log)

        async def live():
            await asyncio.sleep(delay)
            stream = Stream(link, link, name)
            parts = Runtime(link) if "host" in roles else None, Model(link) if "agent" in roles else None
            crew = await assemble(Deployment(stream, link, f"on-{name}"), settings or self.settings, roles, *parts)
            if "fleet" in roles:
                crew.fleet = Fleet(stream, link, crew.roster, self.cloud, self.settings, now)
                crew.jobs.append(crew.fleet.run)
            await crew.run()

        self.tasks[name] = asyncio.create_task(live())

    def boot(self, instance, mode):
        host = HOST.model_copy(update={**SMALL, "disk_mb": 102_400, "instance": instance, "mode": mode})
        self.start(instance, ["host"], self.settings.model_copy(update={"host": host}), BOOT_SECONDS)

    def kill(self, name):
        self.links[name].kill()
        self.tasks.pop(name).cancel()

    async def submit(self, number, mode="persistent", **environment):
        for _ in range(number):
            self.submitted += 1
            named = task(f"task-{self.submitted}", environment={"variables": {"KIND": "right"}, **environment})
            wanted = request(task=named.model_copy(update={"instruction": "right"}), mode=mode)
            await self.client.post(topics.requests("default"), wanted.rollout_id, wanted)

    def events(self, topic, kind):
        records = (it for partition in self.log.records[topic] for it in partition if kind.type.encode() in it.value)
        events = (Envelope.parse(record.value).open() for record in records)
        return [event for event in events if isinstance(event.data, kind)]

    def written(self, topic, kind):
        return [event.data for event in self.events(topic, kind)]

    def subjects(self, topic, kind):
        return {event.subject for event in self.events(topic, kind)}

    async def until(self, condition):
        async with asyncio.timeout(900):
            while not condition():
                for running in self.tasks.values():
                    assert not running.done(), running.result()
                await asyncio.sleep(0.5)

    async def finish(self):
        """Every rollout earns its reward, and every instance is released, billed and forgotten."""
        await self.until(lambda: len(self.subjects(topics.RESULTS, e.TrajectoryStored)) == self.submitted)
        assert {result.reward for result in self.written(topics.RESULTS, e.TrajectoryStored)} == {1}
        await self.until(lambda: not self.cloud.rented)
        launched = {instance for _, instances in self.cloud.answers.values() for instance in instances}
        await self.until(lambda: self.subjects(topics.SLOTS, e.InstanceForgotten) == launched)
        assert self.subjects(topics.INSTANCES, e.InstanceBilled) == launched
        return len(launched)


@pytest.mark.parametrize(("mode", "instances"), [("persistent", 2), ("ephemeral", 12)])
@virtually
async def test_a_burst_scales_up_from_zero_and_back(mode, instances):
    async with Site() as site:
        await site.submit(12, mode)
        assert await site.finish() == instances


@virtually
async def test_a_spot_warning_moves_its_sandboxes_before_the_deadline():
    async with Site() as site:
        site.log.is_flaky = False  # A command that is repeated after its sandbox's close is answered with a loss too.
        await site.submit(16)
        await site.until(lambda: site.written(topics.ROLLOUTS, e.EnvReady))
        warned, deadline = site.written(topics.ROLLOUTS, e.EnvPlaced)[0].instance, now() + 2
        await site.client.post(topics.INSTANCES, warned, e.InstanceWarned(deadline=deadline))
        assert await site.finish() == 3
        assert site.subjects(topics.HOSTS, e.Drain) == {f"on-{warned}"}
        assert {loss.cause for loss in site.written(topics.ROLLOUTS, e.EnvLost)} == {"host_stopped"}


@virtually
async def test_an_instance_that_vanishes_with_no_event_is_replaced_and_billed():
    async with Site() as site:
        await site.submit(4)
        await site.until(lambda: site.written(topics.ROLLOUTS, e.EnvReady))
        site.cloud.destroy("i-0")
        assert await site.finish() == 2


@virtually
async def test_throttling_and_lost_answers_are_waited_out_ever_longer_and_double_nothing():
    async with Site() as site:
        site.cloud.faults["launch"] = [Throttled("slow down")] * 4 + [Outage("no answer")] * 2
        site.cloud.faults["release"] = [Throttled("slow down"), BadInput("not allowed")]
        await site.submit(4)
        assert await site.finish() == 1
        waits = [later - earlier for earlier, later in pairwise(site.cloud.times("launch"))]
        assert (len(waits), waits) == (6, sorted(waits))
        assert waits[-1] > 10


@virtually
async def test_no_stock_moves_to_the_next_zone_at_once():
    async with Site(zones=["a", "b"]) as site:
        site.cloud.faults["launch"] = [OutOfStock("none left")]
        await site.submit(4)
        await site.finish()
        assert {bill.offer.zone for bill in site.written(topics.INSTANCES, e.InstanceBilled)} == {"b"}
        first, second = site.cloud.times("launch")
        assert second - first < 10


@virtually
async def test_a_refused_launch_is_logged_and_tried_again_slowly():
    with capture_logs() as logs:
        async with Site() as site:
            site.cloud.faults["launch"] = [BadInput("no such image")]
            await site.submit(4)
            await site.finish()
            first, second = site.cloud.times("launch")
    assert second - first >= 120
    assert [line["cause"] for line in logs if line["log_level"] == "error"] == ["no such image"]


@virtually
async def test_leases_are_kept_ahead_and_figures_are_reported():
    async with Site(warm_instances=1, lease_seconds=100) as site:
        site.cloud.faults["extend"] = [Throttled("slow down")]
        while now() < 200:
            await asyncio.sleep(1)
            assert all(instance.release_at > now() + 40 for instance in site.cloud.rented.values())
        assert len(site.cloud.times("extend")) == 4
        assert [(it["instances"], it["dollars_per_hour"]) for it in site.cloud.figures] == [(1, 0.2)] * 3


@virtually
async def test_a_new_leader_repeats_an_unanswered_order():
    async with Site() as site:
        site.cloud.is_silent = True
        await site.submit(4)
        await site.until(lambda: site.cloud.rented)
        site.kill("fleet")
        site.cloud.is_silent = False
        site.start("next", ["fleet"])
        assert await site.finish() == 1
        assert len(site.cloud.times("launch")) == 2


@virtually
async def test_a_new_leader_needs_none_of_the_log_below_the_commit():
    async with Site(warm_instances=1) as site:
        await site.until(lambda: site.written(topics.INSTANCES, e.InstanceJoined))
        await asyncio.sleep(30)
        site.kill("fleet")
        (records,) = site.log.records[topics.INSTANCES]
        assert site.log.commits[topics.FLEETS][0].offset == len(records)
        records[:] = [record._replace(key="", value=b"") for record in records]
        site.start("next", ["fleet"])
        await asyncio.sleep(60)
        assert not any(record.value for record in records)
        assert list(site.cloud.rented) == ["i-0"]


@pytest.mark.parametrize("more", [0, 12])
@virtually
async def test_a_leader_that_pruning_overtakes_loads_the_ledger_again(more):
    async with Site() as site:
        site.log.is_flaky = False
        await site.submit(4)
        await site.until(lambda: site.written(topics.ROLLOUTS, e.EnvReady))
        site.links["fleet"].freeze()
        await site.until(lambda: len(site.subjects(topics.SLOTS, e.SlotFreed)) == 4)
        await asyncio.sleep(30)
        site.log.starts[topics.SLOTS, 0] = site.log.commits[topics.SCHEDULERS][0].offset
        await site.submit(more)
        site.links["fleet"].thaw()
        assert await site.finish() == (2 if more else 1)


@pytest.mark.parametrize(("sandbox", "launches"), [("local", 1), (None, 1)])
@virtually
async def test_a_kind_of_sandbox_that_instances_lack_fails_its_rollout_though_a_leader_stands_by(sandbox, launches):
    async with Site(sandbox=sandbox) as site:
        site.start("rival", ["fleet"])
        await site.submit(1, image="needs-docker")
        await site.until(lambda: site.written(topics.RESULTS, e.TrajectoryStored))
        assert {it.cause for it in site.written(topics.ROLLOUTS, e.RolloutFailed)} == {"no_host"}
        assert (len(site.cloud.answers), site.cloud.rented) == (launches, {})


@virtually
async def test_a_bus_that_stalls_for_longer_than_a_boot_may_take_costs_no_instance():
    async with Site(warm_instances=2, boot_timeout=30) as site:
        await site.until(lambda: site.cloud.rented)
        await asyncio.sleep(BOOT_SECONDS - 2)
        site.log.stalled_until = now() + 45
        await asyncio.sleep(100)
        assert [name for name, _ in site.cloud.calls] == ["launch"]


@pytest.mark.parametrize("seed", range(6))
@virtually
async def test_leaders_that_freeze_and_wake_keep_to_the_maximum_and_leak_nothing(seed):
    async with Site(seed, max_instances=3) as site:
        site.start("rival", ["fleet"])
        for _ in range(4):
            chance = site.log.chance
            await site.submit(3, chance.choice(["persistent", "ephemeral"]))
            await asyncio.sleep(chance.uniform(0, 3))
            (frozen := site.links[chance.choice(["fleet", "rival"])]).freeze()
            await asyncio.sleep(chance.uniform(5, 15))
            frozen.thaw()
        await site.finish()
        assert site.cloud.peak <= 3


@virtually
async def test_an_order_that_outlived_its_release_time_is_replaced_and_not_repeated():
    async with Site(lease_seconds=60) as site:
        site.cloud.faults["launch"] = [Throttled("slow down")] * 7
        await site.submit(1)
        assert await site.finish() == 1
        (bill,) = site.written(topics.INSTANCES, e.InstanceBilled)
        assert bill.created > 60
