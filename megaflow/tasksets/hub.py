"""Finds the files of a Hugging Face data set, and streams their rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from megaflow.schemas.errors import BadInput, to_install
from megaflow.tasksets import rows
from megaflow.tasksets.selection import TaskCandidate

PREFIX = re.compile(r"hf:(//datasets/)?|https://huggingface\.co/datasets/", re.IGNORECASE)
NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?"
    r"(?:/(?P<files>.+)|(?::(?P<config>[\w.-]+))??(?::(?P<split>[\w.-]+))?)"
)
FORM = "hf:OWNER/NAME[@REVISION], then :SPLIT, :CONFIG:SPLIT or /FILES if needed"
SPLIT_IN_PATH = re.compile(r"(\w+)-\d{5}-of-\d{5}|(?<![a-z])(train|test|dev|validation)(?![a-z])")
NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def is_bare_name(source: str) -> bool:
    match = NAME.fullmatch(source)
    return bool(match and not match["files"]) and not source.lower().endswith(rows.SUFFIXES)


def candidates(source: str, data_sets: Sequence[rows.DataSet]) -> Iterator[TaskCandidate]:
    name = NAME.fullmatch(PREFIX.sub("", source, count=1).rstrip("/"))
    if not name:
        raise BadInput(f"{source}: write {FORM}")
    try:
        from huggingface_hub import HfApi, HfFileSystem
    except ImportError:
        raise BadInput(f"{source}: a Hugging Face name needs: {to_install('huggingface')}") from None

    try:
        info = HfApi().dataset_info(name["repo"], revision=name["revision"], timeout=60)
        paths = sorted(file.rfilename for file in info.siblings or () if _is_data(file.rfilename))
        configs = info.card_data.get("configs") if info.card_data else None
        for path in _chosen(name, paths, configs or [], source):
            # Every file is read at one commit, even if the set is updated meanwhile.
            with HfFileSystem().open(f"datasets/{name['repo']}@{info.sha}/{path}", "rb") as file:
                yield from rows.candidates(file, f"hf:{name['repo']}/{path}", data_sets)
    except BadInput:
        raise
    except Exception as error:  # The library's errors, and those of its HTTP client, share no narrower base.
        raise BadInput(f"{source}: cannot be read from Hugging Face: {error}") from error


def _is_data(path: str) -> bool:
    return path.lower().endswith(rows.SUFFIXES) and path[0] != "." and PurePosixPath(path).name not in NOT_DATA


def _chosen(name: re.Match[str], paths: list[str], configs: list[dict[str, Any]], source: str) -> list[str]:
    if name["files"]:
        found = _matching(paths, [name["files"], f"{name['files']}/*"])
    else:
        by_name = {config["config_name"]: config for config in configs} or {"default": {}}
        usual = next((key for key, config in by_name.items() if config.get("default")), "default")
        config = _pick(by_name, name["config"], usual, "config", source)
        found = _pick(_splits(config, paths), name["split"], "test", "split", source)
    if not found:
        raise BadInput(f"{source}: names no Parquet or JSON file")
    return found


def _pick(choices: Mapping[str, Any], wanted: str | None, usual: str, kind: str, source: str) -> Any:
    key = wanted or (next(iter(choices)) if len(choices) == 1 else usual)
    if key not in choices:
        raise BadInput(f"{source}: name a {kind}, one of {', '.join(choices)}; write {FORM}")
    return choices[key]


def _splits(config: Mapping[str, Any], paths: list[str]) -> dict[str, list[str]]:
    """The data set's card lists them, or else its file names tell."""
    if folder := config.get("data_dir"):
        paths = _matching(paths, f"{folder.rstrip('/')}/*")
    listed = config.get("data_files")
    if isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed):
        return {entry["split"]: _matching(paths, entry["path"]) for entry in listed}
    if listed:
        return {"train": _matching(paths, listed)}
    splits: dict[str, list[str]] = {}
    for path in paths:
        if match := SPLIT_IN_PATH.search(path):
            splits.setdefault(match[1] or match[2], []).append(path)
    return splits or {"train": paths}


def _matching(paths: list[str], patterns: str | list[str]) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return [path for path in paths if any(fnmatchcase(path, glob.replace("**/", "*")) for glob in patterns)]
