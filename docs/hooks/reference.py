"""Writes the reference for commands, settings and events from the code, where a page has `<!-- generated: NAME -->`."""

import ast
import inspect
import json
import re
import textwrap
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import get_args, get_origin

import typer.main
import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from megaflow.cli import app
from megaflow.schemas.settings import Settings

DOCS = Path(__file__).parents[1]
MARKER = re.compile(r"<!-- generated: (\w+) -->")


def on_page_markdown(markdown, page, config, files):
    writers = {"commands": commands, "settings": settings, "events": events}
    return MARKER.sub(lambda marker: "\n\n".join(writers[marker[1]]()), markdown)


def table(header, rows):
    def cell(text):
        parts = " ".join(text.split()).split("`")  # Every second part is code, where nothing needs escaping.
        parts[::2] = (part.replace("|", r"\|").replace("<", "&lt;") for part in parts[::2])
        return "`".join(parts)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (header, ["---"] * len(header), *rows))


def code(value):
    return f"`{json.dumps(to_jsonable_python(value))}`" if value not in (None, "", [], {}) else ""


def leaf_commands(command, words=()):
    if not hasattr(command, "commands"):
        yield " ".join(words), command.load()
    for name, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from leaf_commands(child, (*words, name))


def commands():
    found = dict(leaf_commands(typer.main.get_command(app)))
    summaries = ((f"[`{name}`](#{name.replace(' ', '-')})", it.help.split("\n\n")[0]) for name, it in found.items())
    yield table(("Command", "Does"), summaries)
    for name, command in found.items():
        context = command.context_class(command, info_name=name)
        usage = re.sub(r"\{(\S+?)(?:\.\.\.)?\}", r"\1", " ".join(command.collect_usage_pieces(context)))
        yield f"## {name}\n\n```\nmegaflow {name} {usage}\n```\n\n{inspect.cleandoc(command.help)}"
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        yield table(("Argument or flag", "Meaning"), ((f"`{flag.split(' <')[0]}`", text) for flag, text in records))


def field_docstrings(model):
    """The string under each field, in the model and in those that it inherits from."""
    found = {}
    for parent in reversed([it for it in model.__mro__ if it.__module__.startswith("megaflow.")]):
        for field, after in pairwise(ast.parse(textwrap.dedent(inspect.getsource(parent))).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = after.value.value
    return found


def section_in(annotation):
    """The table of settings that a field holds, if any, and what stands between the field's name and its keys."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, "."
    for argument in get_args(annotation):
        if found := section_in(argument):
            return found[0], ".NAME." if get_origin(annotation) is dict else found[1]
    return None


def choices_in(annotation):
    for argument in get_args(annotation):
        yield from [argument] if isinstance(argument, str | Enum) else choices_in(argument)


def settings():
    for group in reversed([it for it in Settings.__bases__ if it.__module__.startswith("megaflow.")]):
        yield f"## {group.__name__.removesuffix('Settings')} settings\n\n{group.__doc__}"
        yield from settings_of(group)


def settings_of(model, prefix=""):
    docstrings, rows, sections = field_docstrings(model), [], []
    for name, field in model.model_fields.items():
        meaning = field.description or docstrings.get(name, "")
        if section := section_in(field.annotation):
            sections += [f"### `[{prefix}{name}{section[1][:-1]}]`", meaning]
            sections += settings_of(section[0], prefix + name + section[1])
            continue
        if choices := ", ".join(map(code, choices_in(field.annotation))):
            meaning += f" One of {choices}."
        default = "Required" if field.is_required() else "" if field.default_factory else code(field.default)
        rows.append((f"`{name}`", default, meaning))
    yield table(("Key", "Default", "Meaning"), rows)
    yield from sections


def type_of(schema):
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if options := schema.get("anyOf") or schema.get("allOf") or schema.get("oneOf"):
        return " or ".join(map(type_of, options))
    if "enum" in schema:
        return " or ".join(map(code, schema["enum"]))
    if isinstance(schema.get("items"), dict):
        return f"list of {type_of(schema['items'])}"
    kinds = schema.get("type", "any")
    return " or ".join(kinds) if isinstance(kinds, list) else kinds


def events():
    """Reads the two files that `make schemas` writes from the code. A test fails when they are stale."""
    document = yaml.safe_load((DOCS / "asyncapi.yaml").read_text())
    definitions = json.loads((DOCS / "events.schema.json").read_text())["definitions"]
    for channel in document["channels"].values():
        yield f"### `{channel['address']}`\n\n{channel['description']}"
        for name, message in channel["messages"].items():
            data = definitions[type_of(definitions[name]["properties"]["data"])]
            tags = " ".join(f"*{type_of(tag).capitalize()}.*" for tag in message["tags"])
            yield f"#### `{name}`\n\n{data['description']} {tags}"
            rows = [
                (
                    f"`{field}`",
                    type_of(schema),
                    "Required" if field in data.get("required", ()) else code(schema.get("default")),
                    schema.get("description", ""),
                )
                for field, schema in data["properties"].items()
            ]
            if rows:
                yield table(("Field", "Type", "Default", "Meaning"), rows)
