"""The arguments and flags that several commands share. A flag that is not given leaves its setting alone."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

Command = TypeVar("Command", bound=Callable[..., Any])

Tasks = Annotated[
    list[str], Argument(metavar="TASKS...", help="Harbor task folders, folders of them, data set files, or 'examples'.")
]
Rollout = Annotated[str, Argument(metavar="ROLLOUT", help="A rollout's id, or the start of it.")]
Push = Annotated[bool, Option("--push", help="Push each sandbox as an image, to its host's image_repository.")]
Address = Annotated[str, Option("--host", metavar="ADDRESS", help="The address to listen on.")]
Name = Annotated[str | None, Option(metavar="RUN", help="The run's name. Giving it again resumes that run.")]
RetryFailed = Annotated[
    bool, Option("--retry-failed", help="Also try its failed rollouts again, from their last step.")
]
ResultLines = Annotated[bool, Option("--json", help="Print one JSON line for each rollout as it ends.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log everything, and show an error's traceback.")]

SETTINGS: dict[str, Any] = {
    "filters": Annotated[
        list[str] | None,
        Option(
            "--filter", metavar="[COLUMN=]PATTERN", help="Only tasks whose name, or column, matches. May be repeated."
        ),
    ],
    "slice": Annotated[
        str | None, Option("--slice", metavar="START:STOP[:STEP]", help="Only these, after the filters.")
    ],
    "agent": Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="bash, one-shot, mini-swe-agent, swe-agent, openhands, qwen-code, claude-code, oracle, nop, "
            "or one of your own. Default: bash, when a model is named.",
        ),
    ],
    "agent_config": Annotated[str | None, Option(metavar="FILE", help="The scaffold's own config file.")],
    "grading": Annotated[str | None, Option(metavar="official|hardened", help="Default: hardened, against cheats.")],
    "model": Annotated[str | None, Option(metavar="NAME", help="The model's name.")],
    "base_url": Annotated[
        str | None,
        Option(metavar="URL", help="The model's API, or its replicas' with commas. Its key is MEGAFLOW_API_KEY."),
    ],
    "engine": Annotated[
        str | None,
        Option(metavar="KIND", help="openai (any compatible API), responses, anthropic, vllm, sglang or transformers."),
    ],
    "samples": Annotated[int | None, Option("--samples", "-n", metavar="N", help="Rollouts of each task. Default: 1.")],
    "concurrency": Annotated[int | None, Option(metavar="N", help="The most rollouts at once in a queue. Default: 8.")],
    "sandbox": Annotated[
        str | None,
        Option(metavar="KIND", help="docker, local, or a plug-in's. Default: the fastest that suits the task."),
    ],
    "default_image": Annotated[str | None, Option(metavar="IMAGE", help="The image for tasks that name none.")],
    "checkpoints": Annotated[
        bool | None,
        Option("--checkpoints/--no-checkpoints", help="Store what each step changed, to restore it. Default: on."),
    ],
    "max_steps": Annotated[int | None, Option(metavar="N", help="The most model replies in a rollout. Default: 100.")],
    "action_timeout": Annotated[
        float | None, Option(metavar="SECONDS", help="The time for one command. Default: 120.")
    ],
    "temperature": Annotated[float | None, Option(metavar="X", help="The sampling temperature.")],
    "top_p": Annotated[float | None, Option(metavar="X", help="The nucleus sampling mass.")],
    "max_tokens": Annotated[int | None, Option(metavar="N", help="The most tokens in one reply.")],
    "reasoning_effort": Annotated[str | None, Option(metavar="LEVEL", help="Such as low, medium or high.")],
    "extra_body": Annotated[str | None, Option(metavar="JSON", help="More request fields, such as '{\"top_k\": 20}'.")],
    "token_in": Annotated[
        bool | None, Option("--token-in/--no-token-in", help="Append to the ids that were sampled, for training.")
    ],
    "max_cost": Annotated[float | None, Option(metavar="DOLLARS", help="What one rollout may spend on its model.")],
    "network": Annotated[bool | None, Option("--network", help="Give the agent the network, in tasks that have none.")],
    "mode": Annotated[
        str | None,
        Option(metavar="persistent|ephemeral", help="ephemeral gives each rollout a new instance of the fleet."),
    ],
    "queue": Annotated[str | None, Option(metavar="NAME", help="The queue to use. Default: default.")],
    "home": Annotated[str | None, Option(metavar="DIR", help="Where logs and results are kept. Default: ~/.megaflow.")],
    "bus": Annotated[str | None, Option(metavar="URL", help="kafka://host:port. Default: the embedded log.")],
    "capacity": Annotated[
        int | None,
        Option(
            metavar="N", help="The most sandboxes on this host. Default: by size, or in `up` all the limits together."
        ),
    ],
    "metrics": Annotated[
        str | None,
        Option(metavar="[ADDRESS:]PORT", help="Serve /metrics, /health and /ready. Default address: loopback."),
    ],
}
"""The flag of each setting that has one."""

SELECTION = "filters", "slice"
AGENT = "agent", "agent_config", "grading"
ENDPOINT = "model", "base_url", "engine"
WORKERS = "concurrency", "sandbox", "default_image", "checkpoints"
SAMPLING = "temperature", "top_p", "max_tokens", "reasoning_effort", "extra_body"
STEPS = "max_steps", "action_timeout", *SAMPLING, "token_in", "max_cost"
DEPLOYMENT = "home", "bus"


def setting_flags(*names: str, deployment: Sequence[str] = DEPLOYMENT, **reworded: Any) -> Callable[[Command], Command]:
    """Give a command the flags of these settings. One without this decorator has only those of `DEPLOYMENT`.

    `reworded` holds flags whose help is this command's own.
    """

    def mark(command: Command) -> Command:
        vars(command).update(setting_flags={name: SETTINGS[name] for name in names} | reworded, deployment=deployment)
        return command

    return mark
