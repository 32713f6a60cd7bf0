import random
from collections import Counter

import pytest

from megaflow.domain.fleet.state import FleetState
from megaflow.schemas import events as e
from tests.consumers.environment.fleet.bench import LARGE, SMALL, Bench


def serving(number, mode="persistent", **settings):
    bench = Bench(**settings)
    rollouts = bench.want(number, mode=mode)
    bench.run()
    assert not bench.ledger.usage.unplaced
    return bench, rollouts


def test_a_burst_is_packed_and_ordered_once_in_batches():
    bench = Bench(max_instances=1000)
    bench.want(1001)
    bench.write(bench.decide().instances)
    assert not bench.decide().instances
    for _ in range(3):
        bench.turn()
    assert [order.amount for order in bench.of_type(e.LaunchOrdered)] == [100, 100, 51]


def test_idle_instances_wait_and_then_go_down_to_zero_and_come_back():
    bench, rollouts = serving(8, idle_seconds=120)
    bench.finish(rollouts)
    bench.run(11, seconds=10)
    assert len(bench.rented) == 2
    bench.run(4, seconds=10)
    assert not bench.rented
    endings = [data.type for subject, data in bench.written if subject == "i-8"]
    assert endings == ["instance.joined", "instance.retired", "instance.billed", "instance.forgotten"]
    bench.want(1)
    bench.run()
    assert len(bench.rented) == 1


def test_warm_instances_are_launched_and_kept_with_no_demand():
    bench = Bench(warm_instances=2)
    bench.run()
    assert len(bench.rented) == 2
    rollouts = bench.want(20)
    bench.run()
    assert len(bench.rented) == 5
    bench.finish(rollouts)
    bench.run(seconds=100)
    assert len(bench.rented) == 2
    assert sum(order.amount for order in bench.of_type(e.LaunchOrdered)) == 5


def test_room_on_a_fixed_machine_is_used_before_any_is_rented():
    bench = Bench()
    bench.hosts["own"] = e.Heartbeat(kind="docker", capacity=6)
    bench.want(10)
    bench.turn()
    assert bench.types() == ["small"]


def test_a_sandbox_goes_to_a_type_that_fits_and_one_that_fits_none_launches_nothing():
    bench = Bench()
    bench.want(1, size=64)
    bench.want(1, size=8)
    bench.want(9)
    bench.run()
    assert bench.types() == ["large", "small"]
    assert len(bench.ledger.usage.unplaced) == 1


def test_a_kind_of_sandbox_that_instances_do_not_have_stops_causing_launches():
    bench = Bench()
    bench.want(1, kind="local")
    bench.run(20, seconds=60)
    assert (len(bench.of_type(e.LaunchOrdered)), bench.rented) == (1, {})


@pytest.mark.parametrize("mode", ["persistent", "ephemeral"])
def test_a_grader_that_is_not_placed_yet_launches_nothing(mode):
    bench, rollouts = serving(4, mode)
    before = dict(bench.rented)
    for rollout in rollouts:
        bench.want_next(rollout)
    for _ in range(5):
        bench.turn(100)
    assert bench.rented == before
    assert not bench.ledger.retired


def test_an_ephemeral_rollout_gets_the_cheapest_instance_which_is_destroyed_after_it():
    bench, rollouts = serving(3, "ephemeral", types={"large": LARGE, "small": SMALL})
    assert bench.types() == ["small"] * 3
    used = bench.ledger.slots[rollouts[0]].instance
    bench.finish(rollouts[:1])
    bench.want(1, mode="ephemeral")
    bench.run()
    assert len(bench.rented) == 3
    assert used not in bench.rented


def test_an_ephemeral_instance_that_is_no_longer_wanted_goes_unused():
    bench = Bench()
    rollouts = bench.want(2, mode="ephemeral")
    bench.turn()
    bench.finish(rollouts)
    bench.run(seconds=10)
    assert (len(bench.of_type(e.InstanceBilled)), bench.rented) == (2, {})


def test_an_ephemeral_instance_makes_way_for_its_own_larger_grader():
    bench, (rollout,) = serving(1, "ephemeral", max_instances=1)
    bench.want_next(rollout, size=8)
    bench.run()
    assert (bench.types(), bench.ledger.usage.unplaced) == (["large"], {})


@pytest.mark.parametrize("other", [{"mode": "ephemeral"}, {"size": 8}])
def test_at_the_maximum_an_idle_instance_makes_way_at_once(other):
    bench = Bench(max_instances=2, warm_instances=2)
    bench.run()
    bench.want(1, **other)
    bench.run()
    assert not bench.ledger.usage.unplaced
    assert (len(bench.rented), len(bench.of_type(e.InstanceBilled))) == (2, 1)


def test_at_the_maximum_small_sandboxes_do_not_starve_a_large_one():
    bench, _ = serving(8, max_instances=2)
    (large,) = bench.want(1, size=8)
    for _ in range(12):
        bench.finish([it for it, slot in bench.ledger.slots.items() if slot.host and it != large][:1])
        bench.want(1)
        bench.run(2)
    assert bench.ledger.slots[large].host
    assert bench.types() == ["large", "small"]


def test_a_lowered_maximum_is_reached_while_work_keeps_coming_and_no_sandbox_is_lost():
    bench, _ = serving(12)
    bench.settings = bench.settings.model_copy(update={"max_instances": 1})
    bench.take_over()
    for _ in range(16):
        bench.finish([it for it, slot in bench.ledger.slots.items() if slot.host][:1])
        bench.want(1)
        bench.run(2)
        assert bench.ledger.usage.occupied.keys() <= bench.rented.keys()
    assert list(bench.ledger.usage.occupied.values()) == [4]
    assert len(bench.rented) == 1


def test_a_shortage_moves_to_the_next_zone_then_type_then_on_demand_and_later_back():
    types = {"first": SMALL | {"spot_price": 0.05}, "second": SMALL | {"spot_price": 0.06}}
    bench = Bench(types=types, zones=["a", "b"])
    spots = [(name, zone, True) for name in types for zone in "ab"]
    bench.stock = dict.fromkeys(spots, 0) | {spots[0]: 1}
    bench.want(12)
    bench.run(8)
    bench.turn(300)
    bench.want(1)
    bench.turn()
    tried = [(*dict(order.offer).values(), order.amount) for order in bench.of_type(e.LaunchOrdered)]
    assert tried == [(*spots[0], 3), *((*it, 2) for it in spots[1:]), ("first", "a", False, 2), (*spots[0], 1)]


def test_when_everything_is_out_of_stock_it_is_tried_twice_a_minute():
    bench = Bench(types={"small": SMALL})
    bench.stock["small", "local", False] = 0
    bench.want(1)
    bench.run(120)
    assert len(bench.of_type(e.LaunchOrdered)) == 4


def test_a_spot_warning_drains_the_host_and_launches_its_replacement_at_once():
    bench, rollouts = serving(4)
    (warned,) = bench.rented
    bench.write([(warned, e.InstanceWarned(deadline=bench.now + 301))])
    bench.turn()
    assert warned in bench.ledger.retired
    assert len(bench.rented) == 2
    bench.run(26, seconds=10)
    assert bench.drains == [(f"host-{warned}", e.Drain(seconds=270))]
    assert len(bench.rented) == 2

    for rollout in rollouts:
        bench.want_next(rollout)
    bench.run()
    assert (len(bench.rented), warned in bench.rented, bench.ledger.usage.unplaced) == (1, False, {})
    assert len(bench.of_type(e.LaunchOrdered)) == 2


def test_an_instance_that_gets_a_sandbox_before_its_retirement_is_written_stays():
    bench = Bench(idle_seconds=0)
    first = bench.want(1)
    bench.run()
    bench.finish(first)
    late = bench.decide().slots
    assert late
    bench.want(1)
    bench.place()
    bench.write(late)
    assert not bench.turn().releases


def test_a_new_process_launches_nothing_for_hosts_that_it_has_not_heard_yet():
    bench = Bench()
    bench.hosts["own"] = e.Heartbeat(kind="docker", capacity=4)
    bench.want(8)
    bench.turn()
    bench.boot()
    bench.turn()
    hosts, bench.hosts, bench.uptime = bench.hosts, {}, 0
    bench.take_over()
    bench.turn(2)
    bench.hosts["own"] = hosts["own"]
    bench.turn(2)
    bench.turn(10)
    assert len(bench.rented) == 1
    bench.turn(10)
    assert len(bench.rented) == 2


def test_an_outage_of_the_bus_counts_against_no_instance():
    bench = Bench()
    bench.want(4)
    bench.turn()
    bench.turn()
    bench.now += 1500
    bench.turn()
    assert [data.type for _, data in bench.written[8:]] == ["launch.ordered", "launch.answered"]


def test_instances_that_never_boot_are_tried_one_at_a_time_and_ever_more_rarely():
    bench = Bench(boot_timeout=60)
    bench.want(200)
    for _ in range(6 * 360):
        bench.turn(10)
    first, *probes = bench.of_type(e.LaunchOrdered)
    assert (first.amount, {probe.amount for probe in probes}) == (50, {1})
    assert 5 < len(probes) < 12
    assert {probe.offer.instance_type for probe in probes} == {"small", "large"}

    bench.take_over()
    bench.run()
    assert not bench.ledger.usage.unplaced


def test_one_bad_machine_among_good_ones_is_replaced_with_no_pause():
    bench = Bench(boot_timeout=60)
    bench.want(12)
    bench.turn()
    bad, *good = bench.rented
    bench.boot(good)
    for _ in range(63):
        bench.turn()
    assert (len(bench.rented), bad in bench.rented) == (3, False)


def test_a_host_whose_engine_never_answers_is_given_up():
    bench = Bench(boot_timeout=60)
    bench.want(1)
    bench.turn()
    bench.boot()
    bench.hosts = {host: beat.model_copy(update={"state": "sick"}) for host, beat in bench.hosts.items()}
    for _ in range(10):
        bench.turn(10)
    assert (len(bench.of_type(e.LaunchOrdered)), bench.rented) == (1, {})


def test_word_that_an_instance_stopped_counts_only_once_its_host_is_quiet():
    bench, _ = serving(1)
    (instance,) = bench.rented
    bench.write([(instance, e.InstanceChanged(state="stopped"))])
    bench.run()
    assert instance in bench.rented
    bench.hosts.clear()
    bench.turn()
    assert bench.turn().releases == [instance]


def test_leases_are_extended_together_and_half_way_through():
    bench, _ = serving(4)
    bench.turn(100)
    bench.want(4)
    for _ in range(120):
        bench.run(1, seconds=60)
        assert all(rental.release_at - bench.now > 1700 for rental in bench.state.rentals.values())
    assert [len(it.instances) for it in bench.of_type(e.LeasesExtended)] == [2, 2, 2]


def test_ten_thousand_ephemeral_rollouts_make_a_hundred_orders():
    bench = Bench(max_instances=10_000)
    bench.want(10_000, mode="ephemeral")
    bench.run(2)
    assert Counter(order.amount for order in bench.of_type(e.LaunchOrdered)) == {100: 100}
    assert not bench.ledger.usage.unplaced


def disturb(bench, chance, stale):
    placed = [rollout for rollout, slot in bench.ledger.slots.items() if slot.host]
    instance = chance.choice(list(bench.rented) or [""])
    match chance.randrange(12):
        case 0 | 1:
            bench.want(chance.randint(1, 9), chance.choice([1, 2, 8]), mode=chance.choice(["persistent", "ephemeral"]))
        case 2 | 3:
            bench.finish(chance.sample(placed, len(placed) // 2))
        case 4 if placed:
            bench.want_next(chance.choice(placed), chance.choice([1, 8]))
        case 5:
            bench.write([(instance, e.InstanceWarned(deadline=bench.now + 60))])
        case 6:
            bench.lose(instance)
            bench.write([(instance, e.InstanceChanged(state=chance.choice(["gone", "stopped", "running"])))])
        case 7:
            bench.state = FleetState.model_validate_json(bench.state.model_dump_json())
            bench.take_over()
        case 8:
            stale.append(bench.decide())
        case 9 if stale:
            late = chance.choice(stale)
            bench.write(late.instances + late.slots)
        case 10:
            bench.stock[chance.choice(["small", "large"]), "local", False] = chance.randint(0, 2)


@pytest.mark.parametrize("seed", range(60))
def test_whatever_happens_the_maximum_holds_all_work_is_served_and_nothing_is_left(seed):
    chance, stale = random.Random(seed), []
    bench = Bench(max_instances=chance.randint(1, 8), warm_instances=seed % 2, boot_timeout=100)
    for _ in range(150):
        disturb(bench, chance, stale)
        bench.turn(chance.choice([1, 1, 5, 40]))
        bench.boot([instance for instance in bench.rented if chance.random() < 0.3])
        bench.place()
        assert len(bench.rented) <= bench.settings.max_instances

    bench.stock.clear()
    for _ in range(len(bench.ledger.slots) + 60):
        bench.run(4, seconds=20)
        bench.finish([rollout for rollout, slot in bench.ledger.slots.items() if slot.host])
    assert not bench.ledger.slots
    assert bench.state.rentals.keys() == bench.rented.keys()
    assert len(bench.rented) == bench.settings.warm_instances
    assert not (bench.ledger.retired or bench.ledger.tenants)

    launched = [instance for answer in bench.of_type(e.LaunchAnswered) for instance in answer.instances]
    billed = [subject for subject, data in bench.written if isinstance(data, e.InstanceBilled)]
    assert sorted(launched) == sorted([*billed, *bench.rented])
