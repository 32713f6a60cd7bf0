"""On a virtual clock, with the real recorder over a sandbox whose every capture the test decides."""

import asyncio

import pytest

from megaflow.consumers.environment.recording import CAPTURE_SECONDS, MOST_UNSTORED, STALL_SECONDS, Recording
from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.checkpoints.recorder import Recorder
from megaflow.infra.sandboxes import Changes
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput, Outage
from tests.simulation.clock import VirtualLoop

CHANGE = Changes(b"layer", 0, 0, ["/file"], [], [], None)
SLOW = object()


class Rig:
    checkpoint_base = "test"

    def __init__(self):
        self.reports, self.captures, self.store_fault = [], 0, None
        self.recording = Recording(Recorder(self, self, "runs/run", 1), 1, 0, self._post)

    async def units(self, *changes):
        """Return how long they were held up."""
        began = asyncio.get_running_loop().time()
        for self._change in changes:
            await self.recording.capture()
        return asyncio.get_running_loop().time() - began

    async def told(self):
        await self.recording.flush(60)
        return self.reports

    async def checkpoint(self, notes, limit):
        self.captures += 1
        await asyncio.sleep(10 * CAPTURE_SECONDS if self._change is SLOW else 0)
        if isinstance(self._change, Exception):
            raise self._change
        return self._change

    async def put(self, key, data):
        await asyncio.sleep(1)
        if self.store_fault:
            raise self.store_fault

    async def _post(self, report):
        is_skipped = isinstance(report, e.CheckpointSkipped)
        self.reports.append((report.first, report.last, report.reason if is_skipped else bool(report.checkpoint)))


@pytest.fixture
def run():
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        yield runner.run


def test_no_unit_waits_for_an_upload_and_those_that_change_nothing_share_an_event(run):
    rig = Rig()

    assert run(rig.units(CHANGE, None, CHANGE)) == 0
    run(rig.told())
    run(rig.units(None, None))
    assert run(rig.told()) == [(1, 2, True), (3, 3, True), (4, 5, False)]


def test_a_capture_that_is_refused_skips_its_unit_only(run):
    rig = Rig()

    run(rig.units(CHANGE, NoCheckpoint("too large"), None, CHANGE))

    assert run(rig.told()) == [(1, 1, True), (2, 2, "too large"), (3, 3, False), (4, 4, True)]


def test_an_outage_holds_up_one_step_and_keeps_only_a_few_captures(run):
    rig = Rig()
    rig.store_fault = Outage("away")

    assert run(rig.units(*[CHANGE] * 100)) == STALL_SECONDS
    assert (run(rig.told()), rig.captures) == ([], MOST_UNSTORED)

    rig.store_fault = None
    assert run(rig.told())[-1] == (MOST_UNSTORED + 1, 100, "the blob store had not taken the checkpoints before it")
    run(rig.units(CHANGE))
    assert run(rig.told())[-1] == (101, 101, True)


def test_a_store_that_is_only_slow_loses_no_checkpoint(run):
    rig = Rig()

    run(rig.units(*[CHANGE] * 20))

    assert run(rig.told()) == [(unit, unit, True) for unit in range(1, 21)]


def test_a_capture_that_takes_too_long_is_the_last(run):
    rig = Rig()

    assert run(rig.units(SLOW, SLOW, CHANGE)) == CAPTURE_SECONDS
    assert run(rig.told()) == [(1, 3, "taking a checkpoint took over 120 s")]


def test_after_a_checkpoint_that_could_not_be_stored_no_unit_counts_as_unchanged(run):
    rig = Rig()
    rig.store_fault = BadInput("no such bucket")

    run(rig.units(CHANGE, NoCheckpoint("too large"), None))

    assert {reason for _, _, reason in run(rig.told())} == {"taking a checkpoint failed: no such bucket"}
