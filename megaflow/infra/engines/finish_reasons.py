"""Each server's word for why a reply ended, put into ours."""

from megaflow.infra.engines import ModelError
from megaflow.schemas.rollouts import Cause

_WORDS = {
    "stop": "stop end_turn stop_sequence eos eos_token end complete completed",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded repetition",
    "content_filter": (
        "content_filter content_filtered refusal sensitive safety recitation blocklist prohibited_content spii "
        "guardrail_intervened"
    ),
    "malformed_call": "malformed_function_call unexpected_tool_call too_many_tool_calls malformed_tool_use",
}
_REASONS = {word: reason for reason, words in _WORDS.items() for word in words.split()}


def known_reason(word: str | None) -> str | None:
    """Gemini adds a detail after a colon, as in `content_filter: RECITATION`."""
    kind, _, detail = (word or "").lower().partition(":")
    return _REASONS.get(kind) or _REASONS.get(detail.strip())


def finish_reason(word: str | None) -> str:
    """Any word that is not known to be the model's own ending is the server's fault, and the call is tried again."""
    if reason := known_reason(word):
        return reason
    raise ModelError(Cause.MODEL_UNAVAILABLE, f"the endpoint broke off its answer, with the finish reason {word!r:.60}")
