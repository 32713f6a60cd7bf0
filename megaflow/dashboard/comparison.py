"""Two runs side by side, task by task."""

from typing import NamedTuple

import numpy as np
from aiohttp import web

from megaflow.dashboard.page import LOGS, Paging, find_run, paging, render
from megaflow.projections.scores import TaskCounts, compare, counts

TASKS_A_PAGE = 50

routes = web.RouteTableDef()


class Side(NamedTuple):
    mean: float
    passed: int
    requested: int


@routes.get("/compare")
async def side_by_side(request: web.Request) -> web.Response:
    names = [summary.run.run for _, summary in await request.app[LOGS].runs()]
    asked = [request.query.get("run"), request.query.get("other")]
    found = [await find_run(request, name) for name in asked if name]
    if len(found) < 2:
        return render(request, "comparison.html", names=names, runs=[])

    first, second = (counts(monitor.index, run.run) for monitor, run in found)
    page, tasks = _shared_tasks(request, first, second)
    runs, paired = [run for _, run in found], compare(first, second)
    return render(request, "comparison.html", names=names, runs=runs, paired=paired, page=page, tasks=tasks)


def _shared_tasks(
    request: web.Request, first: TaskCounts, second: TaskCounts
) -> tuple[Paging, list[tuple[str, Side, Side]]]:
    """The largest changes come first."""
    places = {task: place for place, task in enumerate(second.tasks)}
    pairs = np.array([(at, places[task]) for at, task in enumerate(first.tasks) if task in places], dtype=int)
    ours, theirs = pairs.reshape(-1, 2).T
    changes = (second.reward / second.requested)[theirs] - (first.reward / first.requested)[ours]
    page = paging(request, len(pairs), TASKS_A_PAGE)
    shown = np.argsort(-np.abs(changes), kind="stable")[page.offset :][: page.size]
    return page, [(first.tasks[ours[at]], _side(first, ours[at]), _side(second, theirs[at])) for at in shown]


def _side(run: TaskCounts, at: int) -> Side:
    return Side(float(run.reward[at] / run.requested[at]), int(run.passed[at]), int(run.requested[at]))
