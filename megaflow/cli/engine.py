"""`engine` starts an inference server as the gateway needs it."""

import argparse
import asyncio
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from megaflow.cli import options as o
from megaflow.cli.terminal import tell, url_of
from megaflow.infra.engines.launch import command
from megaflow.schemas.settings import Settings


@o.setting_flags(deployment=())
async def engine(
    settings: Settings,
    kind: Annotated[
        Literal["transformers", "vllm", "sglang"],
        Argument(metavar="KIND", help="transformers, which needs no GPU, vllm or sglang."),
    ],
    name: Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- FLAGS...]", help="The server's own.")] = None,
    address: o.Address = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 8000,
) -> int:
    key = settings.api_key.get_secret_value() if settings.api_key else None
    arguments = arguments or []
    served = _served_name(name, arguments)
    model = name
    if Path(name).is_dir():  # The gateway looks for the tokenizer there, from a working folder of its own.
        model, arguments = str(Path(name).absolute()), [f"--served-model-name={name}", *arguments]

    with suppress(asyncio.CancelledError):
        if kind == "transformers":
            from megaflow.infra.engines.server import serve

            _advise(kind, served, address, port, key)
            await serve(model, address, port, key, arguments)
        else:
            server = await asyncio.to_thread(command, kind, model, address, port, key, arguments)
            _advise(kind, served, address, port, key)
            os.execve(server.arguments[0], server.arguments, os.environ | server.variables)
    return 0


def _served_name(name: str, arguments: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--served-model-name", nargs="*")
    return str((parser.parse_known_args(arguments)[0].served_model_name or [name])[0])


def _advise(kind: str, name: str, address: str, port: int, key: str | None) -> None:
    if address not in ("127.0.0.1", "::1", "localhost") and (kind == "vllm" or not key):
        tell(f"warning: whoever reaches port {port} can replace the weights, so let only the gateway reach it")
    flags = shlex.join(["--engine", kind, "--base-url", f"{url_of(address, port)}/v1", "--model", name])
    tell(f"Once it is ready{', and with the same MEGAFLOW_API_KEY' if key else ''}: megaflow run TASKS {flags}")
