"""Sharing instances' bills out among the rollouts that used them."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megaflow.projections.costs import Cost, CostRecords
from megaflow.schemas import events as e
from megaflow.schemas.machines import Offer
from megaflow.schemas.rollouts import Result, Spent, Stay, total


def bill(dollars):
    offer = Offer(instance_type="small", zone="a")
    return e.InstanceBilled(offer=offer, mode="persistent", created=0, ended=3600, price=dollars)


def result(tokens=0, own=0, **shares):
    instances = {instance: Stay(seconds=60, cost=cost) for instance, cost in shares.items()}
    hosts = total([own, *shares.values()])
    spent = Spent(token_cost=tokens, sandbox_seconds=60, sandbox_cost=hosts, instances=instances)
    return Result.model_construct(spent=spent)


def figures(cost):
    return cost.tokens, cost.instances, cost.idle, cost.total, cost.is_final


def test_idle_time_goes_to_rollouts_by_their_shares_and_an_unused_instance_stands_alone():
    results = {"a": result(tokens=5, x=1), "b": result(own=2, x=3)}

    rollouts, unused = CostRecords(results, {"x": bill(8), "y": bill(7)}, {}).costs()

    assert figures(rollouts["a"]) == (5, 1, 1, 7, True)
    assert figures(rollouts["b"]) == (0, 5, 3, 8, True)
    assert {instance: cost.idle for instance, cost in unused.items()} == {"y": 7}


@given(
    st.lists(st.dictionaries(st.sampled_from("xyz"), st.floats(0, 10)), max_size=6),
    st.fixed_dictionaries(dict.fromkeys("xyz", st.floats(0, 20))),
)
@example([{"z": 6e-8 + 4e-10}], {"x": 0, "y": 0, "z": 1})
def test_the_lines_add_up_to_the_bills_even_if_sandboxes_outlasted_their_instance(shares, dollars):
    results = {str(number): result(**it) for number, it in enumerate(shares)}

    rollouts, unused = CostRecords(results, {instance: bill(it) for instance, it in dollars.items()}, {}).costs()

    lines = [*rollouts.values(), *unused.values()]
    assert Cost.sum(lines).total == pytest.approx(sum(dollars.values()), abs=1e-6)
    assert all(line.idle >= 0 and line.instances >= 0 for line in lines)


def test_idle_time_waits_for_the_bill_and_for_every_rollout_that_used_the_instance():
    results = {"a": result(up=1), "b": result(lost=1)}
    tenants = {"lost": {"b", "running"}, "also lost": {"running"}}

    rollouts, unused = CostRecords(results, {"lost": bill(8), "also lost": bill(8)}, tenants).costs()

    assert figures(rollouts["a"]) == figures(rollouts["b"]) == (0, 1, None, None, False)
    assert (rollouts["a"].known, unused) == (1, {})


def test_an_unknown_price_leaves_its_part_and_the_total_unknown():
    results = {"a": result(tokens=None, own=2), "b": result(x=1), "old": Result.model_construct(spent=None)}

    rollouts, unused = CostRecords(results, {"x": bill(None), "y": bill(None)}, {}).costs()

    assert figures(rollouts["a"]) == (None, 2, 0, None, True)
    assert figures(rollouts["b"]) == (0, 1, None, None, True)
    assert (rollouts["old"].total, unused["y"].total, Cost.sum(rollouts.values()).known) == (None, None, 3)
