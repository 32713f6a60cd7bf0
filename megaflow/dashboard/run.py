"""One run: how far it is, what it scores, why rollouts fail, and where the time goes."""

import time

from aiohttp import web

from megaflow.dashboard import charts
from megaflow.dashboard.health import RunHealth
from megaflow.dashboard.page import find_summary, render
from megaflow.projections.index import RolloutIndex

STUCK = 8
LATEST = "run = ? AND is_latest AND status"
STOPS = f"""
    SELECT stop_reason, count(*), avg(reward) FROM rollouts WHERE {LATEST} = 'graded' GROUP BY 1 ORDER BY 2 DESC, 1
"""
# Beside max(), SQLite takes the other columns from the row that has the maximum.
FAILURES = f"""
    SELECT cause, count(*), max(ended), id, error FROM rollouts WHERE {LATEST} = 'failed' GROUP BY 1 ORDER BY 2 DESC, 1
"""
PHASES_NOW = f"SELECT phase, count(*) FROM rollouts WHERE {LATEST} = 'running' GROUP BY 1"

routes = web.RouteTableDef()


@routes.get("/runs/{run}")
async def overview(request: web.Request) -> web.Response:
    log, summary = await find_summary(request, name := request.match_info["run"])
    index = (await log.monitor()).index
    condition = RunHealth.of(summary, log.health)
    return render(
        request,
        "run.html",
        run=summary.run,
        condition=condition,
        rewards=charts.rewards(index, name),
        stops=list(index.select(STOPS, name)),
        failures=list(index.select(FAILURES, name)),
        phases_now=dict(index.select(PHASES_NOW, name)),
        stuck=index.entries(f"{LATEST} = 'running' ORDER BY since LIMIT {STUCK}", name),
        throughput=_throughput(index, condition),
    )


def _throughput(index: RolloutIndex, condition: RunHealth) -> charts.Throughput | None:
    run = condition.run
    if run.began is None or run.ended is None:
        return None
    is_moving = condition.left and condition.state != "no workers"
    return charts.throughput(index.throughput(run.run), run.began, time.time() if is_moving else run.ended)
