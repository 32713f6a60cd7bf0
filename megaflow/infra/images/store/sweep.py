"""Removes layers from the host, with the objects that no other has. A sweep that is cut short can be done again."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from megaflow.infra.images.store import layout
from megaflow.infra.images.store.layout import object_path, working_in


def sweep(store: int, kept: Collection[str]) -> None:
    """Remove all layers but those. No layer may begin meanwhile."""
    with working_in(store):
        listed = {path.name for path in Path(layout.USES).iterdir()}
        unwanted, unused, uncharged = listed.difference(kept), set(), set()
        for layer in unwanted:
            with suppress(FileNotFoundError):
                Path(layout.TREES, layer).rename(layout.draft_for(layer))
            remove_drafts(layer)
            unused |= _names(layout.USES, layer)
            uncharged |= _names(layout.CHARGES, layer)

        for layer in listed - unwanted if unused else ():
            used = _names(layout.USES, layer)
            layout.charge(layer, {name: _size(name) for name in used & uncharged})
            unused -= used
            uncharged -= used
        for name in unused:
            Path(object_path(name)).unlink(missing_ok=True)
        for name in unused.intersection(path.name for path in Path(layout.SPLICES).iterdir()):
            Path(layout.SPLICES, name).unlink()
        for layer in unwanted:
            for folder in (layout.CHARGES, layout.WEIGHTS, layout.SIZES, layout.MANIFESTS, layout.USES):
                Path(folder, layer).unlink(missing_ok=True)


def _names(folder: str, layer: str) -> set[str]:
    with suppress(FileNotFoundError):
        return set(Path(folder, layer).read_text().split())
    return set()


def _size(name: str) -> int:
    with suppress(FileNotFoundError):
        return Path(object_path(name)).stat().st_size
    return 0


def remove_drafts(owner: str) -> None:
    """With `rm`, since `shutil.rmtree` fails on folders that are nested too deep."""
    if drafts := [it.path for it in os.scandir(layout.DRAFTS) if it.name.startswith(f"{owner}.")]:
        subprocess.run(["rm", "-rf", "--", *drafts], check=False)


def remove_work(store: int, owner: str) -> None:
    with working_in(store):
        remove_drafts(owner)
