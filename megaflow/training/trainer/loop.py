"""A training run. Rank 0 alone talks to MegaFlow, and deals each step's work out to all ranks."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megaflow import BlockingFeed, BlockingFlow, LoadedTask, MegaFlowError, connect_blocking
from megaflow.training.trainer import passes, rewards
from megaflow.training.trainer.checkpoints import FIXED, Checkpoints, State
from megaflow.training.trainer.config import TrainerConfig
from megaflow.training.trainer.metrics import Line, MetricsLog
from megaflow.training.trainer.policy import Policy
from megaflow.training.trainer.ranks import Ranks, joined

Report = Callable[[Line], None]


class Learner:
    """What every rank does."""

    def __init__(self, config: TrainerConfig, ranks: Ranks, step: int | None) -> None:
        """From the checkpoint of `step`, or else from the beginning."""
        self._checkpoints = checkpoints = Checkpoints(config)
        source = (config.weights or config.model) if step is None else str(checkpoints.of(step) / "model")
        self.policy = Policy(source, config, ranks)
        if step is None:
            self.policy.export(checkpoints.draft / "model")
        elif step:
            self.policy.load_optimiser(checkpoints.of(step) / "optimiser")

    def take(self, step: int, minibatches: list[passes.Minibatch]) -> dict[str, float]:
        outcome = self.policy.learn(minibatches)
        self.policy.export(self._checkpoints.draft / "model")
        if self._checkpoints.is_due(step):
            self.policy.save_optimiser(self._checkpoints.draft / "optimiser")
        return outcome


def train(
    config: TrainerConfig,
    tasks: Sequence[LoadedTask],
    held_out: Sequence[LoadedTask],
    settings: Mapping[str, Any],
    report: Report,
) -> None:
    with joined() as ranks:
        if not ranks.is_first:
            learner = Learner(config, ranks, ranks.scatter())
            while work := ranks.scatter():
                learner.take(*work)
            return

        checkpoints = Checkpoints(config)
        with checkpoints.locked(), connect_blocking(**settings) as flow:
            saved = checkpoints.latest()
            # A name of its own, or a new run would be handed the stored results of one whose folder was removed.
            state = saved or State(run=f"train-{secrets.token_hex(4)}", fixed=config.model_dump(include=FIXED))
            with flow.feed(tasks, name=state.run, cursor=state.cursor, **config.feed_options) as feed:
                Leader(config, ranks, flow, state, report, is_new=not saved).lead(feed, held_out)
        ranks.scatter([None] * ranks.count)


class Leader:
    def __init__(
        self, config: TrainerConfig, ranks: Ranks, flow: BlockingFlow, state: State, report: Report, is_new: bool
    ) -> None:
        self._config, self._ranks, self._flow, self._state, self._report = config, ranks, flow, state, report
        report({"kind": "start", "step": state.step, "run": state.run})
        self._checkpoints = checkpoints = Checkpoints(config)
        checkpoints.clear_draft()
        self._learner = Learner(config, ranks, ranks.scatter([None if is_new else state.step] * ranks.count))
        if is_new:  # The engines may still hold another run's weights, even as version 0.
            generation = flow.weights(config.model).generation + 1
            flow.publish_weights(config.model, checkpoints.draft / "model", version=0, generation=generation)
            checkpoints.commit(state)
        else:
            flow.restore_weights(config.model, checkpoints.of(state.step) / "model", version=state.step)
        self._metrics = MetricsLog(Path(config.output), state.step)

    def lead(self, feed: BlockingFeed, held_out: Sequence[LoadedTask]) -> None:
        with closing(self._metrics):
            self._evaluate(held_out)
            while self._state.step < self._config.steps:
                self._step(feed)
                self._evaluate(held_out)

    def _step(self, feed: BlockingFeed) -> None:
        config, step, asked = self._config, self._state.step + 1, time.monotonic()
        groups, began = next(feed), time.monotonic()
        shaped = rewards.shaped(groups, config, step)
        shares = passes.plan(shaped, config.minibatch, self._ranks.count, self._learner.policy.pass_tokens)
        self._checkpoints.clear_draft()
        outcome = self._learner.take(*self._ranks.scatter([(step, share) for share in shares]))

        # The line comes first: a resumed run forgets one that has no checkpoint, but cannot make up a missing one.
        seconds = {"wait_seconds": began - asked, "train_seconds": time.monotonic() - began}
        counts = {f"feed_{name}": value for name, value in asdict(feed.stats).items()}
        self._record({"kind": "train", "step": step, **outcome, **seconds, **counts, **rewards.summary(groups)})
        self._state = self._state.model_copy(update={"step": step, "cursor": feed.cursor})
        folder = self._checkpoints.draft
        if self._checkpoints.is_due(step):
            self._checkpoints.commit(self._state)
            folder = self._checkpoints.of(step)
        self._flow.publish_weights(config.model, folder / "model", version=step)

    def _evaluate(self, tasks: Sequence[LoadedTask]) -> None:
        """Nothing is published until it is over, so it is of this step's weights alone."""
        config, evaluation, step = self._config, self._config.evaluation, self._state.step
        if not evaluation or step in self._metrics.evaluated or (step % evaluation.every and step < config.steps):
            return
        live = self._flow.weights(config.model)
        run = self._flow.submit(
            tasks,
            name=f"{self._state.run}-held-out-{live.generation}-{step}",
            model=config.model,
            samples=evaluation.samples,
            token_in=True,
            temperature=config.temperature if evaluation.temperature is None else evaluation.temperature,
        )
        groups = sorted(run.groups(), key=lambda group: group.task)
        sampled_by = [it for group in groups for rollout in group.rollouts for it in rollout.weights]
        if any((it.generation, it.version) != (live.generation, step) for it in sampled_by):
            raise MegaFlowError(f"other weights than step {step}'s were published for {config.model!r}")
        self._record({"kind": "evaluation", "step": step, **rewards.summary(groups)})

    def _record(self, line: Line) -> None:
        self._metrics.add(line)
        self._report(line)
