"""Runs the adapter under verl's own classes on a local Ray, and writes down what came out. Needs verl."""

import asyncio
import json
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker
from verl.trainer import main_ppo
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils import hf_tokenizer
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer
from verl_engine import ScriptedServer

import megaflow
from megaflow.training.verl import loop
from megaflow.training.verl.config import read_policy

RECIPES = Path(__file__).parents[3] / "examples" / "verl"


@ray.remote(num_cpus=0)
class Engines(GlobalRequestLoadBalancer):
    """verl's load balancer and two stand-in engines, in one process since each import of verl is slow."""

    def __init__(self, tokenizer):
        super().__init__({})
        self._server = ScriptedServer(tokenizer)

    def generate(self, server, request_id, prompt_ids, sampling_params, image_data, video_data):
        output = TokenOutput(**self._server.sample(request_id, prompt_ids, sampling_params))
        self._server.calls[-1]["server"] = server
        return output

    def acquire_server(self, request_id):
        """Each new request id goes to the other engine, as it would under load."""
        for name in self._inflight_requests:
            self._inflight_requests[name] = list(self._request_id_to_server.values()).count(name)
        return super().acquire_server(request_id)

    def take_calls(self, next_global_steps):
        calls, self._server.calls, self._server.global_steps = self._server.calls, [], next_global_steps
        return calls


def start_engines():
    engines = Engines.remote(str(Path("model").resolve()))

    def handle(name):
        return SimpleNamespace(generate=SimpleNamespace(remote=lambda **call: engines.generate.remote(name, **call)))

    ray.get(engines.add_servers.remote({name: handle(name) for name in "ab"}))
    return engines


def configured(recipe, *overrides):
    """By verl's own command line, which validates it, and is stopped where it would ask Ray for GPUs."""
    given = ["megaflow.tasks=[tasks]", "data.train_files=train.parquet", "data.val_files=train.parquet"]
    given += [f"actor_rollout_ref.model.path={Path('model').resolve()}", *overrides]
    command = ["main_ppo", "--config-dir", str(RECIPES), "--config-name", recipe, *given]
    with patch.object(sys, "argv", command), patch.object(main_ppo, "run_ppo") as run_ppo:
        main_ppo.main()
    return run_ppo.call_args.args[0]


def small(*overrides):
    lengths = ["data.max_prompt_length=64", "data.max_response_length=1024", "actor_rollout_ref.rollout.n=2"]
    settings = ["+megaflow.settings.sandbox=local", "actor_rollout_ref.rollout.agent.num_workers=2"]
    return configured("fsdp", *lengths, *settings, *overrides)


def checked_recipe(name):
    config = configured(name)
    OmegaConf.resolve(config)
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
    return {"trainer": type(trainer).__name__, "config": OmegaConf.to_container(config)}


def rows(config, *names):
    megaflow.write_verl_tasks([it for it in megaflow.load_tasks("tasks") if it.name in names], "train.parquet")
    data = RLHFDataset("train.parquet", hf_tokenizer("model"), config.data)
    batch = collate_fn([data[index] for index in range(len(data))])
    return batch | {"uid": np.array([str(uuid.uuid4()) for _ in names], dtype=object)}


def error_of(action):
    try:
        action()
    except Exception as error:
        return str(error)


def refusal(setting, value):
    config = configured("fsdp")
    OmegaConf.update(config.actor_rollout_ref, setting, value)
    return error_of(lambda: read_policy(config))


def gspo_gradient(config, batch):
    """At a ratio of 1, with verl's loss as the recipe chooses it."""
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    logprobs = batch["rollout_log_probs"].clone().requires_grad_()
    loss, _ = get_policy_loss_fn(actor.policy_loss.loss_mode)(
        logprobs.detach(), logprobs, batch["advantages"], batch["response_mask"], actor.loss_agg_mode, actor
    )
    loss.backward()
    return logprobs.grad


async def legacy_trainer(engines):
    """The worker of verl's V0 trainers, with the bash agent."""
    config = small("+megaflow.settings.home=legacy")
    worker = AgentLoopWorker(config, LLMServerClient(config, engines))

    async def step(name, next_global_steps):
        data = await worker.generate_sequences(DataProto.from_single_dict(rows(config, name)).repeat(2))
        data.batch["token_level_rewards"] = data.batch["rm_scores"]
        batch = compute_advantage(data, config.algorithm.adv_estimator, config=config.algorithm).batch
        batch["gradient"] = gspo_gradient(config, batch)
        seen = {name: values.tolist() for name, values in batch.items()}
        seen |= {name: list(data.non_tensor_batch[name]) for name in ("min_global_steps", "rollout_id")}
        return seen | {"calls": await engines.take_calls.remote(next_global_steps)}

    steps = [await step("plain", 1), await step("plain", 7)]
    try:
        await step("broken", 7)
    except Exception as error:
        return {"steps": steps, "error": str(error)}
    return {"steps": steps, "error": None}


def v1_trainer(engines):
    """Two Ray workers, the TransferQueue and the replay buffer, with an agent that may start a second conversation."""
    agent = "{command: 'python3 /agent/main.py', folder: agent}"
    config = small(
        "+megaflow.settings.home=v1",
        "megaflow.settings.agent=mine",
        f"+megaflow.settings.agents.mine={agent}",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    )
    tq.init(config.transfer_queue)
    dispatch = load_class_from_fqn(config.actor_rollout_ref.rollout.agent.agent_loop_manager_class).create(
        config=config, llm_client=FullyAsyncLLMServerClient(config, engines)
    )
    trainer = get_trainer_cls("sync")(config=config)
    trainer.global_steps, trainer.agent_loop_manager = 8, dispatch
    buffer = ReplayBuffer("sync", {}, None, "drop", {}, poll_interval=0.1)

    def submit(batch):
        batch = tu.get_tensordict(batch)
        tu.assign_non_tensor_data(batch, "global_steps", 8)
        trainer._submit_batch_to_rollout(batch)

    def step(*names):
        submit(batch := rows(config, *names))
        tasks = {uid: info["task"] for uid, info in zip(batch["uid"], batch["extra_info"], strict=True)}
        sampled, _ = buffer.sample(8, "train", len(names))
        place = {"keys": sampled.keys, "partition_id": "train"}
        fields = tq.kv_batch_get(**place, select_fields=["rollout_log_probs"])
        fields["old_log_probs"] = fields["values"] = fields.pop("rollout_log_probs")
        tq.kv_batch_put(**place, fields=fields)
        trainer._compute_advantage(sampled, {})
        wanted = ["input_ids", "response_mask", "rollout_log_probs", "rm_scores", "advantages"]
        data = tq.kv_batch_get(**place, select_fields=wanted)
        return [
            {"task": tasks[key.split("_")[0]], "key": key, **tag, **{name: data[name][at].tolist() for name in wanted}}
            for at, (key, tag) in enumerate(zip(sampled.keys, sampled.tags, strict=True))
        ]

    seen = {"samples": step("twice", "broken"), "calls": ray.get(engines.take_calls.remote(7))}
    seen |= {"updated": step("update"), "updated_calls": ray.get(engines.take_calls.remote(8))}

    unknown = rows(config, "plain")
    unknown["extra_info"][0]["task"] = "elsewhere"
    submit(unknown)
    error_of(lambda: buffer.sample(8, "train", 1))
    return seen | {"error": error_of(lambda: submit(rows(config, "plain")))}


def main():
    torch.set_num_threads(1)
    seen = {"recipes": {name: checked_recipe(name) for name in ("fsdp", "megatron", "async")}}
    seen["refusals"] = {
        "enable_rollout_routing_replay": refusal("rollout.enable_rollout_routing_replay", True),
        "custom_chat_template": refusal("model.custom_chat_template", "{{ messages }}"),
        "logprobs_mode": refusal("rollout.logprobs_mode", "raw_logits"),
    }
    ray.init(
        address="local",
        num_cpus=8,
        include_dashboard=False,
        object_store_memory=10**8,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
    try:
        engines = start_engines()
        seen["legacy"] = asyncio.run(legacy_trainer(engines))
        ray.kill(loop._bridges.popitem()[1])  # As when verl stops, and starts again.
        seen["v1"] = v1_trainer(engines)
    finally:
        Path("seen.json").write_text(json.dumps(seen))
        ray.shutdown()


if __name__ == "__main__":
    main()
