"""`cost` prints what each run, or each rollout of one, has cost."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from megaflow.bus.stream import Stream
from megaflow.cli.lookup import find
from megaflow.cli.money import dollars, whole_cost
from megaflow.cli.terminal import print_table, say, say_json, tell
from megaflow.projections.costs import Cost, CostRecords, read_cost_records
from megaflow.projections.status import workers
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import every_log
from megaflow.wiring.monitor import caught_up

HEADINGS = ("sandbox minutes", "tokens", "instance time", "idle time", "total")


class CostLine(NamedTuple):
    label: str
    facts: dict[str, Any]
    cost: Cost


async def cost(
    settings: Settings,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="This run, with each of its rollouts.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print each line as JSON.")] = False,
) -> int:
    lines: list[CostLine] = []
    notes: list[str] = []
    for log in [(await find(settings, run, runs=True)).log] if run is not None else every_log(settings):
        async with caught_up(settings, log) as monitor:
            runs = {name: monitor.index.ids(name) for name in ([run] if run else monitor.index.names())}
            records = await read_cost_records(monitor.stream)
            lines += _of_rollouts(records, run, runs[run]) if run else _of_runs(records, runs)
            notes += await _what_is_to_come(monitor.stream, records, runs, bool(run))

    if as_json:
        for line in lines:
            say_json(json.dumps(line.facts | line.cost.model_dump()))
    elif lines:
        whole = [] if run or not lines[1:] else [CostLine("(all)", {}, Cost.sum(line.cost for line in lines))]
        print_table(("rollout" if run else "run", *HEADINGS), map(_row, lines + whole))
    else:
        say("no runs")
    for note in [*notes, *_what_has_no_price(lines)]:
        (tell if as_json else say)(note)
    return 0


def _of_runs(records: CostRecords, runs: Mapping[str, Sequence[str]]) -> Iterator[CostLine]:
    costs, unused = records.costs()
    for run, members in runs.items():
        yield _of_run(costs, run, members)
    if pruned := [cost for rollout, cost in costs.items() if records.results[rollout].run not in runs]:
        yield CostLine("(pruned runs)", {"kind": "pruned", "rollouts": len(pruned)}, Cost.sum(pruned))
    if unused:
        facts = {"kind": "unused", "instance_ids": sorted(unused)}
        yield CostLine(f"(unused instances: {len(unused)})", facts, Cost.sum(unused.values()))


def _of_rollouts(records: CostRecords, run: str, members: Sequence[str]) -> Iterator[CostLine]:
    costs = records.costs().rollouts
    for result in (records.results[rollout] for rollout in members if rollout in costs):
        facts = {"kind": "rollout", **result.model_dump(include={"rollout_id", "run", "task", "sample", "retry"})}
        yield CostLine(f"{result.rollout_id} {result.task}", facts, costs[result.rollout_id])
    yield _of_run(costs, run, members)


def _of_run(costs: Mapping[str, Cost], run: str, members: Sequence[str]) -> CostLine:
    """Failures that were tried again are among its members, since they were paid for too."""
    ended = [costs[rollout] for rollout in members if rollout in costs]
    whole = Cost.sum([*ended, Cost(is_final=len(ended) == len(members))])
    return CostLine(run, {"kind": "run", "run": run, "rollouts": len(ended)}, whole)


async def _what_is_to_come(
    stream: Stream, records: CostRecords, runs: Mapping[str, Sequence[str]], only_theirs: bool
) -> list[str]:
    rollouts = {rollout for members in runs.values() for rollout in members}
    instances = {instance for instance, tenants in records.tenants.items() if not rollouts.isdisjoint(tenants)}
    if not only_theirs:
        instances |= {beat.instance for beat in (await workers(stream)).values() if beat.instance}
    billed = instances & records.bills.keys()
    counts = {
        "instances that are still up, so that idle time is not final": len(instances - billed),
        "bills that wait for a rollout to end before they are shared out": sum(
            not records.is_left(it) for it in billed
        ),
        "rollouts that have not ended, and are not counted": len(rollouts - records.results.keys()),
    }
    return [f"{what}: {count}" for what, count in counts.items() if count]


def _what_has_no_price(lines: list[CostLine]) -> Iterator[str]:
    costs = [line.cost for line in lines]
    if any(it.tokens is None for it in costs):
        yield "a model's price is unknown: give the gateways [models.NAME.prices]"
    if any(it.instances is None or (it.idle is None and it.is_final) for it in costs):
        yield "a host's price is unknown: give it [host] price, or its type a price under [fleet.types]"


def _row(line: CostLine) -> tuple[str, ...]:
    cost = line.cost
    minutes = "unknown" if cost.sandbox_seconds is None else f"{cost.sandbox_seconds / 60:,.1f}"
    idle = "not final" if cost.idle is None and not cost.is_final else dollars(cost.idle)
    return line.label, minutes, dollars(cost.tokens), dollars(cost.instances), idle, whole_cost(cost)
