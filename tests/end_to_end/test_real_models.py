"""SmolLM2 on real engines: a separate forward pass must give the logprobs that the stored samples hold."""

import asyncio
import json
import os
import shutil
import threading
from pathlib import Path

import aiohttp
import numpy as np
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener
from safetensors.numpy import load_file, save_file

from megaflow import connect
from megaflow.infra.engines.http_client import HttpClient
from megaflow.infra.engines.vllm import VllmEngine
from megaflow.infra.weight_files import fetch_original, stage
from megaflow.schemas.events import WeightsUpdated
from megaflow.schemas.weights import INITIAL
from tests.builders import write_task
from tests.services.cli import wait_until
from tests.services.engines import MODEL, run_with_torch

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

TOLERANCE = 1e-3
CALL = {"name": "bash", "arguments": {"command": "echo 42 | tee /app/answer"}}
INSTRUCTION = f"Answer every message with this text:\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
BIAS = {7639: -100, 4350: 6}
"""From <tool_response> and towards <tool_call>, so that the model goes on. Raw logprobs must not show that bias."""
SAMPLING = ["--temperature", 0, "--max-tokens", 48, "--extra-body", json.dumps({"logit_bias": BIAS})]
WEIGHTS = "model.safetensors"
REFERENCE = Path(__file__).with_name("reference.py")


class Proxy:
    """Holds one call until the replica is being drained, so that an update lands right after it."""

    def __init__(self, session, engine):
        self.held_call, self.skips_reloads = 0, False
        self.is_holding = threading.Event()
        self._session, self._root = session, engine.url.removesuffix("/v1")
        self._calls = 0
        self._is_draining = asyncio.Event()

    async def forward(self, request):
        if request.path == "/collective_rpc" and self.skips_reloads:
            return web.json_response({"results": [None]})
        if request.path == "/update_weight_version":
            self._is_draining.set()
        if request.path == "/v1/completions":
            self._calls += 1
            if self._calls == self.held_call:
                self.is_holding.set()
                await self._is_draining.wait()

        options = {"data": await request.read(), "headers": request.headers}
        async with self._session.request(request.method, self._root + request.path_qs, **options) as response:
            return web.Response(status=response.status, body=await response.read())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run_with_torch(REFERENCE, "perturb", MODEL, folder)
    assert "lm_head.weight" not in load_file(folder / WEIGHTS)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=["real_transformers", "real_vllm"])
def shared_engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def engine(shared_engine, megaflow, tmp_path):
    """It gets its first weights back afterwards."""
    write_task(megaflow.folder / "task", instruction=INSTRUCTION)
    megaflow.settings |= {"engine": shared_engine.kind, "base_url": shared_engine.url, "api_key": shared_engine.key}
    async with aiohttp.ClientSession() as session:
        controls = VllmEngine(HttpClient(session, shared_engine.url, shared_engine.key), MODEL)
        label = await controls.label()
        yield shared_engine

        megaflow.__exit__()
        await stage(str(await fetch_original(MODEL)), tmp_path / "first", None)
        await controls.pause()
        await controls.load(tmp_path / "first")
        await controls.reset_cache()
        await controls.resume()
        await controls.set_label(label)
    for large in tmp_path.rglob("*.safetensors"):
        large.unlink()


@pytest.fixture
async def proxy(engine, megaflow):
    async with aiohttp.ClientSession() as session:
        proxy, app = Proxy(session, engine), web.Application()
        app.router.add_route("*", "/{path:.*}", proxy.forward)
        async with Listener(app) as listener:
            megaflow.settings["base_url"] = listener.make_url("/v1")
            yield proxy


def roll_out_across_an_update(megaflow, proxy, trained, calls):
    """Half of the calls come before it."""
    proxy.held_call = calls // 2
    run = megaflow.start(
        "run", "task", "--model", MODEL, "--token-in", "--max-steps", calls, "--name", "run", *SAMPLING
    )
    wait_until(lambda: proxy.is_holding.is_set() or run.poll() is not None, 300)
    assert run.poll() is None, run.out + run.err

    published = megaflow.start("weights", MODEL, trained, "--version", 1, "--run", "run").finished(300)
    assert published.returncode == 0, published.err
    assert run.finished(300).returncode == 0, run.err
    return export(megaflow)


def export(megaflow):
    done = megaflow("export", "run", "--format", "tokens", "-o", "samples.parquet")
    assert done.returncode == 0, done.err
    return pq.read_table(megaflow.folder / "samples.parquet").to_pylist()


def differences(megaflow, rows, trained):
    """The largest, by the version that tokens are recorded under and then the version that scored them."""
    sequences = megaflow.folder / "sequences.json"
    sequences.write_text(json.dumps([row["input_ids"] for row in rows]))
    scores = json.loads(run_with_torch(REFERENCE, "score", sequences, MODEL, trained))

    versions, mask, logprobs = (
        np.concatenate([row[name][1:] for row in rows]) for name in ("versions", "loss_mask", "logprobs")
    )
    assert ((versions >= 0) == mask).all()
    gaps = [abs(np.concatenate(scored) - logprobs) for scored in scores]
    largest = {int(it): [float(gap[versions == it].max()) for gap in gaps] for it in set(versions) - {-1}}
    print("largest differences:", largest)
    return largest


def broken_copy(trained, folder, tensors):
    folder.mkdir()
    shutil.copy(trained / "config.json", folder)
    save_file(load_file(trained / WEIGHTS) | tensors, folder / WEIGHTS, {"format": "pt"})
    return folder


async def test_each_call_has_the_logprobs_of_its_own_version_across_an_update(megaflow, proxy, trained):
    (row,) = await asyncio.to_thread(roll_out_across_an_update, megaflow, proxy, trained, calls=4)

    largest = differences(megaflow, [row], trained)

    assert (row["steps"], row["reward"], row["logprobs_kind"]) == ([1, 2, 3, 4], 1, "raw")
    assert max(largest[0][0], largest[1][1]) < TOLERANCE
    assert min(largest[0][1], largest[1][0]) > 20 * TOLERANCE


async def test_the_check_fails_when_the_reload_is_skipped(megaflow, proxy, trained):
    proxy.skips_reloads = True

    largest = differences(
        megaflow, await asyncio.to_thread(roll_out_across_an_update, megaflow, proxy, trained, calls=2), trained
    )

    assert largest[1][1] > 20 * TOLERANCE
    assert max(largest[0][0], largest[1][0]) < TOLERANCE


def test_broken_checkpoints_leave_the_last_weights_serving_exact_chat_calls(megaflow, engine, trained, tmp_path):
    cut = broken_copy(trained, tmp_path / "cut", {})
    os.truncate(cut / WEIGHTS, 10**6)
    diverged = broken_copy(trained, tmp_path / "nan", {"model.norm.weight": np.full(576, np.nan, np.float32)})
    # vLLM meets this one between a layer's keys and its queries, which one good reload does not mend.
    alien = broken_copy(trained, tmp_path / "alien", {"model.layers.5.self_attn.l_proj.weight": np.ones(3, np.float32)})
    megaflow.worker("up")
    assert megaflow("weights", MODEL, trained, "--version", 1).returncode == 0

    for version, (folder, cause) in enumerate({cut: "cut short", diverged: "not take it", alien: "l_proj"}.items(), 2):
        refused = megaflow("weights", MODEL, folder, "--version", version)
        assert (refused.returncode, cause in refused.err) == (1, True), refused.err
    megaflow("submit", "task", "--model", MODEL, "--max-steps", 2, "--name", "run", *SAMPLING)
    wait_until(lambda: megaflow.events("trajectory.stored"), 300)

    rows = export(megaflow)
    largest = differences(megaflow, rows, trained)
    assert ([step for row in rows for step in row["steps"]], rows[0]["reward"], list(largest)) == ([1, 2], 1, [1])
    assert largest[1][1] < TOLERANCE


async def test_the_live_weights_are_confirmed_and_the_initial_ones_come_back(megaflow, engine, trained):
    ids = list(range(100, 132))
    async with aiohttp.ClientSession() as session:
        controls = VllmEngine(HttpClient(session, engine.url, engine.key), MODEL)
        initial = await controls.score(ids)
        endpoint = {"engine": engine.kind, "base_url": engine.url, "api_key": engine.key}
        async with connect(home=megaflow.home, sandbox="local", **endpoint) as flow:
            for _ in range(2):
                await flow.publish_weights(MODEL, trained, version=1)
            assert await controls.score(ids) != pytest.approx(initial, abs=TOLERANCE)

            await flow._connection.publish(WeightsUpdated(model=MODEL, path=INITIAL, generation=1, version=0))

        assert await controls.score(ids) == pytest.approx(initial, abs=TOLERANCE)
