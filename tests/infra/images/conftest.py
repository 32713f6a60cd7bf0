"""Hosts of one deployment, which reach no Docker engine unless a test gives them one."""

from contextlib import AsyncExitStack

import pytest

from megaflow.infra.images.sources.registry import Registry
from megaflow.infra.namespace.client import NamespaceUnavailable, UserNamespace
from tests.infra.images.rig import Deployment
from tests.infra.sandboxes.registry import gate_without_engine, real_registry  # noqa: F401
from tests.services import unavailable


@pytest.fixture(autouse=True)
def nothing_outside(tmp_path, monkeypatch, request):
    """A name that the deployment lacks by mistake must not be looked for in a real registry."""

    def only_the_gate(name, logins):
        assert "gate" in request.fixturenames and name.startswith(request.getfixturevalue("gate").address)
        return Registry(name, logins)

    monkeypatch.setattr("megaflow.infra.images.store.converter.Registry", only_the_gate)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setattr("megaflow.infra.images.retries.FIRST_PAUSE", 0.01)


@pytest.fixture
def gate(gate_without_engine):  # noqa: F811
    return gate_without_engine


@pytest.fixture
async def deployment(tmp_path):
    async with AsyncExitStack() as stack:
        try:
            namespace = await stack.enter_async_context(UserNamespace())
        except NamespaceUnavailable as error:
            unavailable(str(error))
        yield Deployment(namespace, tmp_path, stack)


@pytest.fixture(params=["stubs if the kernel has them", "copies"])
def host_options(request):
    return {"may_stub": request.param != "copies"}


@pytest.fixture
async def host(deployment, host_options):
    return await deployment.host(**host_options)
