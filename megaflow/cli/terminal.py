"""Writing to a terminal. What a task, a model or a sandbox wrote is shown as text, and never obeyed."""

import socket
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from megaflow.schemas.text import CONTROLS, spell_out_controls


def plain(text: str) -> str:
    return spell_out_controls(text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return plain(" ".join(text.split()))


def some(names: Sequence[str]) -> str:
    return one_line(", ".join(name[:100] for name in names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")


def url_of(address: str, port: int) -> str:
    """Where others reach a server that listens on this address."""
    name = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
    return f"http://{name}:{port}"


def say(text: str) -> None:
    """A command's answer, on standard output."""
    print(plain(text), flush=True)


def say_json(text: str) -> None:
    """JSON leaves some control characters as they are, and means the same with them escaped."""
    print(CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text), flush=True)


def tell(text: str) -> None:
    """Progress and errors, on standard error."""
    print(plain(text), file=sys.stderr, flush=True)


def console(stderr: bool = False, soft_wrap: bool = False) -> Console:
    """A pipe gets whole lines, however long."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=soft_wrap,
        width=None if is_terminal else 1000,
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A name, and then figures."""
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(one_line, row))
    console().print(table)
