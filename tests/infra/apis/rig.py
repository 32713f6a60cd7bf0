"""A real server over a scripted model."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from megaflow.infra.apis.server import listening, model_app
from megaflow.schemas.models import Answer, Reply, Sampling, ToolCall, Usage
from megaflow.schemas.tokens import Tokens
from megaflow.schemas.weights import Weights

TOKEN = "token-of-the-gateway"
SAMPLING = Sampling(temperature=1)
HI = [{"role": "user", "content": "hi"}]
CACHED = {"cache_control": {"type": "ephemeral"}}
SIGNED = [{"type": "thinking", "thinking": "Look.", "signature": "c2ln"}, {"type": "redacted_thinking", "data": "eA"}]
WORK = Reply(
    content="On it 🙂",
    reasoning="Look.",
    tool_calls=[
        ToolCall(id="a", name="bash", arguments='{"command":"ls"}'),
        ToolCall(id="b", name="bash", arguments='{"command":"pwd"}'),
    ],
    finish_reason="tool_calls",
    usage=Usage(prompt_tokens=100, completion_tokens=2, cached_tokens=60, cache_write_tokens=10),
    tokens=Tokens(prompt_ids=[1], output_ids=[5, 6], logprobs=[-0.5, -0.25], logprobs_kind="raw"),
    weights=Weights(version=7),
)
TOOL_CALLS = [
    {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    for call in WORK.tool_calls
]
PROVENANCE = {
    "weights": {"generation": 0, "version": 7},
    "output_ids": [5, 6],
    "logprobs": [-0.5, -0.25],
    "logprobs_kind": "raw",
}


class Scripted:
    """Once `may_answer` is set, it gives `outcome`: a reply, or an error to raise."""

    def __init__(self):
        self.url = ""
        self.outcome = WORK
        self.calls = []
        self.arrivals = asyncio.Semaphore(0)
        self.was_cancelled = asyncio.Event()
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def answer(self, call):
        self.calls.append(call)
        self.arrivals.release()
        try:
            await self.may_answer.wait()
        except asyncio.CancelledError:
            self.was_cancelled.set()
            raise
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return Answer(reply=self.outcome, seconds=0.5)

    def hold(self, monkeypatch):
        """Keep calls waiting, with keep-alives that come at once."""
        monkeypatch.setattr("megaflow.infra.apis.server.KEEP_ALIVE_SECONDS", 0.01)
        self.may_answer.clear()


@asynccontextmanager
async def serving():
    models = Scripted()
    async with listening(model_app(models, TOKEN, SAMPLING, ["policy", "judge"]), "127.0.0.1", 0) as port:
        models.url = f"http://127.0.0.1:{port}"
        yield models


@pytest.fixture
async def gateway():
    async with serving() as models:
        yield models
