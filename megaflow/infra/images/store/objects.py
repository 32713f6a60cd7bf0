"""Stores the contents of a layer that the host lacks."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import zstandard

from megaflow.infra.images.store import layout, splices, sweep
from megaflow.infra.images.store.layout import object_path, working_in
from megaflow.infra.images.store.manifest import BadLayer, Manifest, Place, blocks, short_name


class Lacking(NamedTuple):
    places: dict[str, Place]
    """The ranges of packs to fetch. A content's key is its hash, and that of a part of one is HASH:OFFSET."""
    drafts: dict[str, tuple[str, list[Place]]]
    """For each git pack, the file that has the parts that need no fetching, and all of its ranges."""


def begin(store: int, layer: str, data: bytes) -> Lacking:
    """Claim the objects of the layer with this manifest. No sweep may run meanwhile."""
    with working_in(store):
        manifest, lacking = Manifest.load(data), Lacking({}, {})
        names = {short_name(content): content for content in manifest.contents}
        sweep.remove_drafts(layer)
        for folder, written in ((layout.USES, "\n".join(names).encode()), (layout.MANIFESTS, data)):
            (draft := Path(layout.draft_for(layer))).write_bytes(written)
            draft.rename(f"{folder}/{layer}")
        for name, content in names.items():
            if _has(name, manifest.contents[content].size):
                continue
            if ranges := manifest.splices.get(content):
                lacking.drafts[content] = (path := layout.draft_for(layer)), ranges
                lacking.places.update({f"{content}:{at}": it for at, it in splices.begin(path, ranges).items()})
            else:
                lacking.places[content] = manifest.contents[content]
    return lacking


def add(store: int, layer: str, fetched: int, lacking: Lacking) -> None:
    """The places are now ranges of `fetched`."""
    decompressor = zstandard.ZstdDecompressor()
    added: dict[str, int] = {}
    with working_in(store), open(fetched, "rb", closefd=False) as source:
        draft = layout.draft_for(layer)
        for key, place in lacking.places.items():
            content, is_part, offset = key.partition(":")
            if is_part:
                with Path(lacking.drafts[content][0]).open("r+b", buffering=0) as target:
                    splices.copy(fetched, place.start, target.fileno(), int(offset), place.size)
                continue
            source.seek(place.start)
            if _write(draft, blocks(source, place.stop - place.start, decompressor)) != content:
                raise BadLayer(f"a content in the pack {place.pack} does not match its hash")
            added |= _keep(draft, short_name(content), place.size)

        for content, (draft, ranges) in lacking.drafts.items():
            with Path(draft).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != content:
                    raise BadLayer(f"a git pack that draws on the pack {ranges[0].pack} does not match its hash")
            if kept := _keep(draft, short_name(content), sum(it.size for it in ranges)):
                splices.note(short_name(content), ranges)
            added |= kept
        layout.charge(layer, added)


def _write(path: str, data: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    with open(path, "wb") as file:
        for block in data:
            digest.update(block)
            file.write(block)
    return digest.hexdigest()


def _keep(draft: str, name: str, size: int) -> dict[str, int]:
    """Unless another process has just brought it, for a sandbox may have that open."""
    if _has(name, size):
        return {}
    try:
        os.rename(draft, path := object_path(name))
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.rename(draft, path)
    return {name: size}


def _has(name: str, size: int) -> bool:
    """A power cut may have left it short."""
    try:
        return os.stat(object_path(name)).st_size == size
    except FileNotFoundError:
        return False
