"""What can be done with a run's events afterwards: fork, replay, send again and prune."""

import asyncio
import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from megaflow.bus import Message
from megaflow.bus.sqlite import SqliteBus
from megaflow.cli.prune import prune
from megaflow.consumers.model.checkpoint_copies import folder_of
from megaflow.consumers.weight_events import announce
from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.schemas.events import WeightsUpdated
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect, run_log
from tests.builders import WRITE_ANSWER, request, write_task
from tests.services.cli import MegaFlow, wait_until
from tests.services.model import ScriptedModel, commands, step_of


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "answer")


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.json")}


def test_a_fork_keeps_the_first_steps_and_goes_on_with_another_model(on_each_bus, model, task, harbor_complaints):
    megaflow = on_each_bus
    megaflow.use_model(model)
    model.script = commands("cd /tmp; X=42", "echo kept", "X=0", "echo $X > /app/answer")
    (parent,) = megaflow("run", task, "--json").lines

    with ScriptedModel(commands("never", "never", "cd ../app; echo $X > answer")) as other:
        flags = ("--step", 2, "-n", 3, "--model", "other", "--base-url", other.url, "--json")
        done = megaflow("fork", parent["rollout_id"], *flags)

    assert parent["reward"] == 0
    assert [(line["reward"], line["steps"]) for line in done.lines] == [(1, 4)] * 3, done.err
    assert sorted((body["model"], step_of(body)) for body in other.requests) == [("other", 2)] * 3 + [("other", 3)] * 3
    assert other.requests[0]["messages"] == model.requests[2]["messages"]
    assert len(megaflow("replay", done.lines[0]["rollout_id"], "--step", 1, "--execute", "--json").lines) == 1
    assert harbor_complaints([done.lines[0]["trajectory"]]) == ""


def test_replay_rebuilds_a_run_byte_for_byte_from_its_topics_or_from_a_file(on_each_bus, model, task, tmp_path):
    megaflow = on_each_bus
    megaflow.use_model(model)
    model.script = commands(f": {'é' * 300_000}", r"printf '\xff'", WRITE_ANSWER)
    megaflow("run", task, write_task(tmp_path / "mute", test="true"), "-n", 2, "--name", "past")
    stored = files_in(megaflow.home / "runs" / "past")
    assert len(stored) == 8

    checked = megaflow("replay", "past", "--save", "past.jsonl")
    assert (checked.returncode, "4 checked against what their workers stored; 0 differ" in checked.err) == (0, True)

    next(megaflow.home.glob("runs/past/trajectories/*")).write_text("{}")
    assert megaflow("replay", "past").returncode == 1

    shutil.rmtree(megaflow.home / "runs" / "past" / "trajectories")
    lacking = megaflow("replay", "past")
    assert (lacking.returncode, lacking.err.count(".json is missing"), "0 differ" in lacking.err) == (1, 4, False)

    shutil.rmtree(megaflow.home / "runs" / "past" / "results")
    megaflow("replay", "past", "-o", "rebuilt")
    assert files_in(tmp_path / "rebuilt") == stored

    with MegaFlow(tmp_path / "laptop") as laptop:
        assert laptop("replay", tmp_path / "past.jsonl", "-o", "rebuilt").returncode == 0
        assert files_in(laptop.folder / "rebuilt") == stored
        assert not laptop.home.exists()

        (tmp_path / "forged.jsonl").write_text((tmp_path / "past.jsonl").read_text().replace("\ufffd", "forged"))
        assert laptop("replay", tmp_path / "forged.jsonl").returncode == 1


def test_replay_stops_at_a_step_and_runs_actions_again(megaflow, model, task):
    megaflow.use_model(model)
    model.script = commands("echo steady", "date +%N", WRITE_ANSWER)
    rollout = megaflow("run", task, "--json").lines[0]["rollout_id"]

    state = megaflow("replay", rollout, "--step", 1).out
    assert ("| steady" in state, "date" in state, "a model call for step 2" in state) == (True, False, True)
    assert "from 0 to 4" in megaflow("replay", rollout, "--step", 9).err

    again = megaflow("replay", rollout, "--execute", "--json")
    assert (again.returncode, [line["same"] for line in again.lines]) == (1, [True, False, True])
    assert megaflow("replay", rollout, "--execute", "--step", 1).returncode == 0
    assert len(model.requests) == 4


def test_a_dead_letter_can_be_listed_and_sent_again_once_its_cause_is_mended(megaflow):
    async def publish(value):
        async with connect(Settings(home=megaflow.home)) as deployment:
            await deployment.stream.bus.publish([Message("requests.default", "", value)])

    megaflow.worker("up")
    asyncio.run(publish(json.dumps({"type": "rollout.requested", "dataref": "events/late"}).encode()))
    (letter,) = wait_until(lambda: megaflow("dead-letters", "--json").lines)
    assert "events/late" in letter["reason"]

    (megaflow.home / "events").mkdir()
    (megaflow.home / "events" / "late").write_text(request(agent="oracle").model_dump_json())
    megaflow("dead-letters", letter["id"], "--resend")

    (result,) = wait_until(lambda: list(megaflow.home.glob("runs/run/results/*.json")))
    assert json.loads(result.read_text())["reward"] == 1
    assert megaflow("dead-letters").out == ""


def test_pruning_a_run_with_its_own_log_keeps_its_results_unless_told(megaflow, task):
    lines = [megaflow("run", task, "--agent", "nop", "--name", name, "--json").lines[0] for name in ("kept", "wiped")]

    assert megaflow("prune", "--older-than", 1).out == ""
    assert megaflow("prune", "wiped", "--results").out == "pruned wiped, with its results\n"
    assert megaflow("prune", "--older-than", 0).out == "pruned kept\n"

    assert [Path(line["trajectory"]).exists() for line in lines] == [True, False]
    assert not list(megaflow.home.rglob("log.sqlite*"))
    assert "was pruned" in megaflow("run", task, "--agent", "oracle", "--name", "kept").err
    assert megaflow("prune", "kept", "--results").returncode == 0
    assert not Path(lines[0]["trajectory"]).exists()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_pruning_that_is_cut_short_at_any_write_is_finished_by_the_same_command(
    megaflow, task, tmp_path, monkeypatch, is_shared
):
    up = megaflow.worker("up") if is_shared else None
    megaflow("submit" if is_shared else "run", task, "--agent", "nop", "--name", "old")
    if up:
        wait_until(lambda: megaflow.events("rollout.closed"))
        up.interrupt()

    def unless_killed(write):
        async def counted(*arguments):
            if next(writes) == last:
                raise InterruptedError
            await write(*arguments)

        return counted

    for owner, name in [(FolderBlobs, "put"), (FolderBlobs, "discard"), (SqliteBus, "truncate")]:
        monkeypatch.setattr(owner, name, unless_killed(getattr(owner, name)))

    for last in count():
        settings, writes = Settings(home=shutil.copytree(megaflow.home, tmp_path / f"home-{last}")), count()
        with suppress(InterruptedError):
            asyncio.run(prune(settings, ["old"], None, results=True))
            break
        assert asyncio.run(prune(settings, ["old"], None, results=True)) == 0
        assert [path.name for path in settings.home.glob("runs/old/**/*.*")] == []
        assert asyncio.run(results_in_the_shared_log(settings)) == []
    assert last >= 3


async def results_in_the_shared_log(settings):
    async with connect(settings) as deployment:
        return [event async for event in deployment.stream.history("results")]


def test_pruning_a_run_with_its_own_log_deletes_the_blobs_of_its_large_events_alone(megaflow, model, task):
    megaflow.use_model(model)
    model.script = lambda _: {"content": "Done. " * 60_000}
    ids = [megaflow("run", task, "--name", name, "--json").lines[0]["rollout_id"] for name in "ab"]
    assert {path.name for path in megaflow.home.glob("events/*")} == set(ids)

    assert megaflow("prune", "a").returncode == 0

    assert [path.name for path in megaflow.home.glob("events/*")] == ids[1:]


async def test_pruning_a_run_with_its_own_log_deletes_its_copy_of_the_weights(megaflow, task):
    megaflow("run", task, "--agent", "nop", "--name", "old")
    settings = Settings(home=megaflow.home)
    async with connect(settings, run_log(settings, "old")) as deployment:
        await announce(deployment.stream, WeightsUpdated(model="policy", path="/step-1", version=1))
    owners = deployment.stream.bus.identity, "another"
    copies = [folder_of(megaflow.home / "weights", it, "policy") for it in owners]
    for copy in copies:
        copy.mkdir(parents=True)

    assert await prune(settings, ["old"], None, results=False) == 0

    assert [copy.exists() for copy in copies] == [False, True]


def test_pruning_a_shared_log_never_drops_a_request_that_waits(on_each_bus, model, task):
    megaflow = on_each_bus
    megaflow.use_model(model)
    model.script = lambda _: asyncio.Event().wait()
    up = megaflow.worker("up", "--concurrency", 2)
    (old,) = megaflow("submit", task, "--agent", "nop", "-n", 3, "--name", "old", "--json").lines
    wait_until(lambda: len(list(megaflow.home.glob("runs/old/results/*.json"))) == 3)
    megaflow("submit", task, "--name", "slow")
    megaflow("submit", task, "--agent", "nop", "--name", "behind")
    wait_until(lambda: list(megaflow.home.glob("runs/behind/results/*.json")))
    megaflow("submit", task, "-n", 3, "--name", "waiting")

    assert "is not finished" in megaflow("prune", "waiting").err
    pruned = megaflow("prune", "--older-than", 0)
    assert (pruned.returncode, pruned.out, "kept behind" in pruned.err) == (1, "pruned old\n", True)
    assert not [it for it in megaflow.events() if it["subject"] in old["rollouts"] and it["topic"] != "slots"]

    up.interrupt()
    model.script = commands(WRITE_ANSWER)
    megaflow.worker("up")
    finished = {"slow": 1, "behind": 1, "waiting": 3}
    wait_until(lambda: {it["run"]: it["graded"] for it in megaflow("status", "--json").lines} == finished)
