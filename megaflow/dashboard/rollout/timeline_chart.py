"""A rollout's timeline as a picture: one lane for each phase."""

from collections.abc import Sequence
from typing import NamedTuple

from megaflow.projections.timeline import PHASES, Phase, Segment

WIDTH = 1000
JOINED_WIDTH = 8


class Bar(NamedTuple):
    x: float
    width: float
    start: float
    """In seconds from the request."""
    seconds: float
    height: float = 1
    """For joined bars, the share of their width that the phase took."""


class Lane(NamedTuple):
    phase: Phase
    seconds: float
    bars: list[Bar]


def lanes(segments: Sequence[Segment]) -> list[Lane]:
    """Bars that could not be told apart are joined, so a long rollout draws no more than a short one."""
    began, ended = (segments[0].start, segments[-1].end) if segments else (0, 0)
    scale = WIDTH / ((ended - began) or 1)
    bars: dict[Phase, list[Bar]] = {phase: [] for phase in PHASES}
    for phase, start, end in segments:
        lane = bars[phase]
        bar = Bar(min((start - began) * scale, WIDTH - 1), max((end - start) * scale, 1), start - began, end - start)
        last = lane[-1] if lane else None
        if last and bar.x < last.x + last.width + 1 and (width := bar.x + bar.width - last.x) <= JOINED_WIDTH:
            seconds = last.seconds + bar.seconds
            lane[-1] = last._replace(width=width, seconds=seconds, height=max(seconds * scale / width, 0.15))
        else:
            lane.append(bar)
    return [Lane(phase, sum(bar.seconds for bar in lane), lane) for phase, lane in bars.items()]
