"""The agent loop, which verl makes anew for each rollout in each of its workers."""

from typing import Any

import ray
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from megaflow.training.verl.bridge import VerlBridge
from megaflow.training.verl.config import read_options, read_policy
from megaflow.training.verl.data_file import LOOP

ON_THE_HEAD = {"node:__internal_head__": 0.001}
"""Gateways are given one address, and that node's is the one known beforehand."""
MAX_OPEN_ROLLOUTS = 100_000

_bridges: dict[str, Any] = {}


def bridge_of(config: Any, servers: Any) -> Any:
    """The job's one `VerlBridge`, as a Ray actor. It lives for as long as the process that first asked for it."""
    name = f"megaflow-{ray.get_runtime_context().get_job_id()}"
    if name not in _bridges:
        section = OmegaConf.to_container(config.megaflow, resolve=True) if "megaflow" in config else None
        actor = ray.remote(num_cpus=0, resources=ON_THE_HEAD, max_concurrency=MAX_OPEN_ROLLOUTS)(VerlBridge)
        arguments = servers, read_options(section), read_policy(config)
        _bridges[name] = actor.options(name=name, get_if_exists=True).remote(*arguments)
    return _bridges[name]


class MegaFlowLoop(AgentLoopBase):  # type: ignore[misc]
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """It raises where there is no reward, since verl would score a `None` itself."""
        task = (row.get("extra_info") or {}).get("task")
        takes_several = "session_id" in row  # Only the workers of verl's V1 trainers number their rollouts.
        bridge = bridge_of(self.config, self.server_manager)
        outputs = [AgentLoopOutput(**it) for it in await bridge.outputs.remote(task, sampling_params, takes_several)]
        return outputs if takes_several else outputs[0]


register(LOOP)(MegaFlowLoop)
