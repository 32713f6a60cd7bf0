"""A model's HTTP server: OpenAI's and Anthropic's APIs for clients, and `/v1/calls` for workers."""

import asyncio
import hmac
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from megaflow.infra.apis import Api, BadRequest, Problem, calls, status_of
from megaflow.infra.apis.anthropic import AnthropicApi
from megaflow.infra.apis.openai import OpenAIApi
from megaflow.infra.apis.wire import parse
from megaflow.infra.engines import ModelError, Models
from megaflow.schemas.errors import BadInput
from megaflow.schemas.models import Answer, Call, Sampling
from megaflow.schemas.rollouts import Cause

MAX_BODY_BYTES = 32 * 2**20
MAX_CALL_BYTES = 64 * 2**20
KEEP_ALIVE_SECONDS = 10.0
BACKLOG = 4096
SHUTDOWN_SECONDS = 1.0
"""Calls that are still open are cut, and their workers go to another replica."""

OPENAI = OpenAIApi()
ANTHROPIC = AnthropicApi()

log = structlog.get_logger()


class Framing(NamedTuple):
    """How a response is written while its answer is not in yet."""

    content_type: str
    keep_alive: bytes
    error: Callable[[Problem], bytes]


def model_app(models: Models, token: str, sampling: Sampling, names: Sequence[str]) -> web.Application:
    app = client_app(models, token, sampling, names)
    app.router.add_post("/v1/calls", _guarded(token, partial(_call, models), calls.write_error))
    return app


def client_app(models: Models, token: str, sampling: Sampling, names: Sequence[str]) -> web.Application:
    if not token:
        raise BadInput("the gateway needs a token")
    guarded = partial(_guarded, token)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", guarded(partial(_chat, models, sampling, OPENAI), OPENAI.error))
    app.router.add_post("/v1/messages", guarded(partial(_chat, models, sampling, ANTHROPIC), ANTHROPIC.error))
    app.router.add_post("/v1/messages/count_tokens", guarded(_count_tokens, ANTHROPIC.error))
    app.router.add_get("/v1/models", guarded(partial(_list_models, names), _either_error))
    app.router.add_get("/health", _health)
    return app


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int, grace: float = SHUTDOWN_SECONDS) -> AsyncIterator[int]:
    """Yields the port, which the system picks if `port` is 0."""
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=grace)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=BACKLOG).start()
        except (OSError, OverflowError, UnicodeError) as error:
            raise BadInput(f"cannot listen on {host}:{port}: {error}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _guarded(token: str, handler: Handler, write_error: Callable[[Problem], bytes]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            if not _has_token(request, token.encode(errors="surrogateescape")):
                raise BadRequest(
                    401, "the gateway's token is wrong or missing: send it as a bearer token or as x-api-key"
                )
            return await handler(request)
        except (BadRequest, ModelError) as problem:
            response = _json(write_error(problem), status_of(problem))
            if isinstance(problem, ModelError) and problem.retry_after:
                response.headers["Retry-After"] = str(math.ceil(problem.retry_after))
            return response

    return handle


def _has_token(request: web.Request, token: bytes) -> bool:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offers = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.encode(errors="surrogateescape"), token) for offer in offers)


async def _chat(models: Models, sampling: Sampling, api: Api, request: web.Request) -> web.StreamResponse:
    ask = api.read(await _body(request, MAX_BODY_BYTES), request.headers)
    call = Call(model=ask.model, prompt=ask.prompt, sampling=sampling, asked=ask.asked)
    if not ask.is_streamed:
        return _json(api.response(ask, (await _answer(models, call)).reply))

    async def stream() -> bytes:
        return b"".join(api.frames(ask, (await _answer(models, call)).reply))

    return await _kept_alive(request, stream(), Framing("text/event-stream", api.keep_alive, api.error_frame))


async def _call(models: Models, request: web.Request) -> web.StreamResponse:
    call = parse(await _body(request, MAX_CALL_BYTES), Call)

    async def answer() -> bytes:
        return to_json(await _answer(models, call))

    return await _kept_alive(request, answer(), Framing("application/json", calls.KEEP_ALIVE, calls.write_error))


async def _count_tokens(request: web.Request) -> web.Response:
    return _json(ANTHROPIC.count_tokens(await _body(request, MAX_BODY_BYTES)))


async def _list_models(names: Sequence[str], request: web.Request) -> web.Response:
    """Both makers use this path, so the list has the fields of both."""
    fields = {
        "object": "model",
        "created": 0,
        "owned_by": "megaflow",
        "type": "model",
        "created_at": "1970-01-01T00:00:00Z",
    }
    models = [{"id": name, "display_name": name, **fields} for name in names]
    return _json(to_json({"object": "list", "data": models, "has_more": False}))


def _either_error(problem: Problem) -> bytes:
    error = {"type": "authentication_error", "message": str(problem), "param": None, "code": "invalid_api_key"}
    return to_json({"type": "error", "error": error})


async def _health(request: web.Request) -> web.Response:
    return _json(b'{"status":"ok"}')


async def _body(request: web.Request, limit: int) -> bytes:
    """Unlike `request.read`, this keeps no copy for as long as the call is open."""
    chunks: list[bytes] = []
    size = 0
    try:
        while max(size, request.content_length or 0) <= limit:
            if not (chunk := await request.content.readany()):
                return b"".join(chunks)
            chunks.append(chunk)
            size += len(chunk)
    except web.RequestPayloadError:
        raise BadRequest(400, "the body is not in the encoding that its headers name") from None
    raise BadRequest(413, f"the request is larger than {limit >> 20} MiB")


async def _answer(models: Models, call: Call) -> Answer:
    try:
        return await models.answer(call)
    except ModelError:
        raise
    except BadInput as error:
        raise ModelError(Cause.MODEL_REJECTED, str(error)) from None
    except Exception as error:
        log.exception("a model call broke the gateway", model=call.model)
        raise ModelError(Cause.MODEL_UNAVAILABLE, f"the gateway failed with {type(error).__name__}") from None


async def _kept_alive(request: web.Request, body: Coroutine[Any, Any, bytes], framing: Framing) -> web.StreamResponse:
    """The headers wait until the first keep-alive is due, so that a quick error keeps its status."""
    headers = {"Content-Type": framing.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    task = asyncio.create_task(body)
    try:
        if await _ends_soon(task):
            return web.Response(body=task.result(), headers=headers)

        response = web.StreamResponse(headers=headers)
        with suppress(ConnectionError):
            await response.prepare(request)
            while not task.done():
                await response.write(framing.keep_alive)
                await _ends_soon(task)
            error = task.exception()
            await response.write_eof(framing.error(error) if isinstance(error, ModelError) else task.result())
        return response
    finally:
        task.cancel()


async def _ends_soon(task: asyncio.Task[bytes]) -> bool:
    await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS)
    return task.done()


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")
