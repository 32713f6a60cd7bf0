"""Assembling the Model Service."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib import import_module

from megaflow.bus.stream import Stream
from megaflow.consumers.model.gateway import Connect, Gateway
from megaflow.consumers.model.weight_updates import Updates
from megaflow.consumers.roster import Roster
from megaflow.infra.blobs import Blobs
from megaflow.infra.engines import Engine, Models
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Endpoint, EngineKind, Settings

ENGINES: dict[EngineKind, str] = {
    "openai": "openai.OpenAIEngine",
    "responses": "responses.ResponsesEngine",
    "anthropic": "anthropic.AnthropicEngine",
    "vllm": "vllm.VllmEngine",
    "sglang": "sglang.SglangEngine",
    "transformers": "vllm.TransformersEngine",
}
KEEP_ALIVE = 4.0
"""Under the 5 s after which vLLM and SGLang close an idle connection, or a call could be sent into a closing one."""


@asynccontextmanager
async def open_gateway(settings: Settings, stream: Stream, roster: Roster) -> AsyncIterator[tuple[Gateway, Updates]]:
    def gateways() -> int:
        return len({roster.worker, *(name for name, beat in roster.present().items() if "gateway" in beat.roles)})

    def remote(url: str) -> AbstractAsyncContextManager[Blobs]:
        from megaflow.infra.blobs.s3 import S3Blobs

        return S3Blobs(url, settings.s3, create=False)

    async with open_engines() as connect:
        gateway = Gateway(stream, settings, connect, gateways)
        folder = settings.weights_dir or settings.home / "weights"
        yield gateway, Updates(stream, gateway, folder, remote, settings.model_timeout)


@asynccontextmanager
async def open_engines() -> AsyncIterator[Connect]:
    import aiohttp

    from megaflow.infra.engines.http_client import HttpClient

    def connect(endpoint: Endpoint, url: str, model: str) -> Engine:
        module, name = ENGINES[endpoint.engine].split(".")
        kind: Callable[[HttpClient, str], Engine] = getattr(import_module(f"megaflow.infra.engines.{module}"), name)
        return kind(HttpClient(session, url, endpoint.api_key.get_secret_value() if endpoint.api_key else ""), model)

    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE)
    timeout = aiohttp.ClientTimeout(sock_connect=10)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield connect


def open_remote_gateway(settings: Settings) -> AbstractAsyncContextManager[Models]:
    from megaflow.infra.engines.remote import RemoteGateway

    if not (settings.gateway_url and settings.gateway_token):
        raise BadInput("gateway_url needs the gateway's token: set MEGAFLOW_GATEWAY_TOKEN")
    return RemoteGateway(settings.gateway_url.split(","), settings.gateway_token.get_secret_value())
