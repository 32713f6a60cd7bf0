"""The helper container's image, made of this machine's own Python and programs so that nothing has to be pulled."""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.resources import files
from inspect import getsource
from pathlib import Path
from typing import Any

from docker.errors import NotFound

from megaflow.infra.sandboxes import helper_server
from megaflow.infra.sandboxes.enter import PYTHON_OPTIONS
from megaflow.infra.sandboxes.firewall import find_program
from megaflow.infra.sandboxes.libraries import libraries_of

REPOSITORY = "megaflow-helper"
ENTER = files(__package__).joinpath("enter.py").read_text()

_OUR_MODULES = ["namespace.system_calls", "namespace.chroot", "namespace.disk_usage", "checkpoints"]
_OUR_MODULES += ["checkpoints.files", "checkpoints.processes", "checkpoints.operations", "checkpoints.inspection"]
"""Those of `megaflow.infra` that the server imports, each after those that it imports itself."""
_LOAD = """
import sys, types
for name, source in {sources!r}:
    sys.modules[name] = types.ModuleType(name)
    exec(source, vars(sys.modules[name]))
"""
_SOURCES = [(name, getsource(import_module(name))) for name in map("megaflow.infra.{}".format, _OUR_MODULES)]
SERVER = _LOAD.format(sources=[("megaflow", ""), *_SOURCES]) + getsource(helper_server)
"""It is one text, so that it runs in any image that has Python."""

_PROGRAMS = ("du", "nft", "nsenter")
_LIST_MODULES = """
import sys
for source in sys.argv[1:]:
    exec(source, {"__name__": "script"})
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", None) or "", getattr(module, "__cached__", None) or "", sep="\\n")
"""


def provide(client: Any) -> str:
    """Give the engine the image unless it has it, and return its name."""
    python = Path(sys.executable).resolve()
    modules = [Path(it) for it in _output(python, *PYTHON_OPTIONS, "-c", _LIST_MODULES, SERVER, ENTER).splitlines()]
    programs = [Path(path) for path in map(find_program, _PROGRAMS) if path]
    libraries = libraries_of(python, *programs, *(module for module in modules if module.suffix == ".so"))
    paths = sorted({path for path in (python, *modules, *programs, *libraries) if path.is_file()})
    tag = hashlib.sha256(repr([(path, path.stat().st_size) for path in paths]).encode()).hexdigest()[:16]

    with suppress(NotFound):
        client.inspect_image(f"{REPOSITORY}:{tag}")
        return f"{REPOSITORY}:{tag}"
    settings = [f"ENV LD_LIBRARY_PATH={_folders(libraries)}", f"ENV PATH=/python:{_folders(programs)}"]
    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as tar:
            for path in paths:
                tar.add(path, os.path.normpath(path), filter=_as_roots)
            link = tarfile.TarInfo("python/python3")
            link.type, link.linkname = tarfile.SYMTYPE, str(python)
            tar.addfile(link)
        file.flush()
        client.import_image(file.name, REPOSITORY, tag, changes=settings)
    return f"{REPOSITORY}:{tag}"


def _as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    return member


def _folders(paths: list[Path]) -> str:
    return ":".join(dict.fromkeys(os.path.normpath(path.parent) for path in paths))


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout
