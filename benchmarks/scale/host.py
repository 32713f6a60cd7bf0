"""A real host whose sandboxes are simulated: each does at once what it is told, and prints 1 KB.
Every second action changes a file, and so stores a checkpoint.

Its settings come from MEGAFLOW_* variables, as a worker's do.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from megaflow.infra.sandboxes import Capture, Changes
from megaflow.schemas.actions import Outcome
from megaflow.schemas.sandbox_kinds import LOCAL
from megaflow.wiring import loop
from megaflow.wiring.deployment import connect
from megaflow.wiring.settings import configure_logs, load_settings
from megaflow.wiring.workers import assemble

OUTPUT = "".join(f"line {number:02} of what a command printed: all is well here\n" for number in range(20))


class Sandbox:
    image, build_log, workdir, checkpoint_base = None, "", "/app", "simulated"

    def __init__(self) -> None:
        self._actions = 0

    async def run(self, command: str, timeout: float) -> Outcome:
        self._actions += 1
        return Outcome(output=OUTPUT, exit_code=0, seconds=0)

    async def run_apart(self, *_: object) -> Outcome:
        return Outcome(output="", exit_code=0, seconds=0)

    async def capture(self, *_: object) -> Capture:
        """The reward is 1 only if an action ran here, so a sandbox that was rebuilt wrongly shows."""
        return Capture(b"reward.txt:%d" % bool(self._actions), 0, True)

    def for_verifier(self, *_: object) -> nullcontext["Sandbox"]:
        return nullcontext(self)

    async def track_changes(self) -> None:
        pass

    async def checkpoint(self, *_: object) -> Changes | None:
        return Changes(OUTPUT.encode(), 0, len(OUTPUT), ["/app/file"], [], [], None) if self._actions % 2 else None

    async def restore(self, *_: object) -> dict[str, str]:
        self._actions = 2
        return {}

    async def count_unreachable(self) -> int:
        return 0

    async def upload(self, *_: object, replace: bool = True) -> None:
        pass

    async def close(self) -> None:
        pass


class Runtime:
    kind = LOCAL

    async def open(self, *_: object) -> Sandbox:
        return Sandbox()

    async def prefetch(self, *_: object) -> None:
        pass

    def held_images(self) -> Mapping[str, list[str]]:
        return {}

    async def sweep(self, is_gone: Callable[[str], bool]) -> int:
        return 0


async def main() -> None:
    settings = load_settings({})
    configure_logs(settings, logging.INFO)
    async with connect(settings) as deployment:
        await (await assemble(deployment, settings, ["host"], Runtime(), None)).run()


if __name__ == "__main__":
    loop.run(main())
