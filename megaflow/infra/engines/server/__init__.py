"""Our own small batching server on Transformers, which speaks vLLM's API and needs no GPU."""

import argparse
import asyncio
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import structlog

from megaflow.infra.engines.server.api import EngineApi
from megaflow.infra.templates import Template
from megaflow.schemas.errors import BadInput, to_install

log = structlog.get_logger()


async def serve(model: str, host: str, port: int, key: str | None, arguments: Sequence[str]) -> None:
    """Serve until cancelled. `arguments` are further flags, in vLLM's spelling."""
    flags = _Flags().parse_args(arguments)
    if not (find_spec("torch") and find_spec("transformers")):
        raise BadInput(f"this engine needs torch: {to_install('transformers')}")
    from megaflow.infra.engines.server.batcher import Batcher
    from megaflow.infra.engines.server.model import LoadedModel

    template = await asyncio.to_thread(Template.load, model, flags.chat_template)
    network = await asyncio.to_thread(LoadedModel.load, model, flags.dtype, template.end_id)
    with Batcher(network, flags.max_num_seqs, flags.max_model_len, flags.kv_cache_memory_bytes) as sampler:
        api = EngineApi(sampler, template, flags.served_model_name or model, model, key)
        async with api.listen(host, port) as bound:
            log.info("engine is ready", model=model, host=host, port=bound, context_tokens=sampler.context_tokens)
            await asyncio.Event().wait()


class _Flags(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(prog="the transformers engine", add_help=False, allow_abbrev=False)
        self.add_argument("--served-model-name")
        self.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
        self.add_argument("--max-model-len", type=count)
        self.add_argument("--max-num-seqs", type=count, default=16)
        self.add_argument("--kv-cache-memory-bytes", type=count)
        self.add_argument("--chat-template", type=Path)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} ({' '.join(self.format_usage().split())})")


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
