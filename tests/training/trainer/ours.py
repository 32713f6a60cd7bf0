"""Run with torch: the trainer's steps on made-up groups, for each of some changes to the recipe."""

import json
import sys
from pathlib import Path

from megaflow.training.trainer.checkpoints import Checkpoints, State
from megaflow.training.trainer.config import TrainerConfig
from megaflow.training.trainer.loop import Learner
from megaflow.training.trainer.passes import plan
from megaflow.training.trainer.ranks import joined
from tests.training.trainer.made_up import RECIPE, groups

with joined() as ranks:
    for changes in json.loads(sys.argv[1]):
        config = TrainerConfig(**RECIPE | changes)
        checkpoints = Checkpoints(config)
        saved = checkpoints.latest()
        learner = Learner(config, ranks, saved and saved.step)
        for step in range(saved.step + 1 if saved else 1, config.steps + 1):
            shares = plan(groups(step), config.minibatch, ranks.count, learner.policy.pass_tokens)
            outcome = learner.take(step, ranks.scatter(shares if ranks.is_first else None))
            if ranks.is_first:
                checkpoints.commit(State(run="run", step=step, fixed={}))
                Path(config.output, f"{step}.json").write_text(json.dumps(outcome))
