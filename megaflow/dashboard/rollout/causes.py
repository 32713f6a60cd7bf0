"""Why a rollout failed or stopped, in plain words."""

from typing import NamedTuple

from megaflow.schemas.rollouts import Cause, StopReason


class Advice(NamedTuple):
    meaning: str
    remedy: str
    """What is between backticks is shown as code."""


ADVICE: dict[str, Advice] = {
    Cause.BAD_REQUEST: Advice(
        "No agent could take the request as it was written.",
        "Mend the task or the flags that the error names, and start a run under a new name.",
    ),
    Cause.EVENTS_LOST: Advice(
        "The broker deleted events that it needed.",
        "`megaflow dead-letters` says which. Check the topics' retention and the broker's disk, and run it again.",
    ),
    Cause.DEAD_LETTER: Advice(
        "A worker could not read or handle one of its events.",
        "`megaflow dead-letters` gives the reason. Check that all workers share one blob store and one version.",
    ),
    Cause.NO_HOST: Advice(
        "No host could give a sandbox of the kind, size and mode that the task needs.",
        "Start a host that has the room, or lower the CPUs, memory and disk that the task asks for.",
    ),
    Cause.HOST_SILENT: Advice(
        "Its hosts kept falling silent.",
        "Read the logs of the hosts in its history, and check their memory and their way to the bus.",
    ),
    Cause.HOST_STOPPED: Advice("Its host was stopped.", "Start a host."),
    Cause.HOST_CROWDED: Advice(
        "Its sandboxes kept being moved off hosts that were short of memory.",
        "Put fewer sandboxes on a host, or have the task ask for the memory that it really uses.",
    ),
    Cause.IMAGE_UNAVAILABLE: Advice(
        "The task's image could not be pulled or built, or holds no shell.",
        "Check the image's name, the hosts' registry login and the task's Dockerfile.",
    ),
    Cause.SANDBOX_LOST: Advice(
        "Its sandboxes kept going away.",
        "Run `megaflow doctor` on the hosts in its history, and check that nothing else removes their containers.",
    ),
    Cause.SANDBOX_UNUSABLE: Advice(
        "The sandbox was unusable before the agent did anything.",
        "Try the task with `megaflow tasks check`, and the host with `megaflow doctor`.",
    ),
    Cause.RESTORE_FAILED: Advice(
        "Its hosts kept failing to restore a checkpoint, although none was asked for.",
        "Check that all workers are of one version.",
    ),
    Cause.REPLAY_DIVERGED: Advice(
        "A lost sandbox could not be rebuilt, as its commands gave other exit codes the second time.",
        "Find out why sandboxes are lost. A task whose commands depend on the network or the clock replays badly.",
    ),
    Cause.VERIFIER_BROKEN: Advice(
        "The task's verifier gives no reward, and that is not the agent's doing.",
        "Read the verifier's output, mend the tests, and grade the same work again with `megaflow regrade`.",
    ),
    Cause.WORK_TOO_LARGE: Advice(
        "The agent's patch is too large for git to apply.",
        "If the task makes large files, list them in the repository's .gitignore.",
    ),
    Cause.MODEL_UNAVAILABLE: Advice(
        "The model's endpoint kept failing or did not answer.",
        "Check the engine and the base URL. If it limits the rate, set a lower one with `megaflow quota`.",
    ),
    Cause.MODEL_UNAUTHORIZED: Advice(
        "The model's endpoint refused the key.",
        "Give the gateways the right key. The run is paused until its command is repeated.",
    ),
    Cause.MODEL_NOT_FOUND: Advice(
        "The gateway or the endpoint knows no model of that name.",
        "Check the model's name and base URL. The run is paused until its command is repeated.",
    ),
    Cause.MODEL_REJECTED: Advice(
        "The model's endpoint refused the call.",
        "Change the sampling setting or the limit that the error names, and start a run under a new name.",
    ),
    Cause.AGENT_UNAVAILABLE: Advice(
        "The scaffold could not be installed on the host.",
        "Check that the hosts have micromamba and reach the package registries.",
    ),
    Cause.AGENT_CRASHED: Advice(
        "The agent's program crashed before the model had replied.",
        "Read its output at the end of the conversation, and check its config.",
    ),
}

UNKNOWN = Advice("A newer worker gave a cause that this version does not know.", "Read the error, and its events.")

STOPS: dict[str, str] = {
    StopReason.MAX_STEPS: "The agent used up its steps.",
    StopReason.MAX_TOKENS: "A reply was cut off at the limit on tokens before it called a tool.",
    StopReason.MAX_COST: "The agent used up its money.",
    StopReason.TIMEOUT: "The agent used up its time.",
    StopReason.CONTEXT_OVERFLOW: "The conversation outgrew the model's context.",
    StopReason.SANDBOX_WRECKED: "The agent left its sandbox unusable, which earns 0.",
    StopReason.TESTS_WRECKED: "The verifier gave no reward after the agent's work and does without it, which earns 0.",
    StopReason.CALL_REFUSED: "The model's server refused a call because of what the agent put in it.",
    StopReason.GAVE_UP: "The scaffold or the model's server stopped the agent, as for replies in the wrong format.",
    StopReason.CRASHED: "The agent's program crashed after the model had replied, so its work was graded as it stood.",
}
