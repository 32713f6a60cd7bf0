"""The names of topics, consumer groups and blobs."""

SLOTS = "slots"
ROLLOUTS = "rollouts"
HOSTS = "hosts"
RESULTS = "results"
CONTROL = "control"
INSTANCES = "instances"
RATES = "rates"
CALLS = "calls"
HEARTBEATS = "heartbeats"
DEAD_LETTERS = "dead-letters"

DEFAULT_QUEUE = "default"
QUEUE_PREFIX = "requests."

SCHEDULERS = "schedulers"
AGENTS = "agents"
GATEWAYS = "gateways"
FLEETS = "fleets"

PRUNED = b"pruned"
"""Stands in for a run's owner, so that its name is not used again."""


def requests(queue: str) -> str:
    return QUEUE_PREFIX + queue


def fleet_state_key(deployment: str) -> str:
    """Holds what the fleet of the deployment with this identity has rented."""
    return f"fleets/{deployment}/books.json"


def log_folder(deployment: str) -> str:
    """Holds what has to be known about the topics of the deployment with this identity, and cannot be kept in them."""
    return f"logs/{deployment}"


def strict_key(deployment: str) -> str:
    """Holds, for each queue's topic, the offset from which a request with an unknown field is refused."""
    return f"{log_folder(deployment)}/strict.json"


def start_key(deployment: str, topic: str, partition: int) -> str:
    """Holds the offset below which this partition's records were pruned, or have been reported as lost."""
    return f"{log_folder(deployment)}/starts/{topic}/{partition}"


def owner_key(run: str) -> str:
    """Holds the identity of the deployment whose results these are, and where in its topics the run began."""
    return f"runs/{run}/owner"


def result_key(run: str, rollout: str) -> str:
    return f"runs/{run}/results/{rollout}.json"


def trajectory_key(run: str, rollout: str) -> str:
    return f"runs/{run}/trajectories/{rollout}.json"


def client_key(run: str, name: str) -> str:
    """Holds part of what a client opened the run with, so that it can be resumed."""
    return f"runs/{run}/client/{name}"


def work_folder(run: str, rollout: str) -> str:
    """Holds a rollout's patch, artifacts and test log, each named by its hash."""
    return f"runs/{run}/work/{rollout}"


def checkpoint_folder(run: str, rollout: str) -> str:
    """Holds the layers of a rollout's checkpoints."""
    return f"runs/{run}/checkpoints/{rollout}"
