"""The kinds of sandbox that are installed: the two built-in ones, and plug-ins under `megaflow.sandboxes`."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from importlib.metadata import entry_points

import structlog

from megaflow.infra.sandboxes import Runtime
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.schemas.errors import BadInput
from megaflow.schemas.networks import Destination
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import open_blobs

PLUG_INS = "megaflow.sandboxes"

OpenRuntime = Callable[[Settings, str, str], AbstractAsyncContextManager[Runtime]]
"""What an entry point names. It is given the settings, the deployment's label and the host's id."""

log = structlog.get_logger()


def _docker(settings: Settings, label: str, host: str) -> AbstractAsyncContextManager[Runtime]:
    from megaflow.infra.sandboxes.docker import DockerRuntime

    blobs, firewall = partial(open_blobs, settings), _firewall(settings)
    return DockerRuntime(label, host, settings.default_image, settings.image_mirrors, settings.images, blobs, firewall)


def _local(settings: Settings, label: str, host: str) -> AbstractAsyncContextManager[Runtime]:
    from megaflow.infra.sandboxes.local import LocalRuntime

    return LocalRuntime(label, host, _firewall(settings))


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
    """The kind that the settings name, or else Docker if its engine answers, or else local sandboxes."""

    def start(kind: str) -> Awaitable[Runtime]:
        return stack.enter_async_context(open_runtime(kind, settings, label, host))

    if settings.sandbox:
        return await start(settings.sandbox)
    try:
        return await start("docker")
    except BadInput as reason:
        log.debug("using local sandboxes", reason=str(reason))
        return await start("local")
