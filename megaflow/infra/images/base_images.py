"""The images that a Dockerfile builds on, and the label by which a built image remembers them."""

import json
import re
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megaflow.infra.spool import Content, reader
from megaflow.schemas.rollouts import digest

LABEL = "megaflow.bases"
MAX_DOCKERFILE_BYTES = 2**20
CHECK_SECONDS = 600
"""How often a host asks the registry whether the base of a built image has changed."""

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")


def named_in(context: Content) -> list[str]:
    """Those of its `FROM` and `COPY --from`, without its own stages."""
    return _parse(dockerfile_in(context) or "")


def dockerfile_in(context: Content) -> str | None:
    with tarfile.open(fileobj=reader(context), mode="r:") as tar, suppress(KeyError):
        if file := tar.extractfile("Dockerfile"):
            return file.read(MAX_DOCKERFILE_BYTES + 1).decode("utf-8-sig", errors="surrogateescape")
    return None


def contents(client: Any, names: list[str]) -> dict[str, str]:
    """A hash for each that the engine has. Unlike an image's id, it is the same on every engine."""
    from docker.errors import APIError  # It is slow to import, and local sandboxes do without.

    found = {}
    for name in names:
        with suppress(APIError):
            image = client.inspect_image(name)
            config = {key: value for key, value in (image.get("Config") or {}).items() if value}
            found[name] = digest([image["RootFS"].get("Layers"), config])
    return found


def recorded(config: Mapping[str, Any]) -> dict[str, str] | None:
    """What `contents` gave when the image was built."""
    label = (config.get("Labels") or {}).get(LABEL)
    return json.loads(label) if label else None


def _parse(dockerfile: str) -> list[str]:
    arguments: dict[str, str] = {}
    stages = {"scratch"}
    names: list[str] = []
    for line in re.sub(r"\\[ \t]*\r?\n", "", re.sub(r"(?m)^[ \t]*#.*\n", "", dockerfile)).splitlines():
        match line.split():
            case [keyword, *settings] if keyword.upper() == "ARG" and not names:
                for name, _, value in (it.partition("=") for it in settings):
                    arguments[name] = _expanded(value, arguments)
            case [keyword, *words] if keyword.upper() == "FROM":
                image, *rest = [it for it in words if not it.startswith("--")] or [""]
                names.append("" if (image := _expanded(image, arguments)).lower() in stages else image)
                stages.update(it.lower() for it in rest[1:])
            case [keyword, *words] if keyword.upper() == "COPY":
                sources = (it.removeprefix("--from=") for it in words if it.startswith("--from="))
                names += [it for it in sources if it.lower() not in stages and not it.isdigit()]
    return [name for name in dict.fromkeys(names) if name]


def _expanded(word: str, arguments: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda it: arguments.get(it[1] or it[2]) or it[3] or "", word.strip("\"'"))
