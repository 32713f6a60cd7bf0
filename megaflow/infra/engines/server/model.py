"""A Transformers model on its device, and the checks that a checkpoint passes before its weights are taken."""

from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from megaflow.infra.engines.server.sampler import SamplerError
from megaflow.infra.templates.template import cause_of
from megaflow.schemas.errors import BadInput

CPU_KV_BYTES = 2 * 2**30


class LoadedModel:
    def __init__(self, model: Any, end_id: int | None) -> None:
        config = model.config.get_text_config()
        if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise BadInput(f"this engine cannot batch layers of {', '.join(sorted(others))}, so use vLLM")

        self._model = model
        self.device = model.device
        self.context_tokens: int = config.max_position_embeddings
        self.vocabulary_size: int = model.get_input_embeddings().num_embeddings
        ends = model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self.end_ids = frozenset(end for end in [*ends, end_id] if end is not None)

        cache = self.new_cache()
        self.forward(cache, [[0]], [1])
        self._token_bytes: int = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    @classmethod
    def load(cls, source: str, dtype: str, end_id: int | None) -> Self:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            model = _read(source, ["missing_keys"], dtype="float32" if (device, dtype) == ("cpu", "auto") else dtype)
            for parameter in model.parameters():
                # Until it is copied, a tensor may be a view of a file that a trainer will write over.
                parameter.data = parameter.data.to(device, copy=True)
            return cls(model.to(device), end_id)
        except Exception as error:
            raise BadInput(f"cannot load the model {source}: {cause_of(error)}") from error

    def reload(self, folder: Path) -> None:
        """The checkpoint is read whole, into main memory, before any weight is replaced."""
        if not folder.is_dir():
            raise SamplerError(f"{folder} is no folder")
        ours = {name: getattr(self._model, name) for name in ("config", "generation_config", "dtype")}
        weights = _read(str(folder), ["missing_keys", "unexpected_keys"], **ours).state_dict()

        owners: dict[int, str] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            owner = owners.setdefault(id(parameter), name)
            if weights[name].data_ptr() != weights[owner].data_ptr() and not torch.equal(weights[name], weights[owner]):
                raise SamplerError(f"the model ties {name} to {owner}, and they differ in the checkpoint")
        self._model.load_state_dict(weights)

    def kv_tokens(self, memory_bytes: int | None) -> int:
        # Half of a GPU is left for activations, and for the copy that is made when a batch changes.
        default = torch.cuda.mem_get_info()[0] // 2 if self.device.type == "cuda" else CPU_KV_BYTES
        return (memory_bytes or default) // self._token_bytes

    @staticmethod
    def new_cache() -> Any:
        # Given no config it keeps every layer whole, so that one padding fits all. The mask applies sliding windows.
        return DynamicCache()

    def forward(self, cache: Any, ids: list[list[int]], lengths: list[int], keep: int = 1) -> Any:
        """Raw logprobs after each row's last `keep` tokens. `lengths` count `ids`, and not the padding on the left."""
        new, width = len(ids[0]), max(lengths)
        positions = torch.arange(-width, 0, device=self.device) + torch.tensor(lengths, device=self.device)[:, None]
        with torch.no_grad():
            output = self._model(
                input_ids=torch.tensor(ids, device=self.device),
                attention_mask=(positions >= 0).long(),
                position_ids=positions[:, -new:],
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=keep,
            )
        return output.logits[:, -keep:].float().log_softmax(-1)


def _read(source: str, faults: list[str], **options: Any) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # Its own error does not name the tensors.
        **options,
    )
    for fault in [*faults, "mismatched_keys"]:
        if names := sorted(map(str, report[fault])):
            raise BadInput(f"the checkpoint has {len(names)} {fault.replace('_', ' ')}, such as {names[0]}")
    return model
