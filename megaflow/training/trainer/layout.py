"""A forward pass as tensors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megaflow.training.trainer.passes import Pass, PrefixTree, context


class Layout(NamedTuple):
    inputs: dict[str, Tensor]
    advantages: Tensor
    """One for each rollout. The tensors below have a value for each sampled token."""
    places: Tensor
    """Where its logits are among those that the model is asked to keep, counted across rows."""
    tokens: Tensor
    owners: Tensor
    engine_logprobs: Tensor
    is_raw: Tensor
    """Whether the engine's logprob is from before the temperature."""


def lay_out(episodes: Pass) -> Layout:
    samples = [(owner, sample) for owner, episode in enumerate(episodes) for sample in episode.samples]
    inputs, rows, paths = _as_tree(episodes) if len(episodes) > 1 else _as_rows(episodes)
    sampled = [
        (row, path[place - 1], sample.input_ids[place], owner, sample.logprobs[place], sample.logprobs_kind == "raw")
        for (owner, sample), row, path in zip(samples, rows, paths, strict=True)
        for place, is_sampled in enumerate(sample.loss_mask)
        if is_sampled
    ]
    lines, columns, tokens, owners, logprobs, is_raw = map(torch.tensor, zip(*sampled, strict=True))
    kept, places = columns.unique(return_inverse=True)
    advantages = torch.tensor([episode.advantage for episode in episodes], dtype=torch.float32)
    inputs["logits_to_keep"] = kept
    return Layout(inputs, advantages, lines * len(kept) + places, tokens, owners, logprobs, is_raw)


def _as_tree(episodes: Pass) -> tuple[dict[str, Tensor], list[int], list[list[int]]]:
    """Each token attends to those of its own training sample alone, so it scores as it would in a row to itself."""
    tree = PrefixTree(episodes)
    related = torch.zeros(len(tree.ids), len(tree.ids), dtype=torch.bool)
    for path in map(torch.tensor, tree.paths):
        related[path[:, None], path] = True
    inputs = {
        "input_ids": torch.tensor([tree.ids]),
        "position_ids": torch.tensor([tree.positions]),
        "attention_mask": torch.where(related.tril(), 0, -torch.inf)[None, None],
    }
    return inputs, [0] * len(tree.paths), tree.paths


def _as_rows(episodes: Pass) -> tuple[dict[str, Tensor], list[int], list[list[int]]]:
    """Padding on the right needs no mask, which for a long rollout would not fit in memory."""
    rows = [torch.tensor(context(sample)) for episode in episodes for sample in episode.samples]
    paths = [list(range(len(row))) for row in rows]
    return {"input_ids": pad_sequence(rows, batch_first=True)}, list(range(len(rows))), paths
