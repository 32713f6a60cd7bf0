"""One replica of a model, as a gateway last saw it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog

from megaflow.consumers.model.weight_labels import WeightLabel
from megaflow.infra.engines import Engine, Inspection, ModelError, TokenEngine, Unreachable

FROZEN = 60.0
"""A replica that leaves a question about its label unanswered for this long has lost its calls."""

log = structlog.get_logger()


class Replica:
    def __init__(self, url: str, engine: Engine, on_change: Callable[[], None]) -> None:
        self.url = url
        self.engine = engine
        self.controls = engine if isinstance(engine, TokenEngine) else None
        self.inspection: Inspection | None = None
        self.label: WeightLabel | None = None
        self.error: ModelError | None = None
        """Why it is down."""
        self.is_known = self.controls is None
        """Whether `label` and `error` are recent."""
        self.reserved = 0
        """Tokens of its KV cache that this gateway's calls hold."""
        self.idle = asyncio.Event()
        self.idle.set()
        self._on_change = on_change
        self._calls: set[asyncio.Timeout] = set()
        self._relabelled = 0

    async def refresh(self) -> None:
        try:
            async with asyncio.timeout(FROZEN):
                if self.controls and (self.error or not self.inspection or not self.is_known):
                    self.inspection = await self.controls.inspect()
                await self.read_label()
            self.error = None
        except ModelError as error:
            self.lose(error)
        except TimeoutError:
            if not self.label or self.label.state != "loading":  # An engine may answer nothing while it loads.
                self.lose(Unreachable(f"no answer from {self.url} in {FROZEN:g} s"))
                for call in [call for call in self._calls if not call.expired()]:
                    call.reschedule(0)
        self.is_known = True
        self._on_change()

    async def read_label(self) -> WeightLabel | None:
        relabelled = self._relabelled
        text = await self.controls.label() if self.controls else None
        label = None if text is None else WeightLabel.read(text)
        if relabelled == self._relabelled and label != self.label:
            self.label = label
            self._on_change()
        return label

    async def relabel(self, label: WeightLabel) -> None:
        assert self.controls
        await self.controls.set_label(label.model_dump_json(exclude_defaults=True))
        self.label = label
        self._relabelled += 1
        self._on_change()

    def lose(self, error: ModelError) -> None:
        if self.error is None and self.controls:
            log.warning("a replica is down", cause=str(error))
        self.error = error

    @asynccontextmanager
    async def calling(self, timeout: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout) as limit:
                self._calls.add(limit)
                try:
                    yield
                finally:
                    self._calls.remove(limit)
        except TimeoutError:
            raise self.error or Unreachable(f"no answer from {self.url} in {timeout:g} s") from None
        except Unreachable as error:
            self.lose(error)
            raise

    def reserve(self, tokens: int) -> None:
        """A negative number gives them back."""
        self.reserved += tokens
        (self.idle.clear if self.reserved else self.idle.set)()
