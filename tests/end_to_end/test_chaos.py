"""A small chaos trial on each bus, and proof that its audit notices each thing that it looks for."""

from copy import deepcopy
from dataclasses import replace

import pytest

from benchmarks.chaos.audit import CHECKS, audit, results
from benchmarks.chaos.chain import NOISE_BYTES, deserved
from benchmarks.chaos.evidence import Evidence, Fault, Sighting
from benchmarks.chaos.plan import Plan
from benchmarks.chaos.recovery import recoveries
from benchmarks.chaos.report import report
from benchmarks.chaos.trial import run_trial
from megaflow.schemas import events as e
from megaflow.schemas.envelope import Event
from tests.builders import event, outcome, reply

SMALL = Plan(seed=1, rollouts=48, steps=2, concurrency=8, faults=5, workers=2, bus="embedded", sandbox="local")


def assert_sound(evidence):
    findings = audit(evidence)
    printed = "\n".join(report(evidence, findings))
    assert not any(findings.values()), printed
    assert {result.reward for result, *_ in results(evidence).values()} == {0, 1}


@pytest.fixture(scope="module")
def embedded_trial(tmp_path_factory):
    return run_trial(SMALL, tmp_path_factory.mktemp("chaos"))


def test_faults_lose_no_work_on_the_embedded_log(embedded_trial):
    assert_sound(embedded_trial)


@pytest.mark.images
def test_faults_lose_no_work_on_kafka_and_an_image(kafka_url, tmp_path):
    assert_sound(run_trial(replace(SMALL, bus=kafka_url, sandbox="images"), tmp_path))


def drop(evidence, kind, rollout):
    evidence.log = [it for it in evidence.log if (it.event.subject, type(it.event.data)) != (rollout, kind)]


def add(evidence, rollout, data):
    evidence.log.append(Sighting("any", 0, event(data, rollout), seen=0))


def add_changed(evidence, kind, rollout, **changes):
    data = next(data for subject, data, _ in evidence.each(kind) if subject == rollout)
    add(evidence, rollout, data.model_copy(update=changes))


def change_result(evidence, rollout, **changes):
    result = results(evidence)[rollout][0]
    drop(evidence, e.TrajectoryStored, rollout)
    add(evidence, rollout, result.model_copy(update=changes))


def reward_a_flawed_rollout(evidence, _):
    change_result(evidence, next(it for it, task in evidence.tasks.items() if not deserved(SMALL, task)), reward=1)


def ask_again(evidence, _):
    evidence.calls.append(replace(evidence.calls[0], began=evidence.log[-1].seen + 60))


def grade_another_chain(evidence, rollout):
    evidence.trajectories[rollout]["extra"]["verifier"]["outcome"]["output"] = "a\nb\n"


def tell_another_answer(evidence, rollout):
    evidence.trajectories[rollout]["steps"][1]["message"] = "another"


def run_a_held_step_again(evidence, rollout):
    add_changed(evidence, e.ActionExecuted, rollout, sandbox=99)


def grade_other_bytes(evidence, rollout):
    add_changed(evidence, e.VerifierFinished, rollout, sandbox=99, outcome=outcome(f"1 {NOISE_BYTES}\n" * SMALL.steps))


def reject(evidence, rollout):
    add(evidence, rollout, e.DeadLetter(topic="", partition=0, offset=0, key="", reason="junk", excerpt="", blob=""))


DOCTORINGS = [
    ("lost", lambda it, rollout: drop(it, e.TrajectoryStored, rollout)),
    ("lost", lambda it, rollout: it.trajectories.pop(rollout)),
    ("failed", lambda it, rollout: change_result(it, rollout, status="failed", reward=None)),
    ("duplicated", lambda it, rollout: add_changed(it, e.TrajectoryStored, rollout, steps=99)),
    ("duplicated", lambda it, rollout: add_changed(it, e.RolloutAdmitted, rollout, slot=999)),
    ("duplicated", lambda it, rollout: add_changed(it, e.ModelRequested, rollout, attempt=2)),
    ("wrong rewards", lambda it, rollout: change_result(it, rollout, reward=0)),
    ("wrong rewards", reward_a_flawed_rollout),
    ("mixed-up histories", grade_another_chain),
    ("mixed-up histories", tell_another_answer),
    ("checkpoints ignored or altered", run_a_held_step_again),
    ("checkpoints ignored or altered", grade_other_bytes),
    ("last checkpoints missing", lambda it, rollout: drop(it, e.CheckpointStored, rollout)),
    ("recorded answers asked for again", ask_again),
    ("leaked containers", lambda it, _: it.containers.append("container")),
    ("leaked processes", lambda it, _: it.processes.append("process")),
    ("leaked slots", lambda it, rollout: drop(it, e.SlotFreed, rollout)),
    ("dead letters", reject),
    ("workers that crashed", lambda it, _: it.crashes.append("host")),
    ("sandboxes rebuilt in failovers alone", lambda it, rollout: add(it, rollout, e.EnvLost(sandbox=1, cause="any"))),
    ("faults short of the plan", lambda it, _: it.faults.clear()),
]


@pytest.mark.parametrize(("check", "doctor"), DOCTORINGS, ids=[check for check, _ in DOCTORINGS])
def test_the_audit_notices_doctored_evidence(embedded_trial, check, doctor):
    evidence = deepcopy(embedded_trial)
    doctor(evidence, next(rollout for rollout, task in evidence.tasks.items() if deserved(SMALL, task)))
    assert len(CHECKS[check](evidence)) > len(CHECKS[check](embedded_trial))


def test_every_check_has_been_seen_to_fail():
    assert {check for check, _ in DOCTORINGS} == CHECKS.keys()


def test_recovery_runs_past_an_answer_in_flight_a_late_host_and_the_rebuild():
    def executed(sandbox, step):
        return e.ActionExecuted(sandbox=sandbox, step=step, action=0, outcome=outcome())

    story = {
        0: executed(1, step=1),
        2: e.ModelResponded(attempt=1, step=2, reply=reply("true"), seconds=2),
        10: e.EnvLost(sandbox=1, cause="host_silent"),
        11: executed(1, step=2),
        12: executed(2, step=1),
        13: executed(2, step=2),
    }
    log = [
        Sighting("rollouts", at, Event("", "", "a", f"1970-01-01T00:00:{at:02}Z", it), at) for at, it in story.items()
    ]
    evidence = Evidence(SMALL, {"a": "chain-0"}, log, faults=[Fault("host frozen long", began=1, affected={"a"})])

    assert [recovery.seconds for recovery in recoveries(evidence)] == [12]
