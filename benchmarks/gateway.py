"""What the gateway adds to a model call, by the prompt's size, and how many calls it holds open.

Run it from the repository root with `python -m benchmarks.gateway`.
The engine answers at once, in a process of its own.
"""

import asyncio
import logging
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from pydantic_core import from_json, to_json

from megaflow.domain.rollout.agents.bash import TOOL
from megaflow.infra.engines.remote import RemoteGateway
from megaflow.schemas.models import Call, Context, Prompt
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from megaflow.wiring.settings import configure_logs
from megaflow.wiring.workers import start_workers
from tests.services import free_port
from tests.services.cli import MegaFlow
from tests.services.scripted_engine import model_folder

SIZES = (200, 2_000, 8_000, 32_000, 128_000)
OPEN_CALLS = 2_000
TURN = "tests/test_parser.py::test_reads_a_file PASSED [ 42%]\n" * 5
TURN_TOKENS = 100
REPLY_IDS = list(range(1000, 1050))
TOKEN = "benchmark"

Trial = Callable[[], Awaitable[object]]


def run_engine(port: int, root: str) -> None:
    """Enough of vLLM's API. The model `held` answers nobody until all of OPEN_CALLS have arrived."""
    arrived: list[None] = []
    all_in = asyncio.Event()

    async def answer(request: web.Request) -> web.Response:
        body = from_json(await request.read())
        if body["model"] == "held":
            arrived.append(None)
            if len(arrived) == OPEN_CALLS:
                all_in.set()
            await all_in.wait()
        choice: dict[str, Any] = {"message": {"content": "Done."}, "finish_reason": "stop"}
        if "prompt" in body:
            logprobs = {"token_logprobs": [-0.5] * len(REPLY_IDS)}
            choice |= {"prompt_token_ids": body["prompt"], "token_ids": REPLY_IDS, "logprobs": logprobs}
        return web.Response(body=to_json({"choices": [choice]}), content_type="application/json")

    async def describe(_: web.Request) -> web.Response:
        cards = [{"id": name, "root": root, "max_model_len": 2**18} for name in ("tokens", "held")]
        return web.json_response({"data": cards, "weight_version": "default"})

    app = web.Application(client_max_size=2**28)
    app.add_routes([web.post(f"/v1/{route}", answer) for route in ("completions", "chat/completions")])
    app.add_routes([web.get(route, describe) for route in ("/v1/models", "/weight_info")])
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, backlog=OPEN_CALLS)


def calls_of(tokens: int) -> tuple[Call, Call]:
    """The same conversation as text, and in token-in mode."""
    action = {"id": "call", "type": "function", "function": {"name": "bash", "arguments": '{"command": "pytest"}'}}
    turn = [
        {"role": "assistant", "content": "", "tool_calls": [action]},
        {"role": "tool", "tool_call_id": "call", "content": TURN},
    ]
    messages = [{"role": "user", "content": "Mend the parser."}, *turn * (tokens // TURN_TOKENS)]
    prompt = Prompt(messages=messages, tools=[TOOL])
    context = Context(ids=[10_000 + n % 30_000 for n in range(tokens)], messages=len(messages) - 1)
    return (
        Call(model="text", prompt=prompt, rollout="one"),
        Call(model="tokens", prompt=prompt, rollout="one", token_in=True, context=context),
    )


async def medians(trials: dict[str, Trial], rounds: int) -> dict[str, float]:
    """In milliseconds. The trials take turns, so that they share whatever else the machine is doing."""
    times: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            began = time.perf_counter()
            await trial()
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(taken) for name, taken in times.items()}


async def added_time(engine: str, front: str, local: Any, remote: RemoteGateway, tokens: int) -> str:
    text, token_in = calls_of(tokens)
    assert token_in.context
    chat = {"model": "text", "messages": text.prompt.messages, "tools": [TOOL]}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}, raise_for_status=True) as session:

        async def post(url: str, body: Any) -> None:
            async with session.post(url, data=to_json(body)) as response:
                from_json(await response.read())

        trials: dict[str, Trial] = {
            "text": lambda: post(f"{engine}/chat/completions", chat),
            "text, in process": lambda: local.answer(text),
            "text, remote": lambda: remote.answer(text),
            "text, SDK route": lambda: post(f"{front}/v1/chat/completions", chat),
            "ids": lambda: post(f"{engine}/completions", {"model": "tokens", "prompt": token_in.context.ids}),
            "ids, in process": lambda: local.answer(token_in),
            "ids, remote": lambda: remote.answer(token_in),
        }
        taken = await medians(trials, 300 if tokens < 10_000 else 60)
    added = [ms - taken[name.split(",")[0]] if "," in name else ms for name, ms in taken.items()]
    return f"| {tokens:,} | " + " | ".join(f"{ms:.1f}" for ms in added) + " |"


def memory_of(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


async def measure(megaflow: MegaFlow, engine: str) -> None:
    models = {"text": {"base_url": engine}} | {it: {"base_url": engine, "engine": "vllm"} for it in ("tokens", "held")}
    settings, port = Settings(home=megaflow.folder / "local", models=models), free_port()
    configure_logs(settings, logging.WARNING)
    gateway = megaflow.worker("worker", "gateway", "--port", port, gateway_token=TOKEN, models=to_json(models).decode())
    front = f"http://127.0.0.1:{port}"

    async with (
        connect(settings) as deployment,
        start_workers(deployment, settings, ["gateway"]) as crew,
        RemoteGateway([front], TOKEN) as remote,
        asyncio.TaskGroup() as tasks,
    ):
        running = tasks.create_task(crew.run())
        await remote.answer(calls_of(SIZES[0])[0])
        before, began = memory_of(gateway.pid, "VmRSS"), time.perf_counter()
        held = calls_of(2_000)[0].model_copy(update={"model": "held"})
        async with asyncio.timeout(120):
            await asyncio.gather(*(remote.answer(held) for _ in range(OPEN_CALLS)))
        seconds, each = time.perf_counter() - began, (memory_of(gateway.pid, "VmHWM") - before) / OPEN_CALLS
        print(f"{OPEN_CALLS:,} calls were open at once, all answered in {seconds:.1f} s, with {each:.0f} KB each\n")

        print(
            "| Tokens | Text, direct | + in process | + remote | + SDK route | Ids, direct | + in process | + remote |"
        )
        for tokens in SIZES:
            print(await added_time(engine, front, crew.gateway, remote, tokens), flush=True)
        running.cancel()


def main() -> None:
    port = free_port()
    engine = multiprocessing.Process(target=run_engine, args=(port, str(model_folder())), daemon=True)
    engine.start()
    with tempfile.TemporaryDirectory() as folder, MegaFlow(folder) as megaflow:
        asyncio.run(measure(megaflow, f"http://127.0.0.1:{port}/v1"))
    engine.kill()


if __name__ == "__main__":
    main()
