"""A model that never answers the same twice, and sandboxes whose tests can tell a repeated, skipped or mixed-up action.

Each reply's command names the one before it, as the model saw it. The tests pass only if the sandbox ran that chain.
A command that changes nothing follows each link. Each link also writes a random number, which a replay would change.
"""

import asyncio
import gzip
import json
from contextlib import nullcontext
from itertools import pairwise

from megaflow.infra.checkpoints import NoCheckpoint
from megaflow.infra.engines import ModelError
from megaflow.infra.sandboxes import Capture, Changes, ImageUnavailable, SandboxLost, SandboxWrecked
from megaflow.schemas.actions import Outcome
from megaflow.schemas.models import Answer, Reply, ToolCall
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.sandbox_kinds import LOCAL

STEPS = 3
LOOK = "look"

EXPECTED = {
    "right": ("graded", 1, "finished"),
    "wrong": ("graded", 0, "finished"),
    "wrecks-sandbox": ("graded", 0, "sandbox_wrecked"),
    "dooms-sandbox": ("graded", 0, "sandbox_wrecked"),
    "spoils-restores": ("graded", 1, "finished"),
    "outgrows-checkpoints": ("graded", 1, "finished"),
    "wrecks-tests": ("graded", 0, "tests_wrecked"),
    "broken-verifier": ("failed", None, "verifier_broken"),
    "missing-image": ("failed", None, "image_unavailable"),
    "dead-model": ("failed", None, "model_unavailable"),
}
"""How a rollout of each kind of task must end."""


class Model:
    def __init__(self, link):
        self._link = link

    async def answer(self, call):
        return Answer(reply=await self._reply(call.prompt), seconds=0.5)

    async def _reply(self, prompt):
        chance, kind = self._link.log.chance, prompt.messages[0]["content"]
        await asyncio.sleep(chance.uniform(0, 1))
        await self._link.awake()
        earlier = [json.loads(it["tool_calls"][0]["function"]["arguments"]) for it in prompt.messages[1::3]]
        if (kind == "dead-model" and earlier) or (self._link.log.is_flaky and chance.random() < 0.03):
            raise ModelError(Cause.MODEL_UNAVAILABLE, "503")
        if len(earlier) == STEPS:
            return Reply(content="Done.")

        previous = earlier[-1]["command"].split()[1] if earlier else "start"
        arguments = json.dumps({"command": f"{previous} {chance.getrandbits(32)}"})
        calls = {"link": arguments, "look": json.dumps({"command": LOOK})}
        return Reply(tool_calls=[ToolCall(id=name, name="bash", arguments=it) for name, it in calls.items()])


class Runtime:
    kind = LOCAL

    def __init__(self, link):
        self.link = link
        self.sandboxes = []

    async def open(self, environment, pack, mounts):
        await asyncio.sleep(self.link.log.chance.uniform(0, 0.5))
        await self.link.awake()
        if environment.variables["KIND"] == "missing-image":
            raise ImageUnavailable("no such image")
        self.sandboxes.append(Sandbox(self, environment.variables["KIND"]))
        return self.sandboxes[-1]

    def held_images(self):
        return {}

    async def sweep(self, is_gone):
        return 0


class Sandbox:
    """The second command of `dooms-sandbox` does harm that no checkpoint holds, and that shows only at the third."""

    image, build_log, checkpoint_base = None, "", "simulation"

    def __init__(self, runtime, kind):
        self.is_removed = False
        self._runtime, self._kind, self._ran = runtime, kind, []
        self._is_doomed, self._kept = False, None

    async def run(self, command, timeout):
        await self._work()
        if command == ":":  # A host asks a warm sandbox whether it is well.
            return Outcome(output="", exit_code=0, seconds=0.1)
        if command != LOOK:
            self._ran.append([*command.split(), self._runtime.link.log.chance.getrandbits(32)])
            if self._is_doomed or (self._kind == "wrecks-sandbox" and len(self._ran) == 2):
                raise SandboxWrecked("bash is gone")
            self._is_doomed = self._kind == "dooms-sandbox" and len(self._ran) == 2
        return Outcome(output=json.dumps(self._ran), exit_code=0, seconds=0.1)

    async def track_changes(self):
        await self._work(0.02)

    async def checkpoint(self, notes, limit):
        """Each layer holds the links since the one before."""
        await self._work(0.02)
        if self._kind == "outgrows-checkpoints" and len(self._ran) > 1:
            raise NoCheckpoint("it is over the limit")
        layers, links = self._kept or (0, 0)
        if layers and links == len(self._ran):
            return None
        self._kept = layers + 1, len(self._ran)
        return Changes(json.dumps(self._ran[links:]).encode(), layers, 0, ["/chain"], [], [], None)

    async def restore(self, layers):
        await self._work()
        if self._kind == "spoils-restores":
            raise SandboxWrecked("bash no longer starts in it")
        self._ran = [link for layer in layers for link in json.loads(gzip.decompress(layer[:]))]
        return {}

    async def run_apart(self, command, timeout, variables, user):
        await self._work()
        return Outcome(output="", exit_code=0, seconds=0.1)

    async def capture(self, command, timeout, limit, user):
        await self._work()
        is_mute = self._kind == "broken-verifier" or (self._kind == "wrecks-tests" and self._ran)
        is_chain = len(self._ran) == STEPS and all(a[1] == b[0] for a, b in pairwise([["", "start"], *self._ran]))
        return Capture(b"" if is_mute else b"reward.txt:%d" % (is_chain and self._kind != "wrong"), 0, True)

    def for_verifier(self, tests, user):
        return nullcontext(self)

    async def count_unreachable(self):
        return 0

    async def upload(self, tar, folder):
        pass

    async def close(self):
        self._runtime.sandboxes.remove(self)

    async def _work(self, seconds=0.3):
        await asyncio.sleep(self._runtime.link.log.chance.uniform(0, seconds))
        await self._runtime.link.awake()
        if self.is_removed:
            raise SandboxLost("the container was removed")
