"""Joins the user's terminal to a pseudo-terminal inside a sandbox, through named pipes.

The sandbox never holds the user's own terminal, so nothing in it can type into that.
"""

import asyncio
import os
import secrets
import shlex
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from pathlib import Path

from megaflow.cli.terminal import one_line
from megaflow.infra.sandboxes import Sandbox
from megaflow.schemas.errors import BadInput

FOLDER = "/opt/megaflow/terminal"
FOR_EVER = 10**9
CONNECT_SECONDS = 60

_PIPES = ("keys", "screen", "sizes")
_CONNECT = f"exec 210<{FOLDER}/keys 211>{FOLDER}/screen 212<{FOLDER}/sizes"
_SESSION = files(__package__).joinpath("terminal_session.bash").read_text()
_CHUNK = 2**16


@contextmanager
def pipes(parent: Path) -> Iterator[Path]:
    """The folder to show at FOLDER. The sandbox's user may be anyone, so only its name keeps others out."""
    outer = parent / secrets.token_hex(4)
    folder = outer / secrets.token_hex(16)
    try:
        try:
            folder.mkdir(parents=True)
            for path, mode in {parent: 0o755, outer: 0o711, folder: 0o755}.items():
                path.chmod(mode)
        except OSError as error:
            raise BadInput(f"cannot make a folder in {parent}: {error.strerror}") from error
        yield folder
    finally:
        shutil.rmtree(outer, ignore_errors=True)


async def attach(sandbox: Sandbox, folder: Path, prompt: str) -> int:
    """Run an interactive bash that has the held-open shell's folder, variables and functions. Return its exit code."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        keys, screen, sizes = await _connect(stack, sandbox, folder)

        def show() -> None:
            with suppress(BlockingIOError):
                sys.stdout.buffer.write(os.read(screen, _CHUNK))
                sys.stdout.buffer.flush()

        def resize() -> None:
            columns, rows = os.get_terminal_size(sys.stdin.fileno())
            with suppress(BlockingIOError):
                os.write(sizes, f"{rows} {columns}\n".encode())

        stack.callback(termios.tcsetattr, sys.stdin, termios.TCSADRAIN, termios.tcgetattr(sys.stdin))
        tty.setraw(sys.stdin, termios.TCSANOW)
        loop.add_reader(screen, show)
        stack.callback(loop.remove_reader, screen)
        loop.add_signal_handler(signal.SIGWINCH, resize)
        stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        resize()
        os.set_blocking(keys, True)
        threading.Thread(target=_type, args=[os.dup(keys)], daemon=True).start()

        kind = "dumb" if os.environ.get("TERM") == "dumb" else "xterm-256color"  # The image may know no rarer one.
        outcome = await sandbox.run(f"(set -- {shlex.join([kind, prompt])}\n{_SESSION})", FOR_EVER)
        show()  # One chunk is all that a pipe holds.
    return outcome.exit_code or 0


async def read_input() -> str:
    """All of standard input. Its thread is left behind on Ctrl-C, where `to_thread` would be waited for."""
    loop = asyncio.get_running_loop()
    text: asyncio.Future[bytes] = loop.create_future()

    def read() -> None:
        loop.call_soon_threadsafe(text.set_result, b"".join(iter(lambda: os.read(0, _CHUNK), b"")))

    threading.Thread(target=read, daemon=True).start()
    return (await text).decode(errors="replace")


async def _connect(stack: ExitStack, sandbox: Sandbox, folder: Path) -> list[int]:
    """The pipes have names only until both ends are open."""
    ends = []
    for name in _PIPES:
        os.mkfifo(folder / name)
        (folder / name).chmod(0o666)
        ends.append(os.open(folder / name, os.O_RDWR | os.O_NONBLOCK))
        stack.callback(os.close, ends[-1])
    outcome = await sandbox.run(_CONNECT, CONNECT_SECONDS)
    for name in _PIPES:
        (folder / name).unlink()
    if outcome.exit_code != 0:
        raise BadInput(f"the sandbox cannot open {folder}, as on another machine's engine: {one_line(outcome.output)}")
    return ends


def _type(keys: int) -> None:
    with suppress(OSError):
        while typed := os.read(sys.stdin.fileno(), _CHUNK):
            os.write(keys, typed)
    os.kill(os.getpid(), signal.SIGTERM)  # The terminal has hung up.
