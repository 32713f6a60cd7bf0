"""Grading a patch in a fresh sandbox."""

import asyncio
from functools import partial

from megaflow.consumers.environment.grading import grade, lack_of_network
from megaflow.consumers.environment.repositories import patching
from megaflow.consumers.environment.repositories.hardening import Checks
from megaflow.consumers.environment.repositories.suite_runs import MAX_LOG_BYTES, SuiteRun, SuiteRuns
from megaflow.consumers.environment.repositories.working_tree import WorkingTree
from megaflow.domain.grading import verdicts
from megaflow.domain.grading.testlogs import Statuses
from megaflow.infra.sandboxes import Pack, Sandbox
from megaflow.infra.spool import Content, chunks
from megaflow.schemas import events as e
from megaflow.schemas.actions import Outcome
from megaflow.schemas.repositories import Suite
from megaflow.schemas.rollouts import Cause

MAX_PATCH_BYTES = 1023 * 2**20
"""Git's own limit."""


async def grade_patch(
    sandbox: Sandbox, command: e.Grade, patch: Content, pack: Pack
) -> tuple[e.VerifierFinished, bytes | None]:
    """The verdict, and the whole test log if the verifier has a suite."""
    assert command.repository
    verifier, work = command.verifier, command.work
    tree = WorkingTree(sandbox, command.repository, verifier.user)
    if command.solution and command.is_control:
        await patching.solve(tree, command.solution, pack)
    if work and work.problem and not work.patch:
        return _forfeit(command, work.problem), None
    if len(patch) >= MAX_PATCH_BYTES:
        too_large = {"reward": None, "problem": "git cannot apply a patch of 1 GiB", "cause": Cause.WORK_TOO_LARGE}
        return _forfeit(command, "the patch was not tested").model_copy(update=too_large), None
    try:
        notes = await _apply(tree, command, patch) if any(map(bytes.strip, chunks(patch))) else []
    except patching.DoesNotApply as error:
        return _forfeit(command, str(error)), None

    if verifier.suite:
        finished, log = await _run_suite(tree, command, verifier.suite, pack)
    else:
        finished, log = await grade(sandbox, command, pack), None
    return finished.model_copy(update={"notes": notes + finished.notes}), log


def _forfeit(command: e.Grade, why: str) -> e.VerifierFinished:
    outcome = Outcome(output="", exit_code=1, seconds=0)
    return e.VerifierFinished(sandbox=command.sandbox, stage=command.stage, reward=0, outcome=outcome, notes=[why])


async def _apply(tree: WorkingTree, command: e.Grade, patch: Content) -> list[str]:
    if command.grading == "hardened":
        return await patching.apply_allowed(tree, patch)
    await patching.apply_whole(tree, patch)
    return []


async def _run_suite(tree: WorkingTree, command: e.Grade, suite: Suite, pack: Pack) -> tuple[e.VerifierFinished, bytes]:
    if files := command.verifier.files:
        await tree.sandbox.upload(await pack(files), "/tests")
    runs, is_hardened = SuiteRuns(tree, command.verifier, suite), command.grading == "hardened"
    is_checked = is_hardened and not command.is_control
    checks = Checks(tree, runs, suite, command.solution, pack)
    unreachable = await tree.sandbox.count_unreachable()
    run = await (runs.run_keeping_tests() if is_checked else runs.run())
    finished = partial(e.VerifierFinished, sandbox=command.sandbox, stage=command.stage, outcome=run.outcome)
    statuses = await asyncio.to_thread(verdicts.read_officially, suite, run.text, is_exact=not is_hardened)
    unmet = verdicts.unmet(suite, statuses)
    if unmet and command.may_want_network and await checks.lacked_network(run.text, statuses, unmet):
        return finished(reward=None, problem="the tests need the network", wants_network=True), run.log
    if problem := _problem(run, command, suite, statuses):
        return finished(reward=None, problem=problem), run.log
    if unmet and (problem := await lack_of_network(tree.sandbox, unreachable)):
        return finished(reward=None, problem=problem, withheld=0, tests=verdicts.not_passed(suite, statuses)), run.log
    if suite.fail_to_pass is None:
        return finished(reward=0, tests=statuses), run.log

    has_earned, notes = not unmet, [verdicts.shortfall(unmet, statuses)] if unmet else []
    if has_earned and is_checked:
        statuses = await asyncio.to_thread(verdicts.read_strictly, suite, run.text)
        has_earned, notes = await checks.confirm_pass(statuses)
    return finished(reward=float(has_earned), tests=verdicts.not_passed(suite, statuses), notes=notes), run.log


def _problem(run: SuiteRun, command: e.Grade, suite: Suite, statuses: Statuses) -> str | None:
    """Why the run gives no verdict. Whose fault that is shows in another run, with the reference solution."""
    if run.outcome.timed_out:
        return f"the tests timed out after {command.verifier.timeout:g} s"
    if not run.is_whole:
        return f"the test log is over the limit of {MAX_LOG_BYTES >> 20} MiB"
    if suite.fail_to_pass is not None and not verdicts.has_results(suite, statuses, command.repository):
        return f"the test log has no results for the task's tests, and ends: {run.text[-300:].strip()}"
    return None
