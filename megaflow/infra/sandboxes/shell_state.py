"""Turns what the held-open shell says of itself into bash code that makes a new shell the same."""

import re

_VARIABLE = re.compile(
    rb"""declare -\S+ (\w+)(?:=(?:"(?:[^"\\]|\\.)*+"|\$'(?:[^'\\]|\\.)*+'|[^\n"])*+)?\n""", re.DOTALL
)
_OWN_VARIABLE = re.compile(
    rb"__mf\w*|_|BASH(OPTS|PID|_(?!ENV$)\w+)?|COMP_WORDBREAKS|DIRSTACK|EPOCH\w+|E?UID|FUNCNAME|GROUPS|HISTCMD|LINENO"
    rb"|PIPESTATUS|PPID|PWD|S?RANDOM|SECONDS|SHELLOPTS"
)
_OWN_FUNCTION = re.compile(rb"(?ms)^__mf_\w+ \(\) \n\{ \n.*?^\}\n")


def script_of(description: bytes) -> bytes:
    """`description` has its variables, its functions, and the commands that set its folder and options."""
    variables, functions, options = [*description.split(b"\0", 2), b"", b""][:3]
    kept = [found[0] for found in _VARIABLE.finditer(variables) if not _OWN_VARIABLE.fullmatch(found[1])]
    # Functions that were written for extglob parse only with it.
    return b"".join([*kept, b"builtin shopt -s extglob\n", _OWN_FUNCTION.sub(b"", functions), options])
