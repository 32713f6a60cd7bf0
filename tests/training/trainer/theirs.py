"""Run with verl: the same steps in the plainest way, with its GSPO loss, and how far the trainer's are from them."""

import json
import sys
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.workers.config import ActorConfig

from megaflow.training.trainer.gspo import gspo
from tests.training.trainer.made_up import RECIPE, groups


def verls_loss(logprobs, old, advantages, low, high):
    """Each rollout is a row."""
    mask = pad_sequence([torch.ones_like(row) for row in old], batch_first=True)
    config = ActorConfig(
        strategy="fsdp2", rollout_n=1, ppo_micro_batch_size_per_gpu=1, clip_ratio_low=low, clip_ratio_high=high
    )
    return get_policy_loss_fn("gspo")(
        old_log_prob=pad_sequence(old, batch_first=True),
        log_prob=pad_sequence(logprobs, batch_first=True),
        advantages=advantages[:, None] * mask,
        response_mask=mask,
        loss_agg_mode="seq-mean-token-mean",
        config=config,
    )[0]


def on_the_same_tensors():
    torch.manual_seed(0)
    lengths, advantages = torch.randint(1, 40, [64]), torch.randn(64, dtype=torch.float64)
    owners = torch.arange(64).repeat_interleave(lengths)
    old = -3 * torch.rand(len(owners), dtype=torch.float64)
    new = (old + 2e-3 * torch.randn_like(old)).requires_grad_()

    losses, clipped = gspo(new, old, owners, advantages, 2e-4, 4e-4)
    theirs = verls_loss(new.split(lengths.tolist()), old.split(lengths.tolist()), advantages, 2e-4, 4e-4)
    return {
        "losses": [losses.mean().item(), theirs.item()],
        "gradients": [torch.autograd.grad(loss, new)[0].tolist() for loss in (losses.mean(), theirs)],
        "clipped": [int((clipped & side).sum()) for side in (advantages < 0, advantages > 0)],
    }


def score(model, rollout):
    parts = []
    for sample in rollout.training_samples:
        ids = torch.tensor(sample.input_ids)
        logprobs = (model(ids[None]).logits[0, :-1] / RECIPE["temperature"]).log_softmax(-1)
        parts.append(logprobs.gather(1, ids[1:, None])[torch.tensor(sample.loss_mask[1:]).bool(), 0])
    return torch.cat(parts)


def take_step(model, optimiser, step):
    pairs = [it for group in groups(step) for it in zip(group.rollouts, group.advantages(), strict=True)]
    rollouts, advantages = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
    with torch.no_grad():
        old = [score(model, rollout) for rollout in rollouts]
    losses, norms, size = [], [], RECIPE["minibatch"]
    for part in 2 * [slice(start, start + size) for start in range(0, len(rollouts), size)]:
        new = [score(model, rollout) for rollout in rollouts[part]]
        loss = verls_loss(new, old[part], torch.tensor(advantages[part]), RECIPE["clip_low"], RECIPE["clip_high"])
        optimiser.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        losses.append(loss.item())
        optimiser.step()
    return {"loss": fmean(losses), "grad_norm": fmean(norms)}


def through_the_model(source):
    model = AutoModelForCausalLM.from_pretrained(source)
    optimiser = torch.optim.Adam(model.parameters(), RECIPE["learning_rate"])
    return [take_step(model, optimiser, step) for step in (1, 2)], model.state_dict()


def compare(start, wanted, output):
    """The distance from the wanted weights, as a share of the way that those moved."""
    ours = load_file(Path(output, "checkpoints/step-2/model/model.safetensors"))
    return {
        "error": max(float((ours[it] - wanted[it]).norm() / (wanted[it] - start[it]).norm()) for it in start),
        "unmoved": sorted(name for name in start if torch.equal(ours[name], start[name])),
        "has_head": torch.equal(ours["lm_head.weight"], ours["model.embed_tokens.weight"]),
    }


source, *outputs = sys.argv[1:]
steps, wanted = through_the_model(source)
start = load_file(Path(source, "model.safetensors"))
compared = {Path(output).name: compare(start, wanted, output) for output in outputs}
print(json.dumps({"tensors": on_the_same_tensors(), "steps": steps, "weights": compared}))
