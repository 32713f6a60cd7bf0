"""What a sandbox's commands have left running, read from its /proc inside a chroot, and how to start that again."""

import os
import re
import shlex
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

MAX_PROCESSES = 100

_EXEC_SECONDS = 0.05
"""A shell's `command &` returns a moment before its copy of the shell has become the command."""
_OF_A_SHELL = b"__mf"
_OF_THE_HELD_SHELL = b"__mf_next"
_EXITING_OR_SIGNALLED = 0x404
_LISTENING = "0A"


class Process(TypedDict):
    program: str
    arguments: list[str]
    folder: str
    variables: list[str]
    user: str
    umask: NotRequired[str]
    files: list[str]
    """Its standard input, output and error."""


class Running(TypedDict):
    processes: list[Process]
    """The oldest first, and without those that they started."""
    ports: list[int]
    obstacle: str | None


class _Entry(NamedTuple):
    pid: int
    parent: int
    group: int
    has_terminal: bool
    started: int
    command: bytes


class _Obstacle(Exception):
    pass


def running() -> Running:
    began = time.monotonic()
    while True:
        roots, has_terminal = _roots()
        is_settled = not any(_OF_A_SHELL in it.command or not it.command for it in roots)
        if is_settled or time.monotonic() - began > _EXEC_SECONDS or all(map(_is_old, roots)):
            break
        time.sleep(0.002)
    try:
        if has_terminal:
            raise _Obstacle("a process has a terminal, as in tmux or screen")
        if len(roots) > MAX_PROCESSES:
            raise _Obstacle(f"over {MAX_PROCESSES} commands are running")
        processes = list(filter(None, map(_describe, roots)))
    except _Obstacle as obstacle:
        return {"processes": [], "ports": [], "obstacle": str(obstacle)}
    return {"processes": processes, "ports": listening_ports() if processes else [], "obstacle": None}


def listening_ports() -> list[int]:
    """Those that the kernel chose are left out, since it will choose others."""
    rows = [row.split() for name in ("tcp", "tcp6") for row in _read(f"1/net/{name}").decode().splitlines()[1:]]
    ports = {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
    return sorted(port for port in ports if not 32768 <= port <= 60999)


def command_line(process: Process) -> str:
    return os.fsencode(shlex.join(process["arguments"])[:200]).decode(errors="replace")


def start_script(process: Process) -> str:
    """Bash code that starts it in the background."""
    name, *arguments = process["arguments"]
    variables = [it for it in process["variables"] if re.match(r"[A-Za-z_]\w*=", it, re.ASCII)]
    source, output, errors = map(shlex.quote, process["files"])
    return f"""set -m; cd -- {shlex.quote(process["folder"])} && [[ -x {shlex.quote(process["program"])} ]] || exit
    (
        umask {shlex.quote(process.get("umask", "022"))}; export -n $(compgen -e); export {shlex.join(variables)}
        exec -a {shlex.join([name, process["program"], *arguments])}
    ) <{source} >>{output} 2>>{errors} &"""


def _roots() -> tuple[list[_Entry], bool]:
    """The children of PID 1 and of the held-open shell that are not ours. A program that is an agent counts as ours."""
    entries = {it.pid: it for it in _entries()}
    if not (first := entries.pop(1, None)):
        raise ProcessLookupError("the sandbox has ended")
    children = sorted((it for it in entries.values() if it.parent == 1), key=lambda it: it.started)
    shell = next((it.pid for it in children if it.pid == it.group and _OF_THE_HELD_SHELL in it.command), 1)
    outermost = (it for it in entries.values() if it.parent == shell or (it.parent and it.parent not in entries))
    roots = [it for it in outermost if it.pid != shell and it.group != first.group and it.command != first.command]
    return sorted(roots, key=lambda it: (it.started, it.pid)), any(it.has_terminal for it in entries.values())


def _entries() -> Iterable[_Entry]:
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        if (fields := _read(f"{pid}/stat").rpartition(b")")[2].split()) and not _is_ending(fields):
            parent, group, terminal, started = (int(fields[place]) for place in (1, 2, 4, 19))
            yield _Entry(int(pid), parent, group, bool(terminal), started, _read(f"{pid}/cmdline"))


def _is_ending(stat: list[bytes]) -> bool:
    """One that has been killed stays for as long as it waits for a CPU."""
    return stat[0] == b"Z" or bool(int(stat[6]) & _EXITING_OR_SIGNALLED or int(stat[28]) & 1 << signal.SIGKILL - 1)


def _is_old(entry: _Entry) -> bool:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - entry.started / os.sysconf("SC_CLK_TCK") > 1


def _describe(entry: _Entry) -> Process | None:
    """None if it has ended meanwhile."""
    arguments, own = os.fsdecode(entry.command).split("\0")[:-1], Path(f"/proc/{entry.pid}")
    if _OF_A_SHELL in entry.command:
        raise _Obstacle("a copy of a shell is running in the background, which has no command line of its own")
    try:
        program, folder = (str((own / name).readlink()) for name in ("exe", "cwd"))
        status = dict(line.split(":", 1) for line in (own / "status").read_text("utf-8", "replace").splitlines())
        files = [_target(own / "fd" / str(number)) for number in range(3)]
    except (FileNotFoundError, ProcessLookupError):
        return None
    name = os.fsencode(Path(program).name).decode(errors="replace")
    if not arguments or not arguments[-1] or re.search(r"\s|:$", arguments[0]):
        raise _Obstacle(f"{name} is running, and has written over its command line")
    if " (deleted)" in program + folder or not files[0].startswith("/"):
        raise _Obstacle(f"{name} is running, and reads from a pipe or has lost its program or its folder")
    uid, gid = (status[kind].split()[0] for kind in ("Uid", "Gid"))
    return {
        "program": program,
        "arguments": arguments,
        "folder": folder,
        "variables": os.fsdecode(_read(f"{entry.pid}/environ")).split("\0"),
        "user": uid if uid == gid else f"{uid}:{gid}",
        "umask": status.get("Umask", "022").strip(),
        "files": [it if it.startswith("/") and not it.endswith(" (deleted)") else os.devnull for it in files],
    }


def _target(link: Path) -> str:
    with suppress(FileNotFoundError):
        return str(link.readlink())
    return os.devnull


def _read(path: str) -> bytes:
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{path}", "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()
    return b""
