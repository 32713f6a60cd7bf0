"""Admission: a model's calls wait in one queue for room in the KV cache of their own replica."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from megaflow.consumers.model.replicas import Replica
from megaflow.consumers.model.stalls import StallDetector
from megaflow.consumers.model.weight_labels import WeightLabel
from megaflow.infra.engines import Engine, ModelError
from megaflow.infra.engines.redaction import public_url
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.settings import Endpoint

POLL = 1.0
IDLE = 60.0
"""Replicas are watched for this long after the last call."""
FILL = 0.9
"""The share of a KV cache to hand out, since a reply's length is only a guess."""


class Reservation(NamedTuple):
    replica: Replica
    label: WeightLabel | None
    """As it was before the call."""


@dataclass(eq=False)
class Waiter:
    tokens: int
    choices: list[Replica]
    reservation: asyncio.Future[Reservation] = field(default_factory=asyncio.Future)


class Pool:
    def __init__(
        self,
        endpoint: Endpoint,
        connect: Callable[[str], Engine],
        has_caught_up: Callable[[WeightLabel], bool],
        gateways: Callable[[], int],
        patience: float,
    ) -> None:
        """`patience` is how long calls wait while replicas are up and none has weights that may serve."""
        self.endpoint = endpoint
        self.replicas = [Replica(public_url(url), connect(url), self._admit) for url in endpoint.urls]
        self.usual_reply = 256.0
        """A running mean, in tokens."""
        self.stalls = StallDetector()
        self._has_caught_up = has_caught_up
        self._gateways = gateways
        self._share = 1.0
        self._patience = patience
        self._waiters: dict[Waiter, None] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._last_call = self._last_served = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @property
    def weighs_calls(self) -> bool:
        """Whether a call's size can bear on when it starts, or where."""
        return bool(self.endpoint.kv_tokens or len(self.replicas) > 1 or self.replicas[0].controls)

    def preferences(self, rollout: str) -> list[Replica]:
        """Rendezvous hashing: every gateway agrees, and losing a replica moves only that replica's rollouts."""
        if not rollout:
            return sorted(self.replicas, key=lambda it: it.reserved)
        return sorted(self.replicas, key=lambda it: hashlib.sha256(f"{rollout} {it.url}".encode()).digest())

    @asynccontextmanager
    async def reserve(self, rollout: str, tokens: int, avoid: Collection[Replica] = ()) -> AsyncIterator[Reservation]:
        self._watch()
        waiter = Waiter(max(tokens, 1), [it for it in self.preferences(rollout) if it not in avoid])
        self._waiters[waiter] = None
        try:
            self._admit()
            yield await waiter.reservation
        finally:
            self._waiters.pop(waiter, None)
            if waiter.reservation.done() and not waiter.reservation.cancelled() and not waiter.reservation.exception():
                waiter.reservation.result().replica.reserve(-waiter.tokens)
            self._admit()

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    def _admit(self) -> None:
        """No call passes an earlier one that waits for the same replica."""
        serving = {it for it in self.replicas if self._is_serving(it)}
        now = asyncio.get_running_loop().time()
        if serving or not self._waiters:
            self._last_served = now
        is_stuck = now - self._last_served > self._patience

        full: set[Replica] = set()
        answered = []
        for waiter in self._waiters:
            if serving and full == serving:
                break
            if waiter.reservation.done():
                continue
            replica = self._choose(waiter, serving)
            if replica is None:
                if error := self._reason_to_give_up(waiter, serving, is_stuck):
                    waiter.reservation.set_exception(error)
                    answered.append(waiter)
                elif not serving and not waiter.choices[1:]:
                    break
            elif replica in full or (replica.reserved and replica.reserved + waiter.tokens > self._room(replica)):
                full.add(replica)
            else:
                replica.reserve(waiter.tokens)
                waiter.reservation.set_result(Reservation(replica, replica.label))
                answered.append(waiter)
        for waiter in answered:
            del self._waiters[waiter]

    def _choose(self, waiter: Waiter, serving: set[Replica]) -> Replica | None:
        for replica in waiter.choices:
            if replica in serving:
                return replica
            if not replica.is_known and not replica.error:
                return None  # Going to another now would cost the rollout its prefix cache on the next call.
        # Without control routes, only a call can tell whether it is back.
        return None if waiter.choices[0].controls else waiter.choices[0]

    def _reason_to_give_up(self, waiter: Waiter, serving: set[Replica], is_stuck: bool) -> ModelError | None:
        if all(it.error and it.is_known for it in waiter.choices):
            error = waiter.choices[0].error
            return error and ModelError(error.cause, str(error))
        if serving and all(it.is_known for it in waiter.choices):
            # Only replicas that failed this call serve. Its caller tries those again, where a wait might never end.
            return ModelError(
                Cause.MODEL_UNAVAILABLE, "a replica failed the call, and no other has weights that may serve"
            )
        if is_stuck:
            detail = f"for {self._patience:g} s, {waiter.choices[0].url} has been loading weights or behind on them"
            return ModelError(Cause.MODEL_UNAVAILABLE, detail)
        return None

    def _is_serving(self, replica: Replica) -> bool:
        label = replica.label
        if replica.error or not replica.is_known:
            return False
        return self._has_caught_up(label or WeightLabel(load="")) and (label is None or label.state == "serving")

    def _room(self, replica: Replica) -> float:
        tokens = self.endpoint.kv_tokens or (replica.inspection and replica.inspection.kv_tokens)
        return tokens * FILL * self._share if tokens else float("inf")

    def _watch(self) -> None:
        self._last_call = asyncio.get_running_loop().time()
        if self._watcher is None or self._watcher.done():
            self._share = 1 / self._gateways()
            self._last_served = self._last_call
            self._watcher = asyncio.create_task(self._keep_refreshing())

    async def _keep_refreshing(self) -> None:
        clock = asyncio.get_running_loop().time
        refreshes: dict[Replica, asyncio.Task[None]] = {}
        try:
            while self._waiters or clock() - self._last_call < IDLE or any(it.reserved for it in self.replicas):
                self._share = 1 / self._gateways()
                for replica in self.replicas:
                    if replica not in refreshes or refreshes[replica].done():
                        refreshes[replica] = asyncio.create_task(replica.refresh())
                await asyncio.sleep(POLL)
                self._admit()
        finally:
            for replica, refresh in refreshes.items():
                refresh.cancel()
                replica.is_known = replica.controls is None
