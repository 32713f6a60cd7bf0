"""The figures, each as the median of the rounds with the least and the most, and each ratio taken within a round."""

from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.overhead import harbor, mini_swe_agent
from benchmarks.overhead.work import AT_ONCE, Steps

DOCKER = "Docker alone"
EMBEDDED = "MegaFlow, embedded log"
KAFKA = "MegaFlow, Kafka"
LOCAL = "MegaFlow, no Docker"
NEIGHBOURS = 10
"""One step is too noisy to stand alone, so the median of this many stands for it."""
SHORT_ROLLOUT = 20


def on_tasks(rates: dict[str, list[float]], count: int, harbor_count: int) -> Iterator[str]:
    fewer = f" ({harbor_count} for Harbor)" if harbor.NAME in rates and harbor_count != count else ""
    yield f"{count} trivial tasks{fewer}, {AT_ONCE} at a time, whole command"
    yield from (_line(name, f"{_spread(values)} a second") for name, values in rates.items())
    yield "Time, against Docker alone"
    yield from (_line(name, _at_most(_ratios(rates[DOCKER], rates[name]), 1.5)) for name in (EMBEDDED, KAFKA))
    yield "Rate, against Docker alone"
    yield _line(LOCAL, _at_least(_ratios(rates[LOCAL], rates[DOCKER]), 5))
    if harbor.NAME in rates:
        yield "Rate, against Harbor's"
        yield from (_line(name, _at_least(_ratios(rates[name], rates[harbor.NAME]), 8)) for name in (EMBEDDED, KAFKA))
        yield _line(LOCAL, _at_least(_ratios(rates[LOCAL], rates[harbor.NAME]), 50))
        yield _line(DOCKER, f"{_spread(_ratios(rates[DOCKER], rates[harbor.NAME]))} x")


def on_steps(rollouts: dict[str, list[Steps]], count: int) -> Iterator[str]:
    """A long rollout alone would favour whoever slows least with a long conversation."""
    for last in sorted({min(SHORT_ROLLOUT, count), count}):
        times = {name: [1000 * median(it.whole[:last]) for it in rounds] for name, rounds in rollouts.items()}
        yield f"One step with an instant model: the median of steps 1 to {last}"
        yield from (_line(name, f"{_spread(values)} ms") for name, values in times.items())
        yield "Steps a second, against mini-swe-agent's"
        for name, target in {EMBEDDED: 10, KAFKA: 5, LOCAL: 10}.items():
            yield _line(name, _at_least(_ratios(times[mini_swe_agent.NAME], times[name]), target))


def on_growth(rollouts: dict[str, list[Steps]], count: int) -> Iterator[str]:
    yield (
        f"Steps {count - NEIGHBOURS + 1} to {count} against steps 2 to {NEIGHBOURS + 1}, "
        "from the model's answer until it has the whole next request"
    )
    for name, rounds in rollouts.items():
        early = [1000 * median(it.less_the_model[1 : NEIGHBOURS + 1]) for it in rounds]
        late = [1000 * median(it.less_the_model[-NEIGHBOURS:]) for it in rounds]
        ratios = _ratios(late, early)
        verdict = _at_most(ratios, 2) if name in (EMBEDDED, KAFKA, LOCAL) else f"{_spread(ratios)} x"
        yield _line(name, f"{_spread(late)} ms against {_spread(early)} ms: {verdict}")


def _ratios(these: Sequence[float], those: Sequence[float]) -> list[float]:
    """Harbor may have run in the first rounds only."""
    return [this / that for this, that in zip(these, those, strict=False)]


def _at_most(ratios: list[float], target: float) -> str:
    return f"{_spread(ratios)} x; at most {target:g} is {'met' if median(ratios) <= target else 'MISSED'}"


def _at_least(ratios: list[float], target: float) -> str:
    return f"{_spread(ratios)} x; at least {target:g} is {'met' if median(ratios) >= target else 'MISSED'}"


def _spread(values: list[float]) -> str:
    ends = f"{min(values):.2f} to {max(values):.2f}" if len(values) > 1 else "one round"
    return f"{median(values):.2f} ({ends})"


def _line(name: str, figures: str) -> str:
    return f"  {name:<23} {figures}"
