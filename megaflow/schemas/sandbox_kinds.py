"""What a kind of sandbox can do. A task's needs are named with the same words."""

from collections.abc import Iterable
from typing import NamedTuple

IMAGES = "images"
"""It runs a task's own image, Dockerfile and sidecars."""
PUSH = "push"
"""It can push a sandbox to a registry, as an image."""
DEFAULT_IMAGE = "default-image"
"""It runs a task that names no image in `default_image`, so that such a sandbox can be pushed too."""


def also(name: str) -> str:
    """The capability of a host that has this kind beside its own."""
    return f"kind:{name}"


class Kind(NamedTuple):
    name: str
    capabilities: frozenset[str]

    def serves(self, needs: Iterable[str], name: str | None = None) -> bool:
        """Whether it meets these needs, and is the kind that was asked for by name, if one was."""
        is_named = name is None or name == self.name or also(name) in self.capabilities
        return is_named and self.capabilities.issuperset(needs)


DOCKER = Kind("docker", frozenset({IMAGES, PUSH, DEFAULT_IMAGE}))
LOCAL = Kind("local", frozenset())
"""What it can do on any machine. A host announces what its own allows."""
BUILT_IN = {kind.name: kind for kind in (DOCKER, LOCAL)}


def announced(name: str | None, capabilities: list[str] | None) -> Kind | None:
    """The kind that a heartbeat tells of. An older one lists no capabilities, and is of a built-in kind."""
    if name is None:
        return None
    if capabilities is None and name in BUILT_IN:
        return BUILT_IN[name]
    return Kind(name, frozenset(capabilities or ()))
