"""What goes to a model and what comes back."""

from typing import Any, Literal

from pydantic import Field, JsonValue, field_validator
from pydantic.json_schema import SkipJsonSchema

from megaflow.schemas.base import Data
from megaflow.schemas.tokens import Tokens
from megaflow.schemas.weights import Weights

MAX_EXTRA_DEPTH = 20
RESERVED_FIELDS = frozenset({"model", "messages", "tools", "stream", "n"})


def _is_deeper(value: JsonValue, depth: int) -> bool:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_is_deeper(child, depth - 1) for child in children)


class Sampling(Data):
    """How a run samples. What it leaves unset is left to the endpoint."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in one reply."""
    reasoning_effort: str | None = None
    extra_body: dict[str, JsonValue] = {}
    """More fields for each request, sent as they are."""

    @field_validator("extra_body")
    @classmethod
    def _leaves_the_conversation_alone(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := (RESERVED_FIELDS | cls.model_fields.keys()) & fields.keys():
            raise ValueError(f"must not set {', '.join(sorted(reserved))}")
        if _is_deeper(fields, MAX_EXTRA_DEPTH):
            raise ValueError(f"is nested more than {MAX_EXTRA_DEPTH} deep")
        return fields

    def over(self, asked: "Sampling") -> "Sampling":
        """This, with what it leaves unset taken from `asked`."""
        chosen = {name: value for name, value in self if value is not None}
        return asked.model_copy(update=chosen | {"extra_body": asked.extra_body | self.extra_body})


class Prompt(Data):
    """A conversation and its tools, in the form of OpenAI's Chat Completions.

    Three keys carry what that form lacks, and an engine drops those that its API does not know: `cache_control` on a
    message, a content part, a tool call or a tool; `is_error` on a tool's message; and `thinking_blocks` on an
    assistant's, as in `Reply`. An assistant's message may also have the keys of its reply's `provider_fields`.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    options: dict[str, Any] = {}
    """`tool_choice`, `parallel_tool_calls`, `stop` and `response_format`. Under `anthropic`, that API's other fields
    as the client sent them, such as `thinking`, with its beta headers as the list `betas`, and its own `tools` if
    those say more than ours can."""


class ToolCall(Data):
    id: str
    name: str
    arguments: str
    """As the model wrote them, which need not be JSON."""
    extra_content: dict[str, Any] | None = None
    """Gemini's thought signature, which has to go back unchanged."""


class Usage(Data):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    """Those of the prompt's tokens that were read from a cache."""
    cache_write_tokens: int | None = None
    """Those of the prompt's tokens that were written to one, where that has a price of its own."""
    cost: float | None = None
    """In dollars."""


class Reply(Data):
    content: str = ""
    reasoning: str | None = None
    reasoning_field: Literal["reasoning", "reasoning_content"] | None = None
    """Where the endpoint put the reasoning, which is where it expects it back."""
    thinking_blocks: list[dict[str, Any]] = []
    """Signed or encrypted reasoning as its API gave it, which has to go back unchanged."""
    provider_fields: dict[str, Any] = Field(default_factory=dict)
    """More that has to go back: Gemini's `extra_content`, OpenRouter's `reasoning_details`, and the thinking in
    Mistral's content as `thinking_chunks`."""
    tool_calls: list[ToolCall] = []
    finish_reason: str | None = None
    """In the words of Chat Completions: `stop`, `length`, `tool_calls` or `content_filter`. Or
    `malformed_call`, for a tool call that the server could not read and left out."""
    usage: Usage = Usage()
    tokens: Tokens | None = None
    """None when the engine gives no ids."""
    weights: Weights | None = None
    """None when the engine cannot say."""
    sampling: Sampling | None = None
    """What it was sampled with, if that is not just the run's sampling."""
    waited: SkipJsonSchema[float] = Field(default=0, exclude=True)
    """Seconds that the engine says it stood still. The gateway takes them off the call's; no event has them."""

    @property
    def has_provider_fields(self) -> bool:
        return bool(self.provider_fields) or any(call.extra_content for call in self.tool_calls)


class Context(Data):
    """The sequence of an earlier call that a prompt goes on from."""

    ids: list[int] = Field(min_length=1)
    messages: int = Field(ge=1)
    """How many of the prompt's messages it stands for. The last of them is that call's reply."""


class Call(Data):
    """What the Model Service is asked."""

    model: str = Field(min_length=1, max_length=300)
    prompt: Prompt
    sampling: Sampling = Sampling()
    """The run's, which wins."""
    asked: Sampling = Sampling()
    """The client's own wishes."""
    rollout: str = ""
    """Calls that share it go to one replica."""
    token_in: bool = False
    context: Context | None = None
    """In token-in mode, the ids that the new messages are appended to."""
    needs_cost: bool = False


class Answer(Data):
    reply: Reply
    seconds: float
    """The engine's time, with no queue, back-off, weight update or stall in it."""
    stalled: float = 0
    """The seconds by which the engine took longer than that."""
