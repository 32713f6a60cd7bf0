"""Bugs that the checks must catch. Each wraps one real function, and is handed it as `real`."""

from collections.abc import Callable
from typing import NamedTuple

from megaflow.consumers.agent.bookmark import Bookmark
from megaflow.consumers.agent.worker import OwnedPartition
from megaflow.consumers.environment import host, scheduler
from megaflow.consumers.environment.recording import Recording
from megaflow.domain.rollout import checkpoints
from megaflow.domain.scheduling.ledger import Ledger
from megaflow.schemas import events as e


class Bug(NamedTuple):
    check: str
    owner: object
    name: str
    fault: Callable

    def plant(self, monkeypatch):
        real = getattr(self.owner, self.name)
        monkeypatch.setattr(self.owner, self.name, lambda *arguments: self.fault(real, *arguments))


async def a_repeated_request_runs_again(real, partition, live):
    await real(partition, live)
    live.result = None


def a_bookmark_leaves_a_live_rollout_out(real, position, live):
    return real(position, [*live][1:])


def the_newest_request_goes_first(real, queue, limit, waiting):
    return real(queue, limit, reversed(waiting))


def a_slot_is_freed_when_its_sandbox_is_placed(real, ledger, rollout, slot, placed):
    real(ledger, rollout, slot, placed)
    ledger.usage.held[slot.queue] -= 1


def a_new_sandbox_is_taken_for_a_rebuilt_one(real, rollout, ready, time):
    real(rollout, ready, time)
    rollout.sandbox.done = sum(unit.outcome is not None for unit in rollout.units)


def a_host_runs_a_repeated_command_again(real, command, last):
    return real(command, (0, 0))


def a_new_scheduler_trusts_the_last_to_have_told_the_workers(real, leader):
    leader._news = {}


def a_skipped_action_is_taken_for_one_that_changed_nothing(real, rollout, report):
    is_skipped = isinstance(report, e.CheckpointSkipped)
    return real(rollout, e.CheckpointStored(**report.model_dump()) if is_skipped else report)


def an_action_that_changed_nothing_is_run_again(real, points):
    kept = list(points)
    return real(kept[:-1] if len(kept) > 1 and kept[-1].checkpoint == kept[-2].checkpoint else kept)


def a_checkpoint_mends_a_wreck(real, rollout):
    return None


def a_checkpoint_that_cannot_be_restored_is_tried_for_ever(real, rollout, reason):
    pass


async def a_verdict_waits_for_no_checkpoint(real, recording, seconds):
    pass


BUGS = [
    Bug("one_result", OwnedPartition, "_check", a_repeated_request_runs_again),
    Bug("everything_ends", Bookmark, "at", a_bookmark_leaves_a_live_rollout_out),
    Bug("first_in_first_out", scheduler, "Backlog", the_newest_request_goes_first),
    Bug("within_the_limit", Ledger, "_place", a_slot_is_freed_when_its_sandbox_is_placed),
    Bug("no_fault_as_a_reward", checkpoints, "record_opening", a_new_sandbox_is_taken_for_a_rebuilt_one),
    Bug("no_fault_as_a_reward", host, "_is_new", a_host_runs_a_repeated_command_again),
    Bug("no_fault_as_a_reward", checkpoints, "record_report", a_skipped_action_is_taken_for_one_that_changed_nothing),
    Bug("checkpoints_hold", checkpoints, "worth_trying", an_action_that_changed_nothing_is_run_again),
    Bug("no_fault_as_a_reward", checkpoints, "_why_only_replay", a_checkpoint_mends_a_wreck),
    Bug("everything_ends", checkpoints, "give_up", a_checkpoint_that_cannot_be_restored_is_tried_for_ever),
    Bug("checkpoints_come_before_the_verdict", Recording, "flush", a_verdict_waits_for_no_checkpoint),
    Bug(
        "everything_ends",
        scheduler.SchedulerLeader,
        "_announce_again",
        a_new_scheduler_trusts_the_last_to_have_told_the_workers,
    ),
]
