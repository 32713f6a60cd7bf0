"""The verdict on a task that follows from its oracle and nop rollouts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from megaflow.schemas.base import Data
from megaflow.schemas.repositories import Suite, TestStatus
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.tasks import Task
from megaflow.schemas.trajectories import Extra

FINDINGS = frozenset({Cause.IMAGE_UNAVAILABLE, Cause.VERIFIER_BROKEN})
"""The causes of failure that lie in a task. Any other is ours."""

Word = Literal["sound", "unsolvable", "trivially_passing", "flaky", "unbuildable", "no_solution", "unchecked"]


class CheckedRollout(NamedTuple):
    """What a check needs of one rollout."""

    rollout: str
    agent: str
    reward: float | None
    cause: str | None = None
    """Why it was not graded."""
    error: str | None = None
    tests: dict[str, TestStatus] = {}
    image: str | None = None
    build_log: str = ""
    notes: Sequence[str] = ()
    """The verifier's, on why it earned nothing."""

    @classmethod
    def of(cls, facts: Extra) -> Self:
        """From its trajectory's `extra`."""
        environment, verifier = facts["environment"] or {}, facts["verifier"] or {}
        logs = [it.get("build_log", "") for it in (environment, *facts["incidents"])]
        return cls(
            rollout=facts["rollout_id"],
            agent=facts["group"],
            reward=facts["reward"],
            cause="cancelled" if facts["status"] == "cancelled" else facts["cause"],
            error=facts["error"],
            tests=verifier.get("tests", {}),
            image=environment.get("image"),
            build_log=max(logs, key=len),
            notes=[it for it in (verifier.get("problem"), *verifier.get("notes", ())) if it],
        )


class Derived(Data):
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    flaky: list[str]


class Verdict(Data):
    task: str
    verdict: Word
    reason: str | None
    oracle: list[float | None]
    nop: list[float | None]
    image: str | None
    """None unless every rollout had the same one."""
    derived: Derived | None
    rollouts: list[str]
    build_log: str | None = None
    """Where it is kept."""


def judge(task: Task, rollouts: Sequence[CheckedRollout]) -> Verdict:
    oracle, nop = ([it for it in rollouts if it.agent == agent] for agent in ("oracle", "nop"))
    suite, derived = task.verifier.suite, None
    if failure := _by_failures(rollouts):
        word, reason = failure
    elif suite and task.lacks_lists and oracle and not any(it.cause for it in rollouts):
        derived = _derive(suite, oracle, nop)
        if derived.fail_to_pass:
            oracle, nop = ([_scored(it, suite, derived) for it in side] for side in (oracle, nop))
        word, reason = _by_rewards(oracle, nop) if derived.fail_to_pass else _why_none(derived, oracle, nop)
    else:
        word, reason = _by_rewards(oracle, nop)

    images = {it.image for it in rollouts if it.image}
    return Verdict(
        task=task.name,
        verdict=word,
        reason=reason,
        oracle=[it.reward for it in oracle],
        nop=[it.reward for it in nop],
        image=images.pop() if len(images) == 1 else None,
        derived=derived,
        rollouts=[it.rollout for it in rollouts],
    )


def _by_failures(rollouts: Sequence[CheckedRollout]) -> tuple[Word, str | None] | None:
    """An image that one rollout did get can be had, so the others' failure to get it is ours."""
    if all(it.cause == Cause.IMAGE_UNAVAILABLE for it in rollouts):
        return "unbuildable", rollouts[0].error
    ours = [it for it in rollouts if it.cause not in (None, Cause.VERIFIER_BROKEN)]
    return ("unchecked", ours[0].error or "cancelled") if ours else None


def _by_rewards(oracle: Sequence[CheckedRollout], nop: Sequence[CheckedRollout]) -> tuple[Word, str | None]:
    for rollouts in (oracle, nop):
        if len({it.reward for it in rollouts}) > 1:
            rewards = ", ".join("no reward" if it.reward is None else f"{it.reward:g}" for it in rollouts)
            return "flaky", f"{rollouts[0].agent} gets {rewards}"

    idle = nop[0].reward
    is_solved = bool(oracle) and (oracle[0].reward or 0) >= 1
    if idle is not None and (idle >= 1 or (idle > 0 and is_solved)):
        return "trivially_passing", f"nop gets {idle:g}"
    if not oracle:
        return "no_solution", "there is no solution for oracle to apply"
    if not is_solved:
        return "unsolvable", oracle[0].error or "; ".join([f"oracle gets {oracle[0].reward:g}", *oracle[0].notes])
    return ("unchecked", nop[0].error) if idle is None else ("sound", None)


def _derive(suite: Suite, oracle: Sequence[CheckedRollout], nop: Sequence[CheckedRollout]) -> Derived:
    """A test that is not in a log has failed there, as those of a module that cannot be imported have."""
    fixed, kept, flaky = [], [], []
    for test in sorted({test for rollout in (*oracle, *nop) for test in rollout.tests}):
        after, before = _statuses(test, oracle), _statuses(test, nop)
        if len(after) > 1 or len(before) > 1:
            flaky.append(test)
        elif after == {"passed"} and before == {"failed"}:
            fixed.append(test)
        elif after == before == {"passed"}:
            kept.append(test)
    kept = kept if suite.pass_to_pass is None else suite.pass_to_pass
    return Derived(fail_to_pass=suite.fail_to_pass or fixed, pass_to_pass=kept, flaky=flaky)


def _scored(rollout: CheckedRollout, suite: Suite, lists: Derived) -> CheckedRollout:
    """As it would be graded with these lists."""
    is_fixed = all(rollout.tests.get(test) in suite.fixed for test in lists.fail_to_pass)
    return rollout._replace(
        reward=float(is_fixed and all(rollout.tests.get(it) in suite.kept for it in lists.pass_to_pass))
    )


def _statuses(test: str, rollouts: Sequence[CheckedRollout]) -> set[str]:
    return {rollout.tests.get(test, "failed").replace("error", "failed") for rollout in rollouts}


def _why_none(
    derived: Derived, oracle: Sequence[CheckedRollout], nop: Sequence[CheckedRollout]
) -> tuple[Word, str | None]:
    """For a task in which no test goes from failing to passing every time."""
    if changing := [
        test for test in derived.flaky if "failed" in _statuses(test, nop) and "passed" in _statuses(test, oracle)
    ]:
        return "flaky", f"only flaky tests, such as {changing[0]}, go from failing to passing"
    statuses = set(oracle[0].tests.values())
    if "passed" in statuses and not statuses & {"failed", "error"}:
        return "trivially_passing", "every test passes without the solution"
    return "unsolvable", "the solution makes no failing test pass" if statuses else "the log names no test"
