"""From parsed flags to an exit code: settings, logs, signals and errors, the same for every command."""

import asyncio
import inspect
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Coroutine
from importlib import import_module
from typing import Any

from megaflow.cli.terminal import one_line, tell
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.models import Sampling
from megaflow.schemas.settings import Settings
from megaflow.wiring import loop
from megaflow.wiring.settings import configure_logs, load_settings

BAD_INPUT = 2
INTERRUPTED = 130


def launch(command: str, parameters: dict[str, Any]) -> int:
    """`command` is a module of this package and a function in it, which takes the settings and the other parameters."""
    module, function = command.split(".")
    verbose = parameters.pop("verbose")
    try:
        flags = _take_flags(parameters)
        settings = load_settings(flags)
        configure_logs(settings, logging.DEBUG if verbose else logging.INFO if module == "serve" else logging.WARNING)
        call = getattr(import_module(f"{__package__}.{module}"), function)
        if "flags" in inspect.signature(call).parameters:
            parameters["flags"] = flags
        outcome = call(settings, **parameters)
        only_talks = parameters.get("role") in ("agent", "scheduler", "gateway")  # These start no processes.
        return outcome if isinstance(outcome, int) else loop.run(_until_signalled(outcome), only_talks)
    except (KeyboardInterrupt, asyncio.CancelledError):
        return INTERRUPTED
    except Exception as raised:
        error = _first_leaf(raised)
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains as it exits.
            return 128 + signal.SIGPIPE
        if not isinstance(error, MegaFlowError):
            raise
        if verbose:
            traceback.print_exception(error)
        tell(f"error: {one_line(str(error))}")
        return BAD_INPUT


def _take_flags(parameters: dict[str, Any]) -> dict[str, Any]:
    """Move out the parameters that are settings."""

    def take(names: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name in names if (value := parameters.pop(name, None)) not in (None, ())}

    flags, sampling = take(Settings.model_fields), take(Sampling.model_fields)
    if "extra_body" in sampling:
        try:
            sampling["extra_body"] = json.loads(sampling["extra_body"])
        except (ValueError, RecursionError) as error:
            raise BadInput(f"--extra-body must be a JSON object: {error}") from None
    return flags | ({"sampling": sampling} if sampling else {})


async def _until_signalled(command: Coroutine[None, None, int]) -> int:
    """The first signal lets the command clean up. A second one ends the process at once."""
    handle, task = asyncio.get_running_loop().add_signal_handler, asyncio.ensure_future(command)
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop() -> None:
        task.cancel()
        for number in signals:
            handle(number, os._exit, INTERRUPTED)

    for number in signals:
        handle(number, stop)
    return await task


def _first_leaf(error: BaseException) -> BaseException:
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
