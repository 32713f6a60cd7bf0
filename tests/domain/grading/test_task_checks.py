import pytest

from megaflow.domain.grading.task_checks import CheckedRollout, Derived, judge
from megaflow.schemas.rollouts import Cause
from tests.builders import task

STATUSES = {"p": "passed", "f": "failed", "e": "error", "s": "skipped"}


def trial(agent, outcome):
    is_failure = isinstance(outcome, Cause)
    return CheckedRollout("id", agent, None, outcome, outcome) if is_failure else CheckedRollout("id", agent, outcome)


@pytest.mark.parametrize(
    ("oracle", "nop", "verdict"),
    [
        ([1, 1], [0, 1], "flaky"),
        ([1, Cause.VERIFIER_BROKEN], [0, 0], "flaky"),
        ([0.5], [0.2], "unsolvable"),
        ([1], [0.2], "trivially_passing"),
        ([], [1], "trivially_passing"),
        ([], [Cause.IMAGE_UNAVAILABLE], "unbuildable"),
        ([1, Cause.IMAGE_UNAVAILABLE], [0, 0], "unchecked"),
        ([1, Cause.HOST_SILENT], [0, 0], "unchecked"),
        ([1], [Cause.VERIFIER_BROKEN], "unchecked"),
    ],
)
def test_the_verdict_follows_from_rewards_and_never_from_our_faults(oracle, nop, verdict):
    trials = [trial("oracle", it) for it in oracle] + [trial("nop", it) for it in nop]

    assert judge(task(), trials).verdict == verdict


def test_an_unsolvable_task_is_told_with_the_graders_reason():
    trials = [CheckedRollout("id", "oracle", 0, notes=["test_a did not pass"]), CheckedRollout("id", "nop", 0)]

    assert judge(task(), trials).reason == "oracle gets 0; test_a did not pass"


def judged(tests, **lists):
    """Each test has a letter for each of two rollouts of nop, and then of oracle. A dash is a test not in the log."""
    verifier = {"files": {"text": {"test.sh": ""}}, "suite": {"parser": "any", **lists}}
    trials = [
        CheckedRollout(
            "id", agent, 0, tests={name: STATUSES[runs[n]] for name, runs in tests.items() if runs[n] != "-"}
        )
        for n, agent in enumerate(("nop", "nop", "oracle", "oracle"))
    ]
    return judge(task(verifier=verifier), trials)


def test_only_steady_tests_are_listed():
    steady = {"fixed": "fepp", "new": "--pp", "kept": "pppp", "broken": "ppff", "off": "sspp", "red": "ffff"}

    verdict = judged(steady | {"after": "ffpf", "before": "pfpp"})

    assert (verdict.verdict, verdict.oracle, verdict.nop) == ("sound", [1, 1], [0, 0])
    assert verdict.derived == Derived(fail_to_pass=["fixed", "new"], pass_to_pass=["kept"], flaky=["after", "before"])


@pytest.mark.parametrize(
    ("tests", "lists", "verdict"),
    [
        ({"a": "pppp"}, {}, "trivially_passing"),
        ({"a": "pppp", "b": "ffff"}, {}, "unsolvable"),
        ({}, {}, "unsolvable"),
        ({"a": "ffpf"}, {}, "flaky"),
        ({"a": "--pp"}, {}, "sound"),
        ({"a": "ffpp", "b": "ppff"}, {"pass_to_pass": ["b"]}, "unsolvable"),
        ({"a": "ffpp", "b": "pppp"}, {"fail_to_pass": ["b"]}, "trivially_passing"),
    ],
)
def test_a_row_is_sound_only_if_its_lists_tell_oracle_from_nop(tests, lists, verdict):
    assert judged(tests, **lists).verdict == verdict
