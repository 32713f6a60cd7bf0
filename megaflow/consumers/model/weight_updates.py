"""Weight updates. One gateway leads, and brings each replica in turn to what `control` says that it should have."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

import structlog

from megaflow.bus.consumer import Claim, consume
from megaflow.bus.stream import Stream
from megaflow.consumers.model.checkpoint_copies import Copies, folder_of
from megaflow.consumers.model.gateway import Gateway
from megaflow.consumers.model.loading import load
from megaflow.consumers.model.pool import POLL
from megaflow.consumers.model.replicas import Replica
from megaflow.consumers.model.weight_labels import WeightLabel
from megaflow.consumers.weight_events import announce
from megaflow.infra.blobs import Blobs
from megaflow.infra.engines import ModelError
from megaflow.schemas import events as e
from megaflow.schemas.errors import BadInput, MegaFlowError, Outage
from megaflow.schemas.rollouts import MISCONFIGURED, Cause
from megaflow.schemas.topics import CONTROL, GATEWAYS
from megaflow.schemas.weights import Probe, Weights

RETRY = 10.0
"""Seconds between tries at a replica that could not load what the others serve."""

WAYS_ON = "publish a higher version, or go back in a higher generation"

Remote = Callable[[str], AbstractAsyncContextManager[Blobs]]

log = structlog.get_logger()


class UpdateRefused(MegaFlowError):
    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Updates:
    def __init__(self, stream: Stream, gateway: Gateway, folder: Path, remote: Remote, timeout: float) -> None:
        """Checkpoints are copied to `folder`, which the engines must see. `timeout` is that of a model call."""
        self.stream = stream
        self.gateway = gateway
        self.folder = folder
        self.remote = remote
        self.timeout = timeout

    async def run(self) -> None:
        """Gateways stand for the lead only once there are weights to see to."""
        histories = self.gateway.histories
        await self.gateway.is_ready.wait()
        while not histories:
            await histories.changed.wait()
        await consume(self.stream.bus, GATEWAYS, CONTROL, self._lead)

    async def _lead(self, claim: Claim) -> None:
        histories = self.gateway.histories
        await histories.reach(claim.end - 1)
        started: set[str] = set()
        async with asyncio.TaskGroup() as tasks:
            while True:
                for model in histories.keys() - started:
                    tasks.create_task(WeightUpdater(self, model).run())
                    started.add(model)
                await histories.changed.wait()


class WeightUpdater:
    """Of one model. It goes by the topic and the replicas' labels, so a new leader finishes what the last began."""

    def __init__(self, updates: Updates, model: str) -> None:
        self._updates, self._stream, self._gateway = updates, updates.stream, updates.gateway
        self._model = model
        self._history = self._gateway.histories[model]
        self._deployment = self._stream.bus.identity
        self._copies = Copies(folder_of(updates.folder, self._deployment, model), updates.remote)
        self._retry_at: dict[Replica, float] = {}
        self._refreshes: dict[Replica, asyncio.Task[None]] = {}

    async def run(self) -> None:
        structlog.contextvars.bind_contextvars(model=self._model)
        await self._remove_old_copies(pending=[])
        try:
            while True:
                changed = self._gateway.histories.changed
                if self._history.is_overwritten and self._history.live:
                    await self._gateway.histories.reach(await announce(self._stream, self._history.live))
                if pending := self._history.pending:
                    await self._answer(*max(pending.items(), key=lambda it: (it[1].rank, -it[0])))
                with suppress(ModelError, UpdateRefused):
                    await self._catch_up()
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL):
                        await changed.wait()
        finally:
            for refresh in self._refreshes.values():
                refresh.cancel()

    async def _answer(self, offset: int, update: e.WeightsUpdated) -> None:
        try:
            verdict: e.WeightsLive | e.WeightsFailed | None = await self._roll_out(offset, update)
        except Outage as error:
            log.warning("waiting to fetch a checkpoint", cause=str(error))
            return
        except (UpdateRefused, ModelError, BadInput) as error:
            cause = "bad_checkpoint" if isinstance(error, BadInput) else error.cause
            log.warning("weights were refused", version=update.version, cause=str(error))
            verdict = e.WeightsFailed(**self._subject(update), update=offset, cause=cause, detail=str(error)[:2000])
        if verdict:
            await self._gateway.histories.reach(await announce(self._stream, verdict))
            await self._remove_old_copies(list(self._history.pending))

    async def _roll_out(self, offset: int, update: e.WeightsUpdated) -> e.WeightsLive | None:
        """The first replica tries the checkpoint. If a later one then fails, the fault is that replica's."""
        live = self._history.live
        if live and update.rank < live.rank:
            raise UpdateRefused("stale", f"version {live.version} of generation {live.generation} is live: {WAYS_ON}")
        replicas = await self._replicas()
        if not replicas:
            return None
        copy = await self._copies.of_update(offset, update, live, _initial(replicas[0]))
        if live and update.rank == live.rank:
            if copy.digest != (live.digest or (await self._copies.of_live(live, _initial(replicas[0]))).digest):
                raise UpdateRefused("stale", f"version {live.version} is live with other weights: {WAYS_ON}")
            return live.model_copy(update={"confirms": offset, "path": update.path, "run": update.run or live.run})

        probe = update.probe
        serving: list[Replica] = []
        for replica in sorted(replicas, key=lambda it: (self._is_current(it), it.url)):
            try:
                probe = await self._load(replica, copy.folder, update, offset, probe)
                serving.append(replica)
            except ModelError as error:
                label = replica.label
                if not serving and label and (label.update, label.state) == (offset, "loading"):
                    raise UpdateRefused("bad_checkpoint", f"{replica.url} could not take it: {error}") from None
                self._retry_later(replica, error)
        if not serving:
            return None

        branches = {it: start for it, start in self._history.restored.items() if it <= update.generation}
        log.info("weights are live", generation=update.generation, version=update.version, replicas=len(serving))
        runs = {it: sorted(names) for it, names in self._history.runs.items() if names}
        fields = dict(update) | {"probe": probe, "digest": copy.digest, "runs": runs}
        return e.WeightsLive(**fields, update=offset, branches=branches, replicas=[it.url for it in serving])

    async def _catch_up(self) -> None:
        """For replicas that joined or restarted, and those that a failed update left half done."""
        clock = asyncio.get_running_loop().time
        for replica in await self._replicas():
            if self._is_current(replica) or clock() < self._retry_at.get(replica, 0):
                continue
            try:
                if live := self._history.live:
                    copy = await self._copies.of_live(live, _initial(replica))
                    await self._load(replica, copy.folder, live, live.update, live.probe)
                elif replica.label and replica.label.deployment == self._deployment:
                    copy = await self._copies.of_initial(_initial(replica))
                    await self._load(replica, copy.folder, Weights(version=0), None, None)
            except MegaFlowError as error:
                self._retry_later(replica, error)

    async def _replicas(self) -> list[Replica]:
        """Those that are up. One that does not answer holds up no other for long."""
        replicas = self._gateway.pool(self._model).replicas
        if not replicas[0].controls:
            raise UpdateRefused("no_control", "only the engines vllm, sglang and transformers take new weights")
        self._refreshes = {it: refresh for it, refresh in self._refreshes.items() if not refresh.done()}
        fresh = {it: asyncio.create_task(it.refresh()) for it in replicas if it not in self._refreshes}
        self._refreshes |= fresh
        if fresh:
            await asyncio.wait(fresh.values(), timeout=RETRY)

        up = [it for it in replicas if self._refreshes[it].done() and not it.error]
        wrong = [it.error for it in replicas if it.error and it.error.cause in MISCONFIGURED]
        if wrong and not up:
            raise UpdateRefused(wrong[0].cause, str(wrong[0]))
        if up and not any(it.label for it in up):
            raise UpdateRefused("no_control", f"{up[0].url} has no control routes: start it with `megaflow engine`")
        for replica in up:  # Two updaters of one engine would each undo the other's load, for ever.
            if (label := replica.label) and label.deployment == self._deployment and label.model != self._model:
                detail = f"{replica.url} takes its weights as {label.model!r}: use that name, or restart it"
                raise UpdateRefused("no_control", detail)
        return [it for it in up if it.label]

    async def _load(
        self, replica: Replica, folder: Path, weights: Weights, update: int | None, probe: Probe | None
    ) -> Probe:
        label = WeightLabel(
            load=secrets.token_hex(8),
            weights=Weights(generation=weights.generation, version=weights.version),
            deployment=self._deployment,
            model=self._model,
            update=update,
        )
        clock = asyncio.get_running_loop().time
        began, before, links = clock(), replica.label, self._copies.links_for(replica.url)
        assert before
        if before.state == "loading" and before.load not in self._history.revoked:
            revoked = e.WeightsRevoked(model=self._model, load=before.load)
            await self._gateway.histories.reach(await announce(self._stream, revoked, replica.url))
        try:
            async with asyncio.timeout(2 * self._updates.timeout):  # The last call, and then the load.
                probe = await load(replica, folder, links, label, probe, is_shared=self._gateway.gateways() > 1)
        except TimeoutError:
            raise ModelError(Cause.MODEL_UNAVAILABLE, f"{replica.url} did not finish loading") from None
        if before.load not in self._history.revoked:  # That load had ended, so it cannot come late.
            await asyncio.to_thread(_remove_link, links, before.load)
        loaded = e.WeightsLoaded(**self._subject(weights), replica=replica.url, seconds=round(clock() - began, 3))
        await announce(self._stream, loaded, replica.url)
        return probe

    async def _remove_old_copies(self, pending: list[int]) -> None:
        live = self._history.live
        await self._copies.remove_old([*pending, *([live.update] if live else [])], self._gateway.histories.position)

    def _is_current(self, replica: Replica) -> bool:
        label, live = replica.label, self._history.live
        if label is None or label.state != "serving" or label.load in self._history.revoked:
            return False
        if label.deployment == self._deployment and label.update is not None:
            is_live = live and label.weights and (label.update, label.weights.rank) == (live.update, live.rank)
            return label.update in self._history.pending or bool(is_live)
        return live is None

    def _retry_later(self, replica: Replica, error: MegaFlowError) -> None:
        log.warning("a replica could not catch up, and serves nothing", replica=replica.url, cause=str(error))
        self._retry_at[replica] = asyncio.get_running_loop().time() + RETRY

    def _subject(self, weights: Weights) -> dict[str, Any]:
        return {"model": self._model, "generation": weights.generation, "version": weights.version}


def _initial(replica: Replica) -> str:
    assert replica.inspection
    return replica.inspection.source


def _remove_link(links: Path, name: str) -> None:
    """The name is an engine's text, so it is only compared."""
    for link in links.glob("*"):
        if link.name == name:
            link.unlink(missing_ok=True)
