"""The commands that start vLLM and SGLang as the gateway needs them."""

import json
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from megaflow.schemas.errors import BadInput, to_install

VLLM_FLAGS = (
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--generation-config=vllm",  # Or the model's own top-k and penalties would apply unasked.
    "--enable-auto-tool-choice",
)
SGLANG_FLAGS = (
    "--enable-cache-report",
    "--enable-metrics",
    "--sampling-defaults=openai",
    "--tool-call-parser=auto",
    "--reasoning-parser=auto",
)
START_SGLANG = """
import os, runpy, sys
if key := os.environ.pop("MEGAFLOW_SGLANG_KEY", ""):
    sys.argv.insert(1, f"--api-key={key}")
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
"""
"""SGLang takes its key only as a flag, and any user of the machine can read a process's command line."""
VLLM_PARSERS = {
    "<|channel|>": ("openai", "openai_gptoss"),
    "<seed:tool_call>": ("seed_oss", "seed_oss"),
    "<minimax:tool_call>": ("minimax_m2", "minimax_m2"),
    "<|tool_calls_section_begin|>": ("kimi_k2", "kimi_k2"),
    "<arg_key>": ("glm47", "glm47"),
    "<parameter=": ("qwen3_coder", "qwen3"),
    "[TOOL_CALLS]": ("mistral", "mistral"),
    "<|start_header_id|>": ("llama3_json", "deepseek_r1"),
    "": ("hermes", "qwen3"),
}
"""For tool calls and for reasoning, by a mark in the chat template, since a checkpoint's name tells nothing."""


class LaunchCommand(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


def command(kind: str, model: str, host: str, port: int, key: str | None, arguments: list[str]) -> LaunchCommand:
    """`arguments` come last, where both servers let a flag win."""
    if not find_spec(kind):
        remedy = to_install(kind) if kind == "vllm" else f"pip install '{kind}'"
        raise BadInput(f"{kind} is not installed: {remedy}")
    address = [f"--host={host}", f"--port={port}"]
    if kind == "sglang":
        flags = [f"--model-path={model}", *SGLANG_FLAGS, *address, *arguments]
        return LaunchCommand([sys.executable, "-c", START_SGLANG, *flags], {"MEGAFLOW_SGLANG_KEY": key or ""})

    server = ["vllm.entrypoints.launchers.api_server.entry", f"--model={model}", *VLLM_FLAGS, *_parsers(model)]
    variables = {"VLLM_SERVER_DEV_MODE": "1"} | ({"VLLM_API_KEY": key} if key else {})
    return LaunchCommand([sys.executable, "-m", *server, *address, *arguments], variables)


def _parsers(model: str) -> list[str]:
    template = _read(model, "chat_template.jinja") or _read(model, "tokenizer_config.json", "chat_template")
    tools, reasoning = next(parsers for mark, parsers in VLLM_PARSERS.items() if mark in template)
    # A reasoning parser would take a plain model's whole answer for thought, so the reply's opening decides.
    thinks = tools == "openai" or "think" in template.rpartition("add_generation_prompt")[2]
    return [f"--tool-call-parser={tools}", *([f"--reasoning-parser={reasoning}"] if thinks else [])]


def _read(model: str, name: str, field: str | None = None) -> str:
    """Empty if it cannot be had. The server explains a wrong model better than this could."""
    with suppress(Exception):
        from huggingface_hub import hf_hub_download

        text = (Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))).read_text("utf-8")
        return str(json.loads(text)[field]) if field else text
    return ""
