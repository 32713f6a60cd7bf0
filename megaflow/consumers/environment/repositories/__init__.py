"""A task's repository in the agent's sandbox: made ready before the agent starts, and its patch taken afterwards."""

import shlex

from megaflow.consumers.environment.artifacts import TooLarge
from megaflow.consumers.environment.repositories.working_tree import WorkingTree, complaint
from megaflow.infra.sandboxes import ImageUnavailable, Sandbox, SandboxWrecked
from megaflow.infra.spool import Spool
from megaflow.schemas.repositories import Grading, Repository


async def prepare(sandbox: Sandbox, repository: Repository, grading: Grading, user: str | None) -> str:
    """Take the fix out of git's reach, record the starting tree, and return where in the sandbox the record is."""
    history = "cut" if repository.history_holds_fix or grading == "hardened" else "keep"
    script = f'make_store; seal_history {history}; record "$@"; echo; echo "$store"'
    done = await WorkingTree(sandbox, repository, user).run(script, *repository.fix_files)
    if done.exit_code != 0:
        raise ImageUnavailable(f"the repository at {repository.path} cannot be made ready: {complaint(done)}")
    return done.data.split()[-1].decode()


async def take_patch(sandbox: Sandbox, repository: Repository, start: str, user: str | None, limit: int) -> Spool:
    """It can be taken once, because the record must not stay in a sandbox that is pushed as an image."""
    script = f'store={shlex.quote(start)}; take "$@" 2>/dev/null; rm -rf "$store"'
    taken = await WorkingTree(sandbox, repository, user).download(script, repository.fix_files, limit)
    if not taken.is_whole:
        raise TooLarge(f"the patch is over {limit >> 20} MiB, which is more than its sandbox may hold")
    if taken.exit_code != 0:
        raise SandboxWrecked(f"the patch cannot be taken: git, {repository.path} or {start} is damaged")
    return taken.data
