"""How a request differs from one that an earlier start of its run sent, in words for the user."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import Recipe, Request


def refuse_difference(earlier: Request, now: Request) -> None:
    may_harden = earlier.grading == "official" and not earlier.task.repository  # Stored runs have that by default.
    recipe = {*Recipe.model_fields, "group"} - ({"grading"} if may_harden else set())
    found = list(differences(earlier.model_dump(include=recipe), now.model_dump(include=recipe)))
    if earlier.task.name == now.task.name and earlier.task != now.task:
        changes = differences(earlier.task.model_dump(), now.task.model_dump())
        found += [f"in task {now.task.name!r}, {change}" for change in changes]
    refuse_changes(now.run, found, "give another --name")


def refuse_changes(run: str, changes: Iterable[str], remedy: str) -> None:
    if listed := "; ".join(islice(changes, 3)):
        raise BadInput(f"the run {run!r} was started otherwise ({listed}): repeat that, or {remedy}")


def differences(earlier: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in earlier | now:
            yield from differences(earlier.get(key), now.get(key), f"{path}.{key}" if path else key)
    elif earlier != now:
        is_short = len(repr(earlier)) + len(repr(now)) < 100
        yield f"{path} was {earlier!r} and is now {now!r}" if is_short else f"{path} has changed"
