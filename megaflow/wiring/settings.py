"""Reading the settings, and setting up the logs."""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import structlog
from pydantic import ValidationError
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsError

from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.sandbox_kinds import BUILT_IN
from megaflow.schemas.settings import Settings
from megaflow.schemas.toml import parse_toml

FILE = Path("megaflow.toml")
NAME_TABLES = ("agents", "models", "queues", "image_mirrors", "registries", "types", "vswitches")
"""Their keys are the user's own."""
PROVIDER_KEYS = {"api.openai.com": "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """Flags win over MEGAFLOW_* variables, which win over megaflow.toml in the working folder."""
    defaults = _read_file()

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, InitSettingsSource(settings_cls, defaults)

    try:
        settings = Layered(**flags)
        usual_key = _provider_key(settings.base_url or "")
        if usual_key and not settings.api_key:
            settings = Layered(**{**flags, "api_key": usual_key})
    except ValidationError as error:
        raise BadInput(f"bad setting in the flags, the MEGAFLOW_* variables or {FILE}: {explain(error)}") from None
    except SettingsError as error:
        raise BadInput(f"a MEGAFLOW_* variable that holds a table must be JSON: {error}") from None
    if settings.sandbox and settings.sandbox not in BUILT_IN:
        from megaflow.wiring.sandboxes import refuse_unknown_kind  # It is slow to import, and seldom needed.

        refuse_unknown_kind(settings.sandbox)
    return settings


def _provider_key(base_url: str) -> str | None:
    """A provider's key goes only to that provider, or to one of its regions, and only over TLS."""
    urls = [urlsplit(url) for url in base_url.split(",")]
    for host, variable in PROVIDER_KEYS.items():
        if all(url.scheme == "https" and f".{url.hostname}".endswith(f".{host}") for url in urls):
            return os.environ.get(variable)
    return None


def _read_file() -> dict[str, Any]:
    try:
        table = parse_toml(FILE.read_text(encoding="utf-8-sig")) if FILE.exists() else {}
    except (OSError, ValueError) as error:
        raise BadInput(f"{FILE}: {error}") from None
    return _respell(table)


def _respell(table: dict[str, Any], holds_names: bool = False) -> dict[str, Any]:
    """A setting may be written in any case and with dashes. Users' own names and request fields stay as they are."""
    respelt = {}
    for key, value in table.items():
        key = key if holds_names else key.lower().replace("-", "_")
        is_ours = isinstance(value, dict) and key not in ("extra_body", "variables")
        respelt[key] = _respell(value, not holds_names and key in NAME_TABLES) if is_ours else value
    return respelt


def configure_logs(settings: Settings, level: int) -> None:
    render: list[structlog.typing.Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if settings.log_format == "json"
        else [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback, repr_native_str=True
            )
        ]
    )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # Looked up at each line, because a progress bar stands in for standard error while it shows.
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )
    # The libraries log each retry of an outage that we already report once.
    logging.basicConfig(level=logging.WARNING if level <= logging.DEBUG else logging.CRITICAL)
