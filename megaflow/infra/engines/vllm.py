"""vLLM's server, and our Transformers server, which speaks the same part of its API."""

import ast
import asyncio
import base64
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import AliasPath, BaseModel, Field

from megaflow.infra.engines import Inspection, ModelError
from megaflow.infra.engines.http_client import Acknowledgement, HttpClient, HttpEngine, parse
from megaflow.infra.engines.openai import Choice, Completion, ReplyMessage, body_of, complete, fields_of, reply_of
from megaflow.infra.json_bodies import Json
from megaflow.infra.tensors import add_tied_head
from megaflow.schemas.errors import BadInput
from megaflow.schemas.models import Prompt, Reply, Sampling
from megaflow.schemas.rollouts import Cause, StopReason
from megaflow.schemas.tokens import Experts, LogprobsKind, Tokens
from megaflow.schemas.weights import Weights

KINDS: dict[str, LogprobsKind] = {"raw_logprobs": "raw", "processed_logprobs": "processed"}
CHAT_ONLY = re.compile(
    r"chat_template.*|.*reasoning.*|.*tool.*|add_generation_prompt|continue_final_message|documents|top_logprobs"
    r"|max_completion_tokens"
)
NUMBER_BYTES = {"|u1": 1, "<u2": 2, "<i2": 2, "<i4": 4}
"""By numpy's names for the types that experts come in."""


class Logprob(BaseModel):
    logprob: float


class Logprobs(BaseModel):
    content: list[Logprob] | None = None
    token_logprobs: list[float] | None = None


class TokenChoice(Choice):
    message: ReplyMessage = ReplyMessage()
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    routed_experts: str | None = None


class TokenCompletion(Completion):
    choices: list[TokenChoice] = Field(min_length=1)  # type: ignore[assignment]
    prompt_token_ids: list[int] | None = None
    weights: Weights | None = None
    """Only from verl's engines, which keep no label of ours."""
    waited: float = Field(default=0, ge=0, allow_inf_nan=False)
    """Only from verl's engines, which hold a call while they sleep."""


class ChatChoice(TokenChoice):
    message: ReplyMessage


class ChatCompletion(TokenCompletion):
    choices: list[ChatChoice] = Field(min_length=1)  # type: ignore[assignment]


class Card(BaseModel):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class ModelList(BaseModel):
    data: list[Card]


class VllmInfo(BaseModel):
    mode: str = Field("raw_logprobs", validation_alias=AliasPath("vllm_config", "model_config", "logprobs_mode"))


class WeightInfo(BaseModel):
    weight_version: str


class Setup(NamedTuple):
    inspection: Inspection
    logprobs_kind: LogprobsKind


class TransformersEngine(HttpEngine):
    def __init__(self, http: HttpClient, model: str) -> None:
        super().__init__(http, model)
        self._setup: Setup | None = None
        self._asking = asyncio.Lock()

    async def chat(self, prompt: Prompt, sampling: Sampling) -> Reply:
        kind = (await self._known_setup()).logprobs_kind
        body = body_of(self._model, prompt, sampling) | {"return_token_ids": True, "logprobs": True}
        completion = await complete(self._http, f"{self._http.root}/v1/chat/completions", body, ChatCompletion)
        reply = reply_of(completion)
        return reply.model_copy(update={"tokens": _tokens(completion.prompt_token_ids, completion.choices[0], kind)})

    async def generate(self, ids: list[int], sampling: Sampling, stop: list[str], experts_from: int = 0) -> Reply:
        inspection, kind = await self._known_setup()
        options = {name: value for name, value in fields_of(sampling).items() if not CHAT_ONLY.fullmatch(name)}
        if inspection.context_tokens:  # This route takes no limit to mean 16.
            options.setdefault("max_tokens", max(1, inspection.context_tokens - len(ids)))
        if stop:
            options["stop"] = stop
        if experts_from:
            options["routed_experts_prompt_start"] = min(experts_from, len(ids))

        try:
            completion = await self._complete(ids, options | {"logprobs": 0})
        except ModelError as error:
            if error.cause != StopReason.CONTEXT_OVERFLOW or sampling.max_tokens:
                raise
            await self._complete(ids, options | {"max_tokens": 1})  # This raises if the prompt itself does not fit.
            self._setup = None
            raise ModelError(Cause.MODEL_UNAVAILABLE, f"the engine has less room than it reported: {error}") from None
        reply, choice = reply_of(completion), completion.choices[0]
        if not (tokens := _tokens(ids, choice, kind)):
            raise ModelError(Cause.MODEL_REJECTED, f"{self._http.name} gave no token ids or no logprobs")
        return reply.model_copy(update={"tokens": tokens, "weights": completion.weights, "waited": completion.waited})

    async def score(self, ids: list[int]) -> list[float]:
        choice = (await self._complete(ids, {"max_tokens": 1, "prompt_logprobs": 0})).choices[0]
        try:
            places = zip(ids[1:], (choice.prompt_logprobs or [])[1:], strict=True)
            return [(place or {})[token].logprob for token, place in places]
        except (KeyError, ValueError):
            raise ModelError(Cause.MODEL_UNAVAILABLE, f"{self._http.name} did not score every token") from None

    async def inspect(self) -> Inspection:
        self._setup = await self._ask_setup()
        return self._setup.inspection

    async def label(self) -> str | None:
        content = await self._get_if_there("/weight_info")
        return None if content is None else parse(content, WeightInfo).weight_version

    async def set_label(self, label: str) -> None:
        await self._post("/update_weight_version", {"new_version": label})

    async def pause(self) -> None:
        await self._post("/pause?mode=wait")

    async def load(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        # vLLM drops the connection unannounced after a failure, which would fail the reload that mends it too.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {self._http.key}"} if self._http.key else {})
        async with self._http.open("POST", f"{self._http.root}/collective_rpc", body, headers) as response:
            await response.read()

    async def reset_cache(self) -> None:
        if not parse(await self._post("/reset_prefix_cache"), Acknowledgement).success:
            raise ModelError(Cause.MODEL_UNAVAILABLE, f"{self._http.name} could not reset its prefix cache")

    async def resume(self) -> None:
        await self._post("/resume")

    async def _complete(self, ids: list[int], options: Json) -> TokenCompletion:
        body = options | {"model": self._model, "prompt": ids, "return_token_ids": True}
        completion = await complete(self._http, f"{self._http.root}/v1/completions", body, TokenCompletion)
        if completion.choices[0].prompt_token_ids != ids:
            raise ModelError(Cause.MODEL_REJECTED, f"{self._http.name} did not take the prompt's ids as they were")
        return completion

    async def _known_setup(self) -> Setup:
        async with self._asking:
            self._setup = self._setup or await self._ask_setup()
            return self._setup

    async def _ask_setup(self) -> Setup:
        cards = parse(await self._get("/v1/models"), ModelList).data
        if not (card := next((card for card in cards if card.id == self._model), None)):
            served = ", ".join(card.id for card in cards)
            raise ModelError(Cause.MODEL_NOT_FOUND, f"{self._http.name} serves {served}, and not {self._model}")

        mode = parse(await self._get_if_there("/server_info?config_format=json") or b"{}", VllmInfo).mode
        if mode not in KINDS:
            raise ModelError(Cause.MODEL_REJECTED, f"{self._http.name} gives {mode}: start it without --logprobs-mode")
        metrics = (await self._get_if_there("/metrics") or b"").decode(errors="replace")
        return Setup(Inspection(card.root or card.id, card.max_model_len, _kv_tokens(metrics)), KINDS[mode])


class VllmEngine(TransformersEngine):
    _is_half_loaded = False

    async def load(self, folder: Path) -> None:
        # Without a tensor of its own, a tied output layer silently keeps the old weights.
        try:
            await asyncio.to_thread(add_tied_head, folder)
        except (BadInput, OSError) as error:
            raise ModelError(Cause.MODEL_REJECTED, f"cannot prepare {folder} for vLLM: {error}") from None

        # A failed reload leaves a layer half filled. That spoils the next one, which empties it.
        if self._is_half_loaded:
            with suppress(ModelError):
                await super().load(folder)
        self._is_half_loaded = True
        await super().load(folder)
        self._is_half_loaded = False


def _tokens(prompt_ids: list[int] | None, choice: TokenChoice, kind: LogprobsKind) -> Tokens | None:
    if prompt_ids is None or choice.token_ids is None or choice.logprobs is None:
        return None
    logprobs = choice.logprobs.token_logprobs or [token.logprob for token in choice.logprobs.content or ()]
    if len(logprobs) != len(choice.token_ids) or not all(map(math.isfinite, logprobs)):
        raise ModelError(Cause.MODEL_UNAVAILABLE, "the engine did not give a logprob for each token that it sampled")

    end = len(prompt_ids) + len(choice.token_ids) - 1
    experts = _experts(choice.routed_experts, end) if choice.routed_experts else None
    return Tokens(
        prompt_ids=prompt_ids, output_ids=choice.token_ids, logprobs=logprobs, logprobs_kind=kind, experts=experts
    )


def _experts(encoded: str, end: int) -> Experts:
    """From an .npy file of tokens by layers by experts, whose last row is that of the token before `end`."""
    try:
        content = base64.b64decode(encoded)
        start = 10 + int.from_bytes(content[8:10], "little")
        header = ast.literal_eval(content[10:start].decode())
        rows, layers, chosen = header["shape"]
        if header["fortran_order"]:
            raise ValueError("they are in column order")
        count, size = rows * layers * chosen, NUMBER_BYTES[header["descr"]]
        data = bytearray(2 * count)
        for byte in range(min(size, 2)):  # By slices, since a long prompt has tens of millions.
            data[byte::2] = content[start + byte :: size]
        return Experts(start=end - rows, width=layers * chosen, data=base64.b64encode(data).decode())
    except (ValueError, SyntaxError, KeyError, TypeError) as error:
        raise ModelError(Cause.MODEL_REJECTED, f"cannot read the engine's routed experts: {error}") from None


def _kv_tokens(metrics: str) -> int | None:
    """Each data-parallel rank has a line and a cache of its own."""
    total = 0
    for line in re.findall(r"^vllm:cache_config_info\{(.*)\}", metrics, re.M):
        sizes = {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', line)}
        total += sizes.get("kv_cache_size_tokens") or sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)
    return total or None
