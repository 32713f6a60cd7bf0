"""What every view needs: its monitor, its template, and its part of a long list."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jinja2
from aiohttp import web
from markupsafe import Markup

from megaflow.dashboard.filters import FILTERS, text
from megaflow.dashboard.monitors import Log, Logs, Summary
from megaflow.projections.index import SHORTEST_PREFIX, RolloutEntry, RunSummary, near, nearest
from megaflow.projections.monitor import Monitor

LOGS = web.AppKey("logs", Logs)

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: text(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
)
"""Whatever string a template writes is escaped, and has lost its terminal escapes."""
TEMPLATES.filters.update(FILTERS)


@dataclass(frozen=True)
class Paging:
    """The `pager` macro links to the other pages."""

    number: int
    size: int
    total: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    @property
    def last(self) -> int:
        return max(1, -(-self.total // self.size))


def paging(request: web.Request, total: int, size: int) -> Paging:
    """A page past the end is the last, since a live list may shrink."""
    asked = request.query.get("page", "1")
    if not (asked.isascii() and asked.isdecimal() and len(asked) < 10 and int(asked)):
        raise refusal(request, web.HTTPBadRequest, f"The page must be a number from 1, and it is {asked[:100]!r}.")
    return Paging(min(int(asked), Paging(1, size, total).last), size, total)


def choice(request: web.Request, name: str, choices: Collection[str]) -> str:
    """The first, unless the address names another."""
    chosen = request.query.get(name) or next(iter(choices))
    if chosen not in choices:
        known = ", ".join(filter(None, choices))
        raise refusal(request, web.HTTPBadRequest, f"The {name} must be one of {known}, and it is {chosen[:100]!r}.")
    return chosen


def render(request: web.Request, template: str, /, **values: Any) -> web.Response:
    return web.Response(text=_html(request, template, values), content_type="text/html")


def refusal(request: web.Request, kind: type[web.HTTPError], message: str, **links: list[str]) -> web.HTTPError:
    """For a view to raise. `links` may be `runs` and `rollouts`, to offer in its place."""
    values = {"message": message, "status": kind.status_code, "runs": [], "rollouts": [], **links}
    return kind(text=_html(request, "refusal.html", values), content_type="text/html")


async def find_summary(request: web.Request, name: str) -> tuple[Log, Summary]:
    for log, summary in await request.app[LOGS].runs():
        if summary.run.run == name:
            return log, summary
    raise await unknown(request, "run", name)


async def find_run(request: web.Request, name: str) -> tuple[Monitor, RunSummary]:
    log, summary = await find_summary(request, name)
    return await log.monitor(), summary.run


async def find_rollout(request: web.Request, name: str) -> tuple[Monitor, RolloutEntry]:
    """By its id, or the start of it."""
    found = await request.app[LOGS].rollouts(name, 2) if len(name) >= SHORTEST_PREFIX else []
    if len({rollout for _, rollout in found}) == 1:
        monitor = await found[0][0].monitor()
        if entry := monitor.index.rollout(found[0][1]):
            return monitor, entry
    raise await unknown(request, "rollout", name)


async def unknown(request: web.Request, kind: str, name: str) -> web.HTTPError:
    logs, name = request.app[LOGS], name[:200]
    names = [summary.run.run for _, summary in await logs.runs()]
    runs = [*nearest(name, names), *(it for it in names if name.lower() in it.lower())]
    rollouts = nearest(name, near(name, await logs.all_ids())) if "rollout" in kind else []
    message = f"There is no {kind} {name!r} in {logs.place}."
    return refusal(request, web.HTTPNotFound, message, runs=list(dict.fromkeys(runs))[:20], rollouts=rollouts)


def _html(request: web.Request, template: str, values: dict[str, Any]) -> str:
    shared = {"request": request, "logs": request.app[LOGS], "now": time.time()}
    return TEMPLATES.get_template(template).render(shared | values)
