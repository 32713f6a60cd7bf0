"""What a kind of sandbox can do. A task's needs are named with the same words."""

from collections.abc import Iterable
from typing import NamedTuple

IMAGES = "images"
"""It runs a task's own image, Dockerfile and sidecars."""
PUSH = "push"
"""It can push a sandbox to a registry, as an image."""


class Kind(NamedTuple):
    name: str
    capabilities: frozenset[str]

    def serves(self, needs: Iterable[str], name: str | None = None) -> bool:
        """Whether it meets these needs, and is the kind that was asked for by name, if one was."""
        return name in (None, self.name) and self.capabilities.issuperset(needs)


DOCKER = Kind("docker", frozenset({IMAGES, PUSH}))
LOCAL = Kind("local", frozenset())
BUILT_IN = {kind.name: kind for kind in (DOCKER, LOCAL)}


def announced(name: str | None, capabilities: list[str] | None) -> Kind | None:
    """The kind that a heartbeat tells of. An older one lists no capabilities, and is of a built-in kind."""
    if name is None:
        return None
    if capabilities is None and name in BUILT_IN:
        return BUILT_IN[name]
    return Kind(name, frozenset(capabilities or ()))
