"""A run's rollouts, as a list and as a grid of tasks and samples."""

from aiohttp import web

from megaflow.dashboard.page import choice, find_run, paging, render
from megaflow.projections.scores import PASS
from megaflow.projections.timeline import PHASES
from megaflow.schemas.rollouts import StopReason

ROLLOUTS_A_PAGE = 100
TASKS_A_PAGE = 120
SAMPLES_SHOWN = 32

STATUSES = {
    "": "",
    **{status: f"AND status = '{status}'" for status in ("waiting", "running", "graded", "failed", "cancelled")},
    "passed": f"AND reward >= {PASS}",
    "not passed": f"AND reward < {PASS}",
}
FILTERS = {
    "cause": "AND cause = ?",
    "stop_reason": "AND stop_reason = ?",
    "phase": "AND status = 'running' AND phase = ?",
    "task": "AND task = ?",
    "containing": "AND instr(lower(task), lower(?))",
}
ORDERS = {
    "requested": "place",
    "last ended": "ended DESC, place",
    "longest": "ifnull(ended, (julianday() - 2440587.5) * 86400) - started DESC, place",
    "most steps": "steps DESC, place",
    "costliest": "cost DESC, place",
}
# Without `is_latest` here, SQLite lists all tasks from its index alone.
TASK_NAMES = f"SELECT task FROM rollouts WHERE run = ? {FILTERS['containing']} GROUP BY task "
TASKS = {
    "all": "",
    "mixed rewards": "HAVING min(reward) FILTER (WHERE is_latest) < max(reward) FILTER (WHERE is_latest)",
    "never passed": f"HAVING max(reward) FILTER (WHERE is_latest) < {PASS}",
    "always passed": f"HAVING min(reward) FILTER (WHERE is_latest) >= {PASS}",
    "with failures": "HAVING total(is_latest AND status = 'failed')",
}
OF_TASK = "FROM rollouts INDEXED BY by_task WHERE run = ? AND task = ? AND is_latest"
MEAN = f"SELECT count(*), avg(reward) {OF_TASK}"
CELLS = f'SELECT id, sample, status, reward, cause {OF_TASK} ORDER BY "group", sample LIMIT {SAMPLES_SHOWN}'

routes = web.RouteTableDef()


@routes.get("/runs/{run}/rollouts")
async def rollouts(request: web.Request) -> web.Response:
    monitor, run = await find_run(request, request.match_info["run"])
    status, order = STATUSES[choice(request, "status", STATUSES)], ORDERS[choice(request, "order", ORDERS)]
    given = {clause: value for name, clause in FILTERS.items() if (value := request.query.get(name))}
    chosen, values = f"FROM rollouts WHERE run = ? AND is_latest {status} {' '.join(given)}", (run.run, *given.values())

    ((total,),) = monitor.index.select(f"SELECT count(*) {chosen}", *values)
    page = paging(request, total, ROLLOUTS_A_PAGE)
    numbers = f"SELECT number {chosen} ORDER BY {order} LIMIT {page.size} OFFSET {page.offset}"
    entries = monitor.index.entries(f"number IN ({numbers}) ORDER BY {order}", *values)
    choices = {"status": STATUSES, "cause": run.failures, "stop_reason": list(StopReason), "phase": PHASES}
    return render(request, "listing.html", run=run, page=page, entries=entries, choices=choices, orders=ORDERS)


@routes.get("/runs/{run}/grid")
async def grid(request: web.Request) -> web.Response:
    monitor, run = await find_run(request, request.match_info["run"])
    index, chosen = monitor.index, TASK_NAMES + TASKS[choice(request, "tasks", TASKS)]
    tasks = [task for (task,) in index.select(chosen, run.run, request.query.get("containing", ""))]
    page = paging(request, len(tasks), TASKS_A_PAGE)
    rows = [
        (task, *next(index.select(MEAN, run.run, task)), list(index.select(CELLS, run.run, task)))
        for task in tasks[page.offset : page.offset + page.size]
    ]
    return render(request, "grid.html", run=run, page=page, rows=rows, kinds=TASKS, passing=PASS)
