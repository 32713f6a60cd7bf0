"""One rollout, and its events."""

import asyncio
import json
import time
from typing import Any

from aiohttp import web

from megaflow.dashboard import filters
from megaflow.dashboard.page import LOGS, find_rollout, paging, refusal, render
from megaflow.dashboard.rollout import records
from megaflow.dashboard.rollout.causes import ADVICE, STOPS, UNKNOWN
from megaflow.dashboard.rollout.conversation import Cut, ShownText
from megaflow.dashboard.rollout.diff import diff_of
from megaflow.dashboard.rollout.reader import RolloutReader, RolloutView, fetch, read
from megaflow.dashboard.rollout.related import related_to
from megaflow.dashboard.rollout.timeline_chart import lanes
from megaflow.domain.rollout.spending import spent_by
from megaflow.projections.costs import own_cost
from megaflow.projections.index import RolloutEntry
from megaflow.projections.monitor import Monitor
from megaflow.projections.timeline import Segment, unix_time

STEPS_A_PAGE = 100
EVENTS_A_PAGE = 100
LOG_LINES = 80

routes = web.RouteTableDef()


@routes.get("/rollouts/{id}")
async def rollout(request: web.Request) -> web.Response:
    monitor, entry, reading = await _find(request)
    account, result = reading.account, monitor.index.result(entry.id)
    spent = result.spent if result else spent_by(account.rollout) if account else None
    return render(
        request,
        "rollout.html",
        entry=entry,
        result=result,
        reading=reading,
        account=account,
        cost=own_cost(spent),
        advice=ADVICE.get(entry.cause or "", UNKNOWN),
        stop=STOPS.get(entry.stop_reason or ""),
        waiting=_waiting(monitor, entry) if entry.status == "waiting" else None,
        lanes=lanes(_until_now(entry, reading)),
        related=await related_to(
            request.app[LOGS], monitor, entry, account.rollout.request.origin if account else None
        ),
        unix_time=unix_time,
        **await _conversation(request, monitor, reading, account) if account else {},
    )


@routes.get("/rollouts/{id}/text/{name}")
async def whole_text(request: web.Request) -> web.Response:
    """The name only chooses among what the rollout's events hold or name."""
    monitor, entry, reading = await _find(request)
    account, name = reading.account, request.match_info["name"]
    if account and name in account.texts:
        whole = account.texts[name].whole
    elif account and name in account.blobs:
        if isinstance(found := await fetch(monitor.blobs, account.blobs[name]), str):
            raise refusal(request, web.HTTPNotFound, found, rollouts=[entry.id])
        whole = found.decode(errors="replace")
    else:
        raise refusal(request, web.HTTPNotFound, f"The rollout has no text {name[:100]!r}.", rollouts=[entry.id])
    return web.Response(text=await asyncio.to_thread(filters.text, whole), content_type="text/plain")


@routes.get("/rollouts/{id}/events")
async def events(request: web.Request) -> web.Response:
    _, entry, reading = await _find(request)
    page = paging(request, len(reading.deliveries), EVENTS_A_PAGE)
    rows = [records.row(it) for it in reading.deliveries[page.offset : page.offset + page.size]]
    values = {"entry": entry, "reading": reading, "page": page, "rows": rows, "unix_time": unix_time}
    return render(request, "rollout_events.html", **values)


@routes.get("/rollouts/{id}/events.jsonl")
async def download(request: web.Request) -> web.Response:
    _, entry, reading = await _find(request)
    lines = (json.dumps(records.whole(it)) + "\n" for it in list(reading.deliveries))
    headers = {"Content-Disposition": f'attachment; filename="{entry.id}.jsonl"'}
    return web.Response(text=await asyncio.to_thread("".join, lines), content_type="application/jsonl", headers=headers)


async def _find(request: web.Request) -> tuple[Monitor, RolloutEntry, RolloutReader]:
    monitor, entry = await find_rollout(request, request.match_info["id"])
    return monitor, entry, await read(monitor, entry)


async def _conversation(
    request: web.Request, monitor: Monitor, reading: RolloutReader, account: RolloutView
) -> dict[str, Any]:
    steps = sum(message.source == "agent" for message in account.messages)
    page = paging(request, steps, STEPS_A_PAGE)
    last = float("inf") if page.number == page.last else page.offset + page.size
    return {
        "page": page,
        "messages": [it for it in account.messages if page.offset < it.step <= last],
        "blobs": {
            name: await reading.digest(monitor.blobs, stored, diff_of if name == "patch" else _ends_of)
            for name, stored in account.blobs.items()
        },
    }


def _ends_of(log: bytes) -> Cut:
    return ShownText("", log.decode(errors="replace")).cut(LOG_LINES)


def _waiting(monitor: Monitor, entry: RolloutEntry) -> dict[str, Any]:
    sql = "SELECT count(*) FROM rollouts WHERE queue = ? AND status = 'waiting' AND request_offset < ?"
    ((ahead,),) = monitor.index.select(sql, entry.queue, entry.request_offset)
    run = monitor.index.run(entry.run)
    return {"ahead": ahead, "paused": run and run.paused}


def _until_now(entry: RolloutEntry, reading: RolloutReader) -> list[Segment]:
    has_ended = entry.status not in ("waiting", "running") or (reading.history and reading.history.rollout.ending)
    if has_ended or entry.since is None:
        return reading.segments
    return [*reading.segments, Segment(entry.phase, entry.since, max(entry.since, time.time()))]
