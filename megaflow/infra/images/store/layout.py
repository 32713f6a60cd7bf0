"""Where things are in the part of a host's store that belongs to the user namespace. All paths are relative to it."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

OBJECTS = "o"
"""Each distinct content, once."""
TREES = "l"
"""Each layer as overlayfs takes it. A tree is there only once it is whole."""
MANIFESTS = "manifests"
USES = "uses"
"""For each layer, the names of its objects. They are listed before any is stored, and until the last is removed."""
CHARGES = "charges"
"""For each layer, the names of the objects that count as its own. Each object counts for one layer."""
WEIGHTS = "weights"
"""For each layer, numbers that add up to the bytes of its tree and of those objects."""
SIZES = "sizes"
"""For each layer, the bytes that it would take if it shared nothing."""
SPLICES = "splices"
"""For each object that is a git pack, the ranges of packs that it was made of."""
DRAFTS = "drafts"
"""What is being written or removed, each named for its layer or build."""
EMPTY = "empty"
"""The tree of an image with no layer."""

NOBODY = 65534
"""It stands in for ids that the namespace lacks."""

INODE_BYTES = 256
BLOCK_BYTES = 4096


def object_path(name: str) -> str:
    return f"{OBJECTS}/{name[0]}/{name[1:]}"


def on_disk(size: int) -> int:
    return INODE_BYTES + -(-size // BLOCK_BYTES) * BLOCK_BYTES


def add_weight(layer: str, size: int) -> None:
    with Path(WEIGHTS, layer).open("a") as file:
        file.write(f"{size}\n")


def charge(layer: str, sizes: dict[str, int]) -> None:
    """Count these objects for the layer."""
    with Path(CHARGES, layer).open("a") as file:
        file.write("".join(f"{name}\n" for name in sizes))
    add_weight(layer, sum(map(on_disk, sizes.values())))


def draft_for(owner: str) -> str:
    return f"{DRAFTS}/{owner}.{os.urandom(6).hex()}"


@contextmanager
def working_in(store: int) -> Iterator[None]:
    """The collector pauses meanwhile: with a manifest's many small objects, it would run often and free nothing."""
    os.fchdir(store)
    gc.disable()
    try:
        for folder in (OBJECTS, TREES, MANIFESTS, USES, CHARGES, WEIGHTS, SIZES, SPLICES, DRAFTS, EMPTY):
            Path(folder).mkdir(exist_ok=True)
        yield
    finally:
        gc.enable()
        os.chdir("/")
