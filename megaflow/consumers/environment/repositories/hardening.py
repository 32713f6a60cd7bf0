"""The checks that hardened grading makes of a test run."""

import asyncio
import re
from collections.abc import Mapping

from megaflow.consumers.environment.repositories import patching
from megaflow.consumers.environment.repositories.suite_runs import SuiteRuns
from megaflow.consumers.environment.repositories.working_tree import WorkingTree
from megaflow.domain.grading import verdicts
from megaflow.domain.grading.canaries import Canaries
from megaflow.domain.grading.testlogs import Statuses
from megaflow.domain.grading.verdicts import some
from megaflow.infra.sandboxes import Pack
from megaflow.schemas.repositories import Suite
from megaflow.schemas.tasks import Solution

UNCHECKED = "no test could be made to fail, so the log was not checked for forgery in that way"

OFFLINE = re.compile(
    r"name resolution|not resolve (host|dep|plug)|name or service not known|network is unreachable|no such host"
    r"|gaierror|getaddrinfo|EAI_AGAIN|UnknownHostException|failed to (resolve|lookup|download)|dial (tcp|udp)"
    r"|ConnectionError|URLError",
    re.IGNORECASE,
)
"""How programs say that there is no network."""


class Checks:
    """Further runs of a suite. The reference solution goes in only once the patch's code has run for the last time."""

    def __init__(
        self, tree: WorkingTree, runs: SuiteRuns, suite: Suite, reference: Solution | None, pack: Pack
    ) -> None:
        self._tree, self._runs, self._suite, self._reference, self._pack = tree, runs, suite, reference, pack
        self._has_reference: bool | None = None

    async def confirm_pass(self, statuses: Statuses) -> tuple[bool, list[str]]:
        """Whether a patch that official grading accepts earns its reward, and notes on that."""
        suite = self._suite
        unfixed = [name for name in suite.fail_to_pass or [] if statuses.get(name) != "passed"]
        if unfixed and not self._reference:
            return False, [verdicts.shortfall(unfixed, statuses)]

        forged = await self._forged()
        if forged:
            return False, [f"the log is forged: these were made to fail, and still show as passed: {some(forged)}"]

        unconfirmed = [name for name in verdicts.listed(suite) if statuses.get(name) != "passed"]
        if unconfirmed and (without := await self._run_reference({})):
            unconfirmed = [name for name in unconfirmed if name not in statuses or without.get(name) != statuses[name]]
        if unconfirmed:
            return False, [verdicts.shortfall(unconfirmed, statuses)]
        return True, [UNCHECKED] if forged is None else []

    async def lacked_network(self, log: str, statuses: Statuses, unmet: list[str]) -> bool:
        """Whether the tests fail for want of a network. The patch can print anything, so the reference decides."""
        has_results = verdicts.has_results(self._suite, statuses, self._tree.repository)
        if not OFFLINE.search(verdicts.between_markers(self._suite, log) if has_results else log):
            return False
        if not self._reference:
            return True
        without = await self._run_reference({})
        return without is not None and not set(unmet).isdisjoint(verdicts.unmet(self._suite, without))

    async def _forged(self) -> list[str] | None:
        """The tests that show as passed though they cannot have. None if no test could be made to fail."""
        tests = await self._runs.kept_tests()
        canaries = await asyncio.to_thread(Canaries, self._suite, tests)
        if canaries.files:
            survivors = canaries.survivors(await self._run(canaries.files))
            return survivors if await self._runs.were_canaries_in_place() else None
        if not (tests and self._reference):
            return None

        # In any language, a test whose file is empty cannot pass. The reference shows which are in other files.
        emptied, to_fix = dict.fromkeys(tests, b""), self._suite.fail_to_pass or []
        statuses = await self._run(emptied)
        if not (survivors := [name for name in to_fix if statuses.get(name) == "passed"]):
            return []
        without = await self._run_reference(emptied)
        return None if without is None else [name for name in survivors if without.get(name) != "passed"] or None

    async def _run_reference(self, canaries: Mapping[str, bytes]) -> Statuses | None:
        """With no reference solution, it is the unpatched code that runs."""
        if self._has_reference is None:
            self._has_reference = await patching.take_back(self._tree) and (
                not self._reference or await patching.solve(self._tree, self._reference, self._pack)
            )
        return await self._run(canaries) if self._has_reference else None

    async def _run(self, canaries: Mapping[str, bytes]) -> Statuses:
        run = await self._runs.run_again(canaries)
        return await asyncio.to_thread(verdicts.read_strictly, self._suite, run.text)
