"""A small plug-in kind of sandbox. It takes tasks that name an image, and runs them in local sandboxes without it."""

from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.schemas.sandbox_kinds import IMAGES, Kind


class ImagelessRuntime(LocalRuntime):
    kind = Kind("imageless", frozenset({IMAGES}))

    async def open(self, environment, pack, mounts=None):
        return await super().open(environment.model_copy(update={"image": None}), pack, mounts)


def open_runtime(settings, label, host):
    return ImagelessRuntime(label, host)
