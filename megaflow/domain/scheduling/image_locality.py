"""Which hosts hold which images, and which hold most of an image that they lack."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

_TASK_NUMBER = re.compile(r"[-_.]*[0-9a-f]*[0-9][0-9a-f]*$")


def family_of(image: str) -> str:
    """Task sets name the images of one repository alike but for a number at the end, and those share most layers."""
    return _TASK_NUMBER.sub("", image.partition("@")[0].removesuffix(":latest"))


class ImageLocality:
    def __init__(self) -> None:
        self._images: dict[str, Mapping[str, Sequence[str]]] = {}
        self._holders: dict[str, set[str]] = {}
        self._layers: dict[str, frozenset[str]] = {}
        self._families: dict[str, dict[str, None]] = {}

    def update(self, host: str, images: Mapping[str, Sequence[str]]) -> None:
        """`images` is all that it holds, so a host that has gone is told with none."""
        for image in self._images.pop(host, {}):
            self._holders[image].discard(host)
            if not self._holders[image]:
                del self._holders[image]
                self._leave_family(image)
        self._layers.pop(host, None)
        if images:
            self._images[host] = images
            self._layers[host] = frozenset(layer for layers in images.values() for layer in layers)
        for image in images:
            self._holders.setdefault(image, set()).add(host)
            self._families.setdefault(family_of(image), {})[image] = None

    def holders(self, image: str) -> Collection[str]:
        return self._holders.get(image, ())

    def nearest(self, image: str, among: Collection[str]) -> list[str]:
        """Those with the most of its layers. One that nobody holds is taken to be like the latest of its family."""
        like = image if image in self._holders else next(reversed(self._families.get(family_of(image), {})), None)
        if like is None:
            return []
        layers = self._images[min(self._holders[like])][like]
        shared = Counter({host: len(self._layers[host].intersection(layers)) for host in among if host in self._layers})
        most = max(shared.values(), default=0)
        return [host for host, count in shared.items() if count == most > 0]

    def _leave_family(self, image: str) -> None:
        family = self._families[family_of(image)]
        del family[image]
        if not family:
            del self._families[family_of(image)]
