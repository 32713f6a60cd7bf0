"""How much of a model call's time is the agent's, and how much is a stall of the server's."""

from collections import deque
from statistics import median

from megaflow.schemas.models import Reply

FIRST_PACE = 1 / 40
"""Seconds for a token, until the model has answered."""
SHORTEST_STALL = 2.0
SLACK = 2
"""A call may take this many times its usual time, and still count in full."""
CALL_TOKENS = 20
"""What any call costs before its first token, in sampled tokens."""
PREFILL_SPEEDUP = 200
CHARACTERS_IN_A_TOKEN = 4


class StallDetector:
    """One model's usual seconds for a token. A policy chooses how much it writes, but not how fast that is served."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=63)

    def agent_seconds(self, reply: Reply, seconds: float) -> float:
        """A call that stalled counts as a usual one of its size, and does not change what is usual."""
        tokens = _tokens(reply)
        if seconds > SHORTEST_STALL:
            usual = tokens * (median(self._recent) if self._recent else FIRST_PACE)
            if seconds > SLACK * usual:
                return usual
        self._recent.append(seconds / tokens)
        return seconds


def _tokens(reply: Reply) -> float:
    usage, sampled = reply.usage, reply.usage.completion_tokens
    if sampled is None:
        texts = (reply.content, reply.reasoning or "", *(call.arguments for call in reply.tool_calls))
        sampled = sum(map(len, texts)) // CHARACTERS_IN_A_TOKEN
    read = (usage.prompt_tokens or 0) - (usage.cached_tokens or 0)
    return CALL_TOKENS + max(sampled, 0) + max(read, 0) / PREFILL_SPEEDUP
