"""The bodies of requests and answers, with vLLM's field names."""

import secrets
import time
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BeforeValidator, Field, StrictInt, model_validator

from megaflow.infra.apis.wire import tool_calls_of
from megaflow.infra.engines.server.sampler import Output
from megaflow.infra.json_bodies import Json
from megaflow.schemas.base import Data
from megaflow.schemas.models import Reply

Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class Options(Data):
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Stops = Field(default=[], max_length=64)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    return_token_ids: bool = False
    stream: Literal[False] = False
    n: Literal[1] = 1

    # Ignoring these would sample from another distribution than the one that was asked for.
    min_p: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    repetition_penalty: float = Field(default=1, ge=1, le=1)
    min_tokens: Literal[0] = 0
    ignore_eos: Literal[False] = False
    stop_token_ids: tuple[()] = ()
    allowed_token_ids: None = None
    bad_words: tuple[()] = ()
    structured_outputs: None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None or name == "max_tokens"}


class ChatBody(Options):
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] = []
    tool_choice: Literal["auto", "none"] = "auto"
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}


class CompletionBody(Options):
    prompt: list[Annotated[StrictInt, Field(ge=0)]] = Field(min_length=1)
    max_tokens: int | None = Field(default=16, ge=1)
    logprobs: int | None = Field(default=None, ge=0)
    prompt_logprobs: int | None = Field(default=None, ge=0)


class Label(Data):
    new_version: str


class Reload(Data):
    method: Literal["reload_weights"]
    folder: Path = Field(validation_alias=AliasPath("kwargs", "weights_path"))


def chat_answer(asked: ChatBody, ids: list[int], output: Output, reply: Reply) -> Json:
    calls = tool_calls_of(reply)
    message = {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning, "tool_calls": calls}
    logprobs = [
        {"token": f"token_id:{token}", "logprob": logprob, "top_logprobs": []}
        for token, logprob in zip(output.ids, output.logprobs, strict=True)
    ]
    choice = {
        "message": message,
        "logprobs": {"content": logprobs} if asked.logprobs else None,
        "finish_reason": "tool_calls" if calls and output.finish_reason == "stop" else output.finish_reason,
    }
    answer = _answer("chat.completion", asked, ids, output, choice)
    return answer | {"prompt_token_ids": ids if asked.return_token_ids else None}


def completion_answer(asked: CompletionBody, output: Output, text: str) -> Json:
    logprobs = {"tokens": [f"token_id:{token}" for token in output.ids], "token_logprobs": output.logprobs}
    scored = zip(asked.prompt[1:], output.prompt_logprobs, strict=False)
    scores = [None, *({str(token): {"logprob": logprob}} for token, logprob in scored)]
    choice = {
        "text": text,
        "logprobs": None if asked.logprobs is None else logprobs,
        "prompt_logprobs": None if asked.prompt_logprobs is None else scores,
        "prompt_token_ids": asked.prompt if asked.return_token_ids else None,
        "finish_reason": output.finish_reason,
    }
    return _answer("text_completion", asked, asked.prompt, output, choice)


def _answer(kind: str, asked: Options, ids: list[int], output: Output, choice: Json) -> Json:
    given, sampled = len(ids), len(output.ids)
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "choices": [{"index": 0, **choice, "token_ids": output.ids if asked.return_token_ids else None}],
        "usage": {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled},
    }
