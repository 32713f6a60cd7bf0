"""The gateway: one call, from the run's sampling to an answer that says which tokens and which weights."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from pydantic_core import to_json

from megaflow.bus.stream import OutgoingEvent, Stream
from megaflow.consumers.model.pool import Pool, Reservation
from megaflow.consumers.model.rate_limits import Rates
from megaflow.consumers.model.replicas import Replica
from megaflow.consumers.model.token_in import TokenIn
from megaflow.consumers.model.weight_labels import WeightLabel
from megaflow.consumers.weight_events import WeightHistories
from megaflow.infra.engines import Engine, ModelError
from megaflow.infra.stopwatch import Stopwatch
from megaflow.schemas import events as e
from megaflow.schemas.models import Answer, Call, Reply, Sampling, Usage
from megaflow.schemas.rollouts import Cause, StopReason
from megaflow.schemas.settings import Endpoint, Prices, Settings
from megaflow.schemas.topics import CALLS

BYTES_IN_A_TOKEN = 3.5
MAX_DISCARDED = 10
"""How often one call is sampled again because its replica's weights changed under it."""
MAX_UNRECORDED = 10_000

Connect = Callable[[Endpoint, str, str], Engine]
"""Takes the replica's address and the endpoint's name for the model."""


@dataclass
class GatewayCall:
    call: Call
    pool: Pool
    sampling: Sampling
    tokens: int
    """A guess at the prompt and the reply together, or at the reply alone where nothing goes by size."""


class Gateway:
    def __init__(self, stream: Stream, settings: Settings, connect: Connect, gateways: Callable[[], int]) -> None:
        """`gateways` counts those that are up, which share each KV cache evenly."""
        self._rates = Rates(stream)
        self.histories = WeightHistories(stream, self._rates.hear)
        self.gateways = gateways
        self.on_event: Callable[[str | None, e.Payload], None] | None = None
        """Told the model with the answer or the fault of each call that belongs to no rollout."""
        self._stream = stream
        self._settings = settings
        self._connect = connect
        self.pools: dict[str, Pool] = {}
        self._token_in: defaultdict[Pool, TokenIn] = defaultdict(TokenIn)
        self._unrecorded: asyncio.Queue[OutgoingEvent] = asyncio.Queue(MAX_UNRECORDED)
        self.is_ready = asyncio.Event()
        self._is_draining = False
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def run(self) -> None:
        await self.histories.catch_up()
        self.is_ready.set()
        try:
            async with asyncio.TaskGroup() as tasks:
                for job in (self.histories.follow, self._rates.run, self._record):
                    tasks.create_task(job())
        finally:
            for pool in self.pools.values():
                pool.close()

    async def drain(self, timeout: float) -> None:
        """Turn new calls away, to another gateway, and let those that are open be answered and recorded."""
        self._is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()
                await self._unrecorded.join()

    def describe(self, beat: e.Heartbeat) -> e.Heartbeat:
        settings = self._settings
        engines = {"*": settings.engine} if settings.base_url else {}
        return beat.model_copy(update={"engines": engines | {name: it.engine for name, it in settings.models.items()}})

    def pool(self, model: str) -> Pool:
        if model not in self.pools:
            endpoint = self._settings.endpoint_of(model)
            if endpoint is None:
                raise ModelError(Cause.MODEL_NOT_FOUND, f"the gateway's settings give no base URL for {model!r}")
            self.pools[model] = Pool(
                endpoint,
                lambda url: self._connect(endpoint, url, endpoint.served_as or model),
                partial(self._has_caught_up, model),
                self.gateways,
                self._settings.model_timeout,
            )
        return self.pools[model]

    async def answer(self, call: Call) -> Answer:
        await self.is_ready.wait()
        if self._is_draining:
            raise ModelError(Cause.MODEL_UNAVAILABLE, "this gateway is stopping")
        self._open += 1
        self._idle.clear()
        try:
            return await self._answer(call)
        except ModelError as error:
            if self.on_event and not call.rollout:
                self.on_event(call.model, e.Fault(cause=error.cause))
            raise
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()

    async def _answer(self, call: Call) -> Answer:
        pool = self.pool(call.model)
        if objection := pool.endpoint.objection(call.model, call.token_in, call.needs_cost):
            raise ModelError(Cause.MODEL_REJECTED, objection)

        sampling = enforced(call)
        reply_tokens = min(sampling.max_tokens or float("inf"), pool.usual_reply)
        # Measuring a prompt costs as much as sending it.
        is_weighed = pool.weighs_calls or self._rates.is_limited(call.model, pool.endpoint)
        job = GatewayCall(call, pool, sampling, round((_prompt_tokens(call) if is_weighed else 0) + reply_tokens))
        try:
            answer = await self._try_replicas(job)
        except ModelError as error:
            # The limit on the reply may be all that does not fit. With no limit, an engine takes the room that is left.
            is_clients_limit = sampling.max_tokens != call.sampling.max_tokens
            is_too_high = is_clients_limit and error.cause == Cause.MODEL_REJECTED and "max_tokens" in str(error)
            if not (sampling.max_tokens and (error.cause == StopReason.CONTEXT_OVERFLOW or is_too_high)):
                raise
            job.sampling = sampling.model_copy(update={"max_tokens": None})
            answer = await self._try_replicas(job)
        if not call.rollout:
            await self._note(call, answer)
        return answer

    async def _try_replicas(self, job: GatewayCall) -> Answer:
        failed: list[Replica] = []
        discarded = 0
        while discarded < MAX_DISCARDED:
            async with job.pool.reserve(job.call.rollout, job.tokens, avoid=failed) as reservation:
                try:
                    if answer := await self._ask(job, reservation):
                        return answer
                    discarded += 1
                except ModelError as error:
                    failed.append(reservation.replica)
                    if error.cause != Cause.MODEL_UNAVAILABLE or len(failed) == len(job.pool.replicas):
                        raise
        raise ModelError(Cause.MODEL_UNAVAILABLE, f"the weights of {job.call.model!r} keep changing in mid-call")

    async def _ask(self, job: GatewayCall, reservation: Reservation) -> Answer | None:
        """None if there is no telling which weights sampled it."""
        call, pool, replica = job.call, job.pool, reservation.replica
        if call.token_in:
            sample = await self._token_in[pool].prepare(call, job.sampling, pool.endpoint, replica)
        else:
            sample = partial(replica.engine.chat, call.prompt, job.sampling)

        rate = await self._rates.wait(call.model, pool.endpoint, job.tokens)
        async with replica.calling(self._settings.model_timeout):
            with Stopwatch() as stopwatch:
                reply = await sample()
            after = reservation.label and await replica.read_label()

        usage = reply.usage
        if usage.prompt_tokens is not None and usage.completion_tokens is not None:
            pool.usual_reply += (usage.completion_tokens - pool.usual_reply) / 20
            used = usage.prompt_tokens + usage.completion_tokens
            await self._rates.settle(call.model, rate, used - job.tokens)
        elif call.needs_cost:
            raise ModelError(Cause.MODEL_REJECTED, f"{replica.url} counts no tokens, so the cost cannot be capped")
        if reservation.label and not (after and after.is_still(reservation.label)):
            return None
        took = max(stopwatch.seconds - reply.waited, 0)
        seconds = pool.stalls.agent_seconds(reply, took)
        stamped = _stamped(reply, job, reservation.label)
        return Answer(reply=stamped, seconds=round(seconds, 6), stalled=round(took - seconds, 6))

    def _has_caught_up(self, model: str, label: WeightLabel) -> bool:
        history = self.histories.get(model)
        if history and label.load in history.revoked:
            return False
        return label.has_caught_up(self._stream.bus.identity, history.live if history else None)

    async def _note(self, call: Call, answer: Answer) -> None:
        """A rollout's worker records its calls. Any other is no delta of an earlier one, so its prompt is left out."""
        reply = answer.reply
        if reply.tokens:
            brief = {"shared": reply.tokens.shared + len(reply.tokens.prompt_ids), "prompt_ids": [], "experts": None}
            reply = reply.model_copy(update={"tokens": reply.tokens.model_copy(update=brief)})
        data = e.CallAnswered(model=call.model, reply=reply, seconds=answer.seconds + answer.stalled)
        if self.on_event:
            self.on_event(call.model, data)
        await self._unrecorded.put(self._stream.outgoing(CALLS, uuid4().hex, data))

    async def _record(self) -> None:
        while True:
            outgoing = [await self._unrecorded.get()]
            outgoing += [self._unrecorded.get_nowait() for _ in range(self._unrecorded.qsize())]
            await self._stream.send(outgoing)
            for _ in outgoing:
                self._unrecorded.task_done()


def enforced(call: Call) -> Sampling:
    """A training run's distribution is the run's alone: there a client may only ask for a shorter reply."""
    asked = Sampling(max_tokens=call.asked.max_tokens) if call.token_in else call.asked
    return call.sampling.over(asked)


def _prompt_tokens(call: Call) -> float:
    prompt, context = call.prompt, call.context
    if context:
        return len(context.ids) + len(to_json(prompt.messages[context.messages :])) / BYTES_IN_A_TOKEN
    return len(to_json([prompt.messages, prompt.tools])) / BYTES_IN_A_TOKEN


def _stamped(reply: Reply, job: GatewayCall, label: WeightLabel | None) -> Reply:
    stamps: dict[str, Any] = {"weights": label.weights if label else reply.weights}
    if job.sampling != job.call.sampling:
        stamps["sampling"] = job.sampling
    if prices := job.pool.endpoint.prices:
        stamps["usage"] = reply.usage.model_copy(update={"cost": cost(reply.usage, prices)})
    return reply.model_copy(update=stamps)


def cost(usage: Usage, prices: Prices) -> float:
    read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    dollars = (
        max((usage.prompt_tokens or 0) - read - written, 0) * prices.input
        + read * (prices.input if prices.cache_read is None else prices.cache_read)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
        + (usage.completion_tokens or 0) * prices.output
    )
    return round(dollars / 1e6, 9)
