"""Putting an agent's patch into the grader's sandbox: all of it, or what hardened grading lets through."""

import asyncio
import os
import re
from collections import defaultdict
from typing import NamedTuple

from megaflow.consumers.environment.repositories.working_tree import INBOX, TIMEOUT, WorkingTree, complaint
from megaflow.domain.grading.build_files import without_test_changes
from megaflow.domain.grading.protected_files import Protection
from megaflow.domain.grading.verdicts import some
from megaflow.infra.sandboxes import Capture, ImageUnavailable, Pack
from megaflow.infra.spool import Content
from megaflow.schemas.tasks import Solution

CHANGE = re.compile(rb":(\d+) (\d+) (\w+) (\w+) \w\0([^\0]+)\0")
ABSENT, LINK = "000000", "120000"

INSTALLED = r"""
find / -maxdepth 8 \( -path /proc -o -path /sys -o -path /usr/share -o -name node_modules -o -name .git \) -prune \
    -o -type d \( -name site-packages -o -name dist-packages \) -prune -exec ls {} + 2>/dev/null || true
"""


class _Change(NamedTuple):
    old_mode: str
    mode: str
    old_blob: str
    blob: str
    path: str


class DoesNotApply(Exception):
    """Why the patch earns 0 with no test run."""


async def apply_whole(tree: WorkingTree, patch: Content) -> None:
    await tree.send({"patch": patch})
    _must_work(await tree.run(f"make_store; end_line {INBOX}/patch"))
    _must_apply(await tree.run(f"find_store; apply_somehow {INBOX}/patch"))


async def apply_allowed(tree: WorkingTree, patch: Content) -> list[str]:
    """Say what was left out. Git names the changes, so that no way of writing a patch can hide one."""
    await tree.send({"patch": patch})
    # The patch's code could look the fix up in a later commit. Where earlier ones hold it, test.sh removes them.
    sealing = "" if tree.repository.history_holds_fix else "seal_history keep >/dev/null 2>&1;"
    script = f'make_store; {sealing} record "$@"; record_patched {INBOX}/patch; ours ls-files -z'
    start = _must_work(await tree.run(f"end_line {INBOX}/patch; {script}", *tree.repository.fix_files))
    _must_apply(await tree.run(f"find_store; apply_loosely --cached {INBOX}/patch"))
    listing = _must_apply(await tree.run("find_store; changes --raw -z --no-renames"))
    changes = [_Change(*map(os.fsdecode, found)) for found in CHANGE.findall(listing)]
    installed = _must_work(await tree.run(INSTALLED)) if any(it.old_mode == ABSENT for it in changes) else b""

    modules = (name.partition(".")[0] for name in os.fsdecode(installed).split())
    protection = await asyncio.to_thread(Protection, tree.repository, os.fsdecode(start).split("\0"), modules)
    objections = await asyncio.to_thread(
        lambda: [protection.objection(it.path, is_link=it.mode == LINK) for it in changes]
    )
    entries, left_out = [], defaultdict(list)
    for change, objection in zip(changes, objections, strict=True):
        entry = f"{change.old_mode} {change.old_blob}"
        if not objection and protection.is_build_file(change.path) and (trimmed := await _trim(tree, change)):
            entry, objection = trimmed, "what build files say of tests"
        if objection:
            entries.append(os.fsencode(f"{entry}\t{change.path}\0"))
            left_out[objection].append(os.fsencode(change.path).decode(errors="replace"))

    # Mode 000000 removes an entry, and sorts before those that take its place.
    await tree.send({"undoing": b"".join(sorted(entries))})
    _must_apply(await tree.run(f"find_store; apply_rest <{INBOX}/undoing"))
    return [f"left out changes to {kind}: {some(paths)}" for kind, paths in left_out.items()]


async def take_back(tree: WorkingTree) -> bool:
    """Undo `apply_allowed`, and say whether that worked."""
    script = 'find_store; [[ ! -s $store/allowed ]] || apply_exactly -R "$store/allowed"'
    return (await tree.run(script)).exit_code == 0


async def solve(tree: WorkingTree, solution: Solution, pack: Pack) -> bool:
    await tree.sandbox.upload(await pack(solution.files), "/solution")
    done = await tree.sandbox.run_apart(solution.command, TIMEOUT, {}, tree.user)
    return done.exit_code == 0


async def _trim(tree: WorkingTree, change: _Change) -> str | None:
    """The mode and blob of a build file with only its other changes, if some of them concern tests."""
    before, after = [
        b"" if mode == ABSENT else _must_apply(await tree.run('find_store; ours cat-file blob "$1"', blob))
        for mode, blob in ((change.old_mode, change.old_blob), (change.mode, change.blob))
    ]
    trimmed = await asyncio.to_thread(without_test_changes, change.path, before, after)
    if trimmed == after:
        return None
    if trimmed == before or change.mode == ABSENT:
        return f"{change.old_mode} {change.old_blob}"
    await tree.send({"trimmed": trimmed})
    blob = _must_work(await tree.run(f"find_store; ours hash-object -w --stdin <{INBOX}/trimmed"))
    return f"{change.mode} {blob.decode().strip()}"


def _must_work(done: Capture) -> bytes:
    if done.exit_code != 0 or not done.is_whole:
        raise ImageUnavailable(f"the grader's repository cannot take a patch: {complaint(done)}")
    return done.data


def _must_apply(done: Capture) -> bytes:
    if done.exit_code != 0 or not done.is_whole:
        raise DoesNotApply(f"the patch does not apply: {complaint(done)}")
    return done.data
