"""An image's layers and what each takes on the disk, which the engine tells only in parts."""

import hashlib
import re
from itertools import accumulate
from typing import Any

Layers = dict[str, int]
"""Bytes by a short id that stands for a layer and all below it, lowest first. Images share those with the same id."""

_SETTING = re.compile(
    r"(.*#\(nop\) +)?(ARG|CMD|ENTRYPOINT|ENV|EXPOSE|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|SHELL|STOPSIGNAL|USER|VOLUME) "
)


def layer_ids(found: dict[str, Any]) -> list[str]:
    contents = found["RootFS"].get("Layers") or []
    chained = accumulate(contents, lambda below, own: hashlib.sha256(f"{below} {own}".encode()).hexdigest())
    return [digest[-12:] for digest in chained]


def measure(client: Any, found: dict[str, Any]) -> Layers:
    ids = layer_ids(found)
    if found.get("Parent"):
        layers = measure(client, client.inspect_image(found["Parent"]))
    else:
        layers = dict(zip(ids, sizes_in(client.history(found["Id"])[::-1], len(ids)), strict=False))
    layers = {layer: layers.get(layer, 0) for layer in ids}
    if ids:
        layers[ids[-1]] += max(0, found["Size"] - sum(layers.values()))
    return layers


def sizes_in(history: list[dict[str, Any]], count: int) -> list[int]:
    """A history does not say which of its empty steps made a layer.

    In doubt the earlier ones did. That puts bytes in higher layers, where they are never wrongly taken to be shared.
    """
    empty = [index for index, step in enumerate(history) if not step["Size"]]
    empty.sort(key=lambda index: (not _SETTING.match(history[index].get("CreatedBy") or ""), -index))
    without_layer = set(empty[: len(history) - count])
    sizes = [step["Size"] for index, step in enumerate(history) if index not in without_layer]
    return sizes if len(sizes) == count else []
