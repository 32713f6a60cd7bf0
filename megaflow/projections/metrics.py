"""Prometheus counters, from the events that a worker has seen count. No user can add labels without bound."""

from collections.abc import Collection, Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram

from megaflow.schemas import events as e
from megaflow.schemas.models import Usage
from megaflow.schemas.programs import Query
from megaflow.schemas.rollouts import Cause, Result, StopReason

OTHER = "other"
MAX_MODELS = 20
CAUSES = frozenset({*Cause, OTHER})
STOP_REASONS = frozenset({*StopReason, OTHER})
CALL_CAUSES = CAUSES | {StopReason.CONTEXT_OVERFLOW}
BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600)
MAX_AMOUNT = 1e12


class Names:
    """Label values for users' own names: those in the settings, the first `limit` others, and one for the rest."""

    def __init__(self, configured: Iterable[str], limit: int) -> None:
        self._kept = set(configured)
        self._limit = len(self._kept) + limit

    def __call__(self, name: str) -> str:
        if len(self._kept) < self._limit:
            self._kept.add(name)
        return known(name, self._kept)


def known(value: str | None, values: Collection[str]) -> str:
    return "" if value is None else value if value in values else OTHER


class Counters:
    def __init__(self, registry: CollectorRegistry, models: Names) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"megaflow_{name}", meaning, labels, registry=registry)

        self._models = models
        self._ended = counter("rollouts_ended", "Rollouts whose result was stored.", "status", "cause", "stop_reason")
        self._lost = counter("sandboxes_lost", "Sandboxes that were lost or could not be opened.", "cause")
        self._errors = counter("model_errors", "Tries of model calls that failed.", "model", "cause")
        self._tokens = counter("tokens", "Tokens of model calls. Cached ones are among the prompt's.", "model", "kind")
        self._dollars = counter("spent_dollars", "What was spent on things whose price is known.", "item")
        self._seconds = Histogram(
            "megaflow_phase_seconds",
            "How long each sandbox start, model call, action and verifier took.",
            ("phase", "model"),
            registry=registry,
            buckets=BUCKETS,
        )

    def expect_rollouts(self) -> None:
        """Prometheus sees no rise in a series that first appears at 1, so the first failure of a cause would hide."""
        self._ended.labels("cancelled", "", "")
        for reason in STOP_REASONS:
            self._ended.labels("graded", "", reason)
        for cause in CAUSES:
            self._ended.labels("failed", cause, "")
            self._lost.labels(cause)

    def hear(self, model: str | None, data: e.Payload) -> None:
        match data:
            case e.ActionExecuted():
                self._time("action", data.outcome.seconds)
            case e.ModelResponded():
                self._answered(self._models(model or ""), data.reply.usage, data.seconds + data.stalled)
            case e.CallAnswered():
                self._answered(self._models(model or ""), data.reply.usage, data.seconds)
            case e.ModelRequested(query=Query(seconds=seconds)):
                self._time("action", seconds)
            case e.ProgramExited():
                self._time("action", data.exit.seconds)
            case e.EnvReady():
                self._time("start-up", data.seconds)
            case e.VerifierFinished():
                self._time("grading", data.outcome.seconds)
            case e.EnvLost():
                self._lost.labels(known(data.cause, CAUSES)).inc()
            case e.TrajectoryStored():
                self._end(data)

    def hear_call(self, model: str | None, data: e.Payload) -> None:
        if isinstance(data, e.Fault):
            self._errors.labels(self._models(model or ""), known(data.cause, CALL_CAUSES)).inc()
        else:
            self.hear(model, data)

    def _time(self, phase: str, seconds: float, model: str = "") -> None:
        self._seconds.labels(phase, model).observe(_sound(seconds))

    def _answered(self, model: str, usage: Usage, seconds: float) -> None:
        self._time("model", seconds, model)
        self._tokens.labels(model, "prompt").inc(_sound(usage.prompt_tokens))
        self._tokens.labels(model, "cached").inc(_sound(usage.cached_tokens))
        self._tokens.labels(model, "completion").inc(_sound(usage.completion_tokens))
        self._dollars.labels("tokens").inc(_sound(usage.cost))

    def _end(self, result: Result) -> None:
        self._ended.labels(result.status, known(result.cause, CAUSES), known(result.stop_reason, STOP_REASONS)).inc()
        self._dollars.labels("sandboxes").inc(_sound(result.spent.sandbox_cost if result.spent else None))


def _sound(amount: float | None) -> float:
    """An endpoint may report anything. A counter raises at a negative amount, which would fail the rollout."""
    return amount if amount and 0 < amount < MAX_AMOUNT else 0
