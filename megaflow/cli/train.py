"""`train` checks all that it can without torch, and then starts the trainer."""

import os
import signal
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from megaflow import tasksets
from megaflow.cli.terminal import tell
from megaflow.schemas.errors import BadInput, to_install
from megaflow.schemas.settings import Settings
from megaflow.training.trainer.config import TrainerConfig, read_config
from megaflow.wiring.settings import load_settings


def train(
    _: Settings,
    flags: dict[str, Any],
    path: Annotated[str, Argument(metavar="CONFIG.toml", help="The model, the tasks and the recipe.")],
    ranks: Annotated[
        int | None, Option(metavar="N", min=1, max=64, help="Start torchrun with this many processes.")
    ] = None,
) -> int:
    config = read_config(Path(path))
    given = config.settings | flags
    try:
        settings = load_settings(given)
    except BadInput as error:
        raise BadInput(f"{path}: settings: {str(error).partition(': ')[2]}") from None
    is_first = os.environ.get("RANK", "0") == "0"
    tasks, held_out = _tasks(config, settings, path) if is_first else ([], [])
    if missing := [name for name in ("torch", "transformers", "tensorboard") if not find_spec(name)]:
        raise BadInput(f"{missing[0]} is not installed: {to_install('train')}")

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    elif ranks:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        os.execv(sys.executable, [sys.executable, "-m", *torchrun, "-m", "--", "megaflow", *sys.argv[1:]])

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers of its own close their sandboxes.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from megaflow.training.trainer import loop

    loop.train(config, tasks, held_out, given, _report)
    return 0


def _tasks(config: TrainerConfig, settings: Settings, path: str) -> tuple[list[tasksets.Loaded], list[tasksets.Loaded]]:
    tasks = list(tasksets.load(config.tasks, settings.filters, settings.slice))
    held_out = list(tasksets.load(config.evaluation.tasks)) if config.evaluation else []
    if both := {it.name for it in tasks} & {it.name for it in held_out}:
        raise BadInput(f"{path}: evaluation.tasks: {min(both)!r} is not held out, since it is in tasks too")
    return tasks, held_out


def _end_with(torchrun: int) -> None:
    """A torchrun that is killed leaves its ranks training."""
    while os.getppid() == torchrun:
        time.sleep(0.2)
    os._exit(1)


def _report(line: dict[str, Any]) -> None:
    if line["kind"] == "start":
        tell(f"run {line['run']}, from step {line['step']}")
        return
    shown = [name for name in ("reward", "success", "clipped", "grad_norm") if line.get(name) is not None]
    tell(f"{line['kind']} {line['step']}: {', '.join(f'{name} {line[name]:.3g}' for name in shown) or 'none graded'}")
