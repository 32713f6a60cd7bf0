"""Token-in mode: new messages are appended to the ids that were sampled, so no template can rewrite earlier turns."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from megaflow.consumers.model.replicas import Replica
from megaflow.infra.engines import ModelError, TokenEngine
from megaflow.infra.engines.prompts import stops_of
from megaflow.infra.templates import Template
from megaflow.schemas.errors import BadInput
from megaflow.schemas.models import Call, Reply, Sampling
from megaflow.schemas.rollouts import Cause, StopReason
from megaflow.schemas.settings import Endpoint

QUICK = 4000
"""Characters that are tokenised sooner than a thread is woken."""


class TokenIn:
    """For one model."""

    def __init__(self) -> None:
        self._template: Template | None = None
        self._loading = asyncio.Lock()

    async def prepare(
        self, call: Call, sampling: Sampling, endpoint: Endpoint, replica: Replica
    ) -> Callable[[], Awaitable[Reply]]:
        """Do all but the sampling itself, which alone is the agent's time."""
        assert replica.controls and replica.inspection
        template = await self._load(endpoint, replica.inspection.source)
        added = await _added_ids(template, call, _variables(sampling))
        ids = call.context.ids + added if call.context else added

        if limit := replica.inspection.context_tokens:
            if len(ids) >= limit:
                detail = f"the prompt has {len(ids)} tokens, and the model's maximum context length is {limit}"
                raise ModelError(StopReason.CONTEXT_OVERFLOW, detail)
            # Only the engine knows its exact room: SGLang keeps some back for speculative decoding.
            if (sampling.max_tokens or 0) >= limit - len(ids):
                sampling = sampling.model_copy(update={"max_tokens": None})
        return partial(_sample, replica.controls, template, call, sampling, ids, added)

    async def _load(self, endpoint: Endpoint, source: str) -> Template:
        async with self._loading:
            try:
                self._template = self._template or await asyncio.to_thread(
                    Template.load, endpoint.tokenizer or source, endpoint.chat_template, endpoint.tool_format
                )
            except BadInput as error:
                raise ModelError(Cause.MODEL_NOT_FOUND, f"token-in mode needs the model's tokenizer: {error}") from None
        return self._template


async def _added_ids(template: Template, call: Call, variables: dict[str, Any]) -> list[int]:
    prompt, context = call.prompt, call.context
    try:
        if context is None:
            return await asyncio.to_thread(template.encode, prompt, variables)
        if sum(len(str(message)) for message in prompt.messages[context.messages - 1 :]) < QUICK:
            return template.extend(prompt, context, variables)
        return await asyncio.to_thread(template.extend, prompt, context, variables)
    except BadInput as error:
        raise ModelError(Cause.MODEL_REJECTED, str(error)) from None


async def _sample(
    engine: TokenEngine, template: Template, call: Call, sampling: Sampling, ids: list[int], added: list[int]
) -> Reply:
    shared = len(ids) - len(added)
    stop = stops_of(call.prompt)
    sampled = await engine.generate(ids, sampling, stop, experts_from=max(shared - 1, 0))
    assert sampled.tokens

    reply = template.parse(ids, sampled.tokens.output_ids, call.prompt.tools, stop)
    is_call = reply.tool_calls and sampled.finish_reason == "stop"
    return reply.model_copy(
        update={
            "finish_reason": "tool_calls" if is_call else sampled.finish_reason,
            "usage": sampled.usage,
            "weights": sampled.weights,
            "waited": sampled.waited,
            "tokens": sampled.tokens.model_copy(update={"shared": shared, "prompt_ids": added}),
        }
    )


def _variables(sampling: Sampling) -> dict[str, Any]:
    given = sampling.extra_body.get("chat_template_kwargs")
    effort = {"reasoning_effort": sampling.reasoning_effort} if sampling.reasoning_effort else {}
    return effort | (given if isinstance(given, dict) else {})
