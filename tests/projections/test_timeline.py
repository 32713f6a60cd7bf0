from dataclasses import replace
from datetime import UTC, datetime

import pytest

from megaflow.projections.timeline import PhaseClock, TimelineEvent, segments, unix_time
from megaflow.schemas import events as e
from megaflow.schemas.programs import Exit, Query
from megaflow.schemas.rollouts import Work
from tests.builders import event, outcome, reply, request

ADMITTED = e.RolloutAdmitted(slot=1, request=request())
PLACED = e.EnvPlaced(sandbox=1, host="h")
READY = e.EnvReady(sandbox=1, seconds=1)
ASKED = e.ModelRequested(attempt=1, step=1)
ACTING = e.ActionRequested(attempt=1, step=1, action=0, command="ls", timeout=1)
ACTED = e.ActionExecuted(sandbox=1, step=1, action=0, outcome=outcome())
VERIFIED = e.VerifierFinished(sandbox=1, reward=1, outcome=outcome())
GRADED = e.RolloutGraded(reward=1, stop_reason="finished")
STARTED = [(0, request()), (5, ADMITTED), (7, PLACED), (10, READY)]


def answer(*commands):
    return e.ModelResponded(attempt=1, step=1, reply=reply(*commands), seconds=1)


def at(second, data, subject="subject"):
    return replace(event(data, subject), time=datetime.fromtimestamp(second, UTC).isoformat())


def phases(*timed):
    return [(it.phase, it.end - it.start) for it in segments(at(*it) for it in timed)]


def test_a_rollouts_time_is_split_into_the_five_phases():
    steps = [(10, ASKED), (14, answer("ls")), (14, ACTING), (20, ACTED), (20, ASKED), (21, answer())]
    assert phases(*STARTED, *steps, (29, VERIFIED), (30, GRADED), (99, e.RolloutClosed(slot=1))) == [
        *[("queue", 7), ("start-up", 3), ("model", 4), ("action", 6), ("model", 1), ("grading", 9)]
    ]


def test_a_rebuild_and_its_replayed_actions_are_start_up():
    lost = e.EnvLost(sandbox=1, cause="host_silent")
    second, done = (it.model_copy(update={"step": 2}) for it in (ACTING, ACTED))
    steps = [(10, ACTING), (12, ACTED), (12, second), (15, lost), (16, PLACED), (18, READY), (22, ACTED), (23, done)]
    assert phases(*STARTED, *steps)[2:] == [("action", 5), ("start-up", 7), ("action", 1)]


def test_a_model_that_answers_before_there_is_a_sandbox_hides_neither_the_wait_nor_the_first_action():
    early = [(0, request()), (1, ADMITTED), (1, ASKED), (3, answer("ls")), (3, ACTING)]
    assert phases(*early, (60, PLACED), (70, READY), (71, PLACED), (100, ACTED)) == [
        *[("queue", 1), ("model", 2), ("queue", 57), ("start-up", 10), ("action", 30)]
    ]


def test_a_program_boots_as_start_up_and_works_as_action():
    called = ASKED.model_copy(update={"query": Query.model_construct()})
    exited = e.ProgramExited.model_construct(sandbox=1, step=3, exit=Exit.model_construct())
    steps = [(12, called), (13, answer()), (18, called), (19, answer()), (21, exited), (24, VERIFIED)]
    assert phases(*STARTED, *steps)[1:] == [
        *[("start-up", 5), ("model", 1), ("action", 5), ("model", 1), ("action", 2), ("grading", 3)]
    ]


def test_a_graders_own_sandbox_is_grading():
    collected = e.WorkCollected(sandbox=1, work=Work())
    assert phases(*STARTED, (11, collected), (15, PLACED), (19, READY), (20, VERIFIED))[2:] == [("grading", 10)]


@pytest.mark.parametrize(("before", "phase"), [([ASKED], "queue"), ([PLACED], "start-up"), ([READY, ASKED], "model")])
def test_a_failure_ends_the_phase_that_it_was_in(before, phase):
    assert phases((0, request()), *((0, it) for it in before), (8, e.RolloutFailed(cause="no_host"))) == [(phase, 8)]


def test_a_worker_whose_clock_is_behind_makes_no_negative_time():
    assert phases(*STARTED[:3], (2, READY), (7, ASKED), (9, answer())) == [("queue", 7), ("model", 2)]


def test_the_bytes_and_the_parsed_event_tell_the_same():
    for data in (request(), ADMITTED, ASKED, answer(), answer("ls"), ACTED, GRADED):
        assert TimelineEvent.model_validate_json((it := event(data)).encode()) == TimelineEvent.of(it)


def test_an_event_with_no_time_is_passed_over_and_one_with_no_zone_is_utc():
    assert PhaseClock().advance(TimelineEvent(type="env.ready", time="yesterday")) is None
    assert unix_time("1970-01-01T00:01:00") == unix_time("1970-01-01T01:01:00+01:00") == 60
