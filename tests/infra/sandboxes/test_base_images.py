"""A built image follows the images that it is built on."""

import pytest

from megaflow.infra.images import base_images
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.rig import new_runtime, pack, say, tar_of, unique


@pytest.mark.parametrize(
    ("dockerfile", "names"),
    [
        ("\ufefffrom a:1\r\nRUN x", ["a:1"]),
        ("FROM --platform=linux/amd64 a AS Build\nFROM build\nCOPY --from=0 x y\nCOPY --from=b:2 x y", ["a", "b:2"]),
        ('ARG V="3"\nARG R\nFROM \\\n # why\n ${R:-docker.io}/a:$V\nARG V=4\nFROM b:${V}', ["docker.io/a:3", "b:3"]),
        ("FROM scratch\nRUN echo \\\nFROM a", []),
    ],
)
def test_the_bases_are_read_from_the_dockerfile(dockerfile, names):
    assert base_images.named_in(tar_of({"Dockerfile": dockerfile})) == names


def make_base(engine, name, version):
    container = engine.client.containers.create(engine.image, ["true"])
    container.commit(*name.rsplit(":", 1), changes=f"ENV VERSION={version}")
    container.remove()


async def build(runtime, base):
    """The base's version as the build saw it, and whether there was a build."""
    recipe = Files(text={"Dockerfile": f"FROM {base}\nRUN printf $VERSION >/built"})
    sandbox = await runtime.open(Environment(build=recipe), pack)
    return await say(sandbox, "cat /built"), bool(sandbox.build_log)


async def test_a_base_that_is_mended_under_its_tag_is_built_on_again(docker_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker_engine.host)
    base = f"base-{unique()}:latest"
    async with new_runtime("docker", docker_engine.image) as runtime:
        make_base(docker_engine, base, "broken")
        assert [await build(runtime, base) for _ in range(2)] == [("broken", True), ("broken", False)]

        make_base(docker_engine, base, "mended")
        assert [await build(runtime, base) for _ in range(2)] == [("mended", True), ("mended", False)]


async def test_a_base_that_is_mended_in_its_registry_is_pulled_and_built_on_again(gate):
    base, versions = gate.image("base"), []
    for _ in range(2):
        async with gate.runtime() as runtime:
            recipe = Files(text={"Dockerfile": f"FROM {base}\nENV BUILT=1"})
            versions.append({(await runtime.open(Environment(build=recipe), pack)).image for _ in range(2)})
        gate.image("base", mb=1)

    assert [len(it) for it in versions] == [1, 1] and versions[0] != versions[1]
