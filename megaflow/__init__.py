"""MegaFlow runs coding agents at scale, with every step of every rollout an event."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_EXPORTS = {
    "client.flow": ("Flow", "connect"),
    "client.run": ("Run",),
    "client.feed": ("Feed",),
    "client.feed_plan": ("FeedStats",),
    "client.blocking": ("BlockingFeed", "BlockingFlow", "BlockingRun", "connect_blocking"),
    "client.tasks": ("LoadedTask", "load_tasks"),
    "client.groups": ("Group", "Rollout", "TrainingSample"),
    "client.tensors": ("Batch",),
    "training.verl.data_file": ("write_verl_tasks",),
    "schemas.errors": ("BadInput", "MegaFlowError"),
    "schemas.weights": ("Weights",),
}

if TYPE_CHECKING:
    from megaflow.client.blocking import BlockingFeed as BlockingFeed
    from megaflow.client.blocking import BlockingFlow as BlockingFlow
    from megaflow.client.blocking import BlockingRun as BlockingRun
    from megaflow.client.blocking import connect_blocking as connect_blocking
    from megaflow.client.feed import Feed as Feed
    from megaflow.client.feed_plan import FeedStats as FeedStats
    from megaflow.client.flow import Flow as Flow
    from megaflow.client.flow import connect as connect
    from megaflow.client.groups import Group as Group
    from megaflow.client.groups import Rollout as Rollout
    from megaflow.client.groups import TrainingSample as TrainingSample
    from megaflow.client.run import Run as Run
    from megaflow.client.tasks import LoadedTask as LoadedTask
    from megaflow.client.tasks import load_tasks as load_tasks
    from megaflow.client.tensors import Batch as Batch
    from megaflow.schemas.errors import BadInput as BadInput
    from megaflow.schemas.errors import MegaFlowError as MegaFlowError
    from megaflow.schemas.weights import Weights as Weights
    from megaflow.training.verl.data_file import write_verl_tasks as write_verl_tasks
else:
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name):
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"megaflow.{module}"), name)
        raise AttributeError(f"module 'megaflow' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
