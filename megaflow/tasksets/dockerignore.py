"""Which paths Docker leaves out of a build context. Its client does that, and its engine builds what it is sent."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from megaflow.schemas.errors import BadInput
from megaflow.tasksets import folders

NAME = ".dockerignore"
MAX_BYTES = 64 * 2**10


def read(context: Path, dockerfile: Path, task: Path) -> Callable[[PurePosixPath], bool] | None:
    path = folders.child(dockerfile.parent, dockerfile.name + NAME) or folders.child(context, NAME)
    if path is None:
        return None
    rules = [
        _rule(line.strip(), f"{path}:{number}")
        for number, line in enumerate(folders.text(path, task, MAX_BYTES).splitlines(), start=1)
        if line.strip() and not line.startswith("#")
    ]

    def ignores(name: PurePosixPath) -> bool:
        """The last rule that matches the path, or a folder above it, decides. The engine needs two files."""
        paths = [str(path) for path in (name, *name.parents[:-1])]
        verdicts = (drops for pattern, drops in reversed(rules) if any(map(pattern.match, paths)))
        return str(name).lower() not in ("dockerfile", NAME) and next(verdicts, False)

    return ignores


def _rule(line: str, place: str) -> tuple[re.Pattern[str], bool]:
    from docker.utils.build import Pattern
    from docker.utils.fnmatch import translate

    pattern = Pattern(line)
    try:
        return re.compile(translate(pattern.cleaned_pattern)), not pattern.exclusion
    except re.error as error:
        raise BadInput(f"{place}: not a pattern: {error.msg}") from None
