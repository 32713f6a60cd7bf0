"""Opening a real sandbox from a checkpoint, in place of the task's files and set-up."""

from dataclasses import replace

import pytest

from megaflow.consumers.environment.hosted_sandbox import HostContext, open_sandbox
from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.infra.scaffolds.kits import Kits
from megaflow.schemas import events as e
from megaflow.schemas.containers import Healthcheck
from megaflow.schemas.rollouts import RestorePoint

FOLDER = "runs/run/checkpoints/rollout"


@pytest.fixture
async def context(tmp_path):
    async with LocalRuntime("test", "host") as runtime:
        yield HostContext(runtime, FolderBlobs(tmp_path / "blobs"), Kits(tmp_path), checkpoint_limit_mb=10)


async def output_of(hosted, command):
    return (await hosted.perform(e.Execute(sandbox=1, step=1, action=0, command=command, timeout=30))).outcome.output


async def reopening(context, command, **fields):
    """The `open` that restores the checkpoint of this command."""
    opening = e.Open(sandbox=1, checkpoint_folder=FOLDER, **fields)
    async with open_sandbox(context, opening) as (hosted, _):
        await hosted.recorder.begin(hosted.notes)
        await output_of(hosted, command)
        checkpoint = await hosted.recorder.store(await hosted.recorder.capture())
    return opening.model_copy(update={"restore": RestorePoint(units=1, checkpoint=checkpoint)})


async def test_the_set_up_does_not_run_again_a_removed_file_stays_away_and_the_health_check_runs(context):
    environment = {"files": {"text": {"given": ""}}, "setup": "echo set >> marks"}
    environment["healthcheck"] = {"command": "echo checked >> marks"}

    async with open_sandbox(context, await reopening(context, "rm given", environment=environment)) as (hosted, ready):
        assert (ready.is_restored, await output_of(hosted, "ls; cat marks")) == (True, "marks\nset\nchecked\nchecked\n")


async def test_a_stages_health_check_that_fails_is_a_failed_restore(context):
    opening = await reopening(context, ":", environment={})
    opening = opening.model_copy(update={"stage_healthcheck": Healthcheck(command="false", retries=1)})

    with pytest.raises(NoCheckpoint, match="its health check exited with 1"):
        async with open_sandbox(context, opening):
            pass


async def test_a_patch_from_a_restored_sandbox_is_against_the_first_sandboxs_starting_tree(context):
    setup = "git init -q; echo old > file; git add .; git -c user.name=t -c user.email=t@localhost commit -qm base"
    opening = await reopening(context, "echo new > file", environment={"setup": setup}, repository={"path": "/app"})

    async with open_sandbox(context, opening) as (hosted, _):
        collected = await hosted.perform(e.Collect(sandbox=1, folder="runs/run/work"))

    assert (await context.blobs.get(collected.work.patch.key)).endswith(b"-old\n+new\n")


async def test_a_host_with_checkpoints_off_sets_the_task_up_afresh(context):
    opening = await reopening(context, "rm given", environment={"files": {"text": {"given": ""}}})

    async with open_sandbox(replace(context, checkpoint_limit_mb=None), opening) as (hosted, ready):
        assert (ready.is_restored, ready.is_recorded, await output_of(hosted, "ls")) == (False, False, "given\n")


async def test_a_host_with_several_kinds_opens_the_one_that_is_named(context):
    several = replace(context, runtime=None, kinds={"local": context.runtime})

    async with open_sandbox(several, e.Open(sandbox=1, environment={}, kind="local")) as (hosted, _):
        assert await output_of(hosted, "pwd") == "/app\n"
