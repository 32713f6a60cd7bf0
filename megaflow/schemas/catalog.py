"""Which events each topic carries, and which of them other people's clients may write and rely on."""

from typing import NamedTuple

from megaflow.schemas import events as e
from megaflow.schemas import topics

REQUESTS = topics.requests("{queue}")


class Channel(NamedTuple):
    about: str
    payloads: tuple[type[e.Payload], ...]
    key: str = "The subject."


CHANNELS = {
    REQUESTS: Channel(
        "A queue, whose requests start in their order.",
        (e.RolloutRequested,),
        key="The run's name, if commands are to resume that run.",
    ),
    topics.SLOTS: Channel(
        "The scheduler's ledger.",
        (
            *(e.SlotTaken, e.SlotFreed, e.RequestsSkipped, e.RequestsLost, e.EnvRequested, e.EnvPlaced),
            *(e.CancelRequested, e.CancelAccepted, e.SweepFinished, e.RunPaused, e.RunResumed, e.QuotaSet),
            *(e.InstanceRetired, e.InstanceForgotten),
        ),
    ),
    topics.ROLLOUTS: Channel(
        "Each step of each rollout. It also holds repeats and late answers, which do not count.",
        (
            *(e.RolloutAdmitted, e.EnvPlaced, e.EnvReady, e.EnvLost),
            *(e.ModelRequested, e.ModelResponded, e.ModelFailed, e.ActionRequested, e.ActionExecuted),
            *(e.ProgramExited, e.StageStarted, e.WorkCollected, e.VerifierFinished),
            *(e.CheckpointStored, e.CheckpointSkipped),
            *(e.RolloutGraded, e.RolloutFailed, e.RolloutCancelled, e.RolloutClosed),
        ),
    ),
    topics.HOSTS: Channel(
        "Commands to sandbox hosts, which answer on `rollouts`.",
        (e.Open, e.Execute, e.Launch, e.Respond, e.Advance, e.Collect, e.Grade, e.Close, e.Prefetch, e.Warm, e.Drain),
        key="The host's id.",
    ),
    topics.RESULTS: Channel("The final word on each rollout.", (e.TrajectoryStored,)),
    topics.CONTROL: Channel(
        "Each model's weights and rate limits.",
        (e.WeightsUpdated, e.WeightsLoaded, e.WeightsLive, e.WeightsFailed, e.WeightsRevoked, e.RateSet),
        key="TYPE/MODEL, or TYPE/MODEL/REPLICA.",
    ),
    topics.INSTANCES: Channel(
        "The fleet's launches, the cloud's word on its instances, and their bills.",
        (
            *(e.LaunchOrdered, e.LaunchAnswered, e.LeasesExtended, e.InstanceAdopted, e.InstanceJoined),
            *(e.InstanceFailed, e.InstanceChanged, e.InstanceWarned, e.InstanceBilled),
        ),
    ),
    topics.RATES: Channel(
        "How gateways share a model's rate limits.",
        (e.RateBooked, e.RateSettled),
        key="MODEL, or after a `rate.set`, MODEL/ITS_OFFSET.",
    ),
    topics.CALLS: Channel("Model calls that belong to no rollout.", (e.CallAnswered,)),
    topics.HEARTBEATS: Channel("Which workers are up, and what room hosts have.", (e.Heartbeat, e.HostStocked)),
    topics.DEAD_LETTERS: Channel("What could not be read or handled.", (e.DeadLetter, e.MessageResent)),
}

WRITABLE = {e.RolloutRequested, e.CancelRequested, e.RunPaused, e.RunResumed, e.QuotaSet, e.WeightsUpdated, e.RateSet}

STABLE_TOPICS = {REQUESTS, topics.ROLLOUTS, topics.RESULTS, topics.CONTROL, topics.CALLS, topics.DEAD_LETTERS}


def is_stable(topic: str, payload: type[e.Payload]) -> bool:
    return topic in STABLE_TOPICS or payload in WRITABLE or payload is e.InstanceBilled


def channel_name(topic: str) -> str:
    return REQUESTS if topic.startswith(topics.QUEUE_PREFIX) else topic
