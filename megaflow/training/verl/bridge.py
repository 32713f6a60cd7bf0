"""The one place where a verl job meets MegaFlow: it holds the client, and serves verl's engines to the gateways."""

import asyncio
import os
import secrets
from typing import Any
from uuid import uuid4

import megaflow
from megaflow.client.batches import new_name
from megaflow.client.groups import Rollout, TrainingSample
from megaflow.infra.apis.server import listening
from megaflow.schemas.errors import BadInput, MegaFlowError
from megaflow.training.verl.config import VerlOptions, VerlPolicy
from megaflow.training.verl.engine import VerlEngine

TRIES = 3
"""Rollouts that one of verl's may take, if they fail."""
MAX_MISSES = 1000
"""Rollouts in a row that verl may go without. It would ask for others for ever."""


class NoRollout(MegaFlowError):
    """This one has nothing to train on, and others may."""


class VerlBridge:
    def __init__(self, servers: Any, options: VerlOptions, policy: VerlPolicy) -> None:
        self._key = os.environ.get("MEGAFLOW_API_KEY", "") if options.listen else secrets.token_hex(16)
        self._engine = VerlEngine(servers, policy, options.model, self._key)
        self._options = options
        self._policy = policy
        self._runs: dict[str, megaflow.Run] = {}
        self._opening = asyncio.Lock()
        self._holder: asyncio.Task[None] | None = None
        self._is_settled = asyncio.Event()
        self._fault: Exception | None = None
        self._misses = 0

    async def check(self) -> None:
        """Start, the first time. Raise what stands in the way of every rollout."""
        self._holder = self._holder or asyncio.create_task(self._hold())
        await self._is_settled.wait()
        if self._fault:
            raise self._fault.with_traceback(None)  # Or it would grow with each rollout.

    async def outputs(self, task: str, sampling: dict[str, Any], takes_several: bool) -> list[dict[str, Any]]:
        """The fields of an `AgentLoopOutput` for each training sample of one graded rollout."""
        await self.check()
        try:
            rollout = await self._graded(task, sampling)
            if not takes_several:
                _refuse_several(rollout)
            outputs = [self._output(rollout, sample) for sample in rollout.training_samples]
        except NoRollout as error:
            self._misses += 1
            if self._misses == MAX_MISSES:
                self._fault = MegaFlowError(f"{MAX_MISSES} rollouts in a row gave nothing to train on: {error}")
            raise
        except Exception as error:
            self._fault = self._fault or error
            raise
        self._misses = 0
        return outputs

    async def close(self) -> None:
        if self._holder:
            self._holder.cancel()
            await asyncio.wait([self._holder])

    async def _hold(self) -> None:
        try:
            if not self._key:
                raise BadInput("megaflow.listen needs a key: set MEGAFLOW_API_KEY on Ray's head node")
            loaded = await asyncio.to_thread(megaflow.load_tasks, *self._options.tasks)
            self._tasks = {it.name: it for it in loaded}
            host, _, asked = (self._options.listen or "127.0.0.1:0").rpartition(":")
            async with (
                listening(self._engine.app(), host.strip("[]"), int(asked)) as port,
                megaflow.connect(**self._settings(host, port)) as self._flow,
            ):
                self._is_settled.set()
                await asyncio.Future()
        except Exception as error:
            self._fault = error
            self._is_settled.set()

    def _settings(self, host: str, port: int) -> dict[str, Any]:
        url = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}/v1"
        endpoint = {"engine": "vllm", "base_url": url, "api_key": self._key}
        return self._options.settings | {"models": {self._options.model: endpoint}}

    async def _graded(self, task: str, sampling: dict[str, Any]) -> Rollout:
        if task not in self._tasks:
            raise BadInput(f"extra_info.task in verl's data file is {task!r}, and megaflow.tasks has no such task")
        run = await self._run(sampling)
        for _ in range(TRIES):
            rollout = (await run.sample(self._tasks[task], group=uuid4().hex, samples=1)).rollouts[0]
            if rollout.reward is not None:
                break
        else:
            raise NoRollout(f"{TRIES} rollouts of {task!r} failed, the last ({rollout.rollout_id}): {rollout.error}")
        if not rollout.training_samples:
            raise NoRollout(f"a rollout of {task!r} stopped before it sampled a token, with {rollout.stop_reason}")
        return rollout

    async def _run(self, sampling: dict[str, Any]) -> megaflow.Run:
        """A run samples in one way, and verl validates in another than it trains."""
        extra_body: dict[str, Any] = {
            name: sampling[name] for name in ("top_k", "repetition_penalty") if name in sampling
        }
        extra_body |= {"user": self._engine.start, "chat_template_kwargs": self._policy.template_variables}
        chosen = {"temperature": sampling["temperature"], "top_p": sampling["top_p"], "extra_body": extra_body}
        async with self._opening:
            if (key := repr(chosen)) not in self._runs:
                self._runs[key] = await self._flow.submit(
                    name=new_name("verl"), model=self._options.model, token_in=True, **chosen
                )
        return self._runs[key]

    def _output(self, rollout: Rollout, sample: TrainingSample) -> dict[str, Any]:
        assert rollout.reward is not None
        start = self._policy.response_start(sample.loss_mask.index(1))
        conversation = self._engine.conversation(sample.input_ids)
        if conversation is None or len(sample.input_ids) - start > self._policy.response_length:
            raise NoRollout(f"the rollout {rollout.rollout_id} outlasted the record of which weights sampled it")
        return {
            "prompt_ids": sample.input_ids[:start],
            "response_ids": sample.input_ids[start:],
            "response_mask": sample.loss_mask[start:],
            "response_logprobs": sample.logprobs[start:],
            "reward_score": rollout.reward - self._options.unsubmitted_penalty * (rollout.submitted is False),
            "num_turns": 2 * rollout.steps,
            "metrics": {},
            "extra_fields": {
                "min_global_steps": min(conversation.global_steps),
                "max_global_steps": max(conversation.global_steps),
                "rollout_id": rollout.rollout_id,
                "reward_extra_info": {"verifier_reward": rollout.reward},
            },
        }


def _refuse_several(rollout: Rollout) -> None:
    if (count := len(rollout.training_samples)) > 1:
        raise BadInput(
            f"the rollout {rollout.rollout_id} has {count} training samples, and this trainer of verl's takes one: "
            "set trainer.use_v1=true, or use an agent that never rewrites its history"
        )
