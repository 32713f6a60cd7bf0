"""The model in training, sharded over the ranks with FSDP2. All ranks call each method together."""

from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from megaflow import BadInput, MegaFlowError
from megaflow.training.trainer.config import TrainerConfig
from megaflow.training.trainer.gspo import gspo
from megaflow.training.trainer.layout import Layout, lay_out
from megaflow.training.trainer.passes import Minibatch, Pass
from megaflow.training.trainer.ranks import Ranks


class Policy:
    def __init__(self, source: str, config: TrainerConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._model, self._tokenizer = _load(source)
        self._layers = [it for it in self._model.modules() if type(it).__name__ in self._model._no_split_modules]
        self._freeze(config.frozen_layers)
        self._shard()
        self._trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimiser = torch.optim.AdamW(self._trained, config.learning_rate, weight_decay=0)

    @property
    def pass_tokens(self) -> int:
        """Rollouts share a pass through a mask of our own, which windows and recurrent layers would not obey."""
        config = self._model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
        is_plain = kinds == {"full_attention"} and not getattr(config, "sliding_window", None)
        return self._config.pass_tokens if is_plain and self._model._supports_attention_backend else 0

    def _freeze(self, count: int) -> None:
        if count >= len(self._layers):
            raise BadInput(f"frozen_layers: the model has {len(self._layers)} layers, and one must be left to train")
        if count:
            for module in [self._model.get_input_embeddings(), *self._layers[:count]]:
                module.requires_grad_(False)

    def _shard(self) -> None:
        device = self._ranks.device
        mesh = init_device_mesh(device.type, (self._ranks.count,))
        precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
        for module in [*self._layers, self._model]:
            fully_shard(module, mesh=mesh, mp_policy=precision)

    def learn(self, minibatches: list[Minibatch]) -> dict[str, float]:
        """One step. The old policy is this one as the step begins."""
        old: dict[tuple[int, int], Tensor] = {}
        sums = torch.zeros(4, device=self._ranks.device)
        with torch.no_grad():  # The first minibatch is scored by its own update, before any weight has moved.
            for number, minibatch in enumerate(minibatches[1:], 1):
                for place, episodes in enumerate(minibatch.passes):
                    old[number, place] = self._score(self._lay_out(episodes), sums[2:])

        norms = []
        for _ in range(self._config.epochs):
            for number, minibatch in enumerate(minibatches):
                for place, episodes in enumerate(minibatch.passes):
                    layout = self._lay_out(episodes)
                    logprobs = self._score(layout, None if (number, place) in old else sums[2:])
                    before = old.setdefault((number, place), logprobs.detach())
                    clips = self._config.clip_low, self._config.clip_high
                    losses, clipped = gspo(logprobs, before, layout.owners, layout.advantages, *clips)
                    # FSDP takes the mean of the ranks' gradients, and the mean that we want is over rollouts.
                    (losses.sum() * self._ranks.count / minibatch.rollouts).backward()
                    sums[:2] += torch.stack([losses.detach().sum(), clipped.sum()])
                norms.append(self._update())

        loss, clips_made, gap, tokens = self._ranks.total(sums)
        seen = self._config.epochs * sum(minibatch.rollouts for minibatch in minibatches)
        return {
            "loss": loss / seen,
            "clipped": clips_made / seen,
            "grad_norm": fmean(norms),
            "logprob_gap": gap / max(tokens, 1),
        }

    def _lay_out(self, episodes: Pass) -> Layout:
        inputs, *rest = lay_out(episodes)
        device = self._ranks.device
        return Layout({name: it.to(device) for name, it in inputs.items()}, *(it.to(device) for it in rest))

    def _score(self, layout: Layout, gaps: Tensor | None) -> Tensor:
        """The sampled tokens' logprobs. Their distance from the engine's, and their count, are added to `gaps`."""
        for layer in self._layers:  # This alone makes a layer recompute its activations, and leaves dropout off.
            layer.training = layout.inputs["input_ids"].numel() > self._config.pass_tokens
        logits = self._model(**layout.inputs, use_cache=False).logits.flatten(0, 1).float()

        def at(temperature: float) -> Tensor:
            tempered = logits if temperature == 1 else logits / temperature
            return tempered.log_softmax(-1)[layout.places, layout.tokens]

        logprobs = at(self._config.temperature)
        if gaps is not None and layout.advantages.any():
            with torch.no_grad():
                ours = logprobs if self._config.temperature == 1 else torch.where(layout.is_raw, at(1), logprobs)
                gaps[0] += (ours - layout.engine_logprobs).abs().sum()
                gaps[1] += len(ours)
        return logprobs

    def _update(self) -> float:
        norm = float(torch.nn.utils.clip_grad_norm_(self._trained, self._config.max_grad_norm).full_tensor())
        if not norm < torch.inf:
            raise MegaFlowError("the gradient is not finite, so this step was not taken: try a lower learning_rate")
        self._optimiser.step()
        self._optimiser.zero_grad()
        return norm

    def export(self, folder: Path) -> None:
        options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = states.get_model_state_dict(self._model, options=options)
        if self._ranks.is_first:
            # As a copy, a tied tensor is saved under both names. Without that, vLLM reloads it wrongly.
            weights |= {name: weights[name].clone() for name in self._model.all_tied_weights_keys}
            self._model.save_pretrained(folder, state_dict=weights)
            self._tokenizer.save_pretrained(folder)

    def save_optimiser(self, folder: Path) -> None:
        dcp.save(self._moments(), checkpoint_id=folder)

    def load_optimiser(self, folder: Path) -> None:
        """Any number of ranks may have saved it."""
        dcp.load(self._moments(), checkpoint_id=folder)

    def _moments(self) -> dict[str, Any]:
        """The optimiser's own tensors, without its settings, which the config decides."""
        return {"state": states.get_optimizer_state_dict(self._model, self._optimiser)["state"]}


def _load(source: str) -> tuple[Any, Any]:
    if source.startswith((".", "/")) and not Path(source).is_dir():
        raise BadInput(f"weights: {source} is no folder")
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise BadInput(f"weights: cannot load {source}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"weights: {source} lacks {len(missing)} tensors, such as {missing[0]}")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # Or gradients would flow back through frozen layers.
    return model.eval(), tokenizer
