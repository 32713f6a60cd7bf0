"""The part of vLLM's HTTP API that our client uses, over any sampler."""

import asyncio
import hmac
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from megaflow.infra.apis.server import listening
from megaflow.infra.engines.server import bodies
from megaflow.infra.engines.server.pause import Pause
from megaflow.infra.engines.server.sampler import Job, Output, Sampler, SamplerError
from megaflow.infra.templates import Template
from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.models import Prompt

MAX_REQUEST_BYTES = 32 * 2**20


class EngineApi:
    def __init__(self, sampler: Sampler, template: Template, name: str, root: str, key: str | None = None) -> None:
        self.key = key
        self.label = "default"
        self.gate = Pause()
        self._sampler = sampler
        self._template = template
        self._name = name
        self._root = root

    def listen(self, host: str, port: int) -> AbstractAsyncContextManager[int]:
        """Serve, and give the port that was bound."""
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._guard])
        app.add_routes(self._routes())
        return listening(app, host, port, grace=0.1)

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", _succeed),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._complete),
            web.get("/weight_info", self._weight_info),
            web.post("/update_weight_version", self._relabel),
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.post("/collective_rpc", self._reload),
            web.post("/reset_prefix_cache", _succeed),  # No cache outlives its call.
        ]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if self.key and request.path != "/health" and not hmac.compare_digest(given, f"Bearer {self.key}".encode()):
            return _error(401, "Unauthorized")
        try:
            return await handler(request)
        except ValidationError as error:
            return _error(400, explain(error))
        except BadInput as error:
            return _error(400, str(error))
        except SamplerError as error:
            return _error(500, str(error))
        except web.HTTPError as error:
            return _error(error.status, error.text or error.reason)

    async def _metrics(self, _: web.Request) -> web.Response:
        cache = f'vllm:cache_config_info{{block_size="1",num_gpu_blocks="{self._sampler.kv_tokens}"}} 1.0'
        calls = f"vllm:num_requests_running {self.gate.running}\nvllm:num_requests_waiting {self.gate.held}"
        return web.Response(text=f"{cache}\n{calls}\n")

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._name, "object": "model", "root": self._root, "max_model_len": self._sampler.context_tokens}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.Response:
        asked = bodies.ChatBody.model_validate_json(await request.read())
        effort = {"reasoning_effort": asked.reasoning_effort} if asked.reasoning_effort else {}
        prompt = Prompt(messages=asked.messages, tools=asked.tools)
        ids = await asyncio.to_thread(self._template.encode, prompt, effort | asked.chat_template_kwargs)

        output = await self._sample(asked, ids, asked.max_completion_tokens or asked.max_tokens)
        reply = self._template.parse(ids, output.ids, asked.tools if asked.tool_choice == "auto" else [], asked.stop)
        return web.json_response(bodies.chat_answer(asked, ids, output, reply) | {"model": self._name})

    async def _complete(self, request: web.Request) -> web.Response:
        asked = bodies.CompletionBody.model_validate_json(await request.read())
        output = await self._sample(asked, asked.prompt, asked.max_tokens, asked.prompt_logprobs is not None)
        text = self._template.text_of(output.ids, asked.stop)
        return web.json_response(bodies.completion_answer(asked, output, text) | {"model": self._name})

    async def _sample(self, asked: bodies.Options, ids: list[int], most: int | None, scores: bool = False) -> Output:
        if asked.model not in (None, self._name):
            raise web.HTTPNotFound(text=f"The model `{asked.model}` does not exist.")
        if (highest := max([*ids, *asked.logit_bias])) >= self._sampler.vocabulary_size:
            raise BadInput(f"Token id {highest} is out of vocabulary")
        window = max((len(string.encode()) + 1 for string in asked.stop), default=0)

        def is_stopped(sampled: list[int]) -> bool:
            tail = self._template.vocabulary.decode(sampled[-window:]) if window else ""
            return any(string in tail for string in asked.stop)

        room = _room(self._sampler.context_tokens, len(ids), most)
        job = Job(
            ids, room, asked.temperature, asked.top_p, asked.top_k, asked.seed, scores, is_stopped, asked.logit_bias
        )
        async with self.gate.enter():
            return await self._sampler.sample(job)

    async def _weight_info(self, _: web.Request) -> web.Response:
        return web.json_response({"weight_version": self.label})

    async def _relabel(self, request: web.Request) -> web.Response:
        self.label = bodies.Label.model_validate_json(await request.read()).new_version
        return web.json_response({"success": True, "new_version": self.label})

    async def _pause(self, request: web.Request) -> web.Response:
        if request.query.get("mode") != "wait":
            raise BadInput("this engine pauses only with mode=wait")
        await self.gate.pause()
        return web.json_response({"status": "paused"})

    async def _resume(self, _: web.Request) -> web.Response:
        self.gate.resume()
        return web.json_response({"status": "resumed"})

    async def _reload(self, request: web.Request) -> web.Response:
        await self._sampler.load(bodies.Reload.model_validate_json(await request.read()).folder)
        return web.json_response({"results": [None]})


async def _succeed(_: web.Request) -> web.Response:
    return web.json_response({"success": True})


def _room(context: int, given: int, most: int | None) -> int:
    if given + (most or 1) > context:
        raise BadInput(
            f"This model's maximum context length is {context} tokens. However, you requested {most or 1} output "
            f"tokens and your prompt contains {given} input tokens, for a total of {given + (most or 1)} tokens. "
            "Please reduce the length of the input prompt or the number of requested output tokens."
        )
    return most or context - given


def _error(status: int, message: str) -> web.Response:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)
