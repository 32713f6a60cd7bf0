from statistics import fmean, median

import pytest
from pytest import approx

from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings
from megaflow.simulator.inputs import Inputs
from megaflow.simulator.policies import PolicyComparison
from megaflow.simulator.workload import draw

ALIKE = {"rollout_spread": 0, "memory_spread": 0, "image_mb": 0, "open_seconds": 0, "boot_seconds": 0}


def own(cpus=8, memory_mb=32_768, host=(6, 3.2), **fleet):
    types = {"own": {"cpus": cpus, "memory_mb": memory_mb, "price": 1}}
    return Settings(
        fleet={"cloud": "local", "types": types, **fleet},
        host={"cpu_overcommit": host[0], "memory_overcommit": host[1]},
    )


def compare(tasks=96, settings=None, **inputs):
    return PolicyComparison(Inputs(**inputs), settings or Settings(), tasks)


async def test_paper_s_costs_are_met_and_ours_is_a_fifth_with_rollouts_under_a_tenth_longer():
    centralised, paper, ours = await compare(2000).outcomes()

    assert (centralised.cost, paper.cost) == approx((1470, 1005), rel=0.1)
    assert (centralised.minutes, paper.minutes) == approx((110, 100), rel=0.05)
    assert (centralised.startup_minutes, paper.startup_minutes) == approx((13, 6), rel=0.1)
    assert (centralised.instances, paper.instances) == (40, 2000)
    assert ours.cost_per_task <= 0.10
    assert paper.minutes < ours.minutes <= 1.1 * paper.minutes
    assert ours.evictions > 0
    assert ours.failed <= 4
    assert ours.over_limit == 0


def test_rollouts_have_a_long_tail_and_use_on_average_what_the_inputs_say():
    profiles = draw(Inputs(), 4000)
    cpu = [sum(step.cpu_seconds for step in it.steps) for it in profiles]
    seconds = [used / 2 + sum(step.model_seconds for step in it.steps) for used, it in zip(cpu, profiles, strict=True)]

    assert fmean(seconds) == approx(94 * 60, rel=0.02)
    assert max(seconds) > 3 * median(seconds)
    assert sum(cpu) / sum(seconds) == approx(0.6)
    assert fmean(0.7 * it.resting_mb + 0.3 * it.burst_mb for it in profiles) == approx(1966, rel=0.02)


async def test_seed_repeats_a_run():
    first, again, other = [await compare(seed=seed).spot() for seed in (1, 1, 2)]
    assert first == again != other


async def test_busy_tasks_on_too_few_cores_take_as_long_as_their_work_divided_by_the_cores():
    busy = ALIKE | {"used_cpus": 2, "used_memory_mb": 100, "rollout_minutes": 60}
    roomy = await compare(12, own(cpus=24), **busy).megaflow()
    packed = await compare(12, own(cpus=8), **busy).megaflow()

    assert (roomy.instances, packed.instances) == (1, 1)
    assert (roomy.minutes, packed.minutes) == approx((60, 180), abs=0.5)


async def test_task_is_held_to_the_limits_that_it_declares():
    outcome = await compare(1, **ALIKE, declared_cpus=1, declared_memory_mb=2048).megaflow()
    assert outcome.minutes == approx(94 * (0.7 + 0.6), abs=0.5)
    assert outcome.over_limit == 1


async def test_boot_and_idle_time_are_paid_for():
    prompt = await compare(1, own(idle_seconds=0), **ALIKE).megaflow()
    idle = await compare(1, own(idle_seconds=3600), **ALIKE).megaflow()
    slow = await compare(1, own(idle_seconds=0), **ALIKE | {"boot_seconds": 300}).megaflow()

    assert prompt.cost == approx(94 / 60, abs=0.03)
    assert idle.cost - prompt.cost == approx(1, abs=0.02)
    assert slow.startup_minutes > 2.5
    assert slow.cost - prompt.cost == approx(slow.startup_minutes / 60, abs=0.02)


async def test_shared_host_is_paid_for_until_its_longest_rollout_ends():
    even, tailed = [await compare(rollout_spread=spread).megaflow() for spread in (0, 0.6)]
    assert tailed.cost / tailed.minutes > 1.7 * even.cost / even.minutes


async def test_samples_share_one_pull_and_other_images_share_the_link():
    inputs = ALIKE | {"image_mb": 750}
    samples, distinct = [await compare(8, **inputs, rollouts_per_image=count).megaflow() for count in (8, 1)]
    assert (samples.startup_minutes, distinct.startup_minutes) == approx((1, 8), abs=0.2)


async def test_a_host_downloads_less_of_the_next_image_of_a_project():
    inputs = ALIKE | {"image_mb": 750, "next_image_mb": 0, "rollouts_per_image": 1}
    settings = Settings(images={"concurrent_pulls": 1})
    one, each = [await compare(8, settings, **inputs, projects=count).megaflow() for count in (1, 8)]
    assert (one.startup_minutes, each.startup_minutes) == approx((1, 4.5), abs=0.2)


async def test_images_of_waiting_requests_are_fetched_ahead():
    outcome = await compare(10, Settings(concurrency=1), **ALIKE | {"image_mb": 7500}, rollouts_per_image=1).megaflow()
    assert outcome.instances == 1
    assert outcome.startup_minutes < 6, "each pull takes 10 minutes, and only the first five share the link"


async def test_guard_evicts_only_where_real_use_outgrows_the_machine():
    light, heavy = [await compare(used_memory_mb=used).megaflow() for used in (1000, 2600)]
    assert light.evictions == 0
    assert heavy.evictions > 10
    assert heavy.instances > light.instances


async def test_interruptions_take_time_and_money_from_the_spot_discount():
    calm, stormy = [await compare(**ALIKE, interruptions_per_hour=rate).spot() for rate in (0, 1)]
    on_demand = await compare(**ALIKE, interruptions_per_hour=1).megaflow()

    assert calm.cost == approx(0.4 * on_demand.cost, rel=0.02)
    assert calm.interruptions == on_demand.interruptions == stormy.failed == 0
    assert stormy.interruptions > 96
    assert stormy.minutes > 1.15 * calm.minutes
    assert stormy.cost > 1.15 * calm.cost


async def test_small_fleet_takes_the_tasks_in_waves():
    outcome = await compare(12, own(host=(2, 1), max_instances=2, warm_instances=1), **ALIKE).megaflow()
    assert outcome.instances == 2
    assert outcome.run_minutes == approx(2 * 94, abs=2)


async def test_run_that_cannot_end_is_refused():
    with pytest.raises(BadInput, match="no instance type has room"):
        await compare(1, own(memory_mb=4096, host=(1, 1))).megaflow()
    with pytest.raises(BadInput, match="would not end"):
        await compare(1, own(boot_timeout=10), boot_seconds=300).megaflow()
