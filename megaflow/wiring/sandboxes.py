"""The kinds of sandbox that are installed: the two built-in ones, and plug-ins under `megaflow.sandboxes`."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

import structlog

from megaflow.infra.sandboxes import Runtime
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.schemas.errors import BadInput
from megaflow.schemas.networks import Destination
from megaflow.schemas.settings import USUAL_IMAGE, Settings
from megaflow.wiring.deployment import open_blobs

if TYPE_CHECKING:
    from megaflow.infra.images.local import LocalImages
    from megaflow.infra.namespace.client import UserNamespace
    from megaflow.infra.sandboxes.docker import DockerRuntime
    from megaflow.infra.sandboxes.local import LocalRuntime

PLUG_INS = "megaflow.sandboxes"

OpenRuntime = Callable[[Settings, str, str], AbstractAsyncContextManager[Runtime]]
"""What an entry point names. It is given the settings, the deployment's label and the host's id."""

log = structlog.get_logger()


def _docker(settings: Settings, label: str, host: str) -> "DockerRuntime":
    from megaflow.infra.sandboxes.docker import DockerRuntime

    blobs, firewall = partial(open_blobs, settings), _firewall(settings)
    return DockerRuntime(label, host, settings.default_image, settings.image_mirrors, settings.images, blobs, firewall)


def _local(settings: Settings, label: str, host: str) -> AbstractAsyncContextManager[Runtime]:
    return _local_runtime(settings, label, host, is_default_for_all=settings.default_image != USUAL_IMAGE)


def _local_runtime(settings: Settings, label: str, host: str, *, is_default_for_all: bool) -> "LocalRuntime":
    from megaflow.infra.sandboxes.local import LocalImageOptions, LocalRuntime

    images = LocalImageOptions(
        partial(_local_images, settings),
        settings.default_image,
        is_default_for_all,
        settings.sandboxes_dir,
    )
    return LocalRuntime(label, host, _firewall(settings), images)


def _local_images(settings: Settings, namespace: "UserNamespace") -> "LocalImages":
    from megaflow.infra.images.local import LocalImages

    blobs = partial(open_blobs, settings)
    return LocalImages(namespace, settings.images, settings.image_mirrors, blobs, _firewall(settings))


@asynccontextmanager
async def open_images(settings: Settings) -> AsyncIterator["LocalImages"]:
    """For the commands that work on local sandboxes' images with no sandbox."""
    from megaflow.infra.namespace.client import UserNamespace

    async with UserNamespace() as namespace, _local_images(settings, namespace) as images:
        yield images


def _firewall(settings: Settings) -> Firewall:
    closed = [str(network) for network in settings.boot.closed_networks if network.version == 4]
    return Firewall([Destination.parse(text) for text in settings.host.open_networks], closed)


_BUILT_IN: dict[str, OpenRuntime] = {"docker": _docker, "local": _local}


def installed_kinds() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=PLUG_INS).names)]))


def open_runtime(kind: str, settings: Settings, label: str, host: str) -> AbstractAsyncContextManager[Runtime]:
    if kind in _BUILT_IN:
        return _BUILT_IN[kind](settings, label, host)
    refuse_unknown_kind(kind)
    plug_in = entry_points(group=PLUG_INS)[kind]
    try:
        opener: OpenRuntime = plug_in.load()
    except (ImportError, AttributeError) as error:
        raise BadInput(f"sandbox: the plug-in {kind!r} ({plug_in.value}) does not load: {error}") from error
    return opener(settings, label, host)


def refuse_unknown_kind(kind: str) -> None:
    if kind not in (kinds := installed_kinds()):
        raise BadInput(f"sandbox: no kind of sandbox named {kind!r} is installed: choose from {', '.join(kinds)}")


async def choose_runtime(stack: AsyncExitStack, settings: Settings, label: str, host: str) -> Runtime:
    """The kind that the settings name. Otherwise both, if Docker answers and local sandboxes can hold every limit."""
    if settings.sandbox:
        return await stack.enter_async_context(open_runtime(settings.sandbox, settings, label, host))
    try:
        docker = await stack.enter_async_context(_docker(settings, label, host))
    except BadInput as reason:
        log.debug("using local sandboxes", reason=str(reason))
        return await stack.enter_async_context(_local(settings, label, host))

    async with AsyncExitStack() as trial:
        try:
            local = await trial.enter_async_context(_local_runtime(settings, label, host, is_default_for_all=True))
            if shortfalls := local.shortfalls():
                raise BadInput("; ".join(shortfalls))
        except BadInput as reason:
            log.debug("using Docker", reason=str(reason))
            return docker
        from megaflow.infra.sandboxes.fastest import FastestRuntime

        stack.push_async_exit(trial.pop_all())
        return FastestRuntime(local, docker)
