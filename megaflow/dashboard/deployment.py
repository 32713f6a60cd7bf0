"""Queues, hosts, models and dead letters."""

import asyncio
import shlex
from collections import Counter
from typing import Any, NamedTuple

from aiohttp import web

from megaflow.dashboard.page import LOGS, paging, render
from megaflow.dashboard.rollout.history import version
from megaflow.projections.index import QueueLoad
from megaflow.projections.monitor import Monitor
from megaflow.projections.quotas import full_queues, standing
from megaflow.projections.status import workers
from megaflow.projections.timeline import unix_time
from megaflow.schemas import topics
from megaflow.schemas.machines import Size

LOGS_SHOWN = 10
HOSTS_A_PAGE = 100
LETTERS_A_PAGE = 50
GROUPS = {topics.SLOTS: topics.SCHEDULERS, topics.ROLLOUTS: topics.AGENTS, topics.INSTANCES: topics.FLEETS}

routes = web.RouteTableDef()


class RunLocation(NamedTuple):
    run: str | None
    """Given for a log that is one run's own."""
    monitor: Monitor
    has_no_workers: bool


class Lag(NamedTuple):
    topic: str
    group: str
    kept: int
    partitions: dict[int, int]
    """How many records of each are past the group's commit."""


@routes.get("/queues")
async def queues(request: web.Request) -> web.Response:
    places, left_out = await _places(request)
    sections = []
    for run, monitor, has_no_workers in places:
        now, full = await standing(monitor), await full_queues(monitor)
        sections.append((run, has_no_workers, now, monitor.index.queues(), full, await _lags(monitor)))
    return render(request, "deployment_queues.html", sections=sections, left_out=left_out, idle=QueueLoad(0, 0, None))


@routes.get("/hosts")
async def hosts(request: web.Request) -> web.Response:
    """What is unhealthy comes first."""
    rows: list[dict[str, Any]] = []
    instances: list[dict[str, Any]] = []
    ordered = unplaced = 0
    for run, monitor, _ in (await _places(request))[0]:
        beats, fleet = await workers(monitor.stream), await monitor.folds.fleet()
        ledger = await monitor.folds.ledger()
        rows += [{"id": it, "beat": beat, "run": run, "used": ledger.used_on(it)} for it, beat in beats.items()]
        instances += [
            {"id": it, "rental": rental, "sandboxes": ledger.usage.occupied[it], "is_retired": it in ledger.retired}
            for it, rental in fleet.rentals.items()
        ]
        ordered, unplaced = ordered + fleet.count - len(fleet.rentals), unplaced + len(ledger.usage.unplaced)

    rows.sort(key=lambda it: (it["beat"].state == "up", bool(it["beat"].kind), it["id"]))
    instances.sort(key=lambda it: (not (it["rental"].has_failed or it["rental"].deadline), it["rental"].has_joined))
    sized = [it for it in rows if it["beat"].room]
    return render(
        request,
        "deployment_hosts.html",
        rows=rows,
        page=paging(request, max(len(rows), len(instances)), HOSTS_A_PAGE),
        roles=Counter(role for it in rows for role in it["beat"].roles),
        room=Size.sum(it["beat"].room for it in sized),
        used=Size.sum(it["used"] for it in sized),
        instances=instances,
        ordered=ordered,
        unplaced=unplaced,
    )


@routes.get("/models")
async def models(request: web.Request) -> web.Response:
    places, left_out = await _places(request)
    sections = []
    for run, monitor, _ in places:
        gateways = {it: beat for it, beat in (await workers(monitor.stream)).items() if beat.engines is not None}
        if (weights := await monitor.folds.models()) or gateways:
            sections.append((run, dict(sorted(gateways.items())), weights))
    values = {"sections": sections, "left_out": left_out, "version": version, "unix_time": unix_time}
    return render(request, "deployment_models.html", **values)


@routes.get("/dead-letters")
async def dead_letters(request: web.Request) -> web.Response:
    logs = request.app[LOGS]
    chosen = [it for it in logs.readable if it.health.dead_letters or it.health.workers]
    monitors = await asyncio.gather(*(it.monitor() for it in chosen))
    letters = [
        (unix_time(fold.time_of(letter_id)), letter_id, letter)
        for fold in [monitor.folds.dead_letters for monitor in monitors]
        for letter_id, letter in reversed((await fold.unsent()).items())
    ]
    letters.sort(key=lambda it: -(it[0] or 0))
    page = paging(request, len(letters), LETTERS_A_PAGE)
    where = f"{'--bus' if logs.place.startswith('kafka://') else '--home'} {shlex.quote(logs.place)}"
    values = {"page": page, "letters": letters[page.offset : page.offset + page.size], "where": where}
    return render(request, "deployment_letters.html", **values, quote=shlex.quote)


async def _places(request: web.Request) -> tuple[list[RunLocation], int]:
    """The logs that matter now, and how many others there are. A finished run's own log has nothing going on."""
    logs = request.app[LOGS]
    unfinished = {log for log, (run, _) in await logs.runs() if run.waiting or run.running}
    readable = logs.readable
    owners = {log: log.path.parent.name for log in readable if log.path and str(log.path.parent) != logs.place}
    with_workers = [log for log in readable if log.health.workers]
    others = [log for log in readable if log not in owners] + [log for log in readable if log in unfinished]
    chosen = list(dict.fromkeys([*with_workers, *others[:LOGS_SHOWN], *readable[:1]]))
    monitors = await asyncio.gather(*(log.monitor() for log in chosen))
    places = [
        RunLocation(owners.get(log), it, log.health.workers == 0) for log, it in zip(chosen, monitors, strict=True)
    ]
    return places, len(readable) - len(places)


async def _lags(monitor: Monitor) -> list[Lag]:
    lags = []
    for topic, group in GROUPS.items():
        commits, spans = await monitor.stream.bus.committed(group, topic), await monitor.stream.spans(topic)
        places = {partition: commit.offset for partition, commit in commits.items()}
        behind = {partition: end - max(start, places.get(partition, 0)) for partition, (start, end) in spans.items()}
        lags.append(Lag(topic, group, sum(end - start for start, end in spans.values()), behind))
    return lags
