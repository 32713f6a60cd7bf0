"""The trainer's processes, and what they tell each other."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megaflow import MegaFlowError

SCATTER_TIMEOUT = timedelta(days=30)
"""The others wait while rank 0 waits for rollouts, which would outlast NCCL's time-out."""


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.count: int = dist.get_world_size()
        self.is_first: bool = dist.get_rank() == 0
        self._cpu_group = dist.new_group(backend="gloo", timeout=SCATTER_TIMEOUT)

    def scatter(self, shares: Sequence[Any] | None = None) -> Any:
        """Rank 0 gives a share for each rank, and each gets its own."""
        if self.count == 1 and shares:
            return shares[0]
        own = [None]
        try:
            dist.scatter_object_list(own, list(shares) if shares else None, group=self._cpu_group)
        except RuntimeError as error:
            raise MegaFlowError("another rank has stopped, and its own error says why") from error
        return own[0]

    def total(self, values: torch.Tensor) -> list[float]:
        dist.all_reduce(values)
        return list(values.tolist())

    def leave(self) -> None:
        """Gloo's threads free a message after it has arrived, and abort the process if Python is exiting by then.

        They are waited for only when the last reference to their group goes.
        """
        dist.destroy_process_group()
        del self._cpu_group


@contextmanager
def joined() -> Iterator[Ranks]:
    """Those that torchrun started, or else this process alone."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **alone)
    ranks = Ranks(device)
    yield ranks
    ranks.leave()
