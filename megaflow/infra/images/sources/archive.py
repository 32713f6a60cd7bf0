"""Finds an image's settings and layers in what `docker save` writes, or in an OCI layout, as a tar file or a folder."""

import hashlib
import json
import os
import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from megaflow.infra.images.names import canonical
from megaflow.infra.images.store.record import ARCHITECTURE, Record
from megaflow.schemas.errors import BadInput, explain

MOST_JSON_BYTES = 2**24

_MOST_LINKS = 8
_NAME_NOTES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class Span(NamedTuple):
    """The part of a file that holds a layer."""

    file: Path
    start: int
    stop: int


class Packed(NamedTuple):
    names: list[str]
    config: bytes
    layers: list[str]
    """Their paths in the archive."""


class Archive:
    """Every method blocks, and raises `BadInput`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._members: dict[str, tarfile.TarInfo] = {}
        if not path.is_dir():
            with _malformed(), tarfile.open(path, "r:") as tar:
                self._members = {posixpath.normpath(member.name): member for member in tar}

    def images(self) -> list[Packed]:
        with _malformed():
            if self._span("manifest.json"):
                listed = json.loads(self._read("manifest.json"))
                return [Packed(it.get("RepoTags") or [], self._read(it["Config"]), it["Layers"]) for it in listed]
            return list(self._listed(json.loads(self._read("index.json")), [], _MOST_LINKS))

    def spans(self, image: Packed, record: Record) -> dict[str, Span]:
        """By diff id."""
        if len(image.layers) != len(record.layers):
            raise BadInput("its manifest and its settings list different numbers of layers")
        return {
            diff_id: span for diff_id, it in zip(record.layers, image.layers, strict=True) if (span := self._span(it))
        }

    def _listed(self, index: dict[str, Any], names: list[str], depth: int) -> Iterator[Packed]:
        for entry in index["manifests"] if depth else ():
            platform, notes = entry.get("platform") or {}, entry.get("annotations") or {}
            if platform.get("architecture", ARCHITECTURE) != ARCHITECTURE or platform.get("os", "linux") != "linux":
                continue
            own = [notes[note] for note in _NAME_NOTES if set(":/") & set(notes.get(note, ""))][:1] or names
            manifest = json.loads(self._read(_blob(entry)))
            if "manifests" in manifest:
                yield from self._listed(manifest, own, depth - 1)
            else:
                yield Packed(own, self._read(_blob(manifest["config"])), list(map(_blob, manifest["layers"] or [])))

    def _read(self, name: str) -> bytes:
        if not (span := self._span(name)) or span.stop - span.start > MOST_JSON_BYTES:
            raise BadInput(f"it is no Docker or OCI archive: {name[:100]!r} is missing or too large")
        with span.file.open("rb") as file:
            return os.pread(file.fileno(), span.stop - span.start, span.start)

    def _span(self, name: str) -> Span | None:
        if self._path.is_dir():
            file = (self._path / name).resolve()
            is_inside = file.is_relative_to(self._path.resolve()) and file.is_file()
            return Span(file, 0, file.stat().st_size) if is_inside else None
        for _ in range(_MOST_LINKS):  # Docker saves a repeated layer as a link.
            if not (member := self._members.get(posixpath.normpath(name))):
                break
            if member.isreg():
                return Span(self._path, member.offset_data, member.offset_data + member.size)
            name = posixpath.join(posixpath.dirname(name) * member.issym(), member.linkname)
        return None


def chosen(images: list[Packed], name: str | None) -> Packed:
    """The one with that name, or else the only one."""
    named = [image for image in images if name and canonical(name) in map(canonical, image.names)]
    if len(found := named or images) != 1 and not named:
        names = ", ".join(name for image in images for name in image.names)
        raise BadInput(f"it has {len(images)} images for this machine" + f": name one of {names}" * bool(names))
    return found[0]


def record_of(config: bytes, source: str, name: str | None = None) -> Record:
    """Raises `BadInput`."""
    image = f"sha256:{hashlib.sha256(config).hexdigest()}"
    with _malformed():
        settings = json.loads(config)
        if (system := settings.get("os") or "linux") != "linux":
            raise BadInput(f"it is an image for {system}")
        facts = {"config": settings.get("config") or {}, "layers": settings["rootfs"].get("diff_ids") or []}
        return Record.model_validate({"id": image, "name": name or image, "source": source, **facts})


def _blob(entry: dict[str, Any]) -> str:
    return "blobs/{}/{}".format(*entry["digest"].split(":"))


@contextmanager
def _malformed() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise BadInput(f"its settings are wrong: {explain(error)}") from None
    except (tarfile.TarError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"it is no Docker or OCI image ({type(error).__name__}: {error})") from None
