"""Image names: the many spellings of one on Docker Hub, mirrors, and digests."""

import re
from collections.abc import Iterable, Mapping

from megaflow.schemas.errors import BadInput

HUB = "docker.io"

_HUB = re.compile(r"^(index\.|registry-1\.)?docker\.io(/|$)")
_REGISTRY = re.compile(r"(localhost|[^/]*[.:][^/]*)(?=/)")
_NAME = re.compile(r"(\w[\w.-]*(:\d+)?/)?(\w[\w.-]*/)*\w[\w.-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII)


def check_name(name: str) -> None:
    if len(name) > 500 or not _NAME.fullmatch(name):
        raise BadInput(f"{name[:200]!r} is no image's name")


def mirrored(name: str, mirrors: Mapping[str, str]) -> str:
    """Replace the longest start of `name` that `mirrors` lists."""
    matches = []
    for written, replacement in mirrors.items():
        start = _HUB.sub("", written)
        if (rest := _after(start, name)) is not None:
            lacks_slash = start[-1:] in ("", "/") and replacement[-1:].isalnum()
            matches.append((len(rest), replacement + "/" * lacks_slash + rest))
    return min(matches)[1] if matches else name


def pinned(name: str, digests: Iterable[str], pulled_as: str) -> str | None:
    """`name` with the digest that its registry gave. `digests` are the engine's, each as REPOSITORY@DIGEST."""
    if "@" in name:
        return name
    for repository, _, digest in (each.partition("@") for each in digests):
        if _in_full(repository) in (repository_of(name), repository_of(pulled_as)):
            return f"{name}@{digest}"
    return None


def as_tag(name: str) -> str:
    """One spelling for all that the engine takes for the same tag."""
    name = _in_full(name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def canonical(name: str) -> str:
    """As `as_tag`, for a name that may have a digest. Beside one, a tag means nothing."""
    return f"{repository_of(name)}@{name.partition('@')[2]}" if "@" in name else as_tag(name)


def registry_of(name: str) -> str:
    return registry[0] if (registry := _REGISTRY.match(_in_full(name))) else HUB


def registry_named(host: str) -> str:
    """One spelling for Docker Hub's hosts."""
    return HUB if _HUB.fullmatch(host) else host


def _after(start: str, name: str) -> str | None:
    name = _in_full(name)
    if registry := _REGISTRY.match(name):
        spellings = [name] if start.partition("/")[0] == registry[0] else []
    else:
        spellings = [name, name.removeprefix("library/")]
    return next((spelling.removeprefix(start) for spelling in spellings if spelling.startswith(start)), None)


def _in_full(name: str) -> str:
    """On Docker Hub, that is its path."""
    name = _HUB.sub("", name)
    return name if "/" in name else f"library/{name}"


def repository_of(name: str) -> str:
    return re.sub(r":[^/]*$", "", _in_full(name.partition("@")[0]))
