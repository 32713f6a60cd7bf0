"""Eviction on a real engine, by the engine's own count of its disk."""

import asyncio
import json
import shutil
import sys

import pytest

from megaflow.infra.sandboxes import ImageUnavailable
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Environment
from tests.infra.sandboxes.registry import MB, basic, tags_of
from tests.infra.sandboxes.rig import eventually, pack, unique, use

# It holds the image, and stops short of making a container.
ABOUT_TO_OPEN = """
import asyncio, sys
from megaflow.infra.sandboxes.docker import DockerRuntime
from megaflow.schemas.tasks import Environment

async def stall(files):
    print("holding", flush=True)
    await asyncio.to_thread(sys.stdin.read)

async def main():
    async with DockerRuntime("other", "other", "unused") as runtime:
        await runtime.open(Environment(image=sys.argv[1], files={"text": {"a": ""}}), stall)

asyncio.run(main())
"""


def disk_of(engine):
    return engine.client.df()["LayersSize"]


def room_for(gate, images):
    return gate.base_mb + 4 * images + 1


async def pull_as_the_user(engine, gate, name):
    return await asyncio.to_thread(engine.client.images.pull, name, auth_config=gate.login)


async def test_the_budget_holds_over_more_images_than_fit_and_the_least_recently_used_go(docker_engine, gate):
    empty, budget = disk_of(docker_engine), room_for(gate, 3)
    names = {tag: gate.image(tag, 4) for tag in "abcdef"}
    async with gate.runtime(disk_budget_mb=budget) as runtime:
        for tag in "abcadeaf":
            await use(runtime, image=names[tag])
            assert disk_of(docker_engine) - empty <= budget * MB
        assert tags_of(docker_engine, gate) == set("aef")
        await eventually(lambda: set(runtime.held_images()) == {names[tag] for tag in "aef"})
    assert gate.pulls == dict.fromkeys("abcdef", 1)


async def test_the_users_images_stay_though_sandboxes_used_them(docker_engine, gate):
    tags = ["had", "renamed", "tagged", "again", "ours"]
    had, renamed, tagged, again, _ = names = [gate.image(tag, 1) for tag in tags]
    await pull_as_the_user(docker_engine, gate, had)
    (await pull_as_the_user(docker_engine, gate, renamed)).tag(f"{renamed}-theirs")
    docker_engine.client.images.remove(renamed)
    async with gate.runtime() as runtime:
        for name in names:
            await use(runtime, image=name)
    docker_engine.client.images.get(tagged).tag(f"{tagged}-theirs")
    docker_engine.client.images.remove(again)
    await pull_as_the_user(docker_engine, gate, again)

    async with gate.runtime(disk_budget_mb=1) as runtime:
        await use(runtime, image=gate.image("last", 2))
    kept = {"had", "renamed", "renamed-theirs", "tagged", "tagged-theirs", "again"}
    assert tags_of(docker_engine, gate) == kept


async def test_an_image_stays_once_the_user_has_pulled_it_by_digest_under_another_name(docker_engine, gate):
    name = gate.image("shared", 1)
    async with gate.runtime() as runtime:
        await use(runtime, image=name)
    [digest] = docker_engine.client.images.get(name).attrs["RepoDigests"]
    theirs = digest.replace("127.0.0.1", "localhost")
    await pull_as_the_user(docker_engine, gate, theirs)

    async with gate.runtime(disk_budget_mb=1) as runtime:
        await use(runtime, image=gate.image("next", 2))
    assert tags_of(docker_engine, gate) == {"shared"}
    docker_engine.client.images.remove(theirs)


async def test_an_image_that_we_pulled_by_digest_goes(docker_engine, gate):
    name = gate.image("pinned", 2)
    [digest] = (await pull_as_the_user(docker_engine, gate, name)).attrs["RepoDigests"]
    docker_engine.client.images.remove(name)

    async with gate.runtime(disk_budget_mb=1) as runtime:
        await use(runtime, image=digest)
    assert not [image for image in docker_engine.client.api.images() if digest in (image["RepoDigests"] or [])]


async def test_an_image_stays_while_another_process_is_about_to_use_it(docker_engine, gate):
    wanted = gate.image("wanted", 1)
    async with gate.runtime() as runtime:
        await use(runtime, image=wanted)
    pipes = dict.fromkeys(["stdin", "stdout"], asyncio.subprocess.PIPE)
    other = await asyncio.create_subprocess_exec(sys.executable, "-c", ABOUT_TO_OPEN, wanted, **pipes)
    try:
        assert await other.stdout.readline() == b"holding\n"
        async with gate.runtime(disk_budget_mb=1) as runtime:
            await use(runtime, image=gate.image("next", 1))
        assert tags_of(docker_engine, gate) == {"wanted"}
    finally:
        other.kill()
        await other.wait()

    async with gate.runtime(disk_budget_mb=1):
        await eventually(lambda: not tags_of(docker_engine, gate))


async def test_images_in_use_pass_the_budget_until_their_sandboxes_close(docker_engine, gate):
    async with gate.runtime(disk_budget_mb=room_for(gate, 1)) as runtime:
        _, second = [await runtime.open(Environment(image=gate.image(tag, 4)), pack) for tag in "ab"]
        assert tags_of(docker_engine, gate) == {"a", "b"}
        await second.close()
        await eventually(lambda: tags_of(docker_engine, gate) == {"a"})


async def test_builds_go_with_their_stages_and_bases_and_so_do_failed_ones(docker_engine, gate):
    empty, base = disk_of(docker_engine), gate.image("base", 2)
    stages = f"FROM {base} AS first\nRUN cat /own >/one\nFROM {base}\nWORKDIR /new\nCOPY --from=first /one /two"
    async with gate.runtime(disk_budget_mb=1) as runtime:
        await use(runtime, build=Files(text={"Dockerfile": stages}))
        with pytest.raises(ImageUnavailable, match="code: 1"):
            await use(runtime, build=Files(text={"Dockerfile": f"FROM {base}\nRUN cat /own >/three\nRUN exit 1"}))
    assert disk_of(docker_engine) - empty < MB
    assert not tags_of(docker_engine, gate)


async def test_layers_that_the_user_has_anyway_do_not_count(docker_engine, gate):
    async with gate.runtime(disk_budget_mb=1) as runtime:
        recipe = f"FROM {docker_engine.image}\nRUN echo {unique()} >/built"
        built = await use(runtime, build=Files(text={"Dockerfile": recipe}))
    assert docker_engine.client.images.get(built.image)


async def test_with_no_budget_images_take_half_of_the_disk_that_is_left(docker_engine, gate, monkeypatch):
    if not docker_engine.is_own:
        pytest.skip("NOT TESTED: a borrowed engine's disk may be out of sight")
    empty, real = disk_of(docker_engine), shutil.disk_usage("/")
    size = 2 * room_for(gate, 2) * MB
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: real._replace(total=size, free=size - disk_of(docker_engine) + empty)
    )
    async with gate.runtime() as runtime:
        for tag in "abc":
            await use(runtime, image=gate.image(tag, 4))
    assert tags_of(docker_engine, gate) == {"b", "c"}


async def test_a_damaged_record_evicts_nothing_that_it_forgot(docker_engine, gate, tmp_path):
    async with gate.runtime() as runtime:
        await use(runtime, image=gate.image("forgotten", 1))
    [entry] = tmp_path.glob("megaflow/images/*/*.json")
    entry.write_text('{"is_ours": true')
    async with gate.runtime(disk_budget_mb=1) as runtime:
        await use(runtime, image=gate.image("next", 2))
    assert tags_of(docker_engine, gate) == {"forgotten"}


async def test_a_plain_run_logs_in_keeps_its_budget_and_tells_no_password(docker_engine, gate, megaflow):
    password = unique()
    gate.admits = lambda given: given == basic("robot", password)
    for tag in "abc":
        task = megaflow.folder / "tasks" / tag
        (task / "tests").mkdir(parents=True)
        (task / "instruction.md").write_text("Rest.")
        (task / "task.toml").write_text(f"[environment]\ndocker_image = {json.dumps(gate.image(tag, 4))}")
        (task / "tests/test.sh").write_text(
            f"[[ $(export) != *{password[:6]}* ]]; echo $((1 - $?)) >/logs/verifier/reward.txt"
        )
    (megaflow.folder / "megaflow.toml").write_text(
        f"[images]\ndisk_budget_mb = {room_for(gate, 1)}\n"
        f'[images.registries."{gate.address}"]\nusername = "robot"\npassword_variable = "REGISTRY_PASSWORD"'
    )
    megaflow.variables |= {"REGISTRY_PASSWORD": password, "DOCKER_HOST": docker_engine.host}

    words = ["run", "tasks", "--agent", "nop", "--sandbox", "docker", "--concurrency", "1", "--json"]
    run = await asyncio.to_thread(megaflow, *words)
    assert [line["reward"] for line in run.lines] == [1, 1, 1], run.err
    assert len(tags_of(docker_engine, gate)) == 1
    written = b"".join(path.read_bytes() for path in megaflow.home.rglob("*") if path.is_file())
    assert password not in run.err + written.decode(errors="replace")
