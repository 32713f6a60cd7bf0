"""Which images go so that the rest fit a disk budget, as a pure function."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from megaflow.infra.images.layers import Layers


@dataclass(frozen=True)
class Held:
    layers: Layers
    last_use: float
    parent: str = ""
    is_busy: bool = False
    is_awaited: bool = False
    """It was prefetched for a sandbox that is still to come."""


def weight(images: Iterable[Layers], free: Collection[str] = ()) -> int:
    """Bytes, with each layer counted once and those in `free` not at all."""
    sizes: Layers = {}
    for layers in images:
        for layer, size in layers.items():
            sizes[layer] = max(size, sizes.get(layer, 0))
    return sum(size for layer, size in sizes.items() if layer not in free)


def victims(images: Mapping[str, Held], free: Collection[str], budget: int) -> list[str]:
    """In the order of removal, which takes an image before the one that it was built on."""
    left = dict(images)
    children = Counter(image.parent for image in images.values())
    order, chosen = _least_useful_first(images, free, budget), []
    while weight((image.layers for image in left.values()), free) > budget:
        victim = next((name for name in order if name in left and not children[name]), None)
        if victim is None:
            break
        children[left.pop(victim).parent] -= 1
        chosen.append(victim)
    return chosen


def _least_useful_first(images: Mapping[str, Held], free: Collection[str], budget: int) -> list[str]:
    """Prefetches that cannot fit beside busy images and earlier prefetches, and then idle images by last use."""
    kept = [image.layers for image in images.values() if image.is_busy]
    surplus, idle = [], []
    for name, image in sorted(images.items(), key=lambda it: it[1].last_use):
        if image.is_busy:
            continue
        if not image.is_awaited:
            idle.append(name)
        elif weight([*kept, image.layers], free) <= budget:
            kept.append(image.layers)
        else:
            surplus.append(name)
    return [*reversed(surplus), *idle]
