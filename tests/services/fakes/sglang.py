"""SGLang 1.0.1's HTTP server, from its source, over a model whose tokens are bytes."""

import asyncio
import json
import struct
from base64 import b64encode
from pathlib import Path

from aiohttp import web

from tests.services.fakes import Fake, Refused, require
from tests.services.fakes.openai import message_of

EOS = 256
SAMPLING_PARAMS = {"max_new_tokens", "min_new_tokens", "stop", "temperature", "top_p", "top_k", "sampling_seed"}
EXPERTS_IN_A_ROW = 4


def experts_at(place):
    return [300 + place + column for column in range(EXPERTS_IN_A_ROW)]


class FakeSglang(Fake):
    """A call that has begun waits for `may_finish`. `left_out` names fields that an older server lacks."""

    def __init__(self):
        super().__init__()
        self.left_out = set()
        self.reserved = 0
        """Tokens that it keeps back for speculative decoding."""
        self.has_begun, self.may_finish = asyncio.Event(), asyncio.Event()
        self.may_finish.set()
        self._goes_on = asyncio.Event()
        self._goes_on.set()
        self._running, self._held, self._aborts = 0, 0, 0
        self._salts = {}
        self._path, self._version = "org/base", "default"

    def routes(self):
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/generate", self._generate),
            web.get("/model_info", self._model_info),
            web.get("/server_info", self._server_info),
            web.get("/v1/loads", self._loads),
            web.post("/update_weight_version", self._update_version),
            web.post("/update_weights_from_disk", self._update_weights),
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._continue),
            web.post("/flush_cache", self._flush),
        ]

    async def _chat(self, request):
        body = await self.body_of(request)
        require(all("role" in message for message in body["messages"]), "role: Field required")
        ids = list(json.dumps(body["messages"]).encode())
        output, meta = await self._run(ids, {"max_new_tokens": body.get("max_tokens")}, body, body.get("logprobs"))

        reason = meta["finish_reason"]["type"]
        reason = "tool_calls" if reason == "stop" and self.says.calls else reason
        choice = {"index": 0, "message": message_of(self.says), "finish_reason": reason}
        if body.get("return_token_ids"):
            choice |= {"prompt_token_ids": ids, "response_token_ids": output}
        if body.get("return_meta_info"):
            choice["meta_info"] = meta
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(output), "total_tokens": len(ids) + len(output)}
        head = {"id": "1", "object": "chat.completion", "created": 1, "model": body["model"]}
        return await self.send(request, json.dumps(head | {"choices": [self._trimmed(choice)], "usage": usage}))

    async def _generate(self, request):
        body = await self.body_of(request)
        params = body.get("sampling_params", {})
        require(params.keys() <= SAMPLING_PARAMS, f"unknown fields {params.keys() - SAMPLING_PARAMS}")
        output, meta = await self._run(body["input_ids"], params, body, body.get("return_logprob"))
        return await self.send(
            request, json.dumps(self._trimmed({"text": "", "output_ids": output, "meta_info": meta}))
        )

    async def _run(self, ids, params, body, with_logprobs):
        limit = params.get("max_new_tokens", 128)
        fits = len(ids) + self.reserved + (limit or 0) < self.context
        require(fits, f"Requested token count exceeds the model's maximum context length of {self.context} tokens.")
        start = body.get("routed_experts_start_len", 0)
        require(start <= len(ids), "routed_experts_start_len is higher than the number of input tokens")
        is_aborted = await self._take_turn() or self.fault == "error"

        output = [*self.says.content.encode(), EOS][:limit]
        reason = "abort" if is_aborted else "stop" if EOS in output else "length"
        meta = {"finish_reason": {"type": reason}, "prompt_tokens": len(ids), "cached_tokens": min(4, len(ids) - 1)}
        if with_logprobs:
            meta["output_token_logprobs"] = self._scored(ids + output)[len(ids) :]
            meta["input_token_logprobs"] = self._scored(ids)[body.get("logprob_start_len", -1) :]
        if body.get("return_routed_experts"):
            numbers = [n for place in range(start, len(ids) + len(output) - 1) for n in experts_at(place)]
            meta["routed_experts"] = b64encode(struct.pack(f"<{len(numbers)}i", *numbers)).decode()
        return output, self._trimmed(meta)

    async def _take_turn(self):
        """Whether it was aborted."""
        self._held += 1
        await self._goes_on.wait()
        self._held, self._running, aborts = self._held - 1, self._running + 1, self._aborts
        self.has_begun.set()
        await self.may_finish.wait()
        await self._goes_on.wait()
        self._running -= 1
        return self._aborts != aborts

    def _scored(self, ids):
        salt = self._salts.setdefault(self._path, len(self._salts))
        return [[-(1 + (t + ids[n - 1] + salt) % 50) / 10 if n else None, t, None] for n, t in enumerate(ids)]

    def _trimmed(self, fields):
        return {name: value for name, value in fields.items() if name not in self.left_out}

    async def _model_info(self, _):
        return web.json_response({"model_path": self._path, "weight_version": self._version})

    async def _server_info(self, _):
        sizes = {"context_length": None, "max_req_len": self.context - 1, "max_total_num_tokens": 9000, "dp_size": 2}
        return web.json_response({"model_path": "org/base", "weight_version": "default", "attn_dp_size": 3, **sizes})

    async def _loads(self, _):
        load = {"dp_rank": 1, "num_running_reqs": self._running, "num_waiting_reqs": 0}
        return web.json_response({"loads": [load | {"num_unreceived_reqs": self._held}]})

    async def _update_version(self, request):
        body = await request.json()
        self._aborts += body.get("abort_all_requests", True)
        self._version = body["new_version"]
        return web.json_response({"success": True, "message": "Updated", "new_version": self._version})

    async def _update_weights(self, request):
        path = (await request.json())["model_path"]
        if self.fault == "error" or not Path(path).is_dir():
            failure = {"success": False, "message": "Failed to get weights iterator", "num_paused_requests": 0}
            return web.json_response(failure, status=200 if self.fault else 400)
        self._path = path
        return web.json_response({"success": True, "message": "Succeeded", "num_paused_requests": 0})

    async def _pause(self, request):
        self._aborts += (await request.json()).get("mode", "abort") == "abort"
        self._goes_on.clear()
        return web.json_response({"message": "Generation paused successfully.", "status": "ok"})

    async def _continue(self, request):
        await request.json()
        self._goes_on.set()
        return web.json_response({"message": "Generation continued successfully.", "status": "ok"})

    async def _flush(self, _):
        if self._running:
            raise Refused(400, "Flush cache failed.")
        return web.Response(text="Cache flushed.")
