"""A script for an environment with torch: it serves a real model, and checks it against plain forward passes."""

import asyncio
import socket
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import aiohttp
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megaflow.infra.engines.server import serve
from megaflow.infra.engines.server.batch import DecodeBatch

TOLERANCE = 1e-3
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
STORY = "Once upon a time, a small robot lived by the sea and counted the ships that passed. " * 20


class Trial:
    def __init__(self, name, folder, client):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.story = AutoTokenizer.from_pretrained(name).encode(STORY)
        self.folder = folder
        self.client = client

    async def post(self, route, body):
        async with self.client.post(route, json=body) as response:
            return response.status, await response.json()

    async def complete(self, length, **options):
        body = {"prompt": self.story[:length], "return_token_ids": True, "logprobs": 0, "prompt_logprobs": 0}
        status, answer = await self.post("/v1/completions", body | {"max_tokens": 4} | options)
        assert status == 200, answer
        return answer["choices"][0]

    def error_of(self, choice):
        ids = torch.tensor(choice["prompt_token_ids"] + choice["token_ids"])
        expected = self.model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        given = [score["logprob"] for place in (choice["prompt_logprobs"] or [])[1:] for score in place.values()]
        given += choice["logprobs"]["token_logprobs"]
        start = 0 if choice["prompt_logprobs"] else len(choice["prompt_token_ids"]) - 1
        return float((expected[start:] - torch.tensor(given)).abs().max())

    async def reload(self, changes, size=None):
        """Publish the model's weights, with some tensors replaced or, where None, left out."""
        tensors = {name: tensor for name, tensor in (self.model.state_dict() | changes).items() if tensor is not None}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, self.folder / "model.safetensors")
        if size:
            with (self.folder / "model.safetensors").open("r+b") as file:
                file.truncate(size)
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self.folder)}}
        return await self.post("/collective_rpc", body)

    async def calls_that_join_and_leave_a_batch_give_raw_logprobs(self):
        shapes = [(40, 3), (1, 14), (9, 8), (300, 5), (20, 10), (5, 1), (70, 6)]
        calls = [self.complete(length, max_tokens=most, temperature=0.7, top_p=0.9, seed=1) for length, most in shapes]
        choices = await asyncio.gather(*calls)
        alone = await self.complete(9, max_tokens=8, temperature=0.7, top_p=0.9, seed=1)
        error = max(map(self.error_of, choices))
        print(f"largest logprob error: {error:.1e}")

        assert error < TOLERANCE
        assert alone["token_ids"] == choices[2]["token_ids"]

    async def calls_with_one_prompt_share_its_reading_and_nothing_else(self):
        shapes = [(60, 9), (12, 12), (12, 2), (60, 3), (12, 6), (60, 5), (12, 4)]  # The last three join late.
        options = [{"max_tokens": most, "seed": seed, "prompt_logprobs": None} for seed, (_, most) in enumerate(shapes)]
        with patch.object(DecodeBatch, "_read_prompt", autospec=True, side_effect=DecodeBatch._read_prompt) as read:
            choices = await asyncio.gather(
                *(self.complete(it[0], **more) for it, more in zip(shapes, options, strict=True))
            )
        alone = await self.complete(12, **options[4])

        assert read.call_count < len(shapes)
        assert max(map(self.error_of, choices)) < TOLERANCE
        assert alone["token_ids"] == choices[4]["token_ids"]

    async def the_narrowest_cuts_are_greedy(self):
        cuts = [
            {"temperature": 0},
            {"temperature": 9, "top_k": 1},
            {"temperature": 9, "top_p": 1e-9},
            {"temperature": 9},
        ]
        *greedy, wild = [(await self.complete(9, **cut))["token_ids"] for cut in cuts]

        assert greedy[0] == greedy[1] == greedy[2] != wild

    async def a_chat_ends_on_its_end_token(self):
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        [choice] = (await self.post("/v1/chat/completions", body))[1]["choices"]

        assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"

    async def an_abandoned_call_leaves_the_batch(self):
        call = asyncio.create_task(self.complete(60, max_tokens=None, temperature=9, seed=1))
        await self.complete(5)
        call.cancel()
        async with asyncio.timeout(60):  # A reload waits for an empty batch.
            assert (await self.reload({}))[0] == 200

    async def tied_embeddings_reload_with_or_without_their_head(self):
        for changes in ({}, {HEAD: None}):
            self.model.get_input_embeddings().weight.mul_(1.05)
            assert self.error_of(await self.complete(9)) > TOLERANCE
            assert (await self.reload(changes))[0] == 200
            assert self.error_of(await self.complete(9)) < TOLERANCE

    async def broken_checkpoints_leave_the_old_weights_serving(self):
        new = {HEAD: None, EMBEDDING: self.model.get_input_embeddings().weight * 2}
        faults = [({NORM: None}, None), ({NORM: torch.ones(3)}, None), ({}, 10**7), ({HEAD: new[EMBEDDING] + 1}, None)]
        for changes, size in faults:
            status, answer = await self.reload(new | changes, size)
            print(answer["error"]["message"])
            assert status == 500
            assert self.error_of(await self.complete(9)) < TOLERANCE

    async def nan_fails_the_call_and_not_the_server(self):
        await self.reload({NORM: self.model.state_dict()[NORM] * torch.nan})
        status, answer = await self.post("/v1/completions", {"prompt": [5]})
        assert status == 500 and "NaN" in answer["error"]["message"]

        await self.reload({})
        assert self.error_of(await self.complete(9)) < TOLERANCE


async def main(name, folder):
    torch.set_grad_enabled(False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    async with asyncio.TaskGroup() as tasks, aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
        trial = Trial(name, Path(folder), client)
        server = tasks.create_task(serve(name, "127.0.0.1", port, None, ["--max-num-seqs", "4", "--dtype", "float32"]))
        while not await is_up(client):
            await asyncio.sleep(0.2)

        await trial.calls_that_join_and_leave_a_batch_give_raw_logprobs()
        await trial.calls_with_one_prompt_share_its_reading_and_nothing_else()
        await trial.the_narrowest_cuts_are_greedy()
        await trial.a_chat_ends_on_its_end_token()
        await trial.an_abandoned_call_leaves_the_batch()
        await trial.tied_embeddings_reload_with_or_without_their_head()
        await trial.broken_checkpoints_leave_the_old_weights_serving()
        await trial.nan_fails_the_call_and_not_the_server()
        server.cancel()


async def is_up(client):
    with suppress(aiohttp.ClientConnectorError):
        async with client.get("/health") as response:
            return response.ok


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
