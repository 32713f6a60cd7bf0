"""The liaison, with real workers and sandboxes, and a stand-in for verl's client of its engines."""

import asyncio
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pyarrow.parquet as pq
import pytest

from megaflow import BadInput, MegaFlowError, load_tasks, write_verl_tasks
from megaflow.infra.apis.server import listening
from megaflow.infra.engines import ModelError
from megaflow.infra.engines.http_client import HttpClient
from megaflow.infra.engines.vllm import VllmEngine
from megaflow.schemas.models import Sampling
from megaflow.training.verl.bridge import NoRollout, VerlBridge
from megaflow.training.verl.config import VerlPolicy, read_options
from megaflow.training.verl.engine import VerlEngine
from tests.builders import write_task
from tests.services import free_port
from tests.services.fakes.verl_engine import ScriptedServer, sampled_in
from tests.services.scripted_engine import model_folder, template_of

SAMPLING = {"temperature": 0.7, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": False}
WORDS = {"plain": "", "refused": "REFUSE", "update": "UPDATE", "ramble": "RAMBLE", "flood": "FLOOD"}


class Servers(ScriptedServer):
    async def generate(self, request_id, *, prompt_ids, sampling_params):
        output = SimpleNamespace(**self.sample(request_id, prompt_ids, sampling_params))
        output.extra_fields |= dict.fromkeys(["min_global_steps", "max_global_steps"], *output.extra_fields.values())
        return output


def policy(prompt_length=2000, response_length=500):
    return VerlPolicy(str(model_folder()), prompt_length, response_length, prompt_length + response_length, "raw", {})


@pytest.fixture
def servers():
    return Servers(model_folder())


@pytest.fixture
async def open_liaison(tmp_path, servers):
    for name, word in WORDS.items():
        write_task(tmp_path / "tasks" / name, instruction=f"Write the answer. {word}")
    write_task(tmp_path / "tasks" / "broken", test="exit 1")
    liaisons = []

    def start(lengths=(), settings=(), **options):
        settings = {"home": tmp_path / "home", "sandbox": "local", **dict(settings)}
        options = read_options({"tasks": [str(tmp_path / "tasks")], "settings": settings, **options})
        liaisons.append(VerlBridge(servers, options, policy(*lengths)))
        return liaisons[-1]

    yield start
    for liaison in liaisons:
        await liaison.close()


async def test_failed_rollouts_are_replaced_and_never_scored(open_liaison, servers, megaflow):
    liaison = open_liaison()
    refused, cut, broken = await asyncio.gather(
        *(liaison.outputs(task, SAMPLING, False) for task in ("refused", "update", "broken")), return_exceptions=True
    )

    assert refused[0]["reward_score"] == 0  # The second rollout's wrong answer, which was graded.
    assert 0 in refused[0]["response_mask"]
    assert cut[0]["extra_fields"]["min_global_steps"] == 1  # The call that verl broke off was sampled again.
    results = {event["subject"]: event["data"] for event in megaflow.events("trajectory.stored")}
    assert [it["version"] for it in results[cut[0]["extra_fields"]["rollout_id"]]["weights"]] == [1]
    assert isinstance(broken, NoRollout)
    assert "3 rollouts of 'broken' failed" in str(broken)
    await liaison.check()


async def test_the_agents_clock_stops_while_verl_trains(open_liaison, servers, megaflow, monkeypatch):
    sampling, training = 0.2, 2
    liaison = open_liaison()
    await liaison.outputs("plain", SAMPLING, False)
    generate, script = servers.generate, [(sampling, 0), (training, 1)]

    async def hold(*arguments, **named):
        seconds, servers.global_steps = script.pop(0)
        await asyncio.sleep(seconds)
        return await generate(*arguments, **named)

    monkeypatch.setattr(servers, "generate", hold)
    (output,) = await liaison.outputs("plain", SAMPLING, False)

    events = megaflow.events("model.requested", "model.responded")
    _, sampled, asked, held = (it for it in events if it["subject"] == output["extra_fields"]["rollout_id"])
    took = datetime.fromisoformat(held["time"]) - datetime.fromisoformat(asked["time"])
    assert sampled["data"]["seconds"] >= sampling
    assert held["data"]["seconds"] <= took.total_seconds() - training
    assert "waited" not in held["data"]["reply"]


def test_the_data_file_names_each_task_and_our_loop(tmp_path):
    write_verl_tasks(load_tasks(write_task(tmp_path / "one")), tmp_path / "train.parquet")

    (row,) = pq.read_table(tmp_path / "train.parquet").to_pylist()
    assert (row["agent_name"], row["extra_info"]["task"]) == ("megaflow", "one")


async def test_a_rollout_ends_graded_at_verls_response_length(open_liaison, servers):
    liaison = open_liaison()
    (ramble,), (flood,) = await asyncio.gather(*(liaison.outputs(it, SAMPLING, False) for it in ("ramble", "flood")))

    assert ramble["response_mask"] == [1] * 500
    assert 0 < len(flood["response_ids"]) < 500
    for output in (ramble, flood):
        assert output["reward_score"] == -0.5
        mask, logprobs = sampled_in(servers.calls, output["prompt_ids"] + output["response_ids"])
        start = len(output["prompt_ids"])
        assert (mask[start:], logprobs[start:]) == (output["response_mask"], output["response_logprobs"])
    assert sum(len(call["token_ids"]) for call in servers.calls) == 500 + sum(flood["response_mask"])


async def test_a_task_too_long_for_verl_is_left_out_until_too_many_are(open_liaison, servers, monkeypatch):
    monkeypatch.setattr("megaflow.training.verl.bridge.MAX_MISSES", 2)
    liaison = open_liaison(lengths=(10, 10))
    for _ in range(2):
        with pytest.raises(NoRollout, match="'plain' stopped before it sampled a token, with context_overflow"):
            await liaison.outputs("plain", SAMPLING, False)

    assert not servers.calls
    with pytest.raises(MegaFlowError, match="2 rollouts in a row gave nothing"):
        await liaison.check()


async def test_several_samples_are_refused_where_verl_takes_one(open_liaison, tmp_path):
    write_task(tmp_path / "tasks" / "twice", instruction="TWICE")
    agent = {"command": "python3 /agent/main.py", "folder": Path(__file__).with_name("rewriting_agent")}
    liaison = open_liaison(settings={"agent": "mine", "agents": {"mine": agent}})

    with pytest.raises(BadInput, match=r"has 2 training samples.*trainer\.use_v1=true"):
        await liaison.outputs("twice", SAMPLING, False)


async def test_a_deployments_gateway_reaches_verl_with_the_key(open_liaison, servers, megaflow, monkeypatch):
    port = free_port()
    megaflow.worker("up", base_url=f"http://127.0.0.1:{port}/v1", engine="vllm", api_key="right")
    servers.global_steps = 5

    monkeypatch.setenv("MEGAFLOW_API_KEY", "right")
    liaison = open_liaison(listen=f"127.0.0.1:{port}")
    (output,) = await liaison.outputs("plain", SAMPLING, False)
    assert output["reward_score"] == 1
    assert (output["extra_fields"]["min_global_steps"], output["extra_fields"]["max_global_steps"]) == (5, 5)
    assert {(call["params"]["temperature"], call["params"]["logprobs"]) for call in servers.calls} == {(0.7, True)}
    await liaison.close()

    monkeypatch.setenv("MEGAFLOW_API_KEY", "wrong")
    liaison = open_liaison(listen=f"127.0.0.1:{port}")
    with pytest.raises(MegaFlowError, match="model_unauthorized"):
        await liaison.outputs("plain", SAMPLING, False)
    with pytest.raises(MegaFlowError, match="model_unauthorized"):
        await liaison.check()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"listen": "127.0.0.1:1"}, "set MEGAFLOW_API_KEY"),
        ({"listen": "8000"}, "listen"),
        ({"tasks": ["nowhere"]}, "nowhere: no such file"),
        ({"tasks": []}, "tasks"),
        ({"taks": 1}, "taks"),
        ({"settings": {"token_in": False}}, "must not set token_in"),
        ({"settings": {"max_stepz": 1}}, "max_stepz"),
    ],
)
async def test_bad_options_are_refused_before_any_rollout(open_liaison, monkeypatch, options, complaint):
    monkeypatch.delenv("MEGAFLOW_API_KEY", raising=False)
    with pytest.raises(BadInput, match=complaint):
        await open_liaison(**options).check()


async def test_the_engine_names_verls_step_and_serves_no_earlier_start(servers):
    served = VerlEngine(servers, policy(), "policy", "key")
    servers.global_steps = 12
    async with listening(served.app(), "127.0.0.1", 0) as port, aiohttp.ClientSession() as session:
        engine = VllmEngine(HttpClient(session, f"http://127.0.0.1:{port}/v1", "key"), "policy")
        assert await engine.label() is None

        reply = await engine.generate([1, 2], Sampling(extra_body={"user": served.start}), [])
        assert reply.weights.version == 12
        with pytest.raises(ModelError, match="since it last started"):
            await engine.generate([1, 2], Sampling(extra_body={"user": "earlier"}), [])
    assert len(servers.calls) == 1


async def test_verls_sglang_gets_no_stop_string_and_its_reply_ends_at_one(servers):
    served = VerlEngine(servers, policy()._replace(takes_stop_strings=False), "policy", "key")
    async with listening(served.app(), "127.0.0.1", 0) as port, aiohttp.ClientSession() as session:
        engine = VllmEngine(HttpClient(session, f"http://127.0.0.1:{port}/v1", "key"), "policy")
        prompt = template_of().vocabulary.encode("RAMBLE")
        reply = await engine.generate(prompt, Sampling(extra_body={"user": served.start}), ["so on and"])

    assert "stop" not in servers.calls[0]["params"]
    assert (template_of().text_of(reply.tokens.output_ids), reply.finish_reason) == ("and so on and", "stop")
    assert served.conversation(prompt + reply.tokens.output_ids)
