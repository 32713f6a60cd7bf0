"""`status` prints how each run stands, and which workers are up."""

from typing import Annotated

from rich.table import Table
from typer import Argument, Option

from megaflow.cli.lookup import unknown
from megaflow.cli.terminal import console, one_line, say, say_json
from megaflow.projections.index import RunSummary
from megaflow.projections.monitor import Monitor
from megaflow.projections.quotas import full_queues, held_back
from megaflow.projections.status import Tally, workers
from megaflow.schemas.events import Heartbeat
from megaflow.schemas.machines import UNLIMITED, Size
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import every_log
from megaflow.wiring.monitor import caught_up

COUNTS = ("requested", "waiting", "running", "graded", "failed", "cancelled")


async def status(
    settings: Settings,
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Only this run.")] = None,
    timed: Annotated[bool, Option("--time", help="Say where the time goes. The first call reads every step.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each run.")] = False,
) -> int:
    chosen: list[RunSummary] = []
    names: list[str] = []
    examples: list[str] = []
    are_up: dict[str, Heartbeat] = {}
    rejected = 0
    for log in every_log(settings):
        async with caught_up(settings, log) as monitor:
            names += (here := monitor.index.names())
            if run is None or run in here:
                chosen += await _runs(monitor, run, timed)
            if run in here:
                examples += _examples(monitor, chosen[-1])
            are_up |= await workers(monitor.stream)
            rejected += len(await monitor.folds.dead_letters.unsent())

    if run is not None and not chosen:
        raise unknown(settings, "run", run, names)
    if as_json:
        for it in chosen:
            say_json(it.model_dump_json(include={*Tally.model_fields, *(["seconds"] if timed else [])}))
        return 0

    _print_runs(chosen)
    for line in [*examples, *(_time_of(it) for it in chosen if timed)]:
        say(one_line(line))
    say(f"workers up: {len(are_up)}")
    for worker, beat in are_up.items():
        say("  " + one_line(f"{worker}  {_describe(beat)}" + ("" if beat.state == "up" else f" ({beat.state})")))
    if rejected:
        say(f"dead letters: {rejected} (megaflow dead-letters lists them)")
    return 0


async def _runs(monitor: Monitor, name: str | None, timed: bool) -> list[RunSummary]:
    if timed:
        await monitor.catch_up(timed=True)
    full = await full_queues(monitor)
    runs = [run for run in monitor.index.runs() if name in (run.run, None)]
    for run in runs:
        run.held_back = held_back(monitor, run.run, full)
    return runs


def _examples(monitor: Monitor, run: RunSummary) -> list[str]:
    first = filter(None, (monitor.index.first_failure(run.run, cause) for cause in run.failures))
    return [f"{it.cause}, such as {it.id} ({it.task}): {it.error}" for it in first]


def _time_of(run: RunSummary) -> str:
    whole = sum(run.seconds.values())
    parts = (f"{phase} {seconds:,.1f} s ({seconds / (whole or 1):.0%})" for phase, seconds in run.seconds.items())
    return f"{run.run} time: {', '.join(parts)}"


def _describe(beat: Heartbeat) -> str:
    parts = [", ".join(beat.roles) + (f" on the {beat.mode} instance {beat.instance}" if beat.instance else "")]
    if beat.kind and beat.room:
        parts.append(f"{beat.kind} sandboxes, {beat.capacity - beat.free} open, room for {_room(beat.room)}")
    elif beat.kind:
        parts.append(f"{beat.kind} sandboxes, {beat.free} of {beat.capacity} free")
    if beat.shapes:
        parts.append(f"launches instances with room for {'; '.join(map(_room, beat.shapes))}")
    return ": ".join(parts)


def _room(room: Size) -> str:
    disk = "" if room.disk_mb == UNLIMITED else f", {room.disk_mb} MB of disk"
    return f"{room.millicpus / 1000:g} CPUs, {room.memory_mb} MB of memory{disk}"


def _print_runs(runs: list[RunSummary]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("run", overflow="fold")
    for heading in (*COUNTS, "score", "of graded"):
        table.add_column(heading, justify="right", no_wrap=True)
    for tally in runs:
        scores = ("-" if score is None else f"{score:.3f}" for score in (tally.score, tally.graded_score))
        table.add_row(tally.run, *(str(getattr(tally, count)) for count in COUNTS), *scores)
    console().print(table if runs else "no runs")

    for tally in runs:
        if tally.failures:
            say(one_line(f"{tally.run} failures: {', '.join(f'{n} {cause}' for cause, n in tally.failures.items())}"))
        if tally.paused:
            say(one_line(f"{tally.run} is paused: {tally.paused}"))
        if tally.held_back:
            say(one_line(f"{tally.run} waits: {tally.held_back} (megaflow quota)"))
