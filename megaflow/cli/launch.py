"""From a function to a command: flags, settings, logs, signals and errors, the same for every one."""

import asyncio
import inspect
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine
from inspect import Parameter
from pkgutil import resolve_name
from typing import Any

import typer

from megaflow.cli import options as o
from megaflow.cli.terminal import one_line, tell
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.schemas.models import Sampling
from megaflow.schemas.settings import Settings
from megaflow.wiring import loop
from megaflow.wiring.settings import configure_logs, load_settings

BAD_INPUT = 2
INTERRUPTED = 130


def command_of(target: str, help: str | None) -> Any:
    """`target` is a module of this package and a function in it.

    The function takes the settings, then `flags` if it must know which of them were given, and then its own flags.
    """
    function = resolve_name(f"{__package__}.{target.replace('.', ':')}")

    def callback(**parameters: Any) -> None:
        raise typer.Exit(_launch(function, parameters))

    vars(callback)["__signature__"] = inspect.Signature(_flags_of(function))
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(help=help)(callback)
    return typer.main.get_command(app)


def _flags_of(function: Callable[..., Any]) -> list[Parameter]:
    """In the order of its help: what is required, its settings, its own flags, and those that most commands have."""

    def flag(name: str, annotation: Any, default: Any = None) -> Parameter:
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)

    _, *parameters = inspect.signature(function).parameters.values()
    own = [flag(it.name, it.annotation, it.default) for it in parameters if it.name != "flags"]
    settings = [flag(*it) for it in getattr(function, "setting_flags", {}).items()]
    last = [flag(name, o.SETTINGS[name]) for name in getattr(function, "deployment", o.DEPLOYMENT)]
    flags = [*settings, *own, *last, flag("verbose", o.Verbose, False)]
    return sorted(flags, key=lambda it: it.default is not Parameter.empty)


def _launch(function: Callable[..., Any], parameters: dict[str, Any]) -> int:
    level = logging.INFO if function.__name__ in ("up", "worker") else logging.WARNING
    verbose = parameters.pop("verbose")
    try:
        flags = _take_flags(parameters)
        settings = load_settings(flags)
        configure_logs(settings, logging.DEBUG if verbose else level)
        if "flags" in inspect.signature(function).parameters:
            parameters["flags"] = flags
        outcome = function(settings, **parameters)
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
        return {name: value for name in names if (value := parameters.pop(name, None)) is not None}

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
