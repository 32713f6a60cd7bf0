"""An SGLang server, which takes token ids and new weights."""

import asyncio
import math
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from megaflow.infra.engines import Inspection, ModelError
from megaflow.infra.engines.http_client import Acknowledgement, HttpEngine, parse
from megaflow.infra.engines.openai import Choice, Completion, body_of, complete, reply_of
from megaflow.infra.json_bodies import Json, pick
from megaflow.schemas.models import Prompt, Reply, Sampling, Usage
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.tokens import Experts, Tokens

DRAIN_POLL_SECONDS = 0.1

SAME_IN_GENERATE = (
    "top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias "
    "stop stop_token_ids stop_regex ignore_eos regex ebnf custom_params"
)
SAMPLING_PARAMS = {name: name for name in SAME_IN_GENERATE.split()} | {
    "seed": "sampling_seed",
    "min_tokens": "min_new_tokens",
    "max_completion_tokens": "max_new_tokens",
}
"""What /generate calls the fields of a chat request. It refuses the others."""

Scored = tuple[float | None, int, Any]
"""A logprob, its token's id, and its text."""


class Finish(BaseModel):
    type: str
    message: str | None = None


class Meta(BaseModel):
    finish_reason: Finish | None = None
    cached_tokens: int | None = None
    input_token_logprobs: list[Scored] | None = None
    output_token_logprobs: list[Scored] | None = None
    routed_experts: str | None = None


class Generation(BaseModel):
    output_ids: list[int] | None = None
    meta_info: Meta


class SglangChoice(Choice):
    prompt_token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None
    meta_info: Meta | None = None


class SglangCompletion(Completion):
    choices: list[SglangChoice] = Field(min_length=1)  # type: ignore[assignment]


class SglangInfo(BaseModel):
    model_path: str
    max_req_len: int | None = None
    max_total_num_tokens: int | None = None
    dp_size: int = 1
    attn_dp_size: int | None = None


class ModelInfo(BaseModel):
    weight_version: str | None = None


class Load(BaseModel):
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_unreceived_reqs: int = 0


class Loads(BaseModel):
    loads: list[Load]


class SglangEngine(HttpEngine):
    async def chat(self, prompt: Prompt, sampling: Sampling) -> Reply:
        wanted = {"logprobs": True, "return_token_ids": True, "return_meta_info": True, "routed_experts_start_len": 0}
        body = body_of(self._model, prompt, sampling) | wanted
        completion = await complete(self._http, f"{self._http.root}/v1/chat/completions", body, SglangCompletion)

        reply, choice = reply_of(completion), completion.choices[0]
        if not choice.meta_info:
            return reply
        tokens = _tokens(choice.prompt_token_ids, choice.response_token_ids, choice.meta_info, sampling, 0)
        usage = reply.usage.model_copy(update={"cached_tokens": choice.meta_info.cached_tokens})
        return reply.model_copy(update={"tokens": tokens, "usage": usage})

    async def generate(self, ids: list[int], sampling: Sampling, stop: list[str], experts_from: int = 0) -> Reply:
        start = min(experts_from, len(ids))
        experts = {"return_routed_experts": True, "routed_experts_start_len": start}
        fields = experts if sampling.extra_body.get("return_routed_experts") else {}
        generation = await self._generate(ids, _sampling_params(sampling, stop), fields)

        meta = generation.meta_info
        if not (tokens := _tokens(ids, generation.output_ids, meta, sampling, start)):
            raise ModelError(Cause.MODEL_REJECTED, "SGLang gave no token ids or no logprobs")
        usage = Usage(
            prompt_tokens=len(ids), completion_tokens=len(tokens.output_ids), cached_tokens=meta.cached_tokens
        )
        return Reply(tokens=tokens, usage=usage, finish_reason=meta.finish_reason and meta.finish_reason.type)

    async def score(self, ids: list[int]) -> list[float]:
        generation = await self._generate(ids, {"max_new_tokens": 0, "temperature": 1}, {"logprob_start_len": 0})
        scored = generation.meta_info.input_token_logprobs or []
        if [token for _, token, _ in scored] != ids:
            raise ModelError(Cause.MODEL_UNAVAILABLE, "SGLang scored other tokens than it was given")
        return [math.nan if logprob is None else logprob for logprob, _, _ in scored[1:]]

    async def inspect(self) -> Inspection:
        # /model_info would name the last checkpoint.
        info = parse(await self._get("/server_info"), SglangInfo)
        schedulers = info.dp_size * (info.attn_dp_size or 1)
        kv_tokens = info.max_total_num_tokens and info.max_total_num_tokens * schedulers
        return Inspection(info.model_path, info.max_req_len, kv_tokens)

    async def label(self) -> str | None:
        content = await self._get_if_there("/model_info")
        return None if content is None else parse(content, ModelInfo).weight_version

    async def set_label(self, label: str) -> None:
        await self._change("/update_weight_version", {"new_version": label, "abort_all_requests": False})

    async def pause(self) -> None:
        # Each of SGLang's pauses cuts the calls under way or carries them over to the new weights. So it is frozen,
        # which does neither, and stays so only if it turns out to be idle.
        while True:
            await self._post("/pause_generation", {"mode": "in_place"})
            if not await self._is_busy():
                return
            await self.resume()
            while await self._is_busy():
                await asyncio.sleep(DRAIN_POLL_SECONDS)

    async def load(self, folder: Path) -> None:
        await self._change("/update_weights_from_disk", {"model_path": str(folder)})

    async def reset_cache(self) -> None:
        await self._post("/flush_cache", {})

    async def resume(self) -> None:
        await self._post("/continue_generation", {})

    async def _generate(self, ids: list[int], params: Json, fields: Json) -> Generation:
        body = {"input_ids": ids, "sampling_params": params, "return_logprob": True, **fields}
        url = f"{self._http.root}/generate"
        generation = await complete(self._http, url, body, Generation)
        finish = generation.meta_info.finish_reason
        if not finish or finish.type not in ("stop", "length"):
            raise self._http.refusal(url, 500, f"SGLang broke off its answer: {finish}")
        return generation

    async def _is_busy(self) -> bool:
        loads = parse(await self._get("/v1/loads?include=core"), Loads).loads
        return any(count for load in loads for _, count in load)

    async def _change(self, route: str, body: Json) -> None:
        outcome = parse(await self._post(route, body), Acknowledgement)
        if not outcome.success:
            raise self._http.refusal(self._http.root + route, 200, outcome.message)


def _sampling_params(sampling: Sampling, stop: list[str]) -> Json:
    # Null fills the context, where leaving it out would mean 128.
    params = {"max_new_tokens": sampling.max_tokens, "stop": stop, **pick(dict(sampling), "temperature", "top_p")}
    return params | {
        SAMPLING_PARAMS[name]: value for name, value in pick(sampling.extra_body, *SAMPLING_PARAMS).items()
    }


def _tokens(
    prompt_ids: list[int] | None, output_ids: list[int] | None, meta: Meta, sampling: Sampling, experts_from: int
) -> Tokens | None:
    if not prompt_ids or output_ids is None or meta.output_token_logprobs is None:
        return None
    scored = [(p, token) for p, token, _ in meta.output_token_logprobs if p is not None and math.isfinite(p)]
    if [token for _, token in scored] != output_ids:
        raise ModelError(Cause.MODEL_UNAVAILABLE, "SGLang did not give a finite logprob for each token that it sampled")

    rows = len(prompt_ids) + len(output_ids) - 1 - experts_from
    return Tokens(
        prompt_ids=prompt_ids,
        output_ids=output_ids,
        logprobs=[logprob for logprob, _ in scored],
        logprobs_kind="raw" if sampling.temperature == 0 else "tempered",
        experts=_experts(meta.routed_experts, experts_from, rows) if meta.routed_experts else None,
    )


def _experts(encoded: str, start: int, rows: int) -> Experts:
    """SGLang gives int32 and no shape."""
    try:
        data = b64decode(encoded, validate=True)
    except ValueError:
        data = b""
    if not data or rows < 1 or len(data) % (4 * rows):
        raise ModelError(Cause.MODEL_UNAVAILABLE, f"SGLang's routed experts are not {rows} rows")
    low_halves = memoryview(data).cast("H")[::2].tobytes()
    return Experts(start=start, width=len(data) // (4 * rows), data=b64encode(low_halves).decode())
