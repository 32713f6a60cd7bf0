"""The Sandbox and Runtime protocols, and the ways in which a sandbox can fail."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from megaflow.infra.spool import Content, Spool
from megaflow.schemas.actions import Outcome
from megaflow.schemas.errors import MegaFlowError
from megaflow.schemas.files import Files
from megaflow.schemas.sandbox_kinds import Kind
from megaflow.schemas.tasks import Environment

Pack = Callable[[Files], Awaitable[Content]]
"""Turns a task's files into a plain tar file whose members all stay below its root."""


Mounts = Mapping[str, Path]
"""Folders of this machine, shown read-only at these paths. Sockets in them work."""


class Capture(NamedTuple):
    data: bytes
    exit_code: int | None
    """None when the command timed out."""
    is_whole: bool
    """False if there was more than the limit."""


class Download(NamedTuple):
    """A `Capture` that may be too large for memory."""

    data: Spool
    exit_code: int | None
    is_whole: bool


class Changes(NamedTuple):
    """The newest layer of a checkpoint."""

    tar: Content
    kept: int
    """How many layers of the checkpoint before it come first. It holds what the others held."""
    size: int
    """Of all files that differ from the image."""
    written: list[str]
    removed: list[str]
    processes: list[str]
    obstacle: str | None


class ImageUnavailable(MegaFlowError):
    """The image would not pull or build, cannot hold a shell, or does not get ready."""

    def __init__(self, message: str, build_log: str = "") -> None:
        super().__init__(message)
        self.build_log = build_log


class SandboxLost(MegaFlowError):
    """The sandbox or its engine went away, by no doing of the code inside."""


class SandboxWrecked(MegaFlowError):
    """The engine is well, but what ran inside has left the sandbox unusable."""


class VerifierDisturbed(MegaFlowError):
    """The sandbox lives, but what runs in it has killed or stopped the verifier, or kept it from starting."""


class Shell(Protocol):
    """Time-outs and `Outcome.seconds` leave out waits for a CPU, and time in which this process was frozen."""

    async def run_apart(
        self, command: str, timeout: float, variables: Mapping[str, str], user: str | None = None
    ) -> Outcome:
        """Run in a new bash, in the task's working folder, untouched by anything done to the held-open shell.

        With no `user` it runs as the image's. That user is given /logs/verifier and an uploaded /tests, and one that
        the image lacks is `ImageUnavailable`. Cancelling it kills what it started.
        """

    async def capture(self, command: str, timeout: float, limit: int, user: str | None = None) -> Capture:
        """As `run_apart`, but keep the first `limit` bytes of its output as they are."""


class Sandbox(Shell, Protocol):
    """Callers make one call at a time, except that `close` may come at any moment, and more than once."""

    image: str | None
    """With its digest, or its id if no registry has it."""
    build_log: str
    """The end of it, if the image was built for this sandbox."""
    workdir: str
    bashrc_variables: Mapping[str, str]
    """What the agent's user has in a terminal. The held-open shell starts with them, and commands apart do not."""
    network_limit: str | None
    """If the task asks for the network, what it does not get of it, and why."""
    checkpoint_base: str
    """A checkpoint can be restored in a sandbox that has the same."""

    @property
    def cpu_wait(self) -> float:
        """The seconds so far in which its commands waited for a CPU because the machine was busy."""

    async def run(self, command: str, timeout: float) -> Outcome:
        """Run in the held-open shell, whose working folder and variables carry over."""

    async def download(self, command: str, timeout: float, limit: int, user: str | None = None) -> Download:
        """As `capture`, for output of any size."""

    async def upload(self, tar: Content, folder: str, *, replace: bool = True) -> None:
        """Make `folder` hold the tar file's content and, if `replace`, nothing else, whatever was at that path.

        The files are the agent's user's, except in /tests.
        """

    def for_verifier(self, tests: Content | None, user: str | None) -> AbstractAsyncContextManager[Shell]:
        """A shell for that user with the tar file in /tests, or else with the image's own /tests.

        No process that is running now can see or write the uploaded /tests, or /logs/verifier beside it. Raises
        `VerifierDisturbed`.
        """

    async def count_unreachable(self) -> int:
        """How often its processes have tried an address that `network_limit` keeps from them."""

    async def track_changes(self) -> None:
        """Note what it holds now. This and the next two raise `NoCheckpoint`, as a kind that has none always does."""

    async def checkpoint(self, notes: Mapping[str, str], limit: int) -> Changes | None:
        """What has changed in its files, shell and processes since the last call. The first gives all that differs.

        It may be called while a command runs apart. `limit` is in bytes.
        """

    async def restore(self, layers: Sequence[Content]) -> dict[str, str]:
        """Become what these gzipped layers hold, and return their notes. No command may have run in it."""

    async def push(self, name: str) -> str:
        """Push its files as an image, and return the name with its digest. Raises `ImageUnavailable`."""

    async def close(self) -> None:
        """End every process and remove everything."""


class Runtime(Protocol):
    """Opens the sandboxes of one host, labelled with its deployment and its id."""

    @property
    def kind(self) -> Kind:
        """Its name, which for a plug-in is its entry point's, and what it can do."""

    async def open(self, environment: Environment, pack: Pack, mounts: Mounts | None = None) -> Sandbox:
        """Return a sandbox with the environment's files in place. A failed or cancelled call leaves nothing behind."""

    async def gaps(self) -> list[str]:
        """What its sandboxes lack on this machine, each with the reason."""

    async def prefetch(self, environment: Environment, pack: Pack) -> None:
        """Get its images ahead of need, behind any that a sandbox waits for. A failure is left for `open` to meet."""

    def held_images(self) -> Mapping[str, Sequence[str]]:
        """The images that it is known to hold, by `Environment.image_keys`, each with short ids of its layers."""

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        """Remove this deployment's sandboxes whose host is gone, and count them. Touch nothing else."""
