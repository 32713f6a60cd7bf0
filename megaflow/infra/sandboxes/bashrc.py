"""What an image's .bashrc sets up in a terminal, for a shell that has none.

Most such files return at once in a shell that is not interactive, so an interactive one reads it and reports.
"""

import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

from megaflow.infra.sandboxes.supervisor import assignments, quote

SECONDS = 120
MAX_BYTES = 2**20

_REPORT = r"""
builtin unset HISTFILE; IFS=$'\n'
for __mf in $(builtin compgen -e); do builtin printf '%s=%s\0' "$__mf" "${!__mf}"; done >&97
builtin declare -f >&97
"""
_OF_THAT_SHELL = {"_", "BASH_ENV", "OLDPWD", "PS1", "PWD", "SHLVL"}


class Bashrc(NamedTuple):
    variables: dict[str, str]
    functions: str

    @classmethod
    def parse(cls, report: bytes, left_alone: Collection[str]) -> "Bashrc":
        *entries, functions = report.decode(errors="replace").split("\0")
        pairs = (entry.partition("=") for entry in entries)
        return cls(
            {name: it for name, _, it in pairs if name not in _OF_THAT_SHELL and name not in left_alone}, functions
        )

    @property
    def script(self) -> str:
        """Bash code that gives a shell all of it. Functions that were written for extglob parse only with it."""
        exports = "".join(f"export {quote(each)}\n" for each in assignments(self.variables))
        return f"{exports}shopt -s extglob\neval {quote(self.functions)}\nshopt -u extglob"


def needs_reading(text: str, *, is_bash_env: bool) -> bool:
    """Every bash reads the file that BASH_ENV names, which is enough unless the file asks if it is interactive."""
    code = re.sub(r"(?m)^\s*#.*", "", text)
    return bool(re.search(r"PS1|\$\{?-" if is_bash_env else r"\S", code))


def report_command(path: str) -> str:
    return f'"$BASH" --rcfile {shlex.quote(path)} -i -c {shlex.quote(_REPORT)} 97>&1 >/dev/null 2>&1'
