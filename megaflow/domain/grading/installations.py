"""Tells a runner's file that a package manager or Python's own installer wrote from one that an agent made by hand."""

import csv
import json
import re
from base64 import urlsafe_b64decode
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from posixpath import basename, dirname, join, normpath
from typing import Any, NamedTuple

from megaflow.domain.grading import runner_files
from megaflow.domain.grading.runner_files import PYTHON, Places, Role

RECORDS = (
    r"\.dist-info/(RECORD|direct_url\.json)$|^/var/lib/dpkg/(status|info/[^/]*\.md5sums)$|/conda-meta/[^/]*\.json$"
)
"""Where pip, uv, apt and conda list the files that they wrote, with their checksums."""
PYTHONS_MARK = rb"\x7fELF.*?\0Py_(Bytes)?Main\0"
"""Every build of CPython has that function."""

_EDITABLE = re.compile(rb"(?m)^import ((__editable___\w+_finder); \2\.install\(\)|(?=_\w*editable)\w+)\s*?$")
_IMPORT = re.compile(rb"import[ \t]")
"""Python runs the lines of a .pth file that start so."""
_SHIM = re.compile(r"/\.?pyenv/shims/[^/]*$")
"""pyenv writes one for each program that pip installs."""
_FORWARDER = re.compile(rb'#!(/usr)?/bin/(env )?(ba)?sh\s+(exec )?((/usr(/local)?)?/bin/)?python[\d.]* "\$@"\s*')
_MANY_IN_ONE = {f"{folder}/{name}" for folder in ("/bin", "/usr/bin") for name in ("busybox", "coreutils")}
_ENTRY_POINTS = "/entry_points.txt"
_ANY = "*"
"""Conda has no checksum for the scripts that it writes."""


class File(NamedTuple):
    target: str | None
    """Where it leads in the end, if it is a link."""
    sha256: str
    """Empty for a link, a folder, or a file too large to read."""
    md5: str
    has_pythons_mark: bool

    @property
    def identity(self) -> str:
        return self.target or self.sha256[:16]


def is_to_describe(name: str) -> bool:
    """Whether a file that has no role may say something of one that has."""
    return name == "pyvenv.cfg" or bool(runner_files.subject_of_name(name))


def is_to_read(path: str) -> bool:
    """Whether its text, if that is short, says if it matters."""
    return path.endswith((".pth", _ENTRY_POINTS)) or runner_files.subject_of_name(basename(path)) == PYTHON


class Installations:
    def __init__(self, changed: Mapping[str, File], texts: Mapping[str, bytes]) -> None:
        """`texts` has the changed records, and the changed files that are to be read."""
        self._changed, self._texts = changed, texts
        self._sums: dict[str, set[str]] = defaultdict(set)
        for record, text in texts.items():
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error):
                for path, checksum in self._listed(record, text.decode(errors="surrogateescape")):
                    self._sums[_key(path)].add(checksum)
        self._entry_points = {it for path, sums in self._sums.items() if path.endswith(_ENTRY_POINTS) for it in sums}

    def is_inert(self, path: str, role: Role) -> bool:
        """Whether nothing in it can run, although it lies where something could."""
        if self._changed[path].target:
            return False
        if role.is_module:
            return not runner_files.is_code(path)
        if (text := self._texts.get(path)) is None:
            return False
        if path.endswith(".pth"):
            return not _IMPORT.search(text)
        return b"pytest11" not in text if path.endswith(".txt") else bool(_FORWARDER.fullmatch(text))

    def is_installed(self, path: str) -> bool:
        file = self._changed[path]
        if target := file.target:
            if not _is_same_thing(path, target):
                return False
            return target not in self._changed or (not self._changed[target].target and self.is_installed(target))
        if path.endswith(f".egg-info{_ENTRY_POINTS}") and file.sha256 in self._entry_points:
            return True  # `pip install -e` leaves a copy in the project.
        if _SHIM.search(path):
            return True
        if sums := self._sums.get(_key(path)):
            if not sums.isdisjoint(filter(None, (file.sha256, file.md5, _ANY))):
                return True
            if not file.has_pythons_mark:
                return False
        return self._is_of_a_new_python(path)

    def _is_of_a_new_python(self, path: str) -> bool:
        """No record lists a Python that was built from source or unpacked, or what `virtualenv` adds to one."""
        if runner_files.subject_of_name(basename(path)) == PYTHON:
            return self._changed[path].has_pythons_mark
        if made := re.fullmatch(r"(.*)/lib/[^/]*/site-packages/_virtualenv\.(py|pth)", path):
            return f"{made[1]}/pyvenv.cfg" in self._changed and made[1] not in ("/usr", "/usr/local", "/root/.local")
        if (folder := runner_files.standard_library_of(path)) and f"{folder}/os.py" in self._changed:
            program = f"{dirname(dirname(folder))}/bin/{basename(folder)}"
            role = runner_files.role_of(path, Places([], [], [])) or Role("")
            return role.subject == PYTHON and program in self._changed and self.is_installed(program)
        return False

    def _listed(self, record: str, text: str) -> Iterator[tuple[str, str]]:
        top = dirname(dirname(record))
        if record.endswith("/RECORD"):
            is_agents_own = b'"dir_info"' in self._texts.get(f"{dirname(record)}/direct_url.json", b"")
            for name, checksum, *_ in filter(None, csv.reader(text.splitlines())):
                path = normpath(join(top, name))
                if checksum.startswith("sha256=") and (not is_agents_own or self._may_come_from_a_project(path)):
                    yield path, urlsafe_b64decode(f"{checksum.removeprefix('sha256=')}==").hex()
        elif record.endswith(".md5sums"):
            yield from ((f"/{path}", md5) for md5, path in re.findall(r"(?m)^(\w{32})  (.*)", text))
        elif record.endswith("/status"):
            yield from re.findall(r"(?m)^ (/etc/\S+) (\w{32})", text)
        elif basename(dirname(record)) == "conda-meta":
            yield from _listed_by_conda(top, json.loads(text))

    def _may_come_from_a_project(self, path: str) -> bool:
        """`pip install FOLDER` records whatever the agent has put in that folder."""
        if path.endswith(".pth"):
            rest, count = _EDITABLE.subn(b"", self._texts.get(path, b""))
            return bool(count and not _IMPORT.search(rest)) or path.endswith("-nspkg.pth")
        return not runner_files.is_hook(path)


def _listed_by_conda(prefix: str, record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """It lists a package that suits any Python as that lies in its cache, with no Python's folder before it."""
    placed = {name[name.find("site-packages/") :]: name for name in record.get("files", ()) if "site-packages/" in name}
    for entry in record["paths_data"]["paths"]:
        name, checksum = entry["_path"], entry.get("sha256")
        yield join(prefix, placed.get(name, name)), entry.get("sha256_in_prefix") or checksum or _ANY
        if checksum and (cache := record.get("extracted_package_dir")):
            yield join(cache, name), checksum


def _is_same_thing(link: str, target: str) -> bool:
    """A link to /bin/true is no Python, although nobody has changed that file."""
    if subject := runner_files.subject_of_name(basename(link)):
        return subject == runner_files.subject_of_name(basename(target)) or target in _MANY_IN_ONE
    return runner_files.is_hook(link) and runner_files.is_hook(target)


def _key(path: str) -> str:
    """Debian lists /bin/bash, which lies in /usr/bin."""
    return path.removeprefix("/usr")
