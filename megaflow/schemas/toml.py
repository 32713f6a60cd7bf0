"""Parsing users' TOML in bounded time and memory."""

import re
import tomllib
from typing import Any

MAX_KEY_PARTS = 32
"""The parser's memory grows with the square of a dotted key's length."""

_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}'
    r"|'''.*?'{3,5}"
    r'|"(?:\\.|[^"\\\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+"
    r"|(?P<dot>\.)|(?P<end>[=,\n\[\]{}])",
    re.DOTALL,
)


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError` for anything that is wrong with it."""
    dots = 0
    for token in _TOKEN.finditer(text):
        dots = 0 if token["end"] else dots + bool(token["dot"])
        if dots >= MAX_KEY_PARTS:
            line = text.count("\n", 0, token.start()) + 1
            raise ValueError(f"a key has over {MAX_KEY_PARTS} dotted parts (at line {line})")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None
