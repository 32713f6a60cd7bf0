"""Keeps secrets out of an agent's settings, which travel in events and can be read in the sandbox."""

import re

import structlog

from megaflow.schemas.errors import BadInput

# Text, and not a parsed file, since a user's own agent may have any format and a comment can hold a key too.
_EQUALS = r"""["']?\s*[:=]\s*(?:[>|][-+]?\s+|[&!]\S+\s+)?["']{0,3}"""
_QUOTED = r"""(?<=")[^\s"${][^\s"]{5,}(?=")|(?<=')[^\s'${][^\s']{5,}(?=')"""
_VALUE = rf"""(?:{_QUOTED}|[\w+/.~-][^\s"',;{{}}()\[\]]{{5,}}+(?<!:)(?!\())"""
MODEL_KEY = re.compile(rf"((?<![\w.-])api[_-]?key{_EQUALS}){_VALUE}", re.I)
"""A value of under 6 characters is a stand-in such as EMPTY, and one that starts with $ names a variable."""
OTHER_SECRET = re.compile(
    r"(?:api[_-]?key|(?:auth|access|api|hf|github|gh)[_-]?token|secret(?:[_-]?(?:access[_-]?)?key)?|password)"
    + _EQUALS
    + _VALUE
    + r"|--[\w.-]{0,60}api[_-]key\s+[\w-]{6,}|\bBearer [\w.-]{16,}|\bsk-[\w-]{20,}"
    + rf"|authorization{_EQUALS}(?:Basic|Token) [\w+/-]{{8,}}|(?<![\w-])token{_EQUALS}(?=[\w-]{{0,99}}\d)[\w-]{{16,}}"
    + r"|://[\w.%-]{0,99}:[\w%!~.-]{6,99}@",
    re.I,
)
REMOVED = "EMPTY"

log = structlog.get_logger()


def without_model_key(config: str, source: str) -> str:
    """An agent reaches its model with the sandbox's own key, so it loses nothing."""
    text, count = MODEL_KEY.subn(rf"\g<1>{REMOVED}", config)
    if count:
        log.warning("the api_key in the agent's config is left out: only the setting api_key is used", file=source)
    return text


def refuse_secrets(text: str, source: str) -> None:
    if found := OTHER_SECRET.search(text):
        line = f", line {text.count(chr(10), 0, found.start()) + 1}" if "\n" in text else ""
        raise BadInput(f"{source}{line} seems to hold a secret, which events and the sandbox would show: take it out")
