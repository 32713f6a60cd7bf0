"""A runtime of each kind, and sandboxes in it."""

import pytest
import pytest_asyncio

from megaflow.schemas.errors import BadInput
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes import rig
from tests.infra.sandboxes.registry import gate, gate_without_engine, real_registry  # noqa: F401
from tests.infra.sandboxes.rig import confirm_isolation, new_runtime, pack
from tests.services import unavailable


@pytest.fixture(scope="module", params=["local", "images", "docker"])
def kind(request):
    """`images` is the local kind with the same default image as Docker."""
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def image(kind, request):
    """Makes sure that this kind of runtime can be had, and names its default image."""
    if kind == "local":
        try:
            async with new_runtime(kind):
                pass
        except BadInput as error:
            unavailable(str(error))
        yield None
        return
    if kind == "images":
        rig.image_store = request.getfixturevalue("image_store")
        yield rig.image_store.image
        return
    engine = request.getfixturevalue("docker_engine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", engine.host)
        yield engine.image


@pytest.fixture
def dockerfile(image):
    return lambda *lines: Files(text={"Dockerfile": "\n".join([f"FROM {image}", *lines])})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runtime(kind, image):
    async with new_runtime(kind, image) as runtime:
        yield runtime


@pytest_asyncio.fixture(loop_scope="module")
async def open_sandbox(runtime):
    opened = []

    async def open_sandbox(mounts=None, **environment):
        opened.append(await runtime.open(Environment(**environment), pack, mounts))
        return opened[-1]

    yield open_sandbox
    for sandbox in opened:
        await sandbox.close()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_sandbox(runtime):
    sandbox = await runtime.open(Environment(), pack)
    await confirm_isolation(sandbox)
    return sandbox


@pytest_asyncio.fixture(loop_scope="module")
async def sandbox(shared_sandbox):
    """A used sandbox with a new shell and no other processes, which is much quicker than a new sandbox."""
    await shared_sandbox.run("kill -9 -1; builtin cd /; exit", 60)
    reset = "export PATH=/usr/local/bin:/usr/bin:/bin; unset KEPT; mkdir -p /tmp /app; cd /app"
    assert (await shared_sandbox.run(reset, 60)).exit_code == 0
    return shared_sandbox
