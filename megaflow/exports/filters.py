"""What a user asks of the rollouts to be exported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from megaflow.exports.candidates import ENDED, Candidate, LeftOut, Reason
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import StopReason


@dataclass(frozen=True)
class Filters:
    min_reward: float | None = None
    max_reward: float | None = None
    stop_reasons: Sequence[str] = ()
    most_steps: int | None = None
    most_tokens: int | None = None
    samples_per_task: int | None = None

    def __post_init__(self) -> None:
        for flag, bound in (("--min-reward", self.min_reward), ("--max-reward", self.max_reward)):
            if bound is not None and not math.isfinite(bound):
                raise BadInput(f"{flag} must be a finite number, not {bound}")
        if self.min_reward is not None and self.max_reward is not None and self.min_reward > self.max_reward:
            raise BadInput(f"--min-reward {self.min_reward} is above --max-reward {self.max_reward}")
        for reason in self.stop_reasons:
            if reason not in (known := list(map(str, StopReason))):
                nearest = get_close_matches(reason.lower(), known)
                hint = f"the nearest is {nearest[0]}" if nearest else f"choose from {', '.join(known)}"
                raise BadInput(f"--stop-reason: there is no stop reason {reason!r}; {hint}")

    async def admit(self, candidate: Candidate) -> None:
        entry = candidate.entry
        if not self._takes(entry.reward):
            raise LeftOut(Reason.REWARD)
        if self.stop_reasons and entry.stop_reason not in self.stop_reasons:
            raise LeftOut(Reason.STOP_REASON)
        if (self.most_steps is not None or self.most_tokens is not None) and entry.status not in ENDED:
            raise LeftOut(Reason.NOT_ENDED)
        if self.most_steps is not None and entry.steps > self.most_steps:
            raise LeftOut(Reason.STEPS)
        if self.most_tokens is not None and await _longest_call(candidate) > self.most_tokens:
            raise LeftOut(Reason.TOKENS)

    def _takes(self, reward: float | None) -> bool:
        low, high = self.min_reward, self.max_reward
        if reward is None:
            return low is None and high is None
        return (low is None or reward >= low) and (high is None or reward <= high)


async def _longest_call(candidate: Candidate) -> int:
    """This is the context that training on it takes. The sum over its calls would count early turns many times."""
    longest = 0
    for turn in (await candidate.trajectory()).steps:
        if counts := turn.metrics:
            if counts.prompt_tokens is None or counts.completion_tokens is None:
                raise LeftOut(Reason.TOKENS_UNKNOWN)
            longest = max(longest, counts.prompt_tokens + counts.completion_tokens)
    return longest
