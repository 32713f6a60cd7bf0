from megaflow.domain.fleet.state import LIST_LAG
from megaflow.schemas import events as e
from megaflow.schemas.machines import Instance, Offer
from tests.consumers.environment.fleet.bench import Bench

OFFER = Offer(instance_type="small", zone="local")


def listed(instance, token="lost", state="running"):
    return Instance(instance, token, OFFER, "persistent", state, created=10, release_at=9000)


def reconcile(bench, instances, after=0):
    heard = {beat.instance for beat in bench.hosts.values()}
    bench.write(bench.state.corrections(instances, heard, bench.now + after))


def test_of_two_leaders_orders_only_the_first_leaders_count_and_only_once():
    bench = Bench(max_instances=300)
    bench.want(1000)
    first = bench.decide().instances
    bench.now += 1
    second = bench.decide().instances
    bench.write([first[0], *second, *first, *first, *second])
    assert list(bench.state.orders) == [token for token, _ in first]
    assert bench.state.count == 250


def test_a_warning_that_comes_before_the_answer_to_its_launch_is_kept():
    bench = Bench()
    bench.want(1)
    bench.write(bench.decide().instances)
    warnings = [(instance, e.InstanceWarned(deadline=2000)) for instance in ("ours", "theirs")]
    bench.write([*warnings, (bench.state.last_token, e.LaunchAnswered(at=1001, instances=["ours"]))])
    assert {instance: it.deadline for instance, it in bench.state.rentals.items()} == {"ours": 2000}
    assert not bench.state.early_warnings


def test_a_stray_instance_is_adopted_and_used_or_else_released():
    bench = Bench()
    reconcile(bench, [listed("one"), listed("two"), listed("off", state="stopped")])
    bench.want(1)
    for _ in range(5):
        bench.turn(50)
    assert list(bench.state.rentals) == ["one"]
    assert not bench.of_type(e.LaunchOrdered)
    assert [(bill.created, bill.price) for bill in bench.of_type(e.InstanceBilled)] == [(10, 0.2)] * 2


def test_the_instances_of_an_open_order_are_left_to_its_answer():
    bench = Bench()
    bench.want(1)
    bench.write(bench.decide().instances)
    reconcile(bench, [listed("one", bench.state.last_token)])
    assert bench.state.count == 1


def test_a_list_that_lags_neither_loses_a_new_instance_nor_revives_a_released_one():
    bench = Bench(idle_seconds=0)
    rollouts = bench.want(1)
    bench.turn()
    (instance,) = bench.rented
    reconcile(bench, [], after=LIST_LAG - 1)
    assert bench.state.rentals[instance].state == "pending"

    bench.finish(rollouts)
    bench.run()
    reconcile(bench, [listed(instance)])
    assert not bench.state.rentals
    reconcile(bench, [listed(instance)], after=LIST_LAG)
    assert list(bench.state.rentals) == [instance]


def test_an_instance_that_the_list_lacks_is_gone_unless_its_host_is_heard():
    bench = Bench()
    bench.want(8)
    bench.run()
    lost, heard = bench.rented
    bench.lose(lost)
    reconcile(bench, [], after=LIST_LAG)
    bench.run()
    assert list(bench.state.rentals) == [heard]


def test_an_instance_that_outlived_a_dead_deployment_is_billed_up_to_its_release_time():
    bench = Bench()
    bench.want(1)
    bench.turn()
    ((_, bill),) = bench.state.bills(bench.rented, bench.settings, bench.now + 10**6)
    assert bill.ended - bill.created == bench.settings.lease_seconds


def test_the_state_does_not_grow_with_what_is_finished():
    bench, sizes = Bench(), []
    for _ in range(30):
        rollouts = bench.want(10, mode="ephemeral")
        bench.run(seconds=30)
        bench.finish(rollouts)
        bench.run(seconds=30)
        sizes.append(len(bench.state.model_dump_json()))
    assert len(bench.of_type(e.InstanceBilled)) == 300
    assert sizes[-1] < 1.2 * sizes[0]
