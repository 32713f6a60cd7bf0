"""What runs cost, against the bills of instances."""

import asyncio

import pytest

from megaflow.bus import Commit
from megaflow.schemas.settings import Settings
from megaflow.schemas.topics import FLEETS, INSTANCES, requests
from megaflow.wiring.deployment import connect
from tests.builders import request, write_task
from tests.end_to_end.test_fleet import megaflow, set_fleet  # noqa: F401
from tests.end_to_end.test_quotas import Gate, subjects, use_priced_model
from tests.projections.test_costs import bill
from tests.services.cli import wait_until


def on_the_bus(commands, job):
    async def connected():
        async with connect(Settings(home=commands.home, bus=commands.settings.get("bus"))) as deployment:
            return await job(deployment.stream)

    return asyncio.run(connected())


async def has_fleet_committed_all(stream):
    commit = (await stream.bus.committed(FLEETS, INSTANCES)).get(0, Commit(0))
    return commit.offset == (await stream.spans(INSTANCES))[0].end


def test_runs_add_up_to_the_fleets_bills_and_pruning_one_changes_no_other(megaflow, model, tmp_path):  # noqa: F811
    task = write_task(tmp_path / "answer")
    use_priced_model(megaflow, model)
    gate = model.script = Gate()
    set_fleet(megaflow, idle=1)
    for role in ("scheduler", "agent", "fleet"):
        megaflow.worker("worker", role)
    follower = megaflow.start("events", "--follow", "--json")
    megaflow("submit", task, "--agent", "oracle", "--name", "old", model=None)
    (first_instance,) = wait_until(lambda: subjects(follower, "instance.billed"))

    megaflow("submit", task, "--name", "kept")
    wait_until(lambda: model.requests)
    megaflow("submit", task, "--agent", "oracle", "--name", "beside", "--queue", "other", model=None)
    wait_until(lambda: len(subjects(follower, "trajectory.stored")) == 2)
    early = megaflow("cost", "beside", "--json")
    assert [(it["idle"], it["total"], it["is_final"]) for it in early.lines] == [(None, None, False)] * 2
    assert "instances that are still up, so that idle time is not final: 1" in early.err

    gate.is_open = True
    wait_until(lambda: len(subjects(follower, "instance.billed")) == 2 < len(subjects(follower, "rollout.closed")))
    bills = {it["subject"]: it["data"] for it in reversed(follower.lines) if it["type"] == "instance.billed"}
    runs = {it["run"]: it for it in megaflow("cost", "--json").lines}
    billed = sum(it["price"] * (it["ended"] - it["created"]) / 3600 for it in bills.values())
    assert sum(it["instances"] + it["idle"] for it in runs.values()) == pytest.approx(billed, abs=1e-8)
    assert [(it["tokens"], it["instances"] > 0, it["idle"] > 0) for it in runs.values()] == [
        (tokens, True, True) for tokens in (0, 1, 0)
    ]

    wait_until(lambda: on_the_bus(megaflow, has_fleet_committed_all))
    assert megaflow("prune", "old", "beside").returncode == 0
    kept, pruned = megaflow("cost", "--json").lines[:2]
    assert (kept, pruned["kind"]) == (runs["kept"], "pruned")
    assert {it["subject"] for it in megaflow.events("instance.billed")} == bills.keys() - {first_instance}


def test_a_result_that_is_announced_again_costs_nothing_more(megaflow, model):  # noqa: F811
    use_priced_model(megaflow, model)
    megaflow.worker("up")
    follower = megaflow.start("events", "--follow", "--json")

    def charges():
        return [it["data"]["cost"] for it in follower.lines if it["type"] == "slot.freed"]

    on_the_bus(megaflow, lambda stream: stream.post(requests("default"), "run", request()))
    wait_until(charges)
    on_the_bus(megaflow, lambda stream: stream.post(requests("default"), "run", request()))

    assert wait_until(lambda: charges()[1:] and charges()) == [1, 0]
    assert [it["tokens"] for it in megaflow("cost", "--json").lines] == [1]


def test_unused_instances_have_a_line_and_are_pruned_only_once_the_fleet_has_read_them(on_each_bus, tmp_path):
    commands, task = on_each_bus, write_task(tmp_path / "answer")
    commands.worker("up")
    follower = commands.start("events", "--follow", "--json")
    commands("submit", task, "--agent", "nop", "--name", "done")
    wait_until(lambda: subjects(follower, "slot.freed"))

    async def send_bills(stream):
        for instance, dollars in (("i-1", 2), ("i-1", 9), ("i-2", 3), ("i-3", None)):
            await stream.post(INSTANCES, instance, bill(dollars))

    on_the_bus(commands, send_bills)
    _, run, unused, _, *notes = (" ".join(line.split()) for line in commands("cost").out.splitlines())
    assert run.endswith("$0.0000 unknown $0.0000 unknown")
    assert unused == "(unused instances: 3) 0.0 $0.0000 $0.0000 unknown at least $5.0000"
    assert notes == ["a host's price is unknown: give it [host] price, or its type a price under [fleet.types]"]

    assert commands("prune", "done").out == "pruned done\n"
    assert len(commands.events("instance.billed")) == 4
