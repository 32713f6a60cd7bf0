"""The process that is root in the namespace. It does nothing slow itself, and ends when its line to the host does."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from megaflow.infra.namespace import system_calls as system
from megaflow.infra.namespace.ids import IdMap
from megaflow.infra.namespace.messages import receive, send

MODULES = [
    "megaflow.infra.checkpoints.inspection",
    "megaflow.infra.checkpoints.operations",
    "megaflow.infra.checkpoints.uploads",
    "megaflow.infra.images.store.operations",
    "megaflow.infra.namespace.chroot",
    "megaflow.infra.namespace.disk_usage",
    "megaflow.infra.namespace.launch",
]
"""Those whose functions the host calls. They are imported first, since the namespace's root may not be able to."""


def main(descriptor: int) -> NoReturn:
    for module in MODULES:
        import_module(module)
    os.umask(0o022)
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _serve(socket.socket(fileno=descriptor))


def unshare() -> None:
    with suppress(PermissionError):
        os.setgroups([])
    system.call("unshare", system.CLONE_NEWUSER)


def become_root(ids: IdMap) -> None:
    if ids.has_range:
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    system.call("prctl", system.PR_SET_DUMPABLE, 1)  # Or it could not write its children's maps.


def start_worker(line: int) -> int:
    if not (pid := os.fork()):
        _work(line)
    return pid


def _work(line: int) -> NoReturn:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    system.call("prctl", system.PR_SET_PDEATHSIG, signal.SIGTERM)
    _serve(socket.socket(fileno=os.dup(line)))


def _serve(line: socket.socket) -> NoReturn:
    try:
        while True:
            _answer(line, *receive(line))
    finally:
        os._exit(0)


def _answer(line: socket.socket, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        send(line, (function(*arguments), None))
    except Exception as error:
        send(line, (None, error))
