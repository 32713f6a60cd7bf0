"""What MegaFlow takes from verl's config: its own `megaflow` section, and the model with its limits."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from megaflow.schemas.errors import BadInput, as_bad_input
from megaflow.schemas.tokens import LogprobsKind

KINDS: dict[str | None, LogprobsKind] = {None: "raw", "raw_logprobs": "raw", "processed_logprobs": "processed"}
SET_BY_VERL = {"model", "models", "base_url", "engine", "api_key", "token_in", "samples", "sampling"}


class VerlOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tasks: list[str] = Field(min_length=1)
    """Where the tasks that the data files name are found."""
    model: str = "policy"
    """The name that gateways know verl's engines by."""
    listen: str | None = Field(default=None, pattern=r"^.+:\d{1,5}$")
    """`HOST:PORT`, for gateways in other processes."""
    unsubmitted_penalty: float = Field(default=0.5, ge=0, allow_inf_nan=False)
    """Taken from the reward of a rollout that did not submit."""
    settings: dict[str, Any] = {}
    """MegaFlow's, over its variables and its file."""


class VerlPolicy(NamedTuple):
    tokenizer: str
    prompt_length: int
    response_length: int
    context: int
    logprobs_kind: LogprobsKind
    template_variables: dict[str, Any]
    takes_stop_strings: bool = True
    """verl starts SGLang with no tokenizer, and a stop string then crashes its scheduler."""

    def response_start(self, first_prompt: int) -> int:
        """What does not fit into verl's prompt opens its response, masked, so nothing is cut."""
        return min(first_prompt, self.prompt_length)


def read_options(section: Any) -> VerlOptions:
    with as_bad_input("in the `megaflow` section of verl's config"):
        options = VerlOptions.model_validate(section or {})
    if taken := sorted(SET_BY_VERL & options.settings.keys()):
        raise BadInput(f"megaflow.settings must not set {', '.join(taken)}: verl's config decides the model's calls")
    return options


def read_policy(config: Any) -> VerlPolicy:
    model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    if rollout.enable_rollout_routing_replay:
        raise BadInput("MegaFlow passes no routed experts to verl: turn rollout.enable_rollout_routing_replay off")
    if model.custom_chat_template:
        raise BadInput("MegaFlow does not read model.custom_chat_template: put it into the folder model.tokenizer_path")
    if rollout.logprobs_mode not in KINDS:
        raise BadInput(f"rollout.logprobs_mode is {rollout.logprobs_mode}, which gives no logprobs")

    context = rollout.prompt_length + rollout.response_length
    return VerlPolicy(
        tokenizer=model.tokenizer_path or model.path,
        prompt_length=rollout.prompt_length,
        response_length=rollout.response_length,
        context=min(context, rollout.max_model_len - 1) if rollout.max_model_len else context,  # SGLang keeps one.
        # SGLang's come after the temperature, which is the same as `processed` unless top-p or top-k cuts.
        logprobs_kind=KINDS[rollout.logprobs_mode] if rollout.name == "vllm" else "processed",
        template_variables=dict(config.data.apply_chat_template_kwargs),
        takes_stop_strings=rollout.name == "vllm",
    )
