"""The adapter and the recipes under verl's own classes, with real workers and sandboxes and a scripted engine."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from megaflow.consumers.environment.programs import BRIDGE
from megaflow.infra.scaffolds.kits import Kits
from megaflow.schemas.settings import Settings
from tests.builders import write_task
from tests.services import unavailable
from tests.services.cli import NOT_INHERITED
from tests.services.fakes import verl_engine
from tests.services.fakes.verl_engine import sampled_in
from tests.services.scripted_engine import model_folder
from tests.services.verl import verl_python

pytestmark = pytest.mark.real_model

HERE = Path(__file__).parent
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
"""Ray gets no network but its own loopback, and none of its processes outlives the test."""
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_register_timeout_seconds": "600",
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        unavailable("Ray is only started in a network namespace, and `unshare` cannot make one here")
    folder, kits = tmp_path_factory.mktemp("verl"), Settings().scaffolds_dir
    asyncio.run(Kits(kits).installed(BRIDGE))  # While there is a network.
    shutil.copytree(model_folder(), folder / "model")
    architecture = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (folder / "model" / "config.json").write_text(json.dumps(architecture))
    shutil.copy(verl_engine.__file__, folder)  # Its package needs pytest.
    shutil.copytree(HERE / "rewriting_agent", folder / "agent")
    for name in ("plain", "twice", "update"):
        write_task(folder / "tasks" / name, instruction=f"Write the answer. {name.upper()}")
    write_task(folder / "tasks" / "broken", test="exit 1")

    variables = {name: value for name, value in os.environ.items() if not name.startswith((*NOT_INHERITED, "RAY_"))}
    variables |= VARIABLES | {"MEGAFLOW_SCAFFOLDS_DIR": str(kits), "HOME": str(folder)}
    variables["PYTHONPATH"] = str(folder)
    with tempfile.TemporaryDirectory() as sockets, (folder / "log").open("w") as log:  # A socket's path must be short.
        command = [*ALONE, verl_python(), "-P", HERE / "under_verl.py", sockets]
        done = subprocess.run(command, cwd=folder, env=variables, stdout=log, stderr=log, timeout=1200)
    assert done.returncode == 0, (folder / "log").read_text()[-5000:]
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize(
    ("name", "trainer", "strategy"),
    [
        ("fsdp", "PPOTrainerSync", "fsdp2"),
        ("megatron", "PPOTrainerSync", "megatron"),
        ("async", "PPOTrainerSeparateAsync", "fsdp2"),
    ],
)
def test_a_recipe_passes_verls_validation_with_the_papers_values(seen, name, trainer, strategy):
    config = seen["recipes"][name]["config"]
    actor, rollout = config["actor_rollout_ref"]["actor"], config["actor_rollout_ref"]["rollout"]

    assert (seen["recipes"][name]["trainer"], actor["strategy"]) == (trainer, strategy)
    assert (actor["policy_loss"]["loss_mode"], actor["clip_ratio_low"], actor["clip_ratio_high"]) == (
        "gspo",
        2e-4,
        4e-4,
    )
    assert (config["data"]["train_batch_size"], rollout["n"], actor["ppo_mini_batch_size"] * 16) == (64, 16, 64)
    assert rollout["prompt_length"] + rollout["response_length"] == 128 * 1024


@pytest.mark.parametrize("setting", ["enable_rollout_routing_replay", "custom_chat_template", "logprobs_mode"])
def test_a_setting_of_verls_that_would_be_ignored_is_refused(seen, setting):
    assert setting in seen["refusals"][setting]


def test_the_padded_batch_holds_exactly_what_the_engine_sampled(seen):
    for step in seen["legacy"]["steps"]:
        for row in range(2):
            ids = [
                token for token, is_on in zip(step["input_ids"][row], step["attention_mask"][row], strict=True) if is_on
            ]
            mask, logprobs = sampled_in(step["calls"], ids)
            padding = [0] * (64 + 1024 - len(ids))

            assert mask.index(1) > 64  # The prompt is longer than verl's, and is whole.
            assert ids in [call["prompt_ids"] + call["token_ids"] for call in step["calls"]]
            assert step["response_mask"][row] == mask[64:] + padding
            assert step["rollout_log_probs"][row] == logprobs[64:] + padding


def test_gspo_pushes_the_right_answers_tokens_up_and_no_others(seen):
    step = seen["legacy"]["steps"][0]
    rewards = [sum(scores) for scores in step["rm_scores"]]

    assert sorted(rewards) == [0, 1]
    for reward, mask, gradient in zip(rewards, step["response_mask"], step["gradient"], strict=True):
        each = (-1 if reward else 1) * 0.5**0.5 / sum(mask) / 2
        assert gradient == pytest.approx([each * is_on for is_on in mask], rel=1e-4)


def test_a_task_is_sampled_afresh_in_each_step(seen):
    first, second = seen["legacy"]["steps"]

    assert (first["min_global_steps"], second["min_global_steps"]) == ([0, 0], [1, 1])
    assert len({*first["rollout_id"], *second["rollout_id"]}) == 4


def test_a_rollouts_calls_stay_on_one_engine(seen):
    calls = seen["legacy"]["steps"][0]["calls"]

    assert len(calls) == 4
    assert sorted(call["server"] for call in calls) == list("aabb")
    for first, second in (sorted((it for it in calls if it["server"] == name), key=_length) for name in "ab"):
        whole = first["prompt_ids"] + first["token_ids"]
        assert second["prompt_ids"][: len(whole)] == whole


def _length(call):
    return len(call["prompt_ids"])


def test_a_rollout_that_keeps_failing_stops_the_legacy_trainer(seen):
    assert "3 rollouts of 'broken' failed" in seen["legacy"]["error"]


def test_v1_takes_several_samples_of_a_rollout_and_none_of_a_failed_one(seen):
    samples = seen["v1"]["samples"]

    assert sorted((it["task"], it["key"][-3:]) for it in samples) == [
        ("twice", it) for it in ("0_0", "0_1", "1_0", "1_1")
    ]
    assert sorted(sum(it["rm_scores"]) for it in samples) == [0, 0, 1, 1]
    for sample in samples:
        mask, logprobs = sampled_in(seen["v1"]["calls"], sample["input_ids"])
        assert (sample["response_mask"], sample["rollout_log_probs"]) == (mask[64:], logprobs[64:])
        advantage = (1 if sum(sample["rm_scores"]) else -1) * 0.5**0.5  # Of two rollouts, not of four samples.
        assert sample["advantages"] == pytest.approx([advantage * is_on for is_on in mask[64:]], rel=1e-4)
        assert (sample["min_global_steps"], sample["max_global_steps"]) == (7, 7)


def test_weights_that_change_within_a_call_give_both_steps(seen):
    samples = sorted(seen["v1"]["updated"], key=lambda it: it["min_global_steps"])
    versions = [int(-logprob) for logprob in samples[0]["rollout_log_probs"] if logprob]

    assert [(it["min_global_steps"], it["max_global_steps"]) for it in samples] == [(7, 8), (8, 8)]
    assert versions[:4] == [7, 7, 7, 8]


def test_a_fault_that_every_rollout_would_meet_stops_v1(seen):
    assert "'elsewhere', and megaflow.tasks has no such task" in seen["v1"]["error"]
