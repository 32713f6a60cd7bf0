"""Who may see the pages: whoever has the token, or without one, whoever calls this machine by a loopback name."""

import hashlib
import hmac
import ipaddress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from megaflow.dashboard.page import TEMPLATES

COOKIE = "megaflow-dashboard"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@web.middleware
async def loopback_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A foreign site may point its own name at 127.0.0.1, and its scripts could then read the pages."""
    host = request.headers.get("Host", "")
    if not is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
        raise web.HTTPForbidden(text="Without MEGAFLOW_DASHBOARD_TOKEN, the dashboard answers only as localhost.\n")
    return await handler(request)


def token_only(token: str) -> Middleware:
    # A cookie goes to every port of a host, so it holds a digest, which opens nothing else that has this token.
    cookie = hmac.new(token.encode(), COOKIE.encode(), hashlib.sha256).hexdigest()
    name = f"{COOKIE}-{cookie[:6]}"

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        has_bearer = scheme.lower() == "bearer" and _same(bearer, token)
        if has_bearer or _same(request.cookies.get(name, ""), cookie) or request.path.startswith("/static/"):
            return await handler(request)

        is_signing_in = request.method == "POST"
        if is_signing_in and _same(str((await request.post()).get("token", "")), token):
            back = web.HTTPSeeOther("/" + request.rel_url.raw_path_qs.lstrip("/\\"))
            back.set_cookie(name, cookie, httponly=True, samesite="Lax")
            raise back
        page = TEMPLATES.get_template("token.html").render(was_wrong=is_signing_in)
        raise web.HTTPUnauthorized(text=page, content_type="text/html", headers={"WWW-Authenticate": "Bearer"})

    return guard


def _same(offer: str, secret: str) -> bool:
    return hmac.compare_digest(offer.strip().encode(errors="replace"), secret.encode())
