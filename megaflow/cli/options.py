"""The arguments and flags that several commands share. A flag that is not given leaves its setting alone."""

from typing import Annotated

from typer import Argument, Option

Tasks = Annotated[
    list[str], Argument(metavar="TASKS...", help="Harbor task folders, folders of them, data set files, or 'examples'.")
]
Filters = Annotated[
    list[str] | None,
    Option("--filter", metavar="[COLUMN=]PATTERN", help="Only tasks whose name, or column, matches. May be repeated."),
]
Slice = Annotated[str | None, Option("--slice", metavar="START:STOP[:STEP]", help="Only these, after the filters.")]
Rollout = Annotated[str, Argument(metavar="ROLLOUT", help="A rollout's id, or the start of it.")]

Agent = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="bash, one-shot, mini-swe-agent, swe-agent, openhands, qwen-code, claude-code, oracle, nop, "
        "or one of your own. Default: bash, when a model is named.",
    ),
]
AgentConfig = Annotated[str | None, Option(metavar="FILE", help="The scaffold's own config file.")]
Grading = Annotated[
    str | None, Option(metavar="official|hardened", help="For repository tasks. Default: hardened, against cheats.")
]
Network = Annotated[bool | None, Option("--network", help="Give the agent the network, in tasks that have none.")]
Push = Annotated[bool, Option("--push", help="Push each sandbox as an image, to its host's image_repository.")]
Model = Annotated[str | None, Option(metavar="NAME", help="The model's name.")]
WorkerModel = Annotated[str | None, Option(metavar="NAME", help="Refuse to start unless this model has an endpoint.")]
BaseUrl = Annotated[
    str | None,
    Option(metavar="URL", help="The model's API, or its replicas' with commas. Its key is MEGAFLOW_API_KEY."),
]
Engine = Annotated[
    str | None,
    Option(metavar="KIND", help="openai (any compatible API), responses, anthropic, vllm, sglang or transformers."),
]
TokenIn = Annotated[
    bool | None, Option("--token-in/--no-token-in", help="Append to the ids that were sampled, for training.")
]
MaxCost = Annotated[float | None, Option(metavar="DOLLARS", help="What one rollout may spend on its model.")]
Address = Annotated[str, Option("--host", metavar="ADDRESS", help="The address to listen on.")]
GatewayPort = Annotated[
    int | None, Option(metavar="N", min=0, max=65535, help="Serve the gateway (8700), or the fleet's bridge, here.")
]
Metrics = Annotated[
    str | None, Option(metavar="[ADDRESS:]PORT", help="Serve /metrics, /health and /ready. Default address: loopback.")
]
Samples = Annotated[int | None, Option("--samples", "-n", metavar="N", help="Rollouts of each task. Default: 1.")]
MaxSteps = Annotated[int | None, Option(metavar="N", help="The most model replies in a rollout. Default: 100.")]
ActionTimeout = Annotated[float | None, Option(metavar="SECONDS", help="The time for one command. Default: 120.")]

Temperature = Annotated[float | None, Option(metavar="X", help="The sampling temperature.")]
TopP = Annotated[float | None, Option(metavar="X", help="The nucleus sampling mass.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="The most tokens in one reply.")]
ReasoningEffort = Annotated[str | None, Option(metavar="LEVEL", help="Such as low, medium or high.")]
ExtraBody = Annotated[str | None, Option(metavar="JSON", help="More request fields, such as '{\"top_k\": 20}'.")]

Name = Annotated[str | None, Option(metavar="RUN", help="The run's name. Giving it again resumes that run.")]
RetryFailed = Annotated[
    bool, Option("--retry-failed", help="Also try its failed rollouts again, from their last step.")
]
Mode = Annotated[
    str | None,
    Option(metavar="persistent|ephemeral", help="ephemeral gives each rollout a new instance of the fleet."),
]
Queue = Annotated[str | None, Option(metavar="NAME", help="The queue to use. Default: default.")]
Concurrency = Annotated[int | None, Option(metavar="N", help="The most rollouts at once in a queue. Default: 8.")]
Sandbox = Annotated[
    str | None, Option(metavar="KIND", help="docker, local, or a plug-in's. Default: docker, when an engine answers.")
]
DefaultImage = Annotated[str | None, Option(metavar="IMAGE", help="The Docker image for tasks that name none.")]
Capacity = Annotated[
    int | None,
    Option(metavar="N", help="The most sandboxes on this host. Default: by size, or in `up` all the limits together."),
]

ResultLines = Annotated[bool, Option("--json", help="Print one JSON line for each rollout as it ends.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Home = Annotated[str | None, Option(metavar="DIR", help="Where logs and results are kept. Default: ~/.megaflow.")]
Bus = Annotated[str | None, Option(metavar="URL", help="kafka://host:port. Default: the embedded log.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log everything, and show an error's traceback.")]
