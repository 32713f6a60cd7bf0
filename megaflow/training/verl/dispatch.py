"""Stopping verl's V1 trainers, which only log an agent loop's error and would go on asking for rollouts."""

from typing import Any

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ

from megaflow.schemas.errors import BadInput
from megaflow.training.verl.loop import bridge_of


class CheckedDispatch(AgentLoopManagerTQ):  # type: ignore[misc]
    def __init__(self, config: Any, **parts: Any) -> None:
        if not config.trainer.use_v1:
            raise BadInput("with trainer.use_v1=false, set rollout.agent.agent_loop_manager_class=null")
        super().__init__(config, **parts)

    def generate_sequences(self, prompts: Any) -> None:
        ray.get(bridge_of(self.config, self.llm_client).check.remote())
        super().generate_sequences(prompts)
