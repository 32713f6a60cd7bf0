"""Tasks whose answer is a patch, and whose verdict is read from a test log."""

from typing import Literal

from megaflow.schemas.base import Data
from megaflow.schemas.files import AbsolutePath

Grading = Literal["official", "hardened"]
"""As the task set's own harness grades, for a leaderboard; or so that cheats earn nothing."""

TestStatus = Literal["passed", "failed", "error", "skipped", "xfail"]


class Repository(Data):
    """The agent's patch to it is graded in a fresh sandbox."""

    path: AbsolutePath
    history_holds_fix: bool = False
    """Earlier commits give the answer away, so even official grading leaves the agent none of them."""
    test_files: list[str] = []
    """Those that the hidden tests add, change or live in, from the repository's root."""
    fix_files: list[str] = []
    """Those that the reference solution changes."""


class Suite(Data):
    """With one, `test.sh` writes no reward: what it prints is the test log."""

    parser: str
    """A name in `megaflow.domain.grading.testlogs`."""
    markers: tuple[str, str] | None = None
    """Only the log between these two counts."""
    fail_to_pass: list[str] | None = None
    """None for a row that lacks them, which only `tasks check` can take."""
    pass_to_pass: list[str] | None = None
    fixed: list[TestStatus] = ["passed", "xfail"]
    """What the official harness accepts for a test of `fail_to_pass`."""
    kept: list[TestStatus] = ["passed", "xfail", "skipped"]
    """What it accepts for one of `pass_to_pass`."""
    network: bool = False
    """The set's own harness gives its tests the network, so official grading does, and hardened if they need it."""
