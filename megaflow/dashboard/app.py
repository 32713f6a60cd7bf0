"""The dashboard's routes, and what holds for every answer."""

import asyncio
from pathlib import Path

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from megaflow.dashboard import comparison, deployment, listing, run, runs
from megaflow.dashboard.access import loopback_only, token_only
from megaflow.dashboard.monitors import PATIENCE_SECONDS, Logs
from megaflow.dashboard.page import LOGS, refusal
from megaflow.dashboard.rollout import views as rollout
from megaflow.schemas.errors import MegaFlowError

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}

log = structlog.get_logger()


def application(logs: Logs, token: str | None) -> web.Application:
    app = web.Application(middlewares=[token_only(token) if token else loopback_only, _explained])
    app[LOGS] = logs
    for views in (runs, run, listing, comparison, rollout, deployment):
        app.add_routes(views.routes)
    app.router.add_static("/static", Path(__file__).with_name("static"))
    app.on_response_prepare.append(_add_headers)
    return app


@web.middleware
async def _explained(request: web.Request, handler: Handler) -> web.StreamResponse:
    if isinstance(request.match_info.http_exception, web.HTTPNotFound):
        raise refusal(request, web.HTTPNotFound, "There is no such page.")
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await asyncio.shield(request.app[LOGS].look())
            return await handler(request)
    except (TimeoutError, MegaFlowError) as error:
        reason = str(error) or "the bus or the blob store does not answer"
        raise refusal(request, web.HTTPServiceUnavailable, f"This page cannot be shown now: {reason}.") from None
    except web.HTTPException:
        raise
    except Exception:
        log.exception("could not show a page", path=request.path)  # aiohttp's own log is turned off.
        raise


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
