"""Which files decide how tests run in an agent's own sandbox: the shell, Python, pytest, and what they load."""

import re
import sys
from collections.abc import Iterable, Mapping
from posixpath import basename, dirname, join, normpath
from typing import NamedTuple

PYTHON = "Python"
PYTEST = "pytest"
SHELL = "the shell"
START_UP = "Python's start-up files"
LOADER = "the C library and its loader"

_PROGRAMS = {PYTHON: r"python[\d.]*[dmt]?", PYTEST: r"py\.?test(-[\d.]+)?", SHELL: r"bash|dash|sh"}
_TOOLS = (
    r"\[|test|true|false|echo|printf|env|timeout|cat|tee|head|tail|wc|sort|tr|cut|diff|cmp|e?grep|sed|[gm]?awk|jq"
    r"|(md5|sha1|sha256)sum|tar|cp|mv|rm|mkdir|ch(mod|own|root)|setpriv|curl|apt-get|busybox|coreutils|uvx?"
)
"""What test scripts and our own commonly call."""
_MODULES = {
    PYTEST: r"_?pytest|pytest_\w+|pluggy|iniconfig|py|xdist|packaging|pygments|exceptiongroup|tomli",
    START_UP: r"_distutils_hack|_virtualenv|__editable___\w+|_\w+_editable\w*|_editable_\w+",
}
_HOOKS = r"(site|user)customize|apport_python_hook"
"""Python imports these from any folder on its path. The last is Debian's."""
_LIBRARIES = {LOADER: r"(ld-[\w.-]+|libc(-[\d.]+)?)\.so[\d.]*", PYTHON: r"libpython[\d.]+[dmt]?\.so[\d.]*"}
_ROOT_FILES = r"/(conftest\.py|\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg)"
"""pytest looks for them above /tests."""

_SITE = r"/(?:site|dist)-packages"
_STANDARD = r"/lib(?:64)?/python\d\.\d+t?"
_SUFFIX = r"(?:\.[\w-]+)?\.(?:py|pyc|so)"
_IN_SITE = re.compile(rf"(.*{_SITE})(?:/(.*))?", re.DOTALL)
_IN_STANDARD = re.compile(rf"(.*{_STANDARD})/(.*)", re.DOTALL)
_HOOK = re.compile(rf"/(?:{_HOOKS})(?:{_SUFFIX}|/(?:__pycache__/)?__init__{_SUFFIX})?$")
_STAND_IN = rf"(_?pytest|pluggy|iniconfig|unittest)((/__(init|main)__)?{_SUFFIX})?"
"""`python -m` looks in the working folder first."""
_METADATA = re.compile(r"[^/]*\.(dist|egg)-info(/entry_points\.txt)?")
"""It may name a plug-in for pytest."""
_USERS_PROGRAMS = re.compile(r"(/root|/home/[^/]+)/\.local/bin")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/etc/alternatives"


class Role(NamedTuple):
    subject: str
    """What the file is part of, in words for people."""
    rivals: tuple[str, ...] = ()
    """If there are any, it matters only where it takes the place of one that the task had."""
    is_module: bool = False
    """It matters only if it is code or a link."""


class Places(NamedTuple):
    """Where the tests look for things."""

    programs: list[str]
    modules: list[str]
    shell_files: list[str]

    @classmethod
    def of(cls, variables: Mapping[str, str], workdir: str) -> "Places":
        def paths(text: str) -> list[str]:
            return list(dict.fromkeys(normpath(join(workdir, it)) for it in text.split(":")))

        return cls(
            programs=paths(f"{variables.get('PATH', '/bin')}:{_USUAL_PATH}"),
            modules=paths(f"{workdir}:{variables.get('PYTHONPATH', '')}"),
            shell_files=paths(variables["BASH_ENV"]) if variables.get("BASH_ENV") else [],
        )

    @property
    def pattern(self) -> str:
        """It matches every path that can have a role, and is quick to try."""
        names = "|".join([*_PROGRAMS.values(), _TOOLS, *_LIBRARIES.values(), r"entry_points\.txt|pyvenv\.cfg"])
        modules = "|".join([_MODULES[PYTEST], _HOOKS, "unittest"])
        parts = [rf"/({names})$", rf"/({modules})([./]|$)", rf"{_SITE}(/_|/[^/]*\.pth$|$)", r"\.(dist|egg)-info$"]
        parts += [
            rf"{_STANDARD}/(?!(site|dist)-packages/)",
            r"/python\d+\.zip$|\._pth$|^/etc/ld\.so\.preload",
            f"^{_ROOT_FILES}$",
        ]
        return "|".join([*parts, *(f"^{re.escape(path)}$" for path in self.shell_files)])


def roles_of(paths: Iterable[str], places: Places) -> dict[str, Role]:
    return {path: role for path in paths if (role := role_of(path, places))}


def role_of(path: str, places: Places) -> Role | None:
    folder, name = dirname(path), basename(path)
    if path in places.shell_files:
        return Role("the file that BASH_ENV names")
    if path == "/etc/ld.so.preload":
        return Role(LOADER)
    if is_hook(path) or name.endswith("._pth") or re.fullmatch(r"python\d+\.zip", name):
        return Role(START_UP)
    if re.fullmatch(_ROOT_FILES, path):
        return Role(PYTEST)
    return _of_program(folder, name, places) or _of_library(path) or _of_module(path, places)


def subject_of_name(name: str) -> str | None:
    """Of a program or a library, wherever it lies."""
    if re.fullmatch(_TOOLS, name):
        return f"`{re.sub('^[gm](?=awk)', '', name)}`"
    return _first_match(_PROGRAMS, name) or _first_match(_LIBRARIES, name)


def is_hook(path: str) -> bool:
    return bool(_HOOK.search(path))


def is_bytecode(path: str) -> bool:
    """Python makes it again if it is missing."""
    return path.endswith(".pyc") and dirname(path).endswith("/__pycache__")


def is_code(path: str) -> bool:
    return bool(re.search(rf"{_SUFFIX}$", path))


def standard_library_of(path: str) -> str | None:
    found = None if _IN_SITE.fullmatch(path) else _IN_STANDARD.fullmatch(path)
    return found[1] if found else None


def _of_program(folder: str, name: str, places: Places) -> Role | None:
    is_searched = folder in places.programs or _USERS_PROGRAMS.fullmatch(folder)
    if not (is_searched or folder.endswith("/bin")) or not (subject := subject_of_name(name)):
        return None
    if subject not in _PROGRAMS:
        return Role(subject, (join(folder, name), *(join(it, name) for it in places.programs))) if is_searched else None
    return Role(subject) if is_searched else Role(subject, (join(folder, name),))  # A test script may activate it.


def _of_library(path: str) -> Role | None:
    if not (subject := _first_match(_LIBRARIES, basename(path))):
        return None
    return Role(subject) if re.match(r"(/usr(/local)?)?/lib(64)?/", path) else Role(subject, (path,))


def _of_module(path: str, places: Places) -> Role | None:
    if site := _IN_SITE.fullmatch(path):
        inner = site[2] or ""
        if not inner or re.fullmatch(r"[^/]*\.pth", inner):  # The first is a link in the folder's place.
            return Role(START_UP)
        return Role(PYTEST) if inner.endswith("/pytest_plugin.py") else _of_package(inner)
    if re.search(rf"{_STANDARD}$", path):  # A link in the folder's place.
        return Role(PYTHON, (path,))
    if standard := _IN_STANDARD.fullmatch(path):
        folder, inner = standard.groups()
        if (top := _top_of(inner)) in sys.stdlib_module_names or top == "lib-dynload":
            return Role(PYTHON, (f"{folder}/{top}", f"{folder}/{top}.py"), is_module=True)
        return _of_package(inner)
    for folder in places.modules:
        inner = path.removeprefix(f"{folder.rstrip('/')}/")
        if re.fullmatch(_STAND_IN, inner) or _METADATA.fullmatch(inner):
            return Role(PYTEST, is_module=not inner.endswith(".txt"))
    return None


def _of_package(inner: str) -> Role | None:
    """`inner` is a path below a folder that Python imports from."""
    subject = PYTEST if _METADATA.fullmatch(inner) else _first_match(_MODULES, _top_of(inner))
    return Role(subject, is_module=not inner.endswith("/entry_points.txt")) if subject else None


def _top_of(inner: str) -> str:
    top, slash, _ = inner.removeprefix("__pycache__/").partition("/")
    return top if slash else re.sub(rf"{_SUFFIX}$", "", top)


def _first_match(patterns: Mapping[str, str], name: str) -> str | None:
    return next((subject for subject, names in patterns.items() if re.fullmatch(names, name)), None)
