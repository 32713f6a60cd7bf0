"""verl's token-in `generate`, served as the part of vLLM's API that a gateway needs in token-in mode."""

import asyncio
import hmac
import time
from bisect import bisect_left
from collections import OrderedDict
from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid4

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field, ValidationError

from megaflow.infra.templates import Template
from megaflow.schemas.errors import explain
from megaflow.training.verl.config import VerlPolicy
from megaflow.training.verl.pauses import Pauses

MAX_BODY_BYTES = 64 * 2**20
REMEMBERED = 200_000
"""Calls, which is all those of 2,000 rollouts of 100 steps."""


class GenerateRequest(BaseModel):
    prompt: list[int] = Field(min_length=1)
    max_tokens: int = Field(ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    stop: list[str] | None = None

    user: str = ""
    """The start of verl that asked for the rollout."""
    routed_experts_prompt_start: int = -1
    """The place of the last token that an earlier call sampled, which is all that tells whose call this is."""


class VerlConversation(NamedTuple):
    request_id: str
    """verl sends the calls that share it to one engine."""
    limit: int
    """The length at which it fills verl's response."""
    global_steps: frozenset[int] = frozenset()


class VerlEngine:
    def __init__(self, servers: Any, policy: VerlPolicy, model: str, key: str) -> None:
        """`servers` is verl's `LLMServerClient`."""
        self.start = uuid4().hex
        self._servers = servers
        self._policy = policy
        self._model = model
        self._key = key
        self._conversations: OrderedDict[int, VerlConversation] = OrderedDict()
        self._pauses = Pauses()

    def app(self) -> web.Application:
        """It has no control routes, so a gateway leaves the weights to verl."""
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/server_info", self._describe)
        app.router.add_post("/v1/completions", self._complete)
        return app

    def conversation(self, ids: list[int]) -> VerlConversation | None:
        """The latest one that had exactly these tokens after some call."""
        return self._conversations.get(hash(tuple(ids)))

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
            raise web.HTTPUnauthorized(text="the key is not the MEGAFLOW_API_KEY that verl was started with")
        return await handler(request)

    async def _list_models(self, _: web.Request) -> web.Response:
        card = {"id": self._model, "root": self._policy.tokenizer, "max_model_len": self._policy.context}
        return web.json_response({"data": [card]})

    async def _describe(self, _: web.Request) -> web.Response:
        model_config = {"logprobs_mode": f"{self._policy.logprobs_kind}_logprobs"}
        return web.json_response({"vllm_config": {"model_config": model_config}})

    async def _complete(self, request: web.Request) -> web.Response:
        try:
            ask = GenerateRequest.model_validate_json(await request.read())
        except ValidationError as error:
            raise web.HTTPBadRequest(text=explain(error)) from None
        if ask.user != self.start:  # Any other call might reach an engine that verl has put to sleep.
            raise web.HTTPBadRequest(text="verl serves only the rollouts that it has asked for since it last started")

        conversation = self.conversation(ask.prompt[: ask.routed_experts_prompt_start + 1]) or self._open(ask.prompt)
        max_tokens = min(ask.max_tokens, conversation.limit - len(ask.prompt))
        if max_tokens < 1:
            detail = f"the prompt has {len(ask.prompt)} tokens, and verl's maximum context length for it is"
            raise web.HTTPBadRequest(text=f"{detail} {conversation.limit}")

        began = time.monotonic()
        output = await self._generate(conversation.request_id, ask, max_tokens)
        if ask.stop and not self._policy.takes_stop_strings:
            await asyncio.to_thread(self._cut_at_stop, output, ask.stop)
        steps = {output.extra_fields["min_global_steps"], output.extra_fields["max_global_steps"]}
        conversation = conversation._replace(global_steps=conversation.global_steps | steps)
        self._remember(ask.prompt + output.token_ids, conversation)
        ours = {"weights": {"version": min(steps)}, "waited": self._pauses.waited(began, time.monotonic(), max(steps))}
        return web.json_response(_completion(ask.prompt, output, max_tokens) | ours)

    def _open(self, prompt: list[int]) -> VerlConversation:
        policy = self._policy
        limit = min(policy.response_start(len(prompt)) + policy.response_length, policy.context)
        return VerlConversation(uuid4().hex, limit)

    async def _generate(self, request_id: str, ask: GenerateRequest, max_tokens: int) -> Any:
        params = ask.model_dump(exclude={"prompt", "user", "routed_experts_prompt_start"}, exclude_none=True)
        params |= {"max_tokens": max_tokens, "logprobs": True}
        if not self._policy.takes_stop_strings:
            params.pop("stop", None)
        try:
            output = await self._servers.generate(request_id, prompt_ids=ask.prompt, sampling_params=params)
        except Exception as error:
            refusal = web.HTTPBadRequest if isinstance(error, ValueError) else web.HTTPServiceUnavailable
            # Ray wraps an actor's error in its traceback.
            raise refusal(text=f"verl's engine raised {getattr(error, 'cause', error)!r}") from None

        if output.stop_reason in ("abort", "aborted") or not output.token_ids:
            raise web.HTTPServiceUnavailable(text="verl's engine broke off its answer")
        if output.extra_fields.get("min_global_steps") is None:
            raise web.HTTPServiceUnavailable(text="verl's engine has not been given the trainer's weights yet")
        return output

    @cached_property
    def _template(self) -> Template:
        return Template.load(self._policy.tokenizer)

    def _cut_at_stop(self, output: Any, stop: list[str]) -> None:
        """After the token that completes a stop string, as an engine would have."""

        def has_stop(count: int) -> bool:
            text = self._template.text_of(output.token_ids[:count])
            return any(string in text for string in stop)

        if has_stop(len(output.token_ids)):
            end = bisect_left(range(len(output.token_ids)), True, key=has_stop)
            output.token_ids, output.log_probs, output.stop_reason = (
                output.token_ids[:end],
                output.log_probs[:end],
                "stop",
            )

    def _remember(self, ids: list[int], conversation: VerlConversation) -> None:
        key = hash(tuple(ids))
        self._conversations[key] = conversation
        self._conversations.move_to_end(key)
        if len(self._conversations) > REMEMBERED:
            self._conversations.popitem(last=False)


def _completion(prompt: list[int], output: Any, max_tokens: int) -> dict[str, Any]:
    # verl's vLLM says `completed` both of a reply that ended and of one that ran out of room.
    is_cut = len(output.token_ids) >= max_tokens and output.stop_reason != "stop"
    choice = {
        "prompt_token_ids": prompt,
        "token_ids": output.token_ids,
        "logprobs": {"token_logprobs": output.log_probs},
        "finish_reason": "length" if is_cut else "stop",
    }
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(output.token_ids)}}
