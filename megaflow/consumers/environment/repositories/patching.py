"""Putting an agent's patch into the grader's sandbox: all of it, or what hardened grading lets through."""

import asyncio
import os
import re
from collections import defaultdict

from megaflow.consumers.environment.repositories.protection import Protection
from megaflow.consumers.environment.repositories.trees import INBOX, TIMEOUT, Tree, complaint
from megaflow.consumers.environment.repositories.verdicts import some
from megaflow.infra.sandboxes import Capture, ImageUnavailable, Pack
from megaflow.infra.spool import Content
from megaflow.schemas.repositories import Repository
from megaflow.schemas.tasks import Solution

CHANGE = re.compile(rb":(\d+) \d+ (\w+) \w+ (\w)\0([^\0]+)\0")

INSTALLED = r"""
find / -maxdepth 8 \( -path /proc -o -path /sys -o -path /usr/share -o -name node_modules -o -name .git \) -prune \
    -o -type d \( -name site-packages -o -name dist-packages \) -prune -exec ls {} + 2>/dev/null || true
"""


class DoesNotApply(Exception):
    """Why the patch earns 0 with no test run."""


async def apply_whole(tree: Tree, patch: Content) -> None:
    await tree.send({"patch": patch})
    _must_work(await tree.run(f"make_store; end_line {INBOX}/patch"))
    _must_apply(await tree.run(f"find_store; apply_somehow {INBOX}/patch"))


async def apply_allowed(tree: Tree, patch: Content) -> list[str]:
    """Say what was left out. Git names the changes, so that no way of writing a patch can hide one."""
    await tree.send({"patch": patch})
    # The patch's code could look the fix up in a later commit. Where earlier ones hold it, test.sh removes them.
    sealing = "" if tree.repository.history_holds_fix else "seal_history keep >/dev/null 2>&1;"
    script = f'make_store; {sealing} record "$@"; ours ls-files -z'
    start = _must_work(await tree.run(script, *tree.repository.fix_files))
    _must_apply(await tree.run(f"find_store; end_line {INBOX}/patch; apply_exactly --cached {INBOX}/patch"))
    changes = CHANGE.findall(_must_apply(await tree.run("find_store; changes --raw -z --no-renames")))
    adds_files = any(kind == b"A" for _, _, kind, _ in changes)
    installed = _must_work(await tree.run(INSTALLED)) if adds_files else b""

    undoing, notes = await asyncio.to_thread(_sift, tree.repository, start, installed, changes)
    await tree.send({"undoing": undoing})
    _must_apply(await tree.run(f"find_store; apply_rest <{INBOX}/undoing"))
    return notes


async def take_back(tree: Tree) -> bool:
    """Undo `apply_allowed`, and say whether that worked."""
    return (await tree.run('find_store; apply_exactly -R "$store/allowed"')).exit_code == 0


async def solve(tree: Tree, solution: Solution, pack: Pack) -> bool:
    await tree.sandbox.upload(await pack(solution.files), "/solution")
    done = await tree.sandbox.run_apart("bash /solution/solve.sh", TIMEOUT, solution.variables, tree.user)
    return done.exit_code == 0


def _sift(
    repository: Repository, start: bytes, installed: bytes, changes: list[tuple[bytes, bytes, bytes, bytes]]
) -> tuple[bytes, list[str]]:
    modules = (name.partition(".")[0] for name in os.fsdecode(installed).split())
    protection = Protection(repository, os.fsdecode(start).split("\0"), modules)
    entries, left_out = [], defaultdict(list)
    for mode, blob, _, path in changes:
        if objection := protection.objection(os.fsdecode(path)):
            entries.append(b"%s %s\t%s\0" % (mode, blob, path))
            left_out[objection].append(path.decode(errors="replace"))
    # Mode 000000 removes an entry, and sorts before those that take its place.
    return b"".join(sorted(entries)), [f"left out changes to {kind}: {some(paths)}" for kind, paths in left_out.items()]


def _must_work(done: Capture) -> bytes:
    if done.exit_code != 0 or not done.is_whole:
        raise ImageUnavailable(f"the grader's repository cannot take a patch: {complaint(done)}")
    return done.data


def _must_apply(done: Capture) -> bytes:
    if done.exit_code != 0 or not done.is_whole:
        raise DoesNotApply(f"the patch does not apply: {complaint(done)}")
    return done.data
