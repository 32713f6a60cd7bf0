"""All runs, and the search for one run or rollout."""

from aiohttp import web

from megaflow.dashboard.health import RunHealth
from megaflow.dashboard.page import LOGS, paging, render, unknown
from megaflow.projections.index import SHORTEST_PREFIX

RUNS_A_PAGE = 50
ORDER = ("paused", "held back", "running", "waiting")
"""These come before the rest, which are in order of age."""

routes = web.RouteTableDef()


@routes.get("/")
async def all_runs(request: web.Request) -> web.Response:
    logs = request.app[LOGS]
    conditions = [RunHealth.of(summary, log.health) for log, summary in await logs.runs()]
    conditions.sort(key=lambda it: ORDER.index(it.state) if it.state in ORDER else len(ORDER))
    workers = [log.health.workers for log in logs.all]
    return render(
        request,
        "runs.html",
        conditions=conditions,
        page=paging(request, len(conditions), RUNS_A_PAGE),
        minutes=[minute for it in conditions for minute in it.minutes],
        workers=sum(filter(None, workers)) or (None if None in workers else 0),
        dead_letters=sum(log.health.dead_letters for log in logs.all),
    )


@routes.get("/search")
async def search(request: web.Request) -> web.Response:
    logs, asked = request.app[LOGS], request.query.get("q", "").strip()
    names = {summary.run.run for _, summary in await logs.runs()}
    runs = {asked} & names or {name for name in names if asked.lower() in name.lower()}
    rollouts = await logs.rollouts(asked, 2) if len(asked) >= SHORTEST_PREFIX and asked not in names else []
    places = {f"/runs/{name}" for name in runs} | {f"/rollouts/{rollout}" for _, rollout in rollouts}
    if len(places) == 1:
        raise web.HTTPSeeOther(places.pop())
    raise await unknown(request, "run or rollout", asked)
