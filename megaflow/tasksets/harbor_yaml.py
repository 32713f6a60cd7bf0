"""A compose file as plain data: YAML within bounds, with `${VAR}` filled in from the task alone."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from megaflow.schemas.errors import BadInput

MAX_DEPTH = 20
MAX_VALUES = 10_000
MAX_CHARACTERS = 2**20

STANDARD_TAG = "tag:yaml.org,2002:"
REFERENCE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[^{}]*)\}|\{)", re.ASCII)
BRACED = re.compile(r"([A-Za-z_]\w*)(?:(:?[-?])([^$]*))?", re.ASCII)

Place = tuple[str | int, ...]


class Document:
    """Scalars stay text, since YAML 1.1 would read `22:22` as a number and `no` as false where Compose does not."""

    def __init__(self, path: Path, text: str, lookup: Callable[[str], str | None]) -> None:
        self._path, self._lookup = path, lookup
        self._lines: dict[Place, int] = {}
        self._values = self._characters = 0
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise BadInput(f"{path}:{line}: broken YAML: {error.problem}") from error
        except yaml.YAMLError as error:
            raise BadInput(f"{path}: broken YAML: {error}") from error
        except RecursionError as error:
            raise BadInput(f"{path}: nested deeper than {MAX_DEPTH} levels") from error
        self.data = self._plain(root, (), 0) if root else None

    def refusal(self, place: Sequence[str | int], cause: str) -> BadInput:
        known = (self._lines.get(_folded(place[:count])) for count in range(len(place), 0, -1))
        field = f"{'.'.join(map(str, place))}: " if place else ""
        return BadInput(f"{self._path}:{next(filter(None, known), 1)}: {field}{cause}")

    def _plain(self, node: yaml.Node, place: Place, depth: int) -> object:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self.refusal(place[:1], f"over the limit of {MAX_VALUES} values, with its aliases written out")
        if depth > MAX_DEPTH:
            raise self.refusal(place[:1], f"nested deeper than {MAX_DEPTH} levels")
        if not node.tag.startswith(STANDARD_TAG) or "python" in node.tag:
            raise self.refusal(place, f"the YAML tag {node.tag} is not supported")

        if isinstance(node, yaml.MappingNode):
            return self._table(node, place, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        return None if node.tag == f"{STANDARD_TAG}null" else self._text(node.value, place)

    def _table(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, object]:
        own: dict[str, object] = {}
        inherited: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.refusal(place, "a key must be plain text")
            self._lines[_folded(inner := (*place, key.value))] = key.start_mark.line + 1
            if key.tag == f"{STANDARD_TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(table := self._plain(base, place, depth), dict):
                        raise self.refusal(inner, "only a mapping can be merged")
                    inherited = table | inherited
            elif key.value in own:
                raise self.refusal(inner, "given twice")
            elif not key.value.startswith("x-") or len(place) > 2:  # Extensions only hold anchors.
                own[key.value] = self._plain(value, inner, depth)
        return inherited | own

    def _text(self, text: str, place: Place) -> str:
        def counted(part: str) -> str:
            self._characters += len(part)
            if self._characters > MAX_CHARACTERS:
                raise ValueError(f"over the limit of {MAX_CHARACTERS >> 20} MiB, with aliases and variables filled in")
            return part

        try:
            return REFERENCE.sub(lambda match: counted(self._filled(match)), counted(text))
        except ValueError as error:
            raise self.refusal(place, str(error)) from error

    def _filled(self, reference: re.Match[str]) -> str:
        if reference["dollar"]:
            return "$"
        if not (parts := BRACED.fullmatch(reference["bare"] or reference["braced"] or "")):
            raise ValueError("only $VAR, ${VAR} and ${VAR:-default} are supported; write $$ for a dollar sign")
        name, operator, default = parts.groups()
        value = self._lookup(name)
        if (operator == "-" and value is None) or (operator == ":-" and not value):
            return default
        if value is None:
            raise ValueError(from_the_host(name))
        return value


def from_the_host(name: str) -> str:
    return f"{name} would come from the host's environment, which never enters a sandbox; set it in [environment.env]"


def _folded(place: Sequence[str | int]) -> Place:
    return tuple(str(part).lower() for part in place)
