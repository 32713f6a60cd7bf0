"""Runs of a suite's test.sh in the grader's sandbox: the one that counts, and those that check it."""

import io
import re
import shlex
import tarfile
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from megaflow.consumers.environment.artifacts import UNREADABLE
from megaflow.consumers.environment.repositories.working_tree import INBOX, MAX_OUTPUT_BYTES, WorkingTree
from megaflow.domain.grading.canaries import SUFFIXES
from megaflow.domain.grading.verdicts import text_of
from megaflow.schemas.actions import Outcome
from megaflow.schemas.repositories import Suite
from megaflow.schemas.tasks import Verifier

MAX_LOG_BYTES = 64 * 2**20

KEPT = "/tmp/.tests-that-ran"

HOOK = f"""
case $1 in
    keep) [[ -e {KEPT} ]] || list_tests | tar -cf {KEPT} --null -T - ;;
    lay) tar -xmof {KEPT}; cp -R {INBOX}/canaries/. . ;;
    check) (cd {INBOX}/canaries && find . -type f -exec md5sum {{}} +) | md5sum -c && : >{KEPT}.laid ;;
esac >/dev/null 2>&1
exit 0
"""
RUN_HOOK = f"bash -p {INBOX}/hook"

# The hidden tests went in during the first run, so their patch would not apply again.
LAY_FOR_APPLY = f"""
git() {{ if [[ $1 == apply ]]; then {RUN_HOOK} lay; else command git "$@"; fi; }}
export -f git
{RUN_HOOK} lay
"""


class SuiteRun(NamedTuple):
    log: bytes
    text: str
    outcome: Outcome
    is_whole: bool


class SuiteRuns:
    def __init__(self, tree: WorkingTree, verifier: Verifier, suite: Suite) -> None:
        self._tree, self._verifier, self._suite = tree, verifier, suite
        self._script = b""

    async def run(self, first: str = "") -> SuiteRun:
        verifier, began = self._verifier, time.monotonic()
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in verifier.variables.items())
        command = f'{exports}{first}\n"$BASH" /tests/test.sh'
        ran = await self._tree.sandbox.capture(command, verifier.timeout, MAX_LOG_BYTES, verifier.user)
        text = text_of(ran.data)
        outcome = Outcome(output=text[-4000:], exit_code=ran.exit_code, seconds=time.monotonic() - began)
        return SuiteRun(ran.data, text, outcome, ran.is_whole)

    async def run_keeping_tests(self) -> SuiteRun:
        """test.sh puts the hidden tests in place and may take them out again, so they are copied at its marker."""
        hook = f"cd {shlex.quote(self._tree.repository.path)} || exit 0\nlist_tests() {{ {self._list_tests()}; }}{HOOK}"
        await self._tree.send({"hook": hook.encode()})
        self._script = (await self._tree.run("cat /tests/test.sh")).data
        await self._hook_in("keep", None)
        return await self.run()

    async def kept_tests(self) -> dict[str, bytes]:
        tar, tests, room = (await self._tree.run(f"{RUN_HOOK} keep; cat {KEPT}")).data, {}, MAX_OUTPUT_BYTES
        with suppress(*UNREADABLE), tarfile.open(fileobj=io.BytesIO(tar), mode="r:") as archive:
            for member in archive:
                if member.isreg() and (room := room - member.size) >= 0 and (file := archive.extractfile(member)):
                    tests[member.name] = file.read()
        return tests

    async def run_again(self, canaries: Mapping[str, bytes]) -> SuiteRun:
        """With the kept tests, and these files in the place of some."""
        await self._tree.send(canaries, f"{INBOX}/canaries", replace=True)
        await self._hook_in("lay", "check")
        return await self.run(LAY_FOR_APPLY)

    async def were_canaries_in_place(self) -> bool:
        return (await self._tree.run(f"{RUN_HOOK} check; [[ -e {KEPT}.laid ]]")).exit_code == 0

    async def _hook_in(self, before: str, after: str | None) -> None:
        if self._suite.markers:
            start, end = (
                rb"(?m)^[ \t]*(?::|echo|printf) .*%s.*$" % re.escape(it.encode()) for it in self._suite.markers
            )
            script = re.sub(start, f"{RUN_HOOK} {before}\n\\g<0>".encode(), self._script, count=1)
            script = re.sub(end, f"\\g<0>\n{RUN_HOOK} {after}".encode(), script, count=1) if after else script
            await self._tree.send({"test.sh": script}, "/tests")

    def _list_tests(self) -> str:
        """A command that names the files of the tests. Some task sets do not say which those are."""
        if files := self._tree.repository.test_files:
            return f"printf './%s\\0' {shlex.join(files)}"
        words = re.findall(r"\w*[Tt]est\w+", " ".join((self._suite.fail_to_pass or [])[:20]))
        options = [*(f"--include=*{it}" for it in SUFFIXES), *(f"--regexp={word}" for word in words)]
        return f"grep -rlwFZ --exclude-dir=node_modules {shlex.join(options)} ." if words else ":"
