"""The loss of Group Sequence Policy Optimization (arXiv 2507.18071, equations 5 and 7)."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 10


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, owners: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Each rollout's loss, and whether it was clipped.

    The logprobs are of sampled tokens, and `owners` gives each one's rollout, as an index into `advantages`.
    """
    sums = torch.zeros_like(advantages).index_add(0, owners, logprobs - old_logprobs)
    lengths = torch.bincount(owners, minlength=len(advantages))
    ratios = (sums / lengths).clamp(max=MAX_LOG_RATIO).exp()

    plain = ratios * advantages
    clipped = ratios.clamp(1 - clip_low, 1 + clip_high) * advantages
    return -torch.minimum(plain, clipped), clipped < plain
