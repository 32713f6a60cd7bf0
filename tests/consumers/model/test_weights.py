"""The scripted engine's logprobs are minus its weights' value, and here version N has the value N + 1."""

import asyncio
import shutil
from contextlib import aclosing

import pytest
from structlog.testing import capture_logs

from megaflow.bus import Message
from megaflow.consumers.weight_events import announce
from megaflow.domain.tokens.weight_history import WeightHistory
from megaflow.infra.engines import ModelError
from megaflow.schemas import events as e
from megaflow.schemas.settings import S3Settings
from megaflow.schemas.topics import CONTROL, DEAD_LETTERS
from megaflow.schemas.weights import Probe, Weights
from megaflow.wiring.deployment import open_blobs
from tests.consumers.model.service import Gate, Service, call, until
from tests.services.scripted_engine import ScriptedEngine, write_checkpoint


async def version_of(gateway, **fields):
    reply = (await gateway.answer(call(**fields))).reply
    assert set(reply.tokens.logprobs) == {-(reply.weights.version + 1)}
    return reply.weights.version


@pytest.fixture
def engine():
    with ScriptedEngine() as started:
        yield started


@pytest.fixture
async def service(tmp_path, engine):
    async with Service(tmp_path, [engine]) as started:
        yield started


async def test_under_load_on_two_gateways_each_call_has_the_version_that_sampled_it(tmp_path):
    async def slow(_):
        await asyncio.sleep(0.02)
        return "Done."

    with ScriptedEngine(slow) as one, ScriptedEngine(slow) as two:
        async with Service(tmp_path, [one, two]) as service:
            gateways = [await service.gateway(), await service.gateway()]

            async def roll_out(number):
                versions = [await version_of(gateways[number % 2], rollout=str(number))]
                while versions[-1] < 2:
                    versions.append(await version_of(gateways[number % 2], rollout=str(number)))
                return versions

            rollouts = asyncio.gather(*map(roll_out, range(6)))
            await until(lambda: one.prompts and two.prompts and gateways[0].gateways() == gateways[1].gateways() == 2)
            verdicts = [await service.publish(1, 2), await service.publish(2, 3)]

            assert {version for versions in await rollouts for version in versions} == {0, 1, 2}
            assert [len(verdict.replicas) for verdict in verdicts] == [2, 2]
            assert [it.version for it in await service.events(e.WeightsLoaded)] == [1, 1, 2, 2]


async def test_an_update_lets_a_call_under_way_finish_and_holds_the_next(service, engine):
    gate = engine.script = Gate()
    gateway = await service.gateway()
    under_way = asyncio.create_task(version_of(gateway, text="hold"))
    await until(lambda: gate.held)
    await service.send(1, 2)
    await until(lambda: gateway.pool("policy").replicas[0].label.state == "draining")
    later = asyncio.create_task(version_of(gateway))

    gate.open()

    assert (await under_way, await later, len(engine.prompts)) == (0, 1, 2)


async def test_a_replica_that_restarts_serves_nothing_until_it_has_caught_up(service, engine, tmp_path):
    gateway = await service.gateway()
    live = await service.publish(3, 4)
    assert await version_of(gateway) == 3
    shutil.rmtree(live.path)

    engine.__exit__(), engine.__enter__()  # Sooner than any gateway can notice.

    for _ in range(100):
        try:
            assert await version_of(gateway) == 3
            break
        except ModelError:
            await asyncio.sleep(0.1)
    assert engine.value == 4


async def test_a_replica_that_was_down_holds_up_no_update_and_catches_up_when_it_joins(tmp_path):
    with ScriptedEngine() as one, ScriptedEngine(lambda _: "late") as late:
        late.__exit__()
        async with Service(tmp_path, [one, late]) as service:
            gateway = await service.gateway()
            assert (await service.publish(1, 2)).replicas == [one.url]

            late.__enter__()
            for number in range(10_000):
                assert await version_of(gateway, rollout=str(number)) == 1
                if late.prompts:
                    break
                await asyncio.sleep(0.01)
            assert len(late.loads) == 1


async def test_the_live_version_is_confirmed_for_the_same_tensors_and_refused_for_others(service, engine, tmp_path):
    gateway = await service.gateway()
    await service.publish(1, 2), await service.publish(2, 3)

    same = await service.publish(2, path=str(write_checkpoint(tmp_path / "elsewhere", 3)))
    other, late = await service.publish(2, 9), await service.publish(1)

    assert same.confirms and (other.cause, late.cause) == ("stale", "stale") and "other weights" in other.detail
    assert (await version_of(gateway), len(engine.loads)) == (2, 2)


async def test_of_two_updates_that_wait_with_one_version_the_other_weights_are_refused(service, tmp_path):
    await service.send(1, 2)
    second = await service.send(1, path=str(write_checkpoint(tmp_path / "other", 9)))
    gateway = await service.gateway()

    assert ((await service.verdict(second)).cause, await version_of(gateway)) == ("stale", 1)


async def test_a_lost_copy_is_not_made_again_from_a_folder_that_was_overwritten(service, engine):
    async with service.crew():
        live = await service.publish(1, 2)
    shutil.rmtree(service.settings.home / "weights")
    write_checkpoint(live.path, 9)
    engine.__exit__(), engine.__enter__()

    with capture_logs() as logs:
        await service.gateway()
        await until(lambda: any("now holds other weights" in it.get("cause", "") for it in logs))

    assert engine.value == 1


async def test_old_copies_and_links_are_removed(service):
    await service.gateway()
    for version, value in enumerate([2, 0, 4, 5, 6], 1):
        await service.publish(version, value)

    root = service.settings.home / "weights"
    await until(lambda: len(list(root.glob("*/*/*/model.safetensors"))) == 1)
    assert len(list(root.glob("*/links/*/*"))) == 3  # A load that fails leaves its own, and the one before.


@pytest.mark.parametrize("late", ["load", "label"])
async def test_what_a_frozen_gateway_sends_late_never_puts_weights_under_anothers_label(service, engine, late):
    """Its request is held back while another gateway takes over, and reaches the engine after a further update."""
    held = []

    async def freeze(argument):
        held.append(argument)
        await asyncio.Event().wait()

    async with service.crew() as first:
        replica = first.gateway.pool("policy").replicas[0]
        set_label = replica.controls.set_label
        if late == "load":
            replica.controls.load = freeze
        else:
            replica.controls.set_label = lambda text: (set_label if '"state"' in text else freeze)(text)
        offset = await service.send(1, 2)
        await until(lambda: held)
    gateway = await service.gateway()
    await service.verdict(offset)
    controls = gateway.pool("policy").replicas[0].controls

    if late == "load":
        await service.publish(2, 3)
        await controls.load(held[0])
        assert await version_of(gateway) == 2
    else:
        engine.value = 3  # As in the middle of the next load, when version 1 is still the live one.
        await controls.set_label(held[0])
        await gateway.pool("policy").replicas[0].refresh()
        assert await version_of(gateway) == 1


async def test_a_late_word_that_older_weights_are_live_does_not_outlast_compaction(service):
    await service.gateway()
    older, newer = await service.publish(1, 2), await service.publish(2, 3)

    offset = await announce(service.stream, older)

    async with asyncio.timeout(60), aclosing(service.stream.follow(CONTROL, 0, offset + 1)) as batches:
        assert (await anext(batches))[0].data == newer


async def test_a_new_generation_loads_its_lower_version_and_abandons_the_higher_ones(service):
    gateway = await service.gateway()
    await service.publish(5, 6), await service.publish(7, 8)

    assert isinstance(await service.publish(5, 6, generation=1), e.WeightsLive)

    assert (await gateway.answer(call())).reply.weights == Weights(generation=1, version=5)
    live = await service.publish(6, 7, generation=1)
    compacted = WeightHistory()
    compacted.apply(live, 0)
    marks = [compacted.is_abandoned(Weights(generation=g, version=v)) for g, v in [(0, 5), (0, 6), (0, 7), (1, 6)]]
    assert marks == [False, True, True, False]


async def test_a_rollback_abandons_only_its_own_experiments_weights(service):
    async def abandoned_after(version, **fields):
        compacted = WeightHistory()
        compacted.apply(await service.publish(version, 2, **fields), 0)
        sampled = {"first": Weights(version=9), "second": Weights(generation=1, version=3)}
        return [run for run, weights in sampled.items() if compacted.is_abandoned(weights, run)]

    await service.gateway()
    await service.publish(9, 2, run="first")
    assert await abandoned_after(3, generation=1, restored=9, run="second") == []
    assert await abandoned_after(2, generation=2) == ["first", "second"]  # Nobody knows yet whose this is.
    assert await abandoned_after(3, generation=2, run="second") == ["second"]
    assert await abandoned_after(5, generation=3, run="first") == ["first", "second"]


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize(
    ("value", "probe", "cause"),
    [
        (None, None, "checkpoint-0-2"),
        (0, None, "the checkpoint is broken"),
        (float("nan"), None, "could not take it"),
        (9, Probe(ids=[1, 2], logprobs=[-3]), "off by 6"),
    ],
)
async def test_a_broken_checkpoint_is_reported_and_the_old_weights_keep_serving(service, earlier, value, probe, cause):
    gateway = await service.gateway()
    if earlier:
        await service.publish(1, 2)

    failure = await service.publish(2, value, probe=probe)

    assert (failure.cause, failure.version) == ("bad_checkpoint", 2) and cause in failure.detail
    assert await version_of(gateway) == earlier
    assert isinstance(await service.publish(2, 3), e.WeightsLive)
    assert await version_of(gateway) == 2


async def test_another_gateway_finishes_the_update_of_one_that_died(service, engine):
    gate = engine.script = Gate()
    async with service.crew() as first:
        held = asyncio.create_task(first.gateway.answer(call("hold")))
        await until(lambda: gate.held)
        offset = await service.send(1, 2)
        await until(lambda: first.gateway.pool("policy").replicas[0].label.state == "draining")
    held.cancel()

    second = await service.gateway()

    assert await version_of(second) == 1
    assert isinstance(await service.verdict(offset), e.WeightsLive)


async def test_a_higher_version_that_another_deployment_left_in_the_engine_is_replaced(service, engine, tmp_path):
    async with Service(tmp_path / "earlier", [engine]) as earlier:
        await earlier.gateway()
        await earlier.publish(9, 10)
    gateway = await service.gateway()
    assert await version_of(gateway) == 9

    await service.publish(1, 2)

    assert await version_of(gateway) == 1


async def test_a_log_that_began_anew_under_the_same_identity_loads_its_own_weights(tmp_path, engine):
    """As on Kafka when its topics are deleted: the offsets repeat, and the engine and `weights_dir` remember."""
    async with Service(tmp_path / "first", [engine]):
        pass
    shutil.copytree(tmp_path / "first", tmp_path / "again")

    for name, version in [("first", 1), ("again", 2)]:
        async with Service(tmp_path / name, [engine]) as service:
            service.settings = service.settings.model_copy(update={"weights_dir": tmp_path / "weights"})
            gateway = await service.gateway()
            await service.publish(version, version + 1)

            assert engine.value == version + 1
            assert await version_of(gateway) == version


@pytest.mark.parametrize("value", [3, None])
async def test_an_update_under_a_second_name_for_the_same_engine_leaves_its_weights_alone(service, engine, value):
    service.settings.models["alias"] = service.settings.models["policy"]
    gateway = await service.gateway()
    await service.publish(1, 2)

    refusals = [await service.publish(2, value, model="alias") for _ in range(2)]

    assert all(isinstance(it, e.WeightsFailed) and "'policy'" in it.detail for it in refusals)
    assert (await version_of(gateway), await version_of(gateway, model="alias"), len(engine.loads)) == (1, 1, 1)


async def test_weights_come_from_s3_and_only_the_live_copy_is_kept(service, tmp_path, s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    service.settings = service.settings.model_copy(update={"s3": S3Settings(endpoint=s3_server.endpoint)})
    stored = service.settings.model_copy(update={"blobs": "s3://megaflow/checkpoints"})
    async with open_blobs(stored) as blobs:
        for file in write_checkpoint(tmp_path / "upload", 3).iterdir():
            await blobs.put(f"step-2/{file.name}", file.read_bytes())
    gateway = await service.gateway()

    await service.publish(1, 2), await service.publish(2, path=f"{stored.blobs}/step-2")

    assert await version_of(gateway) == 2
    await until(lambda: len(list(service.settings.home.glob("weights/*/*/*/model.safetensors"))) == 1)

    mistyped = await service.publish(3, path="s3://mistyped/step-3")
    assert mistyped.cause == "bad_checkpoint" and "does not exist" in mistyped.detail


async def test_a_model_that_takes_no_weights_says_so_and_junk_goes_to_dead_letters(tmp_path, model):
    async with Service(tmp_path, [model], engine="openai") as service:
        gateway = await service.gateway()
        await gateway.is_ready.wait()
        await service.stream.bus.publish([Message(CONTROL, "key", b'{"type": "weights.updated", "data": {}}')])

        assert (await service.publish(1, 2)).cause == "no_control"
        assert (await service.publish(1, 2, model="other")).cause == "model_not_found"
        assert "version" in (await service.events(e.DeadLetter, DEAD_LETTERS))[0].reason
        assert (await gateway.answer(call())).reply.content == "Done."
